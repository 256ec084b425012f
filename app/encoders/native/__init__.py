"""Encoders that run on the generator's kernels: one backbone, with a LoRA and a head for each row."""
