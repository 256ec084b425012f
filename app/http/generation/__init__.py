"""What the protocols that generate text have in common, on the way in and on the way out."""
