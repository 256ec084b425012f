"""Text in and out of a generator: prompts, detokenising and stop strings."""
