"""The function from a crop to a pose as an ONNX model that has been checked against posejax."""

from posejax.export.crop_function import create_crop_function
from posejax.export.onnx.interpreter import UnsupportedPrimitiveError
from posejax.export.onnx.model import convert_function, load_function
from posejax.export.parity import ParityError, ParityReport, check_parity
from posejax.pipeline.estimator import Estimator
from posejax.types import UserError


def convert_estimator(estimator: Estimator) -> tuple[bytes, ParityReport]:
    """Return the serialized model of `estimator` and the result of its check, or raise `UserError`."""
    try:
        serialized_model = convert_function(*create_crop_function(estimator)).SerializeToString()
        return serialized_model, check_parity(estimator, load_function(serialized_model))
    except UnsupportedPrimitiveError as error:
        raise UserError(f"This run has no ONNX form, because it uses JAX's {error}. Export a .jax file.") from error
    except ParityError as error:
        raise UserError(f"The ONNX model was not written: {error}. Export a .jax file.") from error
