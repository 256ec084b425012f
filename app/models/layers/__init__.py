"""The layers that the native models are built from."""
