"""The names that can change while the server runs: adapters, aliases, and which models are loaded."""
