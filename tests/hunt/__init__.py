"""Differential testing: random graphs, run on a device, on the reference with the passes off, and
by ONNX Runtime. They find the faults that lie between operators: in the simplifier, in the passes,
in fusion, and in the kernels that are printed."""

import os

# ONNX Runtime otherwise reaches for the network as soon as it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
