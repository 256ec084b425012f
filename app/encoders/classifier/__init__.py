"""The classifier behind a router."""
