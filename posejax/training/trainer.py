"""A model's initial state and compiled blocks. The batch is sharded, and everything else is replicated."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from posejax import distributed
from posejax.inputs.backgrounds import BackgroundBank
from posejax.methods.base import Model
from posejax.pipeline.objects import pack_objects
from posejax.pipeline.protocols import Variables
from posejax.runs.backbone_weights import load_backbone_variables
from posejax.runs.warm_start import WarmStart
from posejax.training.block import BlockBatches, create_block_function
from posejax.training.device_mapping import replicate_arrays
from posejax.training.step import StepInputs, TrainState, initialize_state
from posejax.types import Objects, UserError

_UNOPTIMIZED = {"xla_backend_optimization_level": 0}


class Trainer:
    """A model's compiled blocks, one per stage, on all devices."""

    def __init__(
        self, model: Model, config: ConfigDict, objects: Objects, backgrounds: BackgroundBank | None = None
    ) -> None:
        if config.batch_size % (divisor := jax.device_count() * config.accumulate):
            raise UserError(
                f"batch_size must be a multiple of {divisor} ({jax.device_count()} devices times accumulate="
                f"{config.accumulate}), got {config.batch_size}."
            )
        if config.parallel == "pmap" and jax.process_count() > 1:
            raise UserError("parallel=pmap supports one host. For several, use parallel=jit.")
        self.model, (self.replicated, _) = model, distributed.get_batch_shardings()
        self.objects, self._backgrounds = replicate_arrays((pack_objects(objects), backgrounds))
        self._seed, self._backbone_weights = np.uint32(config.seed), config.backbone_weights
        self._initialize = jax.jit(
            partial(initialize_state, model, config), out_shardings=self.replicated, compiler_options=_UNOPTIMIZED
        )
        self._compilations: dict[str, Future[Any]] = {}
        self._functions = {stage.name: create_block_function(stage, config, jax.devices()) for stage in model.stages}
        self._backbone_variables: Variables = {}
        self.warm_start: WarmStart | None = None

    def initialize_state(self) -> TrainState:
        """Return the state before the first step, with the variables of `warm_start` or any pretrained backbone."""
        state = self._initialize(self._seed)
        if not (self.warm_start or self._backbone_weights):
            return state
        pretrained = replicate_arrays(
            self.warm_start.transfer_variables(state.variables) if self.warm_start else self.load_backbone()
        )
        return state._replace(variables=unflatten_dict(flatten_dict(state.variables) | flatten_dict(pretrained)))

    def load_backbone(self) -> Variables:
        """Return the variables in `backbone_weights`, if any. They are read once."""
        if self._backbone_weights and not self._backbone_variables:
            self._backbone_variables = load_backbone_variables(
                self._backbone_weights, self.get_state_shapes().variables
            )
        return self._backbone_variables

    def get_state_shapes(self) -> TrainState:
        """Return the state's shapes and dtypes, without computing it."""
        return self._initialize.eval_shape(self._seed)

    def compile_in_background(self, batches: BlockBatches) -> None:
        """Start compiling every stage's block for inputs with the shapes of `batches`."""
        executor, arguments = ThreadPoolExecutor(1), self._create_arguments(batches, 0, 0, 1, 1)
        for name, function in self._functions.items():
            self._compilations[name] = executor.submit(function.lower(self.get_state_shapes(), *arguments).compile)
        executor.shutdown(wait=False)

    def _create_arguments(self, batches: BlockBatches, *counters: int) -> tuple[Any, ...]:
        *first_counters, step_count = map(np.int32, counters)
        return batches, StepInputs(self._seed, *first_counters), step_count, self.objects, self._backgrounds

    def run_block(
        self, stage_name: str, state: TrainState, batches: BlockBatches, counters: tuple[int, int, int], step_count: int
    ) -> tuple[TrainState, dict[str, np.ndarray]]:
        """Run `step_count` steps, donating `state`, and return each metric per step on the host.

        `counters` are those of the first step's `StepInputs`.
        """
        # Wait for all compilations, so that no block is timed while another compiles.
        functions = self._functions | {name: future.result() for name, future in self._compilations.items()}
        state, metrics = functions[stage_name](state, *self._create_arguments(batches, *counters, step_count))
        return state, {name: values[:step_count] for name, values in jax.device_get(metrics).items()}
