"""Agreement scores between an instance's labels and its mask and measured depth, computed without JIT compilation."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from data_pipelines.records.extraction import MIN_PIXEL_COUNT
from posejax.geometry.cameras import project_with_depths
from posejax.geometry.meshes import sample_surface_points
from posejax.inputs.frames import check_shape, read_images
from posejax.types import Frame, Instance, Mesh, ObjectModel, Pose

_SURFACE_POINT_COUNT, _GRID_SIZE, _MAX_MASK_PIXEL_COUNT = 4000, 24, 400


class Labels(NamedTuple):
    """An instance's pose, intrinsics and depth multiplier, either as loaded or with a correction applied."""

    pose: Pose  # `pose.rotation` may include a scale factor for the mesh.
    intrinsics: np.ndarray
    depth_factor: float = 1.0


class LabeledSample(NamedTuple):
    """An instance's `labels` and images. `depth` and `mask` are None if missing, empty or derived from the labels."""

    frame: Frame
    model: ObjectModel
    labels: Labels
    rgb: np.ndarray
    depth: np.ndarray | None
    mask: np.ndarray | None
    mask_pixels: np.ndarray | None  # [N, 2]: (x, y) of evenly subsampled mask pixels, or None if `mask` is None


def load_sample(frame: Frame, instance: Instance, model: ObjectModel, with_depth: bool) -> LabeledSample:
    """Read the RGB image of `frame`, the mask of `instance` and, if `with_depth` is set, the depth map."""
    rgb, depth = read_images(frame, with_depth and frame.read_depth is not None)
    mask = mask_pixels = None
    if instance.read_mask and not instance.mask_is_derived:
        mask = check_shape(frame, "mask", instance.read_mask(), rgb)
        mask_indices = np.flatnonzero(mask)
        stride = len(mask_indices) // _MAX_MASK_PIXEL_COUNT + 1
        mask_pixels = np.column_stack(np.divmod(mask_indices[::stride], mask.shape[1])[::-1])
        mask, mask_pixels = (mask, mask_pixels) if len(mask_indices) >= MIN_PIXEL_COUNT else (None, None)
    depth = depth if depth is not None and np.any(depth > 0) else None
    return LabeledSample(frame, model, Labels(instance.pose, frame.intrinsics), rgb, depth, mask, mask_pixels)


@lru_cache(maxsize=64)
def _get_surface_points(mesh: Mesh) -> np.ndarray:
    return sample_surface_points(mesh, _SURFACE_POINT_COUNT)


class _GridProjection(NamedTuple):
    """A posed mesh projected onto a coarse grid over its 2D bounding box, with the nearest point of every cell."""

    pixels: tuple[np.ndarray, np.ndarray]  # rows and columns of the nearest points that are inside the image
    depths: np.ndarray
    mask_coverage: float  # fraction of the mask that lies in occupied cells


def _project_to_grid(sample: LabeledSample, labels: Labels) -> _GridProjection | None:
    """Project the mesh of `sample` with `labels`. Return None if any point has z <= 0 or none is inside the image."""
    pixels, z = project_with_depths(labels.intrinsics, labels.pose, _get_surface_points(sample.model.mesh))
    if z.min() <= 0:
        return None
    box_origin, box_size = pixels.min(axis=0) - 0.5, np.ptp(pixels, axis=0) + 1

    def compute_cell_indices(coordinates: np.ndarray) -> np.ndarray:
        cells = np.floor((coordinates - box_origin) / box_size * _GRID_SIZE)
        return np.clip(cells, -1, _GRID_SIZE).astype(int) @ [1, _GRID_SIZE + 2]

    depth_order = np.argsort(z)
    occupied_cells, first_indices = np.unique(compute_cell_indices(pixels)[depth_order], return_index=True)
    nearest_indices = depth_order[first_indices]
    columns, rows = np.rint(pixels[nearest_indices]).T
    in_image = (columns >= 0) & (rows >= 0) & (columns < sample.rgb.shape[1]) & (rows < sample.rgb.shape[0])
    mask_coverage = (
        1.0 if sample.mask_pixels is None else np.isin(compute_cell_indices(sample.mask_pixels), occupied_cells).mean()
    )
    visible_pixels = rows[in_image].astype(int), columns[in_image].astype(int)
    return _GridProjection(visible_pixels, z[nearest_indices][in_image], mask_coverage) if in_image.any() else None


def compute_agreement(sample: LabeledSample, labels: Labels) -> float:
    """Return the agreement in [0, 1] of `labels` with the mask and depth of `sample`.

    The result is NaN if there is neither a mask nor a valid depth at the projected mesh. Occlusion lowers the
    agreement equally for all candidate `labels`.
    """
    projection = _project_to_grid(sample, labels)
    if projection is None:
        return 0.0
    scores = []
    if sample.mask is not None:
        # A correct mask can be smaller than the silhouette, but not larger.
        scores.append(projection.mask_coverage**2 * sample.mask[projection.pixels].mean())
    if sample.depth is not None and np.any(valid := (measured_depths := sample.depth[projection.pixels]) > 0):
        tolerance = 0.05 * sample.model.diameter * np.linalg.norm(labels.pose.rotation[0]) + 0.005 * projection.depths
        scores.append(np.mean((abs(labels.depth_factor * measured_depths - projection.depths) < tolerance)[valid]))
    return float(np.mean(scores)) if scores else np.nan


def compute_depth_ratio(sample: LabeledSample) -> float:
    """Return the median ratio of measured to labeled depth in `sample`, or NaN if no pixel has both."""
    projection = _project_to_grid(sample, sample.labels)
    if projection is None or sample.depth is None:
        return np.nan
    ratios = sample.depth[projection.pixels] / projection.depths
    return float(np.median(ratios[ratios > 0])) if np.any(ratios > 0) else np.nan
