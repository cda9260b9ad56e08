"""FusionNetV2's edge boosting block (EBB)."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from posejax.geometry.numerics import compute_safe_sqrt
from posejax.geometry.platforms import materialize_array
from posejax.layers.basic import Conv, Dense, Mode, Norm, apply_dense_norm


def compute_sobel_gradients(image: Array, padding: str) -> tuple[Array, Array]:
    """Return the x and y gradients of `image` [B, H, W, ...] (the paper's Eq. 2), positive where values increase."""
    padded = jnp.pad(image, [(0, 0), (1, 1), (1, 1), *[(0, 0)] * (image.ndim - 3)], mode=padding)
    dx, dy = padded[:, :, 2:] - padded[:, :, :-2], padded[:, 2:] - padded[:, :-2]
    return dx[:, :-2] + 2 * dx[:, 1:-1] + dx[:, 2:], dy[:, :, :-2] + 2 * dy[:, :, 1:-1] + dy[:, :, 2:]


class LightEBB(nn.Module):
    """The EBB of the paper's Eq. 3: F * sigmoid(Convs(sigmoid(Mx), sigmoid(My))).

    Mx and My are the gradients of the channel mean, with edge padding so that the border adds no false gradient.
    Three Conv-BN-ReLU layers follow the merge layer. The second is 3x3, and the third has one output channel.
    """

    width: int = 8

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        edges = nn.sigmoid(jnp.stack(compute_sobel_gradients(x.mean(axis=-1), "edge"), axis=-1))
        edges = Dense(self.width, use_bias=False, name="merge")(edges)
        edges = nn.relu(apply_dense_norm(edges, self.width, mode, "first"))
        edges = Conv(self.width, groups=self.width, name="second")(edges)
        edges = nn.relu(Norm(name="second_norm")(edges, mode))
        return x * nn.sigmoid(nn.relu(apply_dense_norm(edges, 1, mode, "third")))


class ImageEBB(nn.Module):
    """The EBB of Eq. 3, with gradients computed from `image` and one gate per channel of `x`.

    A feature cell receives the gradients of all its pixels, so the gate can depend on an edge's position in the cell.
    """

    width: int = 16

    @nn.compact
    def __call__(self, x: Array, image: Array, mode: Mode) -> Array:
        batch_size, grid_size, _, channel_count = x.shape
        cell_size = image.shape[1] // grid_size

        def group_by_cell(gradient: Array) -> Array:
            cells = gradient.reshape(batch_size, grid_size, cell_size, grid_size, -1).swapaxes(2, 3)
            return materialize_array(cells).reshape(batch_size, grid_size, grid_size, -1)

        gradients = compute_sobel_gradients(image, "edge")
        edges = jnp.concatenate([group_by_cell(gradient) for gradient in gradients], axis=-1)
        edges = nn.relu(apply_dense_norm(nn.sigmoid(edges), self.width, mode, "first"))
        return 2 * x * nn.sigmoid(apply_dense_norm(edges, channel_count, mode, "second"))


def apply_released_ebb(x: Array, width: int, stage: int, mode: Mode) -> Array:
    """Apply the EBB of the authors' released code to `x`, as submodules of the calling module.

    Its convolutions take the edge-weighted features as input, not the gradient maps.
    """
    gradients = compute_sobel_gradients(x.sum(axis=-1), "constant")
    gx, gy = (Norm(name=f"sobel_{axis}{stage}.1")(-g[..., None], mode) for axis, g in zip("xy", gradients))
    y, prefix = x * nn.sigmoid(compute_safe_sqrt(gx**2 + gy**2)), f"eam{stage}"
    y = nn.relu(Norm(name=f"{prefix}.reduce1.bn")(Dense(x.shape[-1], name=f"{prefix}.reduce1.conv")(y), mode))
    for block_name in (f"{prefix}.block.0.block", f"{prefix}.block.1.block"):
        y = nn.relu(Norm(name=f"{block_name}.1")(Conv(width, name=f"{block_name}.0")(y), mode))
    return x * nn.sigmoid(Dense(1, name=f"{prefix}.block.2")(y))
