"""Backups of a `state_dir`: taking one while the server runs, checking it, and restoring it."""
