"""Reading, validation and resizing of frame images."""

import os
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from posejax.inputs.depth_maps import resample_depth
from posejax.terminal import show_progress
from posejax.types import Frame, UserError


def check_shape(source: Frame | Path | str, image_name: str, image: np.ndarray, rgb: np.ndarray) -> np.ndarray:
    """Return `image`, a depth map or mask. Raise `UserError` if its shape differs from that of `rgb`."""
    if image.shape != rgb.shape[:2]:
        raise UserError(
            f"{source}: the {image_name} has shape {image.shape}, expected {rgb.shape[:2]} as in the color image. "
            "It must be registered to the color image at the same resolution."
        )
    return image


def read_images(frame: Frame, with_depth: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the color image of `frame`, and its depth map if `with_depth` is true."""
    if frame.read_rgb is None:
        raise UserError(f"{frame} has labels but no color image. Only `posejax score` runs without images.")
    rgb = frame.read_rgb()
    if not with_depth:
        return rgb, None
    if frame.read_depth is None:
        raise UserError(f"{frame} has no depth image, which this model requires. Train hybrid_rgb for RGB-only data.")
    return rgb, resample_depth(frame, frame.read_depth(), rgb.shape)


def read_in_parallel[F, T](
    read_frame: Callable[[F], T], frames: Sequence[F], progress_label: str
) -> Generator[T, None, None]:
    """Yield `read_frame(frame)` for `frames` in order, with a progress bar and a bounded prefetch queue."""
    worker_count = min(16, os.cpu_count() or 1)
    with (
        ThreadPoolExecutor(worker_count) as pool,
        show_progress(progress_label, len(frames), transient=True) as update_progress,
    ):
        futures: deque[Future[T]] = deque()
        try:
            for i in range(len(frames)):
                pending_frames = frames[i + len(futures) : i + 4 * worker_count]
                futures.extend(pool.submit(read_frame, frame) for frame in pending_frames)
                yield futures.popleft().result()
                update_progress(i + 1, "")
        finally:  # After an error or an interruption, wait only for the frames that have started.
            pool.shutdown(wait=False, cancel_futures=True)


def resize_image(rgb: np.ndarray, max_size: int) -> Image.Image:
    """Resize `rgb` so that its longer dimension is `max_size` pixels."""
    size = [max(round(length * max_size / max(rgb.shape[:2])), 1) for length in rgb.shape[1::-1]]
    return Image.fromarray(rgb).resize((size[0], size[1]), Image.Resampling.BILINEAR, reducing_gap=1.0)
