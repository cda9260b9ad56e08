"""Reading the batches that the training steps see, and training on one batch."""

import jax
import numpy as np

from posejax.training.block import HAS_DEVICE_AXIS, BlockBatches, assemble_batch, run_steps
from posejax.training.device_mapping import get_axis_name, map_devices


def read_batches(sampler, first_step, step_count):
    """Return the global batch of each of `step_count` steps of `sampler`, on the host."""

    def assemble_local_batch(_, offset, batches):
        return assemble_batch(batches, offset, get_axis_name(jax.devices()))

    function, results = map_devices(assemble_local_batch, jax.devices(), (False, False, HAS_DEVICE_AXIS), True), []
    while len(results) < step_count:
        batches, count = sampler.prepare_block(first_step + len(results), step_count - len(results))
        results += [jax.device_get(function((), offset, batches)) for offset in range(count)]
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), results)


def train_on_batch(stage, config, state, patches, objects, step_inputs, backgrounds=None):
    """Return the state and the metrics after one step on one device."""
    batches = BlockBatches(np.zeros(1, int), patches, record_indices=jax.numpy.arange(len(patches.rgb))[None])
    state, metrics = run_steps(stage, config, state, batches, step_inputs, 1, objects, backgrounds)
    return state, {name: values[0] for name, values in metrics.items()}
