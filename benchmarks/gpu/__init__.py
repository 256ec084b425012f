"""The GPU path, checked against the reference and timed. It needs neither Ray nor a download."""
