"""The ONNX standard's own cases, and sweeps over operators and element types."""

import os

# ONNX Runtime otherwise reaches for the network as soon as it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
