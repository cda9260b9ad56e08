"""One stage's state as a few vectors, so that a step's update takes a few kernels instead of several per array."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from posejax.pipeline.protocols import Collections
from posejax.training.optimizers import build_optimizer, is_decayed, is_elementwise


class FlatState(NamedTuple):
    """The part of a `TrainState` that one stage changes."""

    params: Array
    statistics: Array  # the collections other than "params"
    optimizer: Any  # An elementwise optimizer's moments are vectors too.


def _get_statistics(collections: Collections) -> Collections:
    return {name: collection for name, collection in collections.items() if name != "params"}


def _move_kernel_axis(params: Any, source: int, destination: int) -> Any:
    return jax.tree.map(lambda x: jnp.moveaxis(x, source, destination) if x.ndim == 4 else x, params)


class FlatLayout:
    """Conversions between `FlatState` and trees that are shaped as `collections`."""

    def __init__(self, collections: Collections, optimizer_config: Any, outputs_first: bool = False) -> None:
        """`outputs_first` stores convolution kernels in cuDNN's axis order, which saves two transposes per step."""
        self._optimizer_config, params = optimizer_config, collections["params"]
        self._output_axis = 0 if outputs_first else 3
        self._unravel_stored_params = ravel_pytree(_move_kernel_axis(params, 3, self._output_axis))[1]
        self._decay_mask = self._ravel_params(jax.tree.map(lambda x: jnp.full(x.shape, is_decayed(x)), params))
        self._unravel_statistics = ravel_pytree(_get_statistics(collections))[1]

    def _ravel_params(self, params: Any) -> Array:
        return ravel_pytree(_move_kernel_axis(params, 3, self._output_axis))[0]

    def _unravel_params(self, vector: Array) -> Any:
        return _move_kernel_axis(self._unravel_stored_params(vector), self._output_axis, 3)

    def _map_moments(self, function: Any, optimizer_state: Any) -> Any:
        if not is_elementwise(self._optimizer_config):
            return optimizer_state
        optimizer = build_optimizer(self._optimizer_config)
        return optax.tree.map_params(optimizer, function, optimizer_state, is_leaf=lambda _: True)

    def flatten_statistics(self, collections: Collections) -> Array:
        return ravel_pytree(_get_statistics(collections))[0]

    def flatten_state(self, collections: Collections, optimizer_state: Any) -> FlatState:
        moments = self._map_moments(self._ravel_params, optimizer_state)
        return FlatState(self._ravel_params(collections["params"]), self.flatten_statistics(collections), moments)

    def restore_collections(self, params: Array, statistics: Array) -> Collections:
        return {**self._unravel_statistics(statistics), "params": self._unravel_params(params)}

    def restore_optimizer_state(self, moments: Any) -> Any:
        return self._map_moments(self._unravel_params, moments)

    def compute_update(self, gradients: Array, state: FlatState) -> tuple[Array, Any]:
        """Return the change of the parameters per unit learning rate, and the next optimizer state."""
        if is_elementwise(self._optimizer_config):
            optimizer = build_optimizer(self._optimizer_config, decays_all=True)
            return optimizer.update(gradients, state.optimizer, self._decay_mask * state.params)
        gradients, params = map(self._unravel_params, (gradients, state.params))
        updates, optimizer_state = build_optimizer(self._optimizer_config).update(gradients, state.optimizer, params)
        return self._ravel_params(updates), optimizer_state
