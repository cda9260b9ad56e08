"""An object's descriptor model: the mean DINOv2 token of each keypoint, in a metric that ignores the viewpoint."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from posejax.caching import jit_cached
from posejax.layers.dinov2 import PATCH_SIZE, DINOv2
from posejax.types import AnyArray

_DESCRIPTOR_SIZE = 96
_SHRINKAGE = 0.5  # of the covariance, as a multiple of its mean eigenvalue
_MIN_COVERAGE = 0.4  # of a token by the object, for the token to count in the covariance
_FOREGROUND_SIMILARITY, _FOREGROUND_SCALE = 0.55, 0.07  # the center and scale of a sigmoid


class DescriptorModel(NamedTuple):
    """It depends on one object only, so onboarding more objects changes no earlier result."""

    mean: AnyArray  # [C] of all tokens of its templates
    projection: AnyArray  # [C, D]
    keypoint_descriptors: AnyArray  # [M, D], of unit length

    def describe_tokens(self, tokens: Array) -> tuple[Array, Array]:
        """Return the unit descriptors [..., D] of `tokens` [..., C], and each one's best similarity to a keypoint."""
        descriptors = (tokens - self.mean) @ self.projection
        descriptors *= jax.lax.rsqrt(jnp.sum(descriptors**2, axis=-1, keepdims=True) + 1e-12)
        return descriptors, (descriptors @ self.keypoint_descriptors.T).max(axis=-1)


def compute_foreground_probabilities(similarities: Array) -> Array:
    """Return the probability that a token shows the object, given its best similarity to a keypoint."""
    return jax.nn.sigmoid((similarities - _FOREGROUND_SIMILARITY) / _FOREGROUND_SCALE)


@jit_cached()
def encode_images(params: Any, images: Array) -> Array:
    """Return the tokens [B, H / 14, W / 14, C] of `images` [B, H, W, 3] in [0, 1]."""
    return jnp.asarray(DINOv2.from_params(params).apply({"params": params}, images))


def _build_interpolation_matrix(pixels: np.ndarray, weights: np.ndarray, grid_size: int) -> Any:
    """Return the weights [M, V * G * G] of every token for keypoints at `pixels` [V, M, 2] with `weights` [V, M]."""
    positions = np.clip((pixels + 0.5) / PATCH_SIZE - 0.5, 0, grid_size - 1.001)
    corners = positions.astype(int) + np.array([(0, 0), (0, 1), (1, 0), (1, 1)])[:, None, None]
    values = weights * np.prod(1 - np.abs(positions - corners), axis=-1)
    _, view_indices, keypoint_indices = np.indices(values.shape)
    token_indices = (view_indices * grid_size + corners[..., 1]) * grid_size + corners[..., 0]
    shape = weights.shape[1], len(weights) * grid_size**2
    return scipy.sparse.csr_array((values.ravel(), (keypoint_indices.ravel(), token_indices.ravel())), shape)


def fit_descriptor_model(
    tokens: np.ndarray, masks: np.ndarray, pixels: np.ndarray, weights: np.ndarray
) -> DescriptorModel:
    """Fit the model to the `tokens` [V, G, G, C] of V templates, given the other fields of `Template`.

    This is linear discriminant analysis with a class per keypoint. It whitens the variation of a keypoint's tokens
    between views, lights and backgrounds, and keeps the directions in which the keypoints differ most.
    """
    view_count, grid_size, _, width = tokens.shape
    interpolation, tokens = _build_interpolation_matrix(pixels, weights, grid_size), tokens.reshape(-1, width)
    coverages = masks.reshape(view_count, grid_size, PATCH_SIZE, grid_size, PATCH_SIZE).mean(axis=(2, 4)).ravel()
    mean, token_weights = tokens.mean(axis=0), interpolation.sum(axis=0)
    means = interpolation @ (tokens - mean) / (interpolation.sum(axis=1)[:, None] + 1e-6)
    # An object as thin as a wire covers no token.
    is_foreground = (coverages >= min(_MIN_COVERAGE, coverages.max() / 2)) & (token_weights > 0.01)
    residuals = (tokens - mean)[is_foreground] - (interpolation.T @ means)[is_foreground] / token_weights[
        is_foreground, None
    ]
    eigenvalues, eigenvectors = np.linalg.eigh(residuals.T @ residuals / max(len(residuals), 1))
    whitening = eigenvectors / np.sqrt(eigenvalues + _SHRINKAGE * eigenvalues.mean() + 1e-9)
    whitened_means = means @ whitening
    projection = whitening @ np.linalg.eigh(whitened_means.T @ whitened_means)[1][:, -_DESCRIPTOR_SIZE:]
    descriptors = means @ projection
    descriptors /= np.linalg.norm(descriptors, axis=1, keepdims=True) + 1e-9
    return DescriptorModel(*(x.astype(np.float32) for x in (mean, projection, descriptors)))
