"""Turns off ONNX Runtime's telemetry, which it otherwise sends over the network.

The variable must be set before anything imports ONNX Runtime, and a library or a user's factory may do so.
That is why the package imports this module first.
"""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
