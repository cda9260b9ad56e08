"""Conversion of JAX functions to ONNX. It requires the `onnx` extra."""
