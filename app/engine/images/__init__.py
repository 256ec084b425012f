"""The way of a prompt's images through the engine: processed, encoded, and added to batches."""
