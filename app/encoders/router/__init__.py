"""The classifier behind a router: its inputs, heads, runtimes and stored format."""
