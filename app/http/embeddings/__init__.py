"""The routes of the encoders: embeddings, reranking and classification."""
