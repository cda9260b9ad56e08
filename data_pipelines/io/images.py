"""Readers for color images, depth maps and masks."""

import re
from collections.abc import Collection
from decimal import Decimal
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from posejax.files import translate_read_errors
from posejax.inputs.depth_maps import sanitize_depth
from posejax.inputs.masks import find_instance_labels
from posejax.types import MAX_INSTANCE_COUNT, MAX_PIXEL_COUNT, UserError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".ppm", ".pgm", ".pnm", ".pbm", ".gif")
MASK_SUFFIXES = (*IMAGE_SUFFIXES, ".npy")
DEPTH_SUFFIXES = (*MASK_SUFFIXES, ".pfm")
# An allowlist, because Pillow would run an EPS file through Ghostscript.
_ALLOWED_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "PPM", "GIF")
_DEPTH_FORMATS = "one channel in a 16-bit PNG or PGM, a 16-bit or 32-bit TIFF, a PFM or a .npy file"


def _get_natural_sort_key(path: Path) -> tuple[list[str | Decimal], str]:
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?)", path.stem)
    return [Decimal(part) if index % 2 else part for index, part in enumerate(parts)], path.name


def list_files(directory: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> list[Path]:
    """Return the non-hidden files in `directory` with one of `suffixes`, with the numbers in their names ascending.

    A missing directory has none.
    """
    paths = directory.iterdir() if directory.is_dir() else ()
    selected_paths = (path for path in paths if path.suffix.lower() in suffixes and path.name[0] != ".")
    return sorted(selected_paths, key=_get_natural_sort_key)


def index_files_by_stem(directory: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> dict[str, Path]:
    """Return the non-hidden files in `directory` with one of `suffixes`, keyed by stem. Stems must be unique."""
    paths_by_stem: dict[str, Path] = {}
    for path in list_files(directory, suffixes):
        if paths_by_stem.setdefault(path.stem, path) != path:
            raise UserError(
                f"{paths_by_stem[path.stem]} and {path.name} differ only in extension. "
                "Move one of them out of the directory."
            )
    return paths_by_stem


class ImageDirectory:
    """Image paths by frame number. A missing image maps to its expected path, so that the read error names the file."""

    def __init__(self, directory: Path, stem_format: str = "{:06d}", default_suffix: str = ".png") -> None:
        self._directory = directory
        self._stem_format = stem_format
        self._default_suffix = default_suffix
        self._paths_by_stem = index_files_by_stem(directory)

    def __len__(self) -> int:
        return len(self._paths_by_stem)

    def __contains__(self, frame_number: int) -> bool:
        return self._stem_format.format(frame_number) in self._paths_by_stem

    def __getitem__(self, frame_number: int) -> Path:
        stem = self._stem_format.format(frame_number)
        return self._paths_by_stem.get(stem) or self._directory / (stem + self._default_suffix)

    def read_width(self) -> int | None:
        """Return the width in pixels of the first image, or None if the directory has no images."""
        return next(map(read_width, self._paths_by_stem.values()), None)


def _check_pixel_count(path: Path, width: int, height: int) -> None:
    if width * height > MAX_PIXEL_COUNT:
        raise UserError(
            f"{path} is {width} x {height}, which exceeds the limit of {MAX_PIXEL_COUNT:,} pixels. Downscale the image."
        )


def _load_image(path: Path, expected_formats: str = ", ".join(_ALLOWED_FORMATS)) -> Image.Image:
    """Decode the image at `path` and apply its EXIF orientation, as OpenCV and image viewers do."""
    with path.open("rb") as file:
        try:
            image = Image.open(file, formats=_ALLOWED_FORMATS)
        except Image.DecompressionBombError as error:
            raise UserError(f"{path} exceeds the limit of {MAX_PIXEL_COUNT:,} pixels. Downscale the image.") from error
        except Image.UnidentifiedImageError as error:
            raise UserError(f"{path}: cannot identify the image format. Expected {expected_formats}.") from error
        _check_pixel_count(path, *image.size)
        if image.format == "PPM" and image.mode == "I" and image.tile[0].codec_name == "ppm":
            # Pillow would scale the counts from the header's maximum value to 65535.
            image.tile = [image.tile[0]._replace(codec_name="raw", args="I;16B")]
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _load_array(path: Path) -> np.ndarray:
    """Return the numeric [H, W] array in the .npy file `path`, without singleton axes or repeated channels."""
    with path.open("rb") as file:
        values = np.lib.format.read_array(file, allow_pickle=False)
    values = values.squeeze() if values.ndim > 2 else values
    if values.shape[2:] == (3,) and np.array_equal(values[..., :2], values[..., 1:], equal_nan=True):
        values = values[..., 0]
    if values.ndim != 2 or not values.size or values.dtype.kind not in "buif":
        raise ValueError(f"the array is {values.dtype} {values.shape}, expected numbers of shape [H, W]")
    _check_pixel_count(path, *values.shape[::-1])
    return values


def read_width(path: Path) -> int:
    """Return the width in pixels of the image at `path`."""
    with translate_read_errors(path, "an image", SyntaxError):
        return _load_image(path).width


def read_rgb(path: Path) -> np.ndarray:
    """Return the color image at `path` as [H, W, 3] uint8."""
    with translate_read_errors(path, "a color image", SyntaxError):
        image = _load_image(path)
        if image.mode[0] not in "IF":
            return np.asarray(image.convert("RGB"))
        # Pillow would clip these grayscale modes. Machine vision cameras store 10 or 12 bits in a 16-bit file.
        gray = np.nan_to_num(np.asarray(image))
        level_count = next((count for count in (2**8, 2**10, 2**12) if gray.max() < count), 2**16)
        scale = 255 if image.mode == "F" and gray.max() <= 1 else 256 / level_count
        return np.repeat((gray * np.float32(scale)).clip(0, 255).astype(np.uint8)[..., None], 3, axis=2)


def read_depth_values(path: Path) -> np.ndarray:
    """Return the stored values of the depth map at `path` as [H, W] integers or floats."""
    with translate_read_errors(path, "a depth image", SyntaxError, MemoryError):
        if path.suffix.lower() == ".npy":
            values = _load_array(path)
        elif len(bands := (image := _load_image(path, _DEPTH_FORMATS)).getbands()) > 1:
            raise UserError(
                f"{path} has {len(bands)} channels ({image.mode}), expected {_DEPTH_FORMATS}. "
                "Save one channel of the raw depth, not a colorized preview."
            )
        else:
            values = np.asarray(image)
    if values.itemsize == 1:
        raise UserError(
            f"{path} has 8-bit pixels, expected {_DEPTH_FORMATS}. "
            "It may be a preview: extract the frame from its archive again."
        )
    return values


def read_depth(path: Path, meters_per_count: float) -> np.ndarray:
    """Return the depth map at `path` as [H, W] float32 in meters, scaled by `meters_per_count`."""
    return sanitize_depth(read_depth_values(path)) * np.float32(meters_per_count)


def _compute_channel_max(rgb: np.ndarray) -> np.ndarray:
    return np.maximum(np.maximum(rgb[..., 0], rgb[..., 1]), rgb[..., 2])


def _get_mask_values(image: Image.Image) -> np.ndarray:
    return _compute_channel_max(np.asarray(image.convert("RGB"))) if len(image.getbands()) > 1 else np.asarray(image)


def _find_foreground(image: Image.Image) -> np.ndarray:
    values = _get_mask_values(image)
    if image.mode == "P":  # Black can be at any palette index.
        brightness = _compute_channel_max(np.asarray(image.convert("RGB")))
        if not brightness.all() and brightness.any():
            values = brightness
    if image.has_transparency_data and not (is_opaque := np.asarray(image.convert("RGBA"))[..., 3] > 0).all():
        values = values * is_opaque if values[is_opaque].any() else is_opaque
    is_lossy = image.format == "JPEG" or (image.format == "WEBP" and values.max() > 127)
    is_soft = is_lossy or (image.mode == "F" and values.max() <= 1)
    return values > (values.max() / 2 if is_soft else 0)


def _load_mask_image(path: Path) -> Image.Image:
    return Image.fromarray(_load_array(path).astype(np.float32)) if path.suffix.lower() == ".npy" else _load_image(path)


def read_mask(path: Path, label: int | None = None) -> np.ndarray:
    """Return the mask at `path` as [H, W] bool.

    A pixel is True if it equals `label` or, without a `label`, if it is neither black nor transparent.
    """
    with translate_read_errors(path, "a mask", SyntaxError, MemoryError):
        image = _load_mask_image(path)
        return _find_foreground(image) if label is None else _get_mask_values(image) == label


def read_instance_masks(path: Path) -> list[np.ndarray]:
    """Return a mask for each value or color of the label image at `path`, in ascending order, or else its one mask."""
    with translate_read_errors(path, "a mask", SyntaxError, MemoryError):
        image = _load_mask_image(path)
        foreground, values = _find_foreground(image), np.asarray(image)
        if values.ndim == 3:
            values = np.asarray(image.convert("RGB")) @ np.array([1 << 16, 1 << 8, 1])
        values = np.where(foreground, values + np.int64(image.mode == "P"), 0)  # Palette index 0 can be a label.
    labels = [] if image.format == "JPEG" else find_instance_labels(values)
    if len(labels) > MAX_INSTANCE_COUNT:
        raise UserError(f"{path} has {len(labels):,} labels. The limit is {MAX_INSTANCE_COUNT:,}.")
    return [values == label for label in labels] or [foreground]
