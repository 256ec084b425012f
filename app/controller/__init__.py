"""The controller, which decides what is served and tracks its health. It reaches Ray through `Cluster`."""
