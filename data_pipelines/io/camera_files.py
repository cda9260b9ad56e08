"""Reader for camera calibration files, which validates each camera against its image."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from data_pipelines.io.calibration_documents import read_calibration_document
from data_pipelines.io.camera_fields import Camera, parse_camera
from posejax.inputs.calibration import check_intrinsics, format_resolution_mismatch, infer_resolution_scale
from posejax.types import UserError

_MAX_CENTER_OFFSET = 0.15  # of the principal point, as a fraction of the image size, if the file states no size


class CameraFile:
    """A file with a single camera, or BOP's `scene_camera.json` with one camera per image id."""

    def __init__(self, path: Path) -> None:
        self._path, content = path, read_calibration_document(path)
        is_per_image = isinstance(content, dict) and content and all(key.isdecimal() for key in content)
        self._entries = {int(key): entry for key, entry in content.items()} if is_per_image else {}
        # In T-LESS, every image is a different crop.
        self._varies = len({str(entry.get("camk")) for entry in self._entries.values() if isinstance(entry, dict)}) > 1
        with self._prefix_errors():
            self._camera = None if is_per_image else parse_camera(content)

    @contextmanager
    def _prefix_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise UserError(f"{self._path}: {error}") from error

    def get_camera(self, image_path: Path, image_shape: tuple[int, ...]) -> Camera:
        """Return the camera for `image_path`, after validating it against `image_shape`."""
        with self._prefix_errors():
            camera = self._camera or self._parse_entry(image_path)
            check_intrinsics(camera.intrinsics, image_shape)
            self._check_resolution(camera, image_path, image_shape)
        return camera

    def _parse_entry(self, image_path: Path) -> Camera:
        if not image_path.stem.isdecimal() or int(image_path.stem) not in self._entries:
            raise UserError(f"The cameras are listed by image id, and there is no entry for {image_path.name}.")
        return parse_camera(self._entries[int(image_path.stem)])

    def _check_resolution(self, camera: Camera, image_path: Path, image_shape: tuple[int, ...]) -> None:
        image_size = (image_shape[1], image_shape[0])
        if camera.image_sizes and image_size not in camera.image_sizes:
            raise UserError(
                "The camera is calibrated for images of {} x {}, but {} is {} x {}. Scale fx, fy, cx, cy, the width "
                "and the height to the image size.".format(*camera.image_sizes[0], image_path, *image_size)
            )
        if camera.is_crop:
            return
        is_off_center = np.any(abs(camera.intrinsics[:2, 2] / image_size - 0.5) > _MAX_CENTER_OFFSET)
        if (is_off_center and not camera.image_sizes) or (
            not self._varies and infer_resolution_scale(camera.intrinsics, image_shape)
        ):
            raise UserError(
                f"{format_resolution_mismatch(camera.intrinsics, image_shape)} "
                f'If {image_path} is a crop and they are correct, add "is_crop": true to the camera.'
            )
