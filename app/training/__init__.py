"""Supervised training of a generator's LoRA adapter, with transformers' Trainer and PEFT."""
