"""Proposal distributions over poses: a Student t for the translation and an angular Gaussian for the rotation."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from posejax.geometry.numerics import compute_cholesky, matmul, normalize_vectors, solve_positive_definite
from posejax.ops.noise import sample_normal
from posejax.pnp.cost import build_tangent_basis

_LOG_NORMALIZER = math.lgamma(3) - math.lgamma(1.5) - 1.5 * math.log(3 * math.pi) - math.log(2 * math.pi**2)


def _factorize_matrix(matrix: Array) -> Array:
    """Return the Cholesky factor of `matrix`, or the identity if the factorization fails."""
    factor = compute_cholesky(matrix)
    return jnp.where(jnp.isfinite(factor).all(), factor, jnp.eye(len(matrix)))


def _factorize_regularized_scatter(scatter: Array) -> Array:
    scale = jnp.prod(jnp.sqrt(jnp.diag(compute_cholesky(scatter))))  # the fourth root of the determinant
    return _factorize_matrix(scatter + 1e-3 * scale * jnp.eye(4))


def _compute_squared_mahalanobis(factor: Array, offsets: Array) -> Array:
    """Return |factor^-1 x|^2 for every column x of `offsets` [n, S], by forward substitution."""
    whitened_rows: list[Array] = []
    for i, row in enumerate(offsets):
        whitened_rows.append((row - sum(factor[i, j] * x for j, x in enumerate(whitened_rows))) / factor[i, i])
    return sum((x * x for x in whitened_rows[1:]), whitened_rows[0] ** 2)


def draw_noise(key: Array, *shape: int) -> Array:
    """Draw noise [*shape, 7] for `Proposal.transform_noise`.

    The last axis contains a 3-D standard Student t with 3 degrees of freedom, then a 4-D standard normal.
    """
    chi = jnp.sqrt(jnp.square(sample_normal(key, (3, *shape), 0)).mean(axis=0))
    return sample_normal(key, (*shape, 7), 1) / jnp.where(jnp.arange(7) < 3, chi[..., None], 1)


class Proposal(NamedTuple):
    """The proposal distribution of one sampling round. Translation and rotation are independent."""

    center: Array  # [3]
    translation_factor: Array  # [3, 3], lower triangular
    rotation_factor: Array  # [4, 4], lower triangular

    @classmethod
    def build_from_solution(cls, pose: Array, covariance: Array) -> "Proposal":
        """Return the proposal centered on the solver's `pose`, given the `covariance` of its step."""
        # `scatter` is (T C^-1 T^T + I)^-1. In float32, the direct formula loses the component along the quaternion.
        basis, rotation_covariance = build_tangent_basis(pose[3:]), covariance[3:, 3:]
        tangent_scatter = solve_positive_definite(rotation_covariance + jnp.eye(3), rotation_covariance)
        scatter = pose[3:, None] * pose[3:] + matmul(matmul(basis, tangent_scatter), basis.T)
        return cls(
            pose[:3],
            _factorize_matrix(covariance[:3, :3]),
            _factorize_regularized_scatter(scatter / jnp.trace(scatter)),
        )

    @classmethod
    def fit_samples(cls, poses: Array, weights: Array) -> "Proposal":
        """Fit a proposal to `poses` [S, 7] with `weights` [S] that sum to 1."""
        translations, quaternions = poses.T[:3], poses.T[3:]
        center = jnp.sum(translations * weights, axis=1)
        offsets, scatter = translations - center[:, None], jnp.eye(4)
        for _ in range(3):  # Tyler's estimator
            squared_distances = _compute_squared_mahalanobis(compute_cholesky(scatter), quaternions)
            tyler_weights = weights / jnp.maximum(squared_distances, 1e-5)
            scatter = matmul(quaternions * (tyler_weights / tyler_weights.sum()), quaternions.T) + 1e-5 * jnp.eye(4)
        translation_factor = _factorize_matrix(matmul(offsets * weights, offsets.T))
        return cls(center, translation_factor, _factorize_regularized_scatter(scatter))

    def transform_noise(self, noise: Array) -> Array:
        """Transform `noise` [S, 7] from `draw_noise` into pose samples [S, 7]."""
        translations = self.center + matmul(noise[:, :3], self.translation_factor.T)
        return jnp.hstack([translations, normalize_vectors(matmul(noise[:, 3:], self.rotation_factor.T))])

    def compute_log_density(self, poses: Array) -> Array:
        """Return the log density at `poses` [S, 7]. The quaternions q and -q count as distinct rotations."""
        translation_term = _compute_squared_mahalanobis(self.translation_factor, poses.T[:3] - self.center[:, None])
        rotation_term = _compute_squared_mahalanobis(self.rotation_factor, poses.T[3:])
        log_determinant = (
            jnp.log(jnp.diag(self.translation_factor)).sum() + jnp.log(jnp.diag(self.rotation_factor)).sum()
        )
        return _LOG_NORMALIZER - log_determinant - 3 * jnp.log1p(translation_term / 3) - 2 * jnp.log(rotation_term)
