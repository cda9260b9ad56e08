"""From the cues of a pose to its rank, its confidence and its covariance. No weight depends on the object."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from posejax.geometry.numerics import matmul, solve_positive_definite
from posejax.geometry.transforms import build_cross_matrix
from posejax.registration.refinement import Refinement
from posejax.registration.surfaces import SurfaceModel
from posejax.registration.verification import Cues

# The size ratios that are no sign of a wrong calibration. Occlusion and smoothed depth edges lower the estimate.
SIZE_RATIO_RANGE = (0.93, 1.033)
_SIZE_RATIO_SCALE, _MIN_SIZE_FACTOR = 0.004, 0.05
MIN_PLAUSIBLE_CONFIDENCE = 5e-4  # A good fit at a wrong size stays above it, and most absent objects below.

_RANK_WEIGHTS = {
    "inliers": 5.0,
    "precision": 7.0,
    "free_space": -20.0,
    "near_occlusion": -2.0,
    "plane_contact": -2.0,
    "fine_texture": 3.5,
    "coarse_texture": 3.0,
    "chroma_pattern": 5.0,
    "chroma_difference": -1.5,
    "color_edges": 12.0,
    "continuation": -1.0,
    "coverage": 5.0,
    "affinity": 3.5,
    "inlier_affinity": 2.0,
    "outside_box": -2.0,
    "box_gap": -11.0,
    "box_excess": -3.0,
}
# The logit of a correct pose. It omits the cues that depend on the box, which any wrong pose can be given.
_CONFIDENCE_BIAS = -9.0
_CONFIDENCE_WEIGHTS = {
    "precision": 6.5,
    "free_space": -14.0,
    "near_occlusion": -2.0,
    "plane_contact": -3.0,
    "has_colors": 1.0,
    "fine_texture": 0.5,
    "texture_shortfall": -1.0,
    "chroma_pattern": 2.5,
    "chroma_difference": -5.5,
    "color_edges": 4.0,
    "foreground": 2.0,
    "inlier_affinity": 1.5,
}
_FULL_INLIER_FRACTION = 0.5
_DECISIVE_RANK_MARGIN = 1.5
_FIT_VARIANCE_FACTOR = 4.0
_TRANSLATION_SIGMA, _ROTATION_SIGMA = 0.002, 0.015  # of the calibration: per meter of distance, and in radians


def _sum_cues(cues: Cues, weights: Mapping[str, float]) -> Array:
    return sum((weight * cues[name] for name, weight in weights.items()), jnp.zeros(()))


def compute_rank(cues: Cues) -> Array:
    """Return a score that orders the poses of one region."""
    return _sum_cues(cues, _RANK_WEIGHTS)


def compute_confidence(cues: Cues, size_ratio: Array, rank_margin: Array | float = jnp.inf) -> Array:
    """Return the probability that no surface point is 0.2 diameters from its true position.

    `rank_margin` is the pose's lead over the best one that differs from it.
    """
    size_margin = jnp.nan_to_num(jnp.minimum(size_ratio - SIZE_RATIO_RANGE[0], SIZE_RATIO_RANGE[1] - size_ratio))
    logit = _CONFIDENCE_BIAS + _sum_cues(cues, _CONFIDENCE_WEIGHTS)
    # The other cues are averages over the inliers, so they are weak evidence if there are few.
    logit += 2 * jnp.log(jnp.clip(cues["inliers"] / _FULL_INLIER_FRACTION, 1e-6, 1))
    # The rivals of a colorless part are mostly its undeclared symmetries, which must not hide it.
    logit -= cues["has_colors"] * jnp.clip(_DECISIVE_RANK_MARGIN - rank_margin, 0, _DECISIVE_RANK_MARGIN)
    return jax.nn.sigmoid(logit) * jnp.maximum(jax.nn.sigmoid(size_margin / _SIZE_RATIO_SCALE), _MIN_SIZE_FACTOR)


def compute_covariance(surface: SurfaceModel, refinement: Refinement) -> Array:
    """Return the covariance [6, 6] of the translation of the object's origin and of the rotation vector.

    It is the fit's own, plus that of a calibration error which is common to all pixels.
    """
    units = jnp.repeat(jnp.stack([surface.diameter, 1]), 3)
    covariance = _FIT_VARIANCE_FACTOR * solve_positive_definite(refinement.information + 10 * jnp.eye(6), jnp.eye(6))
    sigmas = jnp.repeat(jnp.stack([_TRANSLATION_SIGMA * refinement.pose.translation[2], _ROTATION_SIGMA]), 3)
    covariance = covariance * units * units[:, None] + jnp.diag(sigmas**2)
    jacobian = jnp.eye(6).at[:3, 3:].set(build_cross_matrix(matmul(refinement.pose.rotation, surface.center)))
    return matmul(matmul(jacobian, covariance), jacobian.T)
