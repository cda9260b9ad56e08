"""Reading of a sequence of calibrated RGB-D frames from image, depth, mask and camera files."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np

from data_pipelines.io import images
from data_pipelines.io.camera_files import CameraFile
from data_pipelines.io.depth_units import resolve_depth_unit
from posejax.inputs.calibrated_frames import CalibratedFrame, create_calibrated_frame
from posejax.inputs.depth_maps import resample_depth, sanitize_depth
from posejax.types import UserError

# These are listed so that each fails with a message that names the supported formats.
_UNSUPPORTED_SUFFIXES = (".exr", ".hdr", ".heic", ".heif", ".avif", ".jp2", ".jxl", ".tga")


def _get_numbers(stem: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", stem)))


class FileMatcher:
    """Finds the depth or mask files of each image in `path`, which is one file for all images or a directory."""

    def __init__(self, path: Path, suffixes: Collection[str], image_paths: Sequence[Path]) -> None:
        self._path, self._is_directory = path, path.is_dir()
        image_stems = {image_path.stem for image_path in image_paths}
        self._image_counts = Counter(map(_get_numbers, image_stems))
        self._paths_by_key: dict[str | tuple[int, ...], list[Path]] = defaultdict(list)
        self._instance_paths: dict[str, list[Path]] = defaultdict(list)
        for file_path in images.list_files(path, (*suffixes, *_UNSUPPORTED_SUFFIXES)):
            self._paths_by_key[file_path.stem].append(file_path)
            if file_path.stem not in image_stems:
                self._paths_by_key[_get_numbers(file_path.stem)].append(file_path)
                if match := re.fullmatch("(.+)_[0-9]+", file_path.stem):
                    self._instance_paths[match[1]].append(file_path)

    def find_paths(self, image_path: Path, per_instance: bool = False) -> list[Path]:
        """Return the file with the stem of `image_path`, or else with the same numbers in its name.

        With `per_instance`, BOP's STEM_INDEX files match too.
        """
        if not self._is_directory:
            return [self._path]
        stem, numbers = image_path.stem, _get_numbers(image_path.stem)
        paths = self._paths_by_key.get(stem)
        if not paths and per_instance and stem in self._instance_paths:
            return self._instance_paths[stem]
        if not paths and numbers and self._image_counts[numbers] == 1:
            paths = self._paths_by_key.get(numbers)
        if not paths:
            raise UserError(f"{self._path / stem}.png does not exist, and no other file matches {image_path.name}.")
        paths = [path for path in paths if path.suffix.lower() not in _UNSUPPORTED_SUFFIXES] or paths
        if len(paths) > 1:
            raise UserError(f"{paths[0]} and {paths[1].name} both match {image_path.name}. Move one of them.")
        return paths


def list_images(path: Path, suffixes: Collection[str] = images.IMAGE_SUFFIXES) -> list[Path]:
    """Return the file `path`, or one file for each stem in the directory `path`, in numeric order."""
    if not path.is_dir():
        return [path]
    paths = images.index_files_by_stem(path, suffixes)
    if not paths:
        raise UserError(f"{path} has no image. Expected one of the suffixes {', '.join(suffixes)}.")
    return [x for x in images.list_files(path, (*suffixes, *_UNSUPPORTED_SUFFIXES)) if paths.setdefault(x.stem, x) == x]


class FrameCalibrator:
    """Applies a camera file and the depth's unit to decoded images."""

    def __init__(self, camera: Path, depth_scale: float | None) -> None:
        if depth_scale is not None and not 0 < depth_scale < math.inf:
            raise UserError(f"depth_scale must be positive and finite, got {depth_scale}.")
        self._camera_file, self._depth_scale = CameraFile(camera), depth_scale

    def calibrate_frame(
        self, image_path: Path, rgb: np.ndarray, read_depth: Callable[[], tuple[Path, np.ndarray]] | None
    ) -> CalibratedFrame:
        """Return the undistorted frame of `rgb`. `read_depth` returns the depth's path and its stored values."""
        camera, depth = self._camera_file.get_camera(image_path, rgb.shape), None
        if read_depth:
            depth_path, values = read_depth()
            unit = resolve_depth_unit(depth_path, values, self._depth_scale, camera.depth_scale)
            depth = resample_depth(depth_path, sanitize_depth(values) * np.float32(unit), rgb.shape)
        return create_calibrated_frame(rgb, camera.intrinsics, depth, camera.distortion)


class FrameSequence:
    """The frames of an image file, or of a directory of images in numeric order. Reading is thread-safe."""

    def __init__(
        self,
        rgb: Path,
        camera: Path,
        depth: Path | None = None,
        depth_scale: float | None = None,
        masks: Sequence[Path] = (),
    ) -> None:
        """`depth` and each of `masks` is a file or a directory. `depth_scale` is in millimeters per count."""
        if depth and rgb.is_dir() and not depth.is_dir():
            raise UserError("--rgb is a directory, so --depth must be one too.")
        self.image_paths, self._calibrator = list_images(rgb), FrameCalibrator(camera, depth_scale)
        self._depth_matcher = FileMatcher(depth, images.DEPTH_SUFFIXES, self.image_paths) if depth else None
        self._mask_matchers = [FileMatcher(path, images.MASK_SUFFIXES, self.image_paths) for path in masks]

    def read_frame(self, image_path: Path, with_depth: bool = True) -> CalibratedFrame:
        """Return the undistorted frame of `image_path`, with depth in meters if the sequence has any."""

        def read_depth() -> tuple[Path, np.ndarray]:
            assert self._depth_matcher is not None
            (depth_path,) = self._depth_matcher.find_paths(image_path)
            return depth_path, images.read_depth_values(depth_path)

        rgb, has_depth = images.read_rgb(image_path), with_depth and self._depth_matcher
        return self._calibrator.calibrate_frame(image_path, rgb, read_depth if has_depth else None)

    def read_masks(self, image_path: Path, shape: tuple[int, ...], split_labels: bool = True) -> list[list[np.ndarray]]:
        """Return the instance masks of `image_path` from each of `masks`, in the sensor's image of `shape`."""

        def read_file(path: Path) -> list[np.ndarray]:
            masks = images.read_instance_masks(path) if split_labels else [images.read_mask(path)]
            if masks[0].shape != shape:
                raise UserError(f"{path}: the mask has shape {masks[0].shape}, expected {shape} as in the color image.")
            return masks

        return [
            [mask for path in matcher.find_paths(image_path, per_instance=True) for mask in read_file(path)]
            for matcher in self._mask_matchers
        ]
