"""Encoder models: the embedder and the classifier."""

import os

# ONNX Runtime reports to its maker over the network unless this is set before anything imports it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
