"""Sequential reading of the calibrated RGB-D frames of a recording, from videos or image directories."""

from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from data_pipelines.io import images
from data_pipelines.io.sequences import FileMatcher, FrameCalibrator, list_images
from data_pipelines.io.videos import VideoFile, is_video
from posejax.inputs.calibrated_frames import CalibratedFrame
from posejax.types import UserError

ImageReader = tuple[Path, Callable[[], np.ndarray]]
"""An image's path, which is VIDEO/INDEX for a frame of a video, and the function that returns its values."""


def _iterate_images(source: VideoFile | list[Path], is_depth: bool) -> Generator[ImageReader, None, None]:
    if isinstance(source, VideoFile):
        with closing(source.decode_frames(is_depth)) as frames:
            yield from ((source.path / f"{index:06d}", image.view) for index, image in enumerate(frames))
    else:
        yield from ((path, partial(images.read_depth_values if is_depth else images.read_rgb, path)) for path in source)


class FrameStream:
    """Color and depth, each a video or images. Two sets of images are paired by name, and anything else by order."""

    def __init__(self, rgb: Path, depth: Path, camera: Path, depth_scale: float | None = None) -> None:
        self._calibrator = FrameCalibrator(camera, depth_scale)
        color_source = VideoFile(rgb) if is_video(rgb) else list_images(rgb)
        depth_source = VideoFile(depth) if is_video(depth) else list_images(depth, images.DEPTH_SUFFIXES)
        self.frame_rate = color_source.frame_rate if isinstance(color_source, VideoFile) else None
        self.frame_count, depth_count = (
            x.frame_count if isinstance(x, VideoFile) else len(x) for x in (color_source, depth_source)
        )
        if self.frame_count != depth_count:
            raise UserError(f"{rgb} has {self.frame_count} frames, but {depth} has {depth_count}. They must be equal.")
        if isinstance(color_source, list) and isinstance(depth_source, list):
            matcher = FileMatcher(depth, images.DEPTH_SUFFIXES, color_source)
            depth_source = [matcher.find_paths(path)[0] for path in color_source]
        self._sources, self._shape = (color_source, depth_source), tuple[int, ...]()

    def _read_frame(self, color: ImageReader, depth: ImageReader) -> CalibratedFrame:
        (image_path, read_rgb), (depth_path, read_depth) = color, depth
        if (rgb := read_rgb()).shape != (self._shape or rgb.shape):
            raise UserError(
                f"{image_path} has shape {rgb.shape[:2]}, expected {self._shape[:2]} as in the first frame."
            )
        self._shape = rgb.shape
        return self._calibrator.calibrate_frame(image_path, rgb, lambda: (depth_path, read_depth()))

    def iterate_frames(self) -> Generator[tuple[Path, Callable[[], CalibratedFrame]], None, None]:
        """Yield each frame's path, and a function that returns the frame or raises `UserError` for that frame alone.

        A video that cannot be decoded further raises here, because its later frames cannot be paired.
        """
        color_source, depth_source = self._sources
        with (
            closing(_iterate_images(color_source, False)) as colors,
            closing(_iterate_images(depth_source, True)) as depths,
        ):
            for color, depth in zip(colors, depths):
                yield color[0], partial(self._read_frame, color, depth)
