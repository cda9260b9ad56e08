"""`python -m tests.record_feeds` prints the image ids of steps 2 to 10 under three memory limits."""

import json
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

from data_pipelines.demo_objects import create_demo_objects
from posejax.config.overrides import resolve_config
from posejax.inputs.patches import create_blank_patch
from posejax.training import records, renders
from posejax.training.batches import BatchSampler
from tests.batches import read_batches

RECORD_COUNT, BLANK = 37, create_blank_patch(4)


def create_batch(image_ids):
    batch = jax.tree.map(lambda x: np.broadcast_to(x, (len(image_ids), *x.shape)), BLANK)
    return batch._replace(image_id=image_ids.astype(jnp.int32))


def main():
    jax.config.update("jax_enable_compilation_cache", False)
    renders.render_records = lambda seed, indices, *_: create_batch(indices + 100)
    data = SimpleNamespace(
        record_count=RECORD_COUNT,
        objects={2: create_demo_objects()[2]},
        viewpoints=(),
        backgrounds=SimpleNamespace(textures=()),
        sample_records=lambda positions: positions % RECORD_COUNT,
        fetch_records=lambda index_batches: map(create_batch, index_batches),
    )
    config = resolve_config({"batch_size": 16, "renders.share": 0.35, "renders.reuse": 1, "data.patch_size": 4})
    required_bytes, results = 4 * RECORD_COUNT * sum(field.nbytes for field in BLANK), []
    for limit in (required_bytes, required_bytes // 2, 1):
        records.get_device_memory_limit = limit.__int__
        sampler = BatchSampler(data, config, block_length=4)
        fields = sampler.prepare_block(1, 1)[0]._asdict()
        (field,) = (name for name, value in fields.items() if name.endswith("_records") and value)
        results.append([field, [batch.image_id.tolist() for batch in read_batches(sampler, 2, 9)]])
    print(json.dumps(results))


if __name__ == "__main__":
    main()
