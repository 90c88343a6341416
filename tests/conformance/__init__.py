"""The ONNX standard's own cases, and a walk over every operator and element type in its schemas."""
