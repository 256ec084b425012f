"""Quantised weights: their description, how files are read into it, and how floats are rounded to it."""
