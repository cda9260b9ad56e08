"""One training step as a pure function."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from ml_collections import ConfigDict

from posejax.caching import cache_trace
from posejax.inputs.augment import Augmentation
from posejax.inputs.backgrounds import BackgroundBank
from posejax.layers.basic import Mode
from posejax.methods.base import Model
from posejax.pipeline.protocols import PipelineInputs, TrainingContext, TrainingStage, Variables
from posejax.training.flat_state import FlatLayout, FlatState
from posejax.training.optimizers import build_optimizer, compute_learning_rate
from posejax.types import AnyArray, Patch

_CHECKPOINT_ITEM_NAMES = ("variables", "optimiser")  # stored names of the fields of `TrainState`


class TrainState(NamedTuple):
    """Everything that training changes."""

    variables: Variables
    optimizer: dict[str, Any]  # by stage name

    @classmethod
    def from_checkpoint_items(cls, items: dict[str, Any]) -> "TrainState":
        return cls(*(items[name] for name in _CHECKPOINT_ITEM_NAMES))

    def to_checkpoint_items(self) -> dict[str, Any]:
        return dict(zip(_CHECKPOINT_ITEM_NAMES, self))


class StepInputs(NamedTuple):
    """The scalars that determine a step's random keys and learning rate. Steps count from 0."""

    seed: AnyArray
    step: AnyArray  # over all stages
    stage_step: AnyArray
    stage_step_count: AnyArray


def initialize_state(model: Model, config: ConfigDict, seed: AnyArray) -> TrainState:
    """Return the initial variables and optimizer state."""

    def initialize_variables(seed: AnyArray) -> Variables:
        return model.initialize_variables(jax.random.key(seed, impl="rbg"))  # It compiles faster than Threefry.

    variables = cache_trace(initialize_variables, ["initialization", model.stages])(seed)
    optimizer = build_optimizer(config.optimiser)
    return TrainState(variables, {name: optimizer.init(tree["params"]) for name, tree in variables.items()})


class _GradientResult(NamedTuple):
    gradients: Array
    losses: dict[str, Array]  # "loss", and its terms
    statistics: Array


def _accumulate_gradients(
    compute_gradients: Callable[..., _GradientResult], statistics: Array, batch: Any, microbatch_count: int
) -> _GradientResult:
    """Return the mean gradients and losses over microbatches. Batch norm sees each microbatch separately."""
    if microbatch_count == 1:
        return compute_gradients(statistics, batch)
    # A microbatch takes every n-th example, so that it is sharded as the batch is.
    microbatches = jax.tree.map(lambda x: x.reshape(-1, microbatch_count, *x.shape[1:]).swapaxes(0, 1), batch)
    compute_gradients = jax.jit(compute_gradients)

    def add_microbatch(totals: _GradientResult, microbatch: Any) -> tuple[_GradientResult, None]:
        result = compute_gradients(totals.statistics, microbatch)
        totals = jax.tree.map(lambda total, x: total + x / microbatch_count, totals, result)
        return totals._replace(statistics=result.statistics), None

    shapes = jax.eval_shape(compute_gradients, statistics, jax.tree.map(lambda x: x[0], microbatches))
    zeros: Any = optax.tree.zeros_like(shapes)
    return jax.lax.scan(add_microbatch, zeros._replace(statistics=statistics), microbatches)[0]


def augment_batch(
    patches: Patch, seed: AnyArray, step: AnyArray, batch_size: int, context: TrainingContext, axis_name: str | None
) -> tuple[Patch, Array]:
    """Return this device's `patches` with random surroundings, and a key for each from its index in the run."""
    first_index, local_size = step.astype(jnp.uint32) * batch_size, len(patches.rgb)
    if axis_name:
        first_index += jax.lax.axis_index(axis_name).astype(jnp.uint32) * local_size
    indices = first_index + jnp.arange(local_size, dtype=jnp.uint32)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), indices)
    if context.backgrounds is None:
        return patches, keys
    augment_surroundings = jax.vmap(context.augmentation.augment_surroundings, (0, 0, None))
    return augment_surroundings(keys, patches, context.backgrounds.textures), keys


def train_step(
    stage: TrainingStage,
    config: ConfigDict,
    layout: FlatLayout,
    state: FlatState,
    inputs: PipelineInputs,
    step_inputs: StepInputs,
    backgrounds: BackgroundBank | None = None,
    axis_name: str | None = None,
    is_enabled: AnyArray = True,
) -> tuple[FlatState, dict[str, Array]]:
    """Update `state`, which replaces the variables of `stage` in `inputs`, if `is_enabled` and all are finite."""
    microbatch_size, group_size = config.batch_size // config.accumulate, config.norm_batch_size
    is_grouped = 0 < group_size < microbatch_size and microbatch_size % group_size == 0
    context = TrainingContext(
        Mode(True, axis_name, group_size * is_grouped), Augmentation(**config.augment), backgrounds
    )
    patches, keys = augment_batch(inputs.patches, *step_inputs[:2], config.batch_size, context, axis_name)

    def compute_gradients(statistics: Array, batch: tuple[Patch, Array]) -> _GradientResult:
        def compute_loss(params: Array) -> tuple[Array, tuple[dict[str, Array], Array]]:
            collections = layout.restore_collections(params, statistics)
            variables = {**inputs.variables, stage.name: collections}
            loss = stage.compute_loss(PipelineInputs(variables, batch[0], inputs.objects), batch[1], context)
            return loss.total, (
                {"loss": loss.total, **loss.terms},
                layout.flatten_statistics(collections | loss.updates),
            )

        gradients, outputs = jax.grad(compute_loss, has_aux=True)(state.params)
        return _GradientResult(gradients, *outputs)

    result = _accumulate_gradients(compute_gradients, state.statistics, (patches, keys), config.accumulate)
    gradients, losses, statistics = context.mode.average_over_devices(result)
    gradient_norm = jnp.linalg.norm(gradients)
    if clip_norm := config.optimiser.clip_norm:
        gradients *= clip_norm / jnp.maximum(gradient_norm, clip_norm)
    updates, optimizer_state = layout.compute_update(gradients, state)
    learning_rate = compute_learning_rate(
        config.optimiser, config.batch_size, step_inputs.stage_step, step_inputs.stage_step_count
    )
    new_state = FlatState(state.params + learning_rate * updates, statistics, optimizer_state)
    is_finite = jnp.isfinite(losses["loss"] + gradient_norm + jnp.linalg.norm(statistics))
    metrics = losses | {"gradient_norm": gradient_norm, "learning_rate": learning_rate, "finite": is_finite}
    return jax.tree.map(partial(jnp.where, is_finite & is_enabled), new_state, state), metrics
