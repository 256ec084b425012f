"""Thin Ray Serve wrappers around the engines."""
