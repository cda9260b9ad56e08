"""The examples of a run's early steps, after the sampling and the augmentation that training applies."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from posejax.inputs.augment import Augmentation
from posejax.inputs.backgrounds import BackgroundBank
from posejax.layers.basic import Mode
from posejax.methods.base import InputImages, Model, SupportsPreview
from posejax.pipeline.objects import ObjectArrays, pack_objects
from posejax.pipeline.protocols import PipelineInputs, TrainingContext
from posejax.training.batches import BatchSampler
from posejax.training.block import HAS_DEVICE_AXIS, BlockBatches, assemble_batch
from posejax.training.data import TrainingData
from posejax.training.device_mapping import get_axis_name, map_devices, replicate_arrays
from posejax.training.step import augment_batch
from posejax.types import AnyArray


class PreviewExamples(NamedTuple):
    """The same N examples for each stage."""

    ids: AnyArray  # [N, 3]: the object, scene and image. The last two are -1 for a render.
    images: dict[str, InputImages]  # [N], by stage name


def create_preview_function(model: Model, config: ConfigDict, devices: Sequence[Any]) -> Any:
    """Compile the examples of one step. A stage without `SupportsPreview` shows the patches with their masks."""
    axis_name = get_axis_name(devices)

    def create_examples(
        step: Array, batches: BlockBatches, objects: ObjectArrays, backgrounds: BackgroundBank
    ) -> PreviewExamples:
        context = TrainingContext(Mode(True), Augmentation(**config.augment), backgrounds)
        patches = assemble_batch(batches, 0, axis_name)
        patches, keys = augment_batch(patches, np.uint32(config.seed), step, config.batch_size, context, axis_name)
        images = {
            stage.name: stage.create_input_images(PipelineInputs({}, patches, objects), keys, context)
            if isinstance(stage, SupportsPreview)
            else InputImages(patches.rgb / 255, jnp.ones_like(patches.rgb, float), patches.mask)
            for stage in model.stages
        }
        return PreviewExamples(jnp.stack([patches.object_id, patches.scene_id, patches.image_id], axis=1), images)

    return map_devices(create_examples, devices, (False, HAS_DEVICE_AXIS, False, False), True, donate=False)


def compute_preview_examples(model: Model, config: ConfigDict, data: TrainingData, count: int) -> PreviewExamples:
    """Return `count` examples of early steps."""
    function, sampler = create_preview_function(model, config, jax.devices()), BatchSampler(data, config, 1)
    constants = replicate_arrays((pack_objects(data.objects), data.backgrounds))
    steps = [
        jax.device_get(function(np.int32(step), sampler.prepare_block(step, 1)[0], *constants))
        for step in np.arange(-(-count // config.batch_size)) * config.renders.reuse  # Others repeat renders.
    ]
    ids, images = jax.tree.map(lambda *arrays: np.concatenate(np.concatenate(arrays))[:count], *steps)
    return PreviewExamples(ids, {stage.name: images[stage.name] for stage in model.stages})
