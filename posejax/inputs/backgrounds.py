"""Background images that remain in device memory during training."""

from typing import NamedTuple

from posejax.types import AnyArray


class SegmentationFrames(NamedTuple):
    """Full frames with their instance labels, at the segmenter's scale. A batch has an additional leading axis."""

    colors: AnyArray  # [H, W], packed by `pack_colors`
    instance_map: AnyArray  # [H, W] uint8: 0 for the background, otherwise 1 + the instance index
    boxes: AnyArray  # [M, 4]
    object_ids: AnyArray  # [M]
    image_size: AnyArray  # [2]: width and height without padding
    supervised_id: AnyArray  # the only object that is labeled wherever it appears, or -1 if all are


class BackgroundBank(NamedTuple):
    """Backgrounds for augmentation and for the segmenter's composites."""

    textures: AnyArray  # see `generate_textures`
    frames: SegmentationFrames | None = None
