"""Soft correspondences between measured points and an object's keypoints."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posejax.geometry.numerics import matmul, sum_unrolled
from posejax.geometry.platforms import materialize_array
from posejax.inputs.crops import View
from posejax.registration.measurements import Measurements
from posejax.registration.surfaces import KEYPOINT_COUNT, SurfaceModel
from posejax.registration.vectors import project_columns, rotate_columns

_PLANE_WEIGHT = 0.1  # of a point on the background plane, relative to another with the same foreground probability
_OUTLIER_PROBABILITY = 0.3


class Evidence(NamedTuple):
    """What a coarse estimator predicts about the cells of a crop.

    The dot product of a cell's descriptor and a keypoint's is the logit of their correspondence.
    """

    view: View  # of the cells
    foreground: Array  # [H, W] probabilities
    descriptors: Array  # [H, W, D]
    keypoint_descriptors: Array  # [M, D]
    pose_weight: Array | float = 0.0  # of the estimator's own pose, in an average with a refined pose near it


def create_coordinate_evidence(
    view: View, foreground: Array, coordinates: Array, sigmas: Array, surface: SurfaceModel
) -> Evidence:
    """Return the evidence of predicted object `coordinates` [H, W, 3] with standard deviations `sigmas` [H, W].

    Lengths are in meters, from the center of `surface`. The logits are those of a Gaussian, up to a constant per cell.
    """
    keypoints, precisions = surface.points[:KEYPOINT_COUNT], sigmas[..., None] ** -2
    keypoint_descriptors = jnp.concatenate([keypoints, -sum_unrolled(keypoints**2)[:, None] / 2], axis=1)
    return Evidence(view, foreground, jnp.concatenate([coordinates * precisions, precisions], -1), keypoint_descriptors)


def create_uniform_evidence() -> Evidence:
    """Return the evidence of an estimator that predicts nothing about single pixels."""
    return Evidence(
        View(jnp.eye(3), jnp.eye(3)), jnp.ones((1, 1)), jnp.zeros((1, 1, 1)), jnp.zeros((KEYPOINT_COUNT, 1))
    )


class Matches(NamedTuple):
    """Measured points, sampled in proportion to their foreground probability. Any prefix is such a sample too."""

    points: Array  # [3, N]
    normals: Array  # [3, N]
    affinities: Array  # [N, M]: the log of a correspondence's probability relative to a uniform one
    foreground: Array  # [N] probabilities
    is_valid: Array  # whether there is any point


def _interpolate_cells(evidence: Evidence, values: Array, points: Array) -> Array:
    """Return `values` [H, W, D] at the projections of camera-frame `points` [3, N], as [N, D]."""
    pixels = project_columns(evidence.view.intrinsics, rotate_columns(evidence.view.rotation, points))
    column_weights, row_weights = (
        jnp.maximum(1 - jnp.abs(jnp.clip(coordinates, 0, size - 1)[:, None] - jnp.arange(size)), 0)
        for coordinates, size in zip(materialize_array(pixels), values.shape[1::-1])
    )
    rows = matmul(row_weights, values.reshape(len(values), -1)).reshape(-1, *values.shape[1:])
    return matmul(column_weights[:, None], rows)[:, 0]


def match_points(measurements: Measurements, evidence: Evidence, count: int) -> Matches:
    """Sample `count` of the measured points, and compare their descriptors with the keypoints'."""
    foreground = _interpolate_cells(evidence, evidence.foreground[..., None], measurements.points)[:, 0]
    is_on_plane = jnp.abs(measurements.compute_plane_distances(measurements.points)) < 0.7 * measurements.tolerance
    weights = (foreground + 1e-3) * jnp.where(is_on_plane, _PLANE_WEIGHT, 1) * measurements.is_valid
    cumulative_weights = jnp.cumsum(weights)
    quantiles = np.float32((np.arange(count) * (np.sqrt(5) - 1) / 2 + 0.3) % 1)
    indices = jnp.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1], method="scan_unrolled")
    points, normals = (materialize_array(x[:, indices]) for x in (measurements.points, measurements.normals))
    logits = matmul(_interpolate_cells(evidence, evidence.descriptors, points), evidence.keypoint_descriptors.T)
    ratios = jax.nn.softmax(logits) * logits.shape[1]
    affinities = jnp.log(_OUTLIER_PROBABILITY + (1 - _OUTLIER_PROBABILITY) * ratios)
    return Matches(points, normals, materialize_array(affinities), foreground[indices], measurements.is_valid.any())
