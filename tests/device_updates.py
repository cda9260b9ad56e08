"""`python -m tests.device_updates DATA MODE NORM_BATCH_SIZE` compares a float64 step on all devices and on one."""

import json
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from data_pipelines.layouts import open_dataset
from data_pipelines.records.stores import MemoryStore
from data_pipelines.records.training_data import RecordTrainingData
from posejax import methods
from posejax.config.overrides import resolve_config
from posejax.training.block import BlockBatches
from posejax.training.device_mapping import replicate_arrays, shard_local_rows
from posejax.training.step import StepInputs
from posejax.training.trainer import Trainer
from tests.batches import train_on_batch
from tests.commands import SMALL_CONFIG
from tests.precision import to_float64, use_float64

# The learning rate at step 0 is 1e-3.
OVERRIDES = SMALL_CONFIG | {"optimiser.learning_rate": 1e-3, "optimiser.scaling": "none", "optimiser.warmup": 0}


def compute_relative_error(actual, expected):
    actual_vector, expected_vector = (np.asarray(ravel_pytree(tree)[0]) for tree in jax.device_get((actual, expected)))
    assert expected_vector.dtype == np.float64
    return np.linalg.norm(actual_vector - expected_vector) / np.linalg.norm(expected_vector)


def compare_updates(data_directory, parallel, norm_batch_size):
    """Return the device count and the relative errors of a step in the mode `parallel`, "jit" or "pmap"."""
    config = resolve_config(OVERRIDES | {"parallel": parallel, "data.holdout": 0, "norm_batch_size": norm_batch_size})
    dataset = open_dataset(data_directory, "test")
    store = MemoryStore([dataset], config.data.patch_size, config.data.patch_margin)
    data = RecordTrainingData([dataset], store, config.data, config.seed, needs_depth=True)
    patches = to_float64(next(data.fetch_records([data.sample_records(np.arange(config.batch_size))])))
    model = methods.build_model(config.model.to_dict() | {"dtype": "float64"}, len(dataset.objects))
    (stage,) = model.stages
    with use_float64():
        trainer = Trainer(model, config, dataset.objects, data.backgrounds)
        state = to_float64(jax.device_get(trainer.initialize_state()))
        objects = to_float64(jax.device_get(trainer.objects))
        trainer.objects = jax.device_put(objects, trainer.replicated)
        indices = shard_local_rows(np.arange(config.batch_size).reshape(jax.device_count(), 1, -1))
        batches = BlockBatches(np.zeros(1, int), replicate_arrays(patches), record_indices=indices)
        actual, _ = trainer.run_block("pose", state, batches, (0, 0, 1), 1)

        single_device_step = jax.jit(partial(train_on_batch, stage, config))
        step_inputs = StepInputs(np.uint32(0), step=np.int32(0), stage_step=np.int32(0), stage_step_count=np.int32(1))
        expected, metrics = single_device_step(state, patches, objects, step_inputs, data.backgrounds)
        assert metrics["finite"]
        return {
            "device_count": len(jax.tree.leaves(actual)[0].devices()),
            # Adam's first moment after one step is proportional to the gradient.
            "gradient": compute_relative_error(actual.optimizer["pose"][1].mu, expected.optimizer["pose"][1].mu),
            "variables": compute_relative_error(actual.variables, expected.variables),
        }


if __name__ == "__main__":
    print(json.dumps(compare_updates(Path(sys.argv[1]), sys.argv[2], sys.argv[3])))
