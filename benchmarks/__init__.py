"""Measurements through the whole HTTP stack. docs/performance.md has the commands and the figures."""
