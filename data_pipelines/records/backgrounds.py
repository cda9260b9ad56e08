"""Loading of background textures from a directory of images."""

import numpy as np

from data_pipelines.io.images import list_files, read_rgb
from posejax.inputs.textures import generate_textures
from posejax.paths import parse_path
from posejax.types import UserError

MAX_TEXTURE_COUNT = 512


def read_textures(directory: str) -> np.ndarray:
    """Return a texture bank built from up to `MAX_TEXTURE_COUNT` evenly subsampled images in `directory`.

    If `directory` is "", return the procedurally generated bank.
    """
    suffixes = (".png", ".jpg", ".jpeg")
    image_paths = sorted(list_files(parse_path(directory), suffixes), key=lambda path: path.stem) if directory else []
    if directory and not image_paths:
        raise UserError(f"data.backgrounds must be a directory with at least one PNG or JPEG file, got {directory}.")
    return generate_textures(map(read_rgb, image_paths[:: len(image_paths) // (MAX_TEXTURE_COUNT + 1) + 1]))
