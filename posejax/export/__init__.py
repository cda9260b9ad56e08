"""Export of the function from a crop to a pose, with its weights and objects, in JAX's format or as ONNX."""

from posejax.export.crop_function import export_estimator

__all__ = ["export_estimator"]
