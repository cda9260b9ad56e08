"""FusionNet's global dependency encoder (GDE): a Transformer over the pixels of a feature map."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posejax.layers.basic import Dense, Mode, apply_layer_norm
from posejax.ops.attention import apply_linear_attention, apply_softmax_attention
from posejax.ops.convolutions import convolve_pointwise
from posejax.ops.noise import apply_dropout

_XAVIER_INIT = nn.initializers.xavier_uniform()
_DROPOUT_RATE = 0.1


def build_sine_positions(grid_size: int, width: int) -> np.ndarray:
    """Return DETR's sinusoidal position encodings, [grid_size * grid_size, 1, width].

    The first half of the channels encodes the row, and the second half encodes the column.
    """
    k = np.arange(width // 2)
    angles = 2 * np.pi * np.arange(1, grid_size + 1)[:, None] / (grid_size + 1e-6) / 10000 ** (2 * (k // 2) / len(k))
    encodings = np.where(k % 2, np.cos(angles), np.sin(angles)).astype(np.float32)
    return np.hstack([encodings.repeat(grid_size, axis=0), np.tile(encodings, (grid_size, 1))])[:, None]


class FastFeedForward(nn.Module):
    """A binary tree whose leaves are small feed-forward networks (Belcak and Wattenhofer, 2023).

    Training weights the leaves by the node probabilities. Inference routes each token to the more probable child.
    """

    depth: int = 4
    leaf_width: int = 8

    @nn.compact
    def __call__(self, x: Array, mode: Mode) -> Array:
        leaf_count = 2**self.depth
        logits = Dense(leaf_count - 1, name="nodes")(x)
        right_probabilities = nn.sigmoid(logits) if mode.train else (logits > 0).astype(x.dtype)
        path_weights = jnp.ones_like(x[..., :1])
        for level in range(self.depth):
            level_probabilities = right_probabilities[..., 2**level - 1 : 2 ** (level + 1) - 1]
            child_weights = [path_weights * (1 - level_probabilities), path_weights * level_probabilities]
            path_weights = jnp.stack(child_weights, axis=-1).reshape(*x.shape[:-1], -1)
        hidden = nn.relu(Dense(leaf_count * self.leaf_width, name="hidden")(x))
        weighted_hidden = hidden * path_weights.repeat(self.leaf_width, axis=-1)
        # The kernel rows that multiply `path_weights` are the per-leaf biases.
        return Dense(x.shape[-1], use_bias=False, name="out")(jnp.concatenate([weighted_hidden, path_weights], axis=-1))


class EncoderLayer(nn.Module):
    """A post-norm Transformer encoder layer on [B, H, W, C], evaluated at every `stride`-th row and column."""

    head_count: int
    stride: int = 1
    use_linear_attention: bool = False
    use_fast_feed_forward: bool = False

    @nn.compact
    def __call__(self, x: Array, positions: Array, mode: Mode, dropout_keys: Array | None = None) -> Array:
        def apply_batch_dropout(y: Array, dropout_index: int) -> Array:
            if dropout_keys is None:
                return y
            stream = self.head_count + dropout_index
            return jax.vmap(lambda key, example: apply_dropout(key, example, _DROPOUT_RATE, stream))(dropout_keys, y)

        batch_size, width = len(x), x.shape[-1]
        kernels = self.param("self_attn.in_proj_weight", _XAVIER_INIT, (3 * width, width)).astype(x.dtype)
        biases = self.param("self_attn.in_proj_bias", nn.initializers.zeros, (3 * width,)).astype(x.dtype)
        position_encoded, query_slice = x + positions, np.s_[:, :: self.stride, :: self.stride]
        sources = position_encoded[query_slice], position_encoded, x
        multihead_shape = (batch_size, -1, self.head_count, width // self.head_count)
        q, k, v = (
            (convolve_pointwise(source, kernel.T) + bias).reshape(multihead_shape)
            for source, kernel, bias in zip(sources, jnp.split(kernels, 3), jnp.split(biases, 3))
        )
        if self.use_linear_attention:
            y = apply_linear_attention(q, k, v)
        else:
            y = apply_softmax_attention(q, k, v, dropout_keys, _DROPOUT_RATE)
        y = Dense(width, kernel_init=_XAVIER_INIT, name="self_attn.out_proj")(y.reshape(x[query_slice].shape))
        x = apply_layer_norm(x[query_slice] + apply_batch_dropout(y, 0), "norm1")
        if self.use_fast_feed_forward:
            y = FastFeedForward(name="tree")(x, mode)
        else:
            y = apply_batch_dropout(nn.relu(Dense(4 * width, kernel_init=_XAVIER_INIT, name="linear1")(x)), 1)
            y = Dense(width, kernel_init=_XAVIER_INIT, name="linear2")(y)
        return apply_layer_norm(x + apply_batch_dropout(y, 2), "norm2")


class GDE(nn.Module):
    """Encode a square feature map and return only its even rows and columns, since FusionNet uses no others."""

    layer_count: int = 3
    head_count: int = 8
    use_linear_attention: bool = False
    use_fast_feed_forward: bool = False

    @nn.compact
    def __call__(self, x: Array, positions: Array, mode: Mode, dropout_keys: Array | None = None) -> Array:
        for i in range(self.layer_count):
            layer_keys = None if dropout_keys is None else jax.vmap(jax.random.fold_in, (0, None))(dropout_keys, i)
            stride = 1 + (i == self.layer_count - 1)
            layer = EncoderLayer(
                self.head_count, stride, self.use_linear_attention, self.use_fast_feed_forward, name=f"layers.{i}"
            )
            x = layer(x, positions.reshape(x.shape[1:]).astype(x.dtype), mode, layer_keys)
        return x
