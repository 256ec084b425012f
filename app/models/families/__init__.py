"""The native models: a file for each family, which says what its layers consist of."""
