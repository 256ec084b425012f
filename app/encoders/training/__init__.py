"""Training a router: a head on an encoder, its calibration, and a report."""
