"""Encoder models: the embedder and the classifier."""
