"""Turns image files into the embeddings that a decoder reads, with transformers' processors and towers."""
