"""Capture a PyTorch module as an ONNX graph."""
