"""Segmenter training examples: a record's object composited up to twice onto a frame crop or a texture."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from posejax.geometry.platforms import materialize_array
from posejax.inputs.backgrounds import BackgroundBank, SegmentationFrames
from posejax.inputs.crops import gather_pixels, interpolate_colors, pack_colors
from posejax.inputs.textures import sample_textures
from posejax.layers.segmenter import BOX_SIZE_RANGE, STRIDE
from posejax.ops.noise import sample_uniform
from posejax.types import Patch

COMPOSITE_SIZE = 96
NO_OBJECT = -1  # sentinel object ID


class Composite(NamedTuple):
    """An image with labels for each cell of the segmenter's output grid."""

    color: Array  # [S, S, 3] in [0, 1]
    object_ids: Array  # [s, s]; NO_OBJECT for the background
    boxes: Array  # [s, s, 4]
    supervised_ids: Array  # [s, s]: the only object ID for which the label is valid, or NO_OBJECT if valid for all


def _create_sampling_grid(origin: Array, step: Array) -> tuple[Array, Array]:
    x, y = origin[:, None] + step * jnp.arange(COMPOSITE_SIZE)
    shape = COMPOSITE_SIZE, COMPOSITE_SIZE
    return jnp.broadcast_to(x, shape), jnp.broadcast_to(y[:, None], shape)


def _subsample_cells(image: Array) -> Array:
    return image[::STRIDE, ::STRIDE]


def _overlay_layer(foreground: Composite, mask: Array, background: Composite) -> Composite:
    cell_mask = _subsample_cells(mask)
    field_masks = mask[..., None], cell_mask, cell_mask[..., None], cell_mask
    return Composite(*map(jnp.where, field_masks, foreground, background))


def _sample_frame_crop(key: Array, frames: SegmentationFrames) -> Composite:
    """Return a random crop of one of `frames`, positioned on an instance with probability 0.5."""
    (frame_sample, instance_sample), (zoom_sample, mode_sample), position = sample_uniform(key, (3, 2), 1)
    frame_index, step = (frame_sample * len(frames.colors)).astype(int), 2 ** (1.1 * zoom_sample - 0.5)
    boxes, instance_ids = frames.boxes[frame_index], frames.object_ids[frame_index]
    image_size = frames.image_size[frame_index]
    box = boxes[(instance_sample * jnp.sum(instance_ids != NO_OBJECT)).astype(int)]
    targets_instance = mode_sample < 0.5
    step *= jnp.where(targets_instance, jnp.maximum(box[2:].max() / BOX_SIZE_RANGE[1], 1), 1)
    jittered_box_center = box[:2] + box[2:] / 2 + (position - 0.5) * step * COMPOSITE_SIZE * 0.8
    center = jnp.where(targets_instance, jittered_box_center, position * image_size)
    origin, frame_size = center - step * COMPOSITE_SIZE / 2, frames.colors.shape[1]

    def gather_frame_pixels(images: Array, x: Array, y: Array) -> Array:
        rows = jnp.where((y >= 0) & (y < frame_size), frame_index * frame_size + y, -1)
        return gather_pixels(images.reshape(-1, frame_size), x, rows)

    x, y = _create_sampling_grid(origin, step)
    cell_x, cell_y = jnp.round(_subsample_cells(x)), jnp.round(_subsample_cells(y))
    instance_map = gather_frame_pixels(frames.instance_map, cell_x, cell_y).astype(int)
    boxes = (boxes - jnp.pad(origin, (0, 2))) / step
    object_ids = jnp.where(instance_map > 0, instance_ids[instance_map - 1], NO_OBJECT)
    color = interpolate_colors(partial(gather_frame_pixels, frames.colors), x, y)
    supervised_ids = jnp.where(instance_map > 0, NO_OBJECT, frames.supervised_id[frame_index])
    return Composite(color, object_ids, boxes[instance_map - 1], supervised_ids)


def _sample_object_layer(
    key: Array, patch: Patch, stream: int, layer_probability: float, context_probability: float
) -> tuple[Composite, Array]:
    """Return `patch` at a random scale and position, and its compositing mask.

    The mask is enabled with `layer_probability`. It covers the object and, with `context_probability`, a disk of the
    surrounding pixels.
    """
    size_sample, layer_sample, context_sample, radius_sample, *position = sample_uniform(key, (6,), stream)
    min_size, max_size = 0.9 * BOX_SIZE_RANGE[0], 1.1 * BOX_SIZE_RANGE[1]
    step = patch.box[2:].max() / (min_size * (max_size / min_size) ** size_sample)
    center = patch.box[:2] + patch.box[2:] / 2
    origin = center - step * COMPOSITE_SIZE * (1.1 * jnp.array(position) - 0.05)
    x, y = _create_sampling_grid(origin, step)
    object_mask = gather_pixels(patch.mask, jnp.round(x), jnp.round(y))
    disk_mask = jnp.hypot(x - center[0], y - center[1]) < (0.3 + 0.2 * radius_sample) * (len(patch.mask) - 1)
    object_ids = jnp.where(_subsample_cells(object_mask), patch.object_id, NO_OBJECT)
    box = (patch.box - jnp.pad(origin, (0, 2))) / step
    # The context pixels may contain other objects, for which `patch` has no labels.
    supervised_ids = jnp.where(_subsample_cells(object_mask), NO_OBJECT, patch.object_id)
    color = interpolate_colors(partial(gather_pixels, materialize_array(pack_colors(patch.rgb))), x, y)
    mask = (object_mask | (disk_mask & (context_sample < context_probability))) & (layer_sample < layer_probability)
    return Composite(color, object_ids, box, supervised_ids), mask


def create_composite(key: Array, patch: Patch, backgrounds: BackgroundBank) -> Composite:
    """Composite the object of `patch` onto a random texture or frame crop from `backgrounds`."""
    x, y = _create_sampling_grid(jnp.zeros(2), jnp.asarray(1 / COMPOSITE_SIZE))
    empty_ids = jnp.full((COMPOSITE_SIZE // STRIDE,) * 2, NO_OBJECT)
    texture = sample_textures(
        backgrounds.textures, jax.random.fold_in(key, 1), x, y, jnp.zeros((COMPOSITE_SIZE, COMPOSITE_SIZE), int), 0.5
    )
    composite = Composite(jnp.moveaxis(texture, 0, -1), empty_ids, jnp.ones(4), empty_ids)
    first_layer_probability = 0.85
    if backgrounds.frames is not None:
        frame_crop = _sample_frame_crop(key, backgrounds.frames)
        composite = _overlay_layer(frame_crop, jnp.full(x.shape, sample_uniform(key, (), 4) < 0.8), composite)
        first_layer_probability = 0.5
    for stream, layer_probability, context_probability in ((2, first_layer_probability, 0.7), (3, 0.25, 0.0)):
        layer, mask = _sample_object_layer(key, patch, stream, layer_probability, context_probability)
        composite = _overlay_layer(layer, mask, composite)
    return composite
