"""The torch models behind the embedder, the reranker and the classifier, and their tokenizers."""
