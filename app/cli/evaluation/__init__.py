"""The stages of `roundhouse eval`: read the examples, run them on each model, score them, and report."""
