"""The generator's engine: token ids in, token ids out."""
