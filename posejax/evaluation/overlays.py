"""Rendering of pose outlines and axes on images."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from posejax.geometry.cameras import compute_bounding_box, compute_mask_box, compute_window_intrinsics, project_on_host
from posejax.geometry.depth_rendering import render_depth
from posejax.geometry.meshes import compute_bounds
from posejax.inputs.calibrated_frames import CalibratedFrame
from posejax.inputs.frames import resize_image
from posejax.types import CONFIDENCE_THRESHOLD, ObjectModel, Objects, Pose, Prediction

OVERLAY_SIZE = 256
_CANVAS_SIZE = 960  # max(width, height) of a full-image overlay, in pixels
ESTIMATE_COLOR, GROUND_TRUTH_COLOR = (255, 0, 200), (0, 255, 120)
_LOW_CONFIDENCE_COLOR = (160, 160, 160)
_AXIS_COLORS = ("#ff3030", "#30e030", "#4080ff")


def _render_outline_mask(
    model: ObjectModel, pose: Pose, intrinsics: np.ndarray, line_width: int, image_size: int = OVERLAY_SIZE
) -> np.ndarray:
    if len(model.mesh.faces):
        silhouette = render_depth(model.mesh, pose, intrinsics, (image_size, image_size)) > 0
        left, top, width, height = compute_mask_box(silhouette).astype(int)
        window = silhouette[max(top - 1, 0) : top + height + 2, max(left - 1, 0) : left + width + 2]
        interior = window
        for _ in range(line_width):
            padded = np.pad(interior, 1, constant_values=True)
            interior = interior & padded[2:, 1:-1] & padded[:-2, 1:-1] & padded[1:-1, 2:] & padded[1:-1, :-2]
        window &= ~interior
        return silhouette
    x, y = project_on_host(intrinsics, pose, model.mesh.vertices).T
    return np.histogram2d(y, x, image_size, [(-0.5, image_size - 0.5)] * 2)[0] > 0


def _draw_axes(image: Image.Image, model: ObjectModel, pose: Pose, intrinsics: np.ndarray) -> None:
    axis_points = compute_bounds(model.mesh).mean(axis=0) + 0.4 * model.diameter * np.eye(4, 3, -1)
    max_coordinate = 4 * max(image.size)
    origin, *endpoints = np.clip(project_on_host(intrinsics, pose, axis_points), -max_coordinate, max_coordinate)
    for endpoint, color in zip(endpoints, _AXIS_COLORS):
        ImageDraw.Draw(image).line([*origin, *endpoint], color, width=2)


class Canvas:
    """A full image, resized to a fixed size so that all resolutions reuse one compilation."""

    def __init__(self, rgb: np.ndarray) -> None:
        self.image, self.pixel_stride = resize_image(rgb, _CANVAS_SIZE), max(rgb.shape[:2]) / _CANVAS_SIZE

    def scale_intrinsics(self, intrinsics: np.ndarray) -> np.ndarray:
        """Convert `intrinsics` from the original image to the resized image."""
        return compute_window_intrinsics(intrinsics, (self.pixel_stride - 1) / 2, self.pixel_stride)

    def draw_outline(self, model: ObjectModel, pose: Pose, intrinsics: np.ndarray, color: tuple[int, int, int]) -> None:
        """Draw the outline of `model` at `pose` in `color`."""
        mask = _render_outline_mask(model, pose, self.scale_intrinsics(intrinsics), 2, _CANVAS_SIZE)
        self.image.paste(color, (0, 0), Image.fromarray(mask))


def draw_frame_overlay(frame: CalibratedFrame, objects: Objects, predictions: Sequence[Prediction]) -> Image.Image:
    """Return the undistorted image of `frame` with the outlines, axes, names and scores of `predictions`.

    An outline is gray if its score is below `CONFIDENCE_THRESHOLD`.
    """
    canvas, intrinsics = Canvas(frame.rgb), frame.intrinsics
    for prediction in predictions:
        if prediction.pose is not None and prediction.box is not None:
            model = objects[prediction.object_id]
            color = ESTIMATE_COLOR if prediction.score >= CONFIDENCE_THRESHOLD else _LOW_CONFIDENCE_COLOR
            canvas.draw_outline(model, prediction.pose, intrinsics, color)
            _draw_axes(canvas.image, model, prediction.pose, canvas.scale_intrinsics(intrinsics))
            box = frame.undistortion.undistort_box(prediction.box) if frame.undistortion else prediction.box
            label_position = tuple(np.maximum(box[:2] / canvas.pixel_stride - [0, 16], 0))
            label = f"{model.name} {prediction.score:.2f}"
            ImageDraw.Draw(canvas.image).text(label_position, label, stroke_width=2, stroke_fill="black")
    return canvas.image


def draw_instance_overlay(
    rgb: np.ndarray, intrinsics: np.ndarray, model: ObjectModel, estimate: Pose | None, ground_truth: Pose
) -> Image.Image:
    """Return a crop of `rgb` with `ground_truth` outlined in green, and `estimate` in magenta with its axes."""
    box = compute_bounding_box(project_on_host(intrinsics, ground_truth, model.mesh.vertices))
    pixel_stride = np.clip(1.7 * box[2:].max(), 32, max(rgb.shape)) / OVERLAY_SIZE
    crop_origin = box[:2] + box[2:] / 2 - pixel_stride * (OVERLAY_SIZE - 1) / 2
    left, top = crop_origin + (1 - pixel_stride) / 2  # Pillow's origin is the pixel corner, not the pixel center.
    crop_bounds = (left, top, left + pixel_stride * OVERLAY_SIZE, top + pixel_stride * OVERLAY_SIZE)
    pixels = np.array(
        Image.fromarray(rgb).transform(
            (OVERLAY_SIZE, OVERLAY_SIZE), Image.Transform.EXTENT, crop_bounds, Image.Resampling.BICUBIC
        )
    )
    crop_intrinsics = compute_window_intrinsics(intrinsics, crop_origin, pixel_stride)
    pixels[_render_outline_mask(model, ground_truth, crop_intrinsics, 3)] = GROUND_TRUTH_COLOR
    if estimate is None:
        return Image.fromarray(pixels)
    pixels[_render_outline_mask(model, estimate, crop_intrinsics, 2)] = ESTIMATE_COLOR
    image = Image.fromarray(pixels)
    _draw_axes(image, model, estimate, crop_intrinsics)
    return image
