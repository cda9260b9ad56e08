"""Detection in a whole image: descriptors propose regions, and the pipeline's verified poses select among them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy
from jax import Array
from PIL import Image

from posejax.caching import jit_cached
from posejax.geometry.cameras import compute_bounding_box, project_on_host
from posejax.layers.dinov2 import PATCH_SIZE
from posejax.methods.zero_shot.descriptors import DescriptorModel, compute_foreground_probabilities, encode_images
from posejax.pipeline.protocols import DetectionContext, Observation
from posejax.registration.confidence import MIN_PLAUSIBLE_CONFIDENCE
from posejax.registration.measurements import fit_plane
from posejax.types import CONFIDENCE_THRESHOLD, ObjectModel, Prediction, Region

_TILE_SHAPE = (18 * PATCH_SIZE, 24 * PATCH_SIZE)
# Per level: the tiles along the image's longer side, and the range of tokens per diameter of the objects it looks for.
_LEVELS = ((2, 5.5, np.inf), (4, 0, 28))
_CLUSTER_RADIUS, _SUPPRESSION_RADIUS = 0.4, 0.35  # in diameters
_MAX_FAILURE_COUNT = 4  # consecutive proposals without a confident pose, per object
_MIN_RELATIVE_SCORE = 0.1  # of a proposal, compared with that of the object's last detection
_MAX_INSTANCE_COUNT = 64  # per object


class _Tokens(NamedTuple):
    """The tokens of one pyramid level that have depth."""

    values: Any  # [N, C], of all tokens
    indices: np.ndarray  # [M], of those with depth
    pixels: np.ndarray  # [M, 2] integers
    points: np.ndarray  # [M, 3]
    weights: np.ndarray  # [M]: the area in square meters, reduced on the image's largest plane


@jit_cached()
def _compute_foreground(descriptors: dict[str, Array], index: Array, tokens: Array) -> Array:
    model = DescriptorModel(**jax.tree.map(lambda column: column[index], descriptors))
    return compute_foreground_probabilities(model.describe_tokens(tokens)[1])


def _encode_level(encoder_params: Any, observation: Observation, depth: np.ndarray, tile_count: int) -> _Tokens:
    """Encode the image in tiles of a fixed shape, so that no image size needs its own compilation."""
    image_shape = np.array(depth.shape)
    scale = tile_count * _TILE_SHAPE[1] / image_shape.max()
    row_count, column_count = np.maximum(np.rint(scale * image_shape / _TILE_SHAPE), 1).astype(int)
    canvas_shape = np.multiply(_TILE_SHAPE, (row_count, column_count))
    canvas = np.asarray(Image.fromarray(observation.rgb).resize(canvas_shape[::-1].tolist(), Image.Resampling.BICUBIC))
    tiles = canvas.reshape(row_count, _TILE_SHAPE[0], column_count, _TILE_SHAPE[1], 3) / np.float32(255)
    encoded = [
        encode_images(encoder_params, tiles[None, i, :, j]) for i, j in product(range(row_count), range(column_count))
    ]
    values = np.reshape(jax.device_get(encoded), (row_count, column_count, *encoded[0].shape[1:])).swapaxes(1, 2)
    steps = PATCH_SIZE * image_shape / canvas_shape
    rows, columns = ((np.indices(tuple(canvas_shape // PATCH_SIZE)).reshape(2, -1) + 0.5) * steps[:, None]).astype(int)
    depths = depth[rows, columns]
    points = (
        np.column_stack([columns, rows, np.ones(len(rows))]) @ np.linalg.inv(observation.intrinsics).T * depths[:, None]
    )
    indices = np.flatnonzero(depths)
    tolerance = 0.005 * np.median(depths[indices]) if len(indices) else 0.0
    plane = np.asarray(jax.jit(fit_plane)(points.T.astype(np.float32), depths > 0, np.float32(tolerance)))
    weights = np.where(np.abs(points @ plane[:3] + plane[3]) < tolerance, 0.1, 1)
    weights *= steps.prod() * np.square(depths / observation.intrinsics[0, 0])
    pixels = np.column_stack([columns, rows])
    return _Tokens(
        jax.device_put(values.reshape(len(rows), -1)), indices, pixels[indices], points[indices], weights[indices]
    )


class _ObjectSearch:
    """The proposals of one object: clusters of tokens that resemble it, in order of their area."""

    def __init__(self, model: ObjectModel, tokens: _Tokens, foreground: np.ndarray) -> None:
        self.model, self.tokens, self.regions = model, tokens, list[Region]()
        # A distant token spans more than the object, and must not outweigh the near ones.
        self._weights = foreground[tokens.indices] ** 2 * np.minimum(tokens.weights, (model.diameter / 6) ** 2)
        tree = scipy.spatial.KDTree(tokens.points)
        self._neighbors = tree.sparse_distance_matrix(tree, _CLUSTER_RADIUS * model.diameter, output_type="ndarray")
        self._is_untried, self._failure_count = np.ones(len(tokens.points), bool), 0
        self._center, self._score, self._min_score = np.zeros(3), 0.0, 0.0  # The first two are of the last proposal.
        self.fallback: tuple[float, Region | None] = (MIN_PLAUSIBLE_CONFIDENCE, None)  # the best unconfident region

    def propose_box(self, intrinsics: np.ndarray, is_claimed: np.ndarray) -> np.ndarray | None:
        """Return the box around the best remaining cluster, or None if the search is over."""
        if (
            self._failure_count >= _MAX_FAILURE_COUNT + len(self.regions) // 2
            or len(self.regions) >= _MAX_INSTANCE_COUNT
        ):
            return None
        points, diameter, neighbors = self.tokens.points, self.model.diameter, self._neighbors
        weights = self._weights * ~is_claimed[self.tokens.pixels[:, 1], self.tokens.pixels[:, 0]]
        kernel = 1 - np.square(neighbors["v"] / (_CLUSTER_RADIUS * diameter))
        scores = np.bincount(neighbors["i"], weights[neighbors["j"]] * kernel, len(points)) * (
            self._is_untried & (weights > 0)
        )
        self._score = scores.max(initial=0)
        if self._score <= self._min_score:
            return None
        distances = np.linalg.norm(points - points[scores.argmax()], axis=1)
        self._is_untried &= distances > _SUPPRESSION_RADIUS * diameter
        weights = weights * (distances < 0.6 * diameter)
        self._center = np.average(points, axis=0, weights=weights)
        x, y, z = intrinsics @ self._center
        size = 0.9 * diameter * intrinsics[0, 0] / z
        return np.array([x / z - size / 2, y / z - size / 2, size, size])

    def record_result(self, prediction: Prediction, intrinsics: np.ndarray, mask: np.ndarray | None) -> None:
        """Record the pose for the last proposal, with the `mask` of its pixels if it is a detection."""
        self._failure_count = self._failure_count + 1 if mask is None else 0
        if prediction.pose is None:
            return
        box = compute_bounding_box(project_on_host(intrinsics, prediction.pose, self.model.mesh.vertices))
        if mask is not None:
            self.regions.append(Region(self.model.id, box, read_mask=mask.view))
            self._min_score = _MIN_RELATIVE_SCORE * self._score
            # Fewer pixels remain nearby, so a proposal that has failed there may now succeed.
            self._is_untried |= np.linalg.norm(self.tokens.points - self._center, axis=1) < self.model.diameter
        elif prediction.score > self.fallback[0]:
            self.fallback = prediction.score, Region(self.model.id, box)


def _run_searches(
    context: DetectionContext, observation: Observation, searches: list[_ObjectSearch], is_claimed: np.ndarray
) -> np.ndarray:
    """Verify proposals until all `searches` are over, and return `is_claimed` with the pixels of their detections."""
    intrinsics = observation.intrinsics
    while proposals := {x: box for x in searches if (box := x.propose_box(intrinsics, is_claimed)) is not None}:
        regions = [Region(search.model.id, box, read_mask=(~is_claimed).view) for search, box in proposals.items()]
        results = zip(searches := list(proposals), context.estimate_poses(observation, regions))
        for search, prediction in sorted(results, key=lambda result: -result[1].score):
            mask = None
            if prediction.score >= CONFIDENCE_THRESHOLD:
                pixels = context.find_explained_pixels(observation, prediction)
                if 2 * np.count_nonzero(pixels & is_claimed) < np.count_nonzero(pixels):
                    mask, is_claimed = pixels & ~is_claimed, is_claimed | pixels
            search.record_result(prediction, intrinsics, mask)
    return is_claimed


@dataclass(frozen=True)
class DescriptorDetector:
    """The `Detector` of `zero_shot`. Each confident pose claims its pixels, which separates touching instances."""

    def detect_regions(
        self, context: DetectionContext, observation: Observation, object_ids: Sequence[int]
    ) -> list[Region]:
        assert observation.depth is not None
        depth = np.where(np.isfinite(observation.depth) & (observation.depth > 0), observation.depth, 0)
        if not depth.any():
            return []
        pixels_per_meter = observation.intrinsics[0, 0] / np.quantile(depth[depth > 0], 0.4)
        is_claimed, regions, fallbacks = np.zeros(depth.shape, bool), list[Region](), list[tuple[float, Any]]()
        missing_ids = list(object_ids)
        for tile_count, min_size, max_size in _LEVELS:  # An object that one level misses is looked for in the next.
            tokens_per_meter = pixels_per_meter * tile_count * _TILE_SHAPE[1] / PATCH_SIZE / max(depth.shape)
            models = map(context.objects.__getitem__, missing_ids)
            if not (selected := [x for x in models if min_size <= tokens_per_meter * x.diameter < max_size]):
                continue
            tokens, searches = _encode_level(context.variables["encoder"], observation, depth, tile_count), []
            for model in selected:
                index = sorted(context.objects).index(model.id)
                foreground = _compute_foreground(context.variables["descriptors"], index, tokens.values)
                searches.append(_ObjectSearch(model, tokens, np.asarray(foreground)))
            is_claimed = _run_searches(context, observation, searches, is_claimed)
            regions += [region for search in searches for region in search.regions]
            fallbacks += [search.fallback for search in searches if search.fallback[1]]
            missing_ids = [key for key in missing_ids if all(region.object_id != key for region in regions)]
        # The tighter box of an object's best unconfident region may succeed.
        best_fallbacks = {region.object_id: region for _, region in sorted(fallbacks, key=lambda pair: pair[0])}
        return regions + [best_fallbacks[key] for key in missing_ids if key in best_fallbacks]
