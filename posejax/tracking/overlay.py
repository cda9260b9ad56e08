"""The overlay of tracks on a frame. It shows bounding boxes, because outlines would cost more than tracking."""

from collections.abc import Sequence
from itertools import product

import numpy as np
from PIL import Image, ImageDraw

from posejax.geometry.cameras import project_with_depths
from posejax.inputs.calibrated_frames import CalibratedFrame
from posejax.pipeline.objects import ObjectArrays
from posejax.tracking.tracks import TrackedPose
from posejax.types import Objects

_CORNERS = np.array(list(product((-1, 1), repeat=3)))
_EDGES = [(i, i | bit) for i in range(8) for bit in (1, 2, 4) if not i & bit]
_HUE_STEP = 137  # in degrees per track id: near the golden angle


def draw_tracks(
    frame: CalibratedFrame, objects: Objects, arrays: ObjectArrays, tracks: Sequence[TrackedPose]
) -> np.ndarray:
    """Return `frame.rgb` with the box, id, name and score of each track that is not lost. Uncertain ones are gray."""
    draw = ImageDraw.Draw(image := Image.fromarray(frame.rgb))
    for track in tracks:
        index = np.searchsorted(arrays.ids, track.object_id)
        corners = arrays.centers[index] + _CORNERS * arrays.half_sizes[index]
        pixels, depths = project_with_depths(frame.intrinsics, track.pose, corners)
        if track.status == "lost" or depths.min() <= 0:
            continue
        pixels = np.clip(pixels, -4 * max(image.size), 4 * max(image.size))
        color = f"hsl({_HUE_STEP * track.track_id % 360},100%,55%)" if track.status == "tracked" else "darkgray"
        for start, end in _EDGES:
            draw.line([*pixels[start], *pixels[end]], color, width=2)
        label = f"{track.track_id} {objects[track.object_id].name} {track.score:.2f}"
        draw.text(tuple(np.maximum(pixels.min(axis=0) - [0, 14], 0)), label, stroke_width=1, stroke_fill="black")
    return np.asarray(image)
