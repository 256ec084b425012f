"""Loading and running a transformers encoder, for whichever engine."""
