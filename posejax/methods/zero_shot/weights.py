"""Reading DINOv2's pretrained weights from Hugging Face or from a directory."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import load_file

from posejax.files import translate_read_errors
from posejax.layers.dinov2 import convert_dinov2_weights
from posejax.types import UserError

_FILE_NAME = "model.safetensors"
_DEPTH_FRACTION = 5 / 6  # Later blocks describe the category more than the position on the object.


def _download_weights(repository: str) -> Path:
    """Return the path of the weights in the Hugging Face cache. Only a cache miss uses the network."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached_path = try_to_load_from_cache(repository, _FILE_NAME)
        return Path(cached_path if isinstance(cached_path, str) else hf_hub_download(repository, _FILE_NAME))
    except Exception as error:
        raise UserError(
            f"model.encoder is {repository!r}, which is no directory and could not be downloaded "
            f"({type(error).__name__}). Download https://huggingface.co/facebook/dinov2-small/resolve/main/"
            f"{_FILE_NAME} into a directory, and give --set model.encoder=DIRECTORY."
        ) from error


def load_encoder_params(source: str) -> dict[str, Any]:
    """Return the `DINOv2` parameters in `source`: a Hugging Face repository, or a directory with model.safetensors."""
    path = Path(source, _FILE_NAME) if Path(source).is_dir() else _download_weights(source)
    with translate_read_errors(path, "the weights of a DINOv2 model without registers", SafetensorError):
        weights = load_file(path)
        if "embeddings.register_tokens" in weights:
            raise ValueError("it has register tokens")
        block_count = sum(name.endswith(".norm1.weight") for name in weights)
        return convert_dinov2_weights(weights, round(_DEPTH_FRACTION * block_count))
