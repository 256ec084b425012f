"""Converts GGUF models and adapters into the folders that transformers and PEFT would save."""
