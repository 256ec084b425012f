"""The response writers that the text generation protocols share."""
