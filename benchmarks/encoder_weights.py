"""Random DINOv2 weights in the layout of `transformers`, for timings and tests that must not download."""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file


def create_random_weights(width: int = 384, block_count: int = 12) -> dict[str, np.ndarray]:
    """Return a state dict. The defaults are the sizes of dinov2-small."""
    rng = np.random.default_rng(0)

    def sample_array(scale: float, *shape: int) -> np.ndarray:
        return scale * rng.standard_normal(shape, np.float32)

    def create_layer(name: str, *shape: int) -> dict[str, np.ndarray]:
        weight = (
            sample_array(float(np.prod(shape[1:]) ** -0.5), *shape) if len(shape) > 1 else 1 + sample_array(0.1, *shape)
        )
        return {f"{name}.weight": weight, f"{name}.bias": sample_array(0.1, shape[0])}

    weights = create_layer("embeddings.patch_embeddings.projection", width, 3, 14, 14) | create_layer(
        "layernorm", width
    )
    weights["embeddings.cls_token"] = sample_array(0.1, 1, 1, width)
    weights["embeddings.position_embeddings"] = sample_array(0.1, 1, 1 + 37**2, width)
    shapes = {f"attention.attention.{name}": (width, width) for name in ("query", "key", "value")}
    shapes |= {"attention.output.dense": (width, width), "mlp.fc1": (4 * width, width), "mlp.fc2": (width, 4 * width)}
    for index in range(block_count):
        for name, shape in (shapes | {"norm1": (width,), "norm2": (width,)}).items():
            weights |= create_layer(f"encoder.layer.{index}.{name}", *shape)
        weights |= {f"encoder.layer.{index}.layer_scale{i}.lambda1": sample_array(0.3, width) for i in (1, 2)}
    return weights


def write_random_encoder(directory: Path, width: int = 384, block_count: int = 12) -> Path:
    """Write `create_random_weights` into `directory`, which can then be given as `model.encoder`."""
    directory.mkdir(parents=True, exist_ok=True)
    save_file(create_random_weights(width, block_count), directory / "model.safetensors")
    return directory
