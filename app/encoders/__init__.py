"""Three engines, `embedder`, `reranker` and `classifier`, and what they share."""

import os

# ONNX Runtime reports to its maker over the network unless this is set before anything imports it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
