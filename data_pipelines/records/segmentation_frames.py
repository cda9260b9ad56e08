"""Reading of full frames with instance labels for segmenter training."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from PIL import Image

from data_pipelines.silhouettes import compute_amodal_box
from posejax.inputs.backgrounds import SegmentationFrames
from posejax.inputs.compositing import NO_OBJECT
from posejax.inputs.crops import pack_colors
from posejax.inputs.frames import check_shape, read_images, read_in_parallel, resize_image
from posejax.types import Frame, Objects

FRAME_SIZE = 320
MAX_FRAME_COUNT = 512  # Frames stored on the device. Objects from all other frames are composited onto them.
_MAX_INSTANCE_COUNT = 255


def read_segmentation_frames(frames: Sequence[Frame], objects: Objects) -> SegmentationFrames | None:
    """Read evenly spaced `frames` at the segmenter's scale. Return None if none has both an image and instances."""
    frames = [frame for frame in frames if frame.read_rgb and 0 < len(frame.instances) <= _MAX_INSTANCE_COUNT]
    ids_by_scene = defaultdict[int, set[int]](set)
    for frame in frames:
        ids_by_scene[frame.scene_id].update(instance.object_id for instance in frame.instances)
    frames = frames[:: len(frames) // (MAX_FRAME_COUNT + 1) + 1]
    max_instance_count = max((len(frame.instances) for frame in frames), default=0)

    def read_frame(frame: Frame) -> SegmentationFrames:
        rgb, _ = read_images(frame, with_depth=False)
        image, instance_map = resize_image(rgb, FRAME_SIZE), np.zeros(rgb.shape[:2], np.uint8)
        boxes = np.ones((max_instance_count, 4), np.float32)
        object_ids = np.full(max_instance_count, NO_OBJECT, np.int32)
        instances = (instance for instance in frame.instances if instance.object_id in objects and instance.read_mask)
        for index, instance in enumerate(instances):
            instance_map[check_shape(frame, "mask", instance.read_mask(), rgb)] = index + 1  # type: ignore[misc]
            mesh = objects[instance.object_id].mesh
            box = compute_amodal_box(frame, instance.pose, mesh) + np.array([0.5, 0.5, 0, 0])
            boxes[index], object_ids[index] = box * FRAME_SIZE / max(rgb.shape) - [0.5, 0.5, 0, 0], instance.object_id
        label_image = Image.fromarray(instance_map).resize(image.size, Image.Resampling.NEAREST)
        colors, instance_map = (
            np.asarray(unpadded.crop((0, 0, FRAME_SIZE, FRAME_SIZE))) for unpadded in (image, label_image)
        )
        # A scene with labels for one object, as in LineMOD, may show the others unlabeled.
        first_id, *other_ids = ids_by_scene[frame.scene_id]
        labels = instance_map, np.nan_to_num(boxes), object_ids
        supervised_id = np.int32(NO_OBJECT if other_ids else first_id)
        return SegmentationFrames(pack_colors(colors), *labels, np.array(image.size, np.float32), supervised_id)

    if not frames:
        return None
    return SegmentationFrames(*map(np.stack, zip(*read_in_parallel(read_frame, frames, "Reading full frames"))))
