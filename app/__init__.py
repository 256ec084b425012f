"""Roundhouse: a base model, its LoRA adapters, an embedder and a router behind one ingress."""
