"""The few operations that a decoder is made of."""
