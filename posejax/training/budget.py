"""Conversion of `steps` or `minutes` to a step count for each stage, and the length of a block."""

import logging
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np
from ml_collections import ConfigDict

from posejax import distributed
from posejax.pipeline.protocols import TrainingStage
from posejax.training.batches import BatchSampler
from posejax.training.block import has_variable_loops
from posejax.training.block_timer import BLOCK_SECONDS
from posejax.training.trainer import Trainer

logger = logging.getLogger(__name__)

_RESERVED_FRACTION = 0.05  # of the time budget, for logging, checkpoints and timing error
_SHUTDOWN_SECONDS = 3.0
_TIMING_SCHEDULE_LENGTH = 100_000  # Timed steps take their learning rate from the start of a schedule this long.


def _normalize_fractions(stages: Sequence[TrainingStage]) -> dict[str, float]:
    total = sum(stage.budget_fraction for stage in stages)
    return {stage.name: stage.budget_fraction / total for stage in stages}


def split_steps(step_count: int, stages: Sequence[TrainingStage]) -> dict[str, int]:
    """Divide `step_count` among `stages` by their budget fractions."""
    fractions = _normalize_fractions(stages)
    boundaries = np.rint(step_count * np.cumsum([0, *fractions.values()]))
    return dict(zip(fractions, np.diff(boundaries).astype(int).tolist()))


def select_block_length(config: ConfigDict, operation_count: int) -> int:
    """Return the maximum steps per block: a power of two that `operation_count` per example fits in `BLOCK_SECONDS`."""
    is_cpu = has_variable_loops(jax.devices())
    # A forward and a backward pass take about six operations per multiply-accumulate.
    step_seconds = 6 * max(operation_count, 1) * config.batch_size / jax.device_count() / (2e11 if is_cpu else 2e13)
    return config.log.block_steps or 2 ** int(np.clip(np.log2(BLOCK_SECONDS / step_seconds), 0, 7 if is_cpu else 6))


def _measure_step_seconds(trainer: Trainer, stage_name: str, sampler: BatchSampler, duration_seconds: float) -> float:
    """Return the mean step time of `stage_name` over about `duration_seconds`, using a temporary state."""
    state, step = trainer.initialize_state(), 0
    min_count = 1 if has_variable_loops(jax.devices()) else sampler.block_length

    def time_steps(step_count: int) -> float:
        nonlocal state, step
        start_time, stop = time.monotonic(), step + (step_count := -(-step_count // min_count) * min_count)
        while step < stop:
            batches, count = sampler.prepare_block(step, stop - step)
            state, _ = trainer.run_block(stage_name, state, batches, (step, step, _TIMING_SCHEDULE_LENGTH), count)
            step += count
        return (time.monotonic() - start_time) / step_count

    time_steps(2)  # This includes the compilation.
    return time_steps(distributed.gather_values(int(np.clip(duration_seconds / time_steps(1), 2, 2000)))[0])


def plan_steps_for_deadline(
    trainer: Trainer, sampler: BatchSampler, deadline: float, estimate_other_seconds: Callable[[], float]
) -> dict[str, int]:
    """Return the step counts that end the run at `deadline`, a `time.monotonic()` value."""
    fractions = _normalize_fractions(trainer.model.stages)
    duration_seconds = float(np.clip(0.01 * (deadline - time.monotonic()), 1, 30))
    step_seconds = {name: _measure_step_seconds(trainer, name, sampler, duration_seconds) for name in fractions}
    reserved_seconds = estimate_other_seconds() + _SHUTDOWN_SECONDS
    training_seconds = (deadline - time.monotonic()) * (1 - _RESERVED_FRACTION) - reserved_seconds
    if training_seconds <= 0:
        logger.warning("Reading and compiling have used the whole time budget. Training for one step only.")
    return {name: max(1, int(training_seconds * fraction / step_seconds[name])) for name, fraction in fractions.items()}
