"""The ONNX standard's own cases, and sweeps over operators, element types and random graphs."""

import os

# ONNX Runtime otherwise reaches for the network as soon as it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
