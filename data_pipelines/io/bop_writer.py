"""Writer for object tables and scenes in BOP's layout."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from data_pipelines.io.meshes import write_mesh
from data_pipelines.io.objects import METERS_PER_MILLIMETER
from posejax.files import read_json, write_image, write_json
from posejax.inputs.patches import MAX_DEPTH_COUNT
from posejax.types import Frame, Objects


def write_objects(root: Path, objects: Objects, append: bool = False) -> None:
    """Write the meshes and `models_info.json` of `objects` to `models/` in `root`. `append` keeps its entries."""
    (root / "models").mkdir(parents=True, exist_ok=True)
    info_path = root / "models" / "models_info.json"
    model_infos = read_json(info_path) if append and info_path.exists() else {}
    for object_id, model in objects.items():
        write_mesh(root / "models" / f"obj_{object_id:06d}.ply", model.mesh, METERS_PER_MILLIMETER)
        discrete_symmetries = model.discrete_symmetries.copy()
        discrete_symmetries[:, :3, 3] /= METERS_PER_MILLIMETER
        model_infos[str(object_id)] = {
            "name": model.name,
            "diameter": model.diameter / METERS_PER_MILLIMETER,
            "symmetries_discrete": discrete_symmetries.reshape(-1, 16).tolist(),
            "symmetries_continuous": [
                {"axis": axis.tolist(), "offset": (offset / METERS_PER_MILLIMETER).tolist()}
                for axis, offset in model.continuous_symmetries
            ],
        }
    write_json(info_path, model_infos)


class SceneWriter:
    """Adds frames to the scene in `directory`, whose tables change only in `write_tables`."""

    def __init__(self, directory: Path, is_lossless: bool = False, append: bool = False) -> None:
        """`append` keeps the existing entries. `is_lossless` selects PNG color, and depth in 0.1 mm if it fits."""
        self._directory, self._is_lossless = directory, is_lossless
        for name in ("rgb", "depth", "mask_visib"):
            (directory / name).mkdir(parents=True, exist_ok=True)
        # `scene_gt.json` is written last, so that all its frames are complete.
        paths = (directory / f"{name}.json" for name in ("scene_camera", "scene_gt_info", "scene_gt"))
        self._tables: dict[Path, dict[str, Any]] = {
            path: read_json(path) if append and path.exists() else {} for path in paths
        }

    def _get_rgb_path(self, image_id: int) -> Path:
        return self._directory / "rgb" / f"{image_id:06d}.{'png' if self._is_lossless else 'jpg'}"

    def has_frame(self, image_id: int) -> bool:
        """Return whether `image_id` has a color image and an entry in each table."""
        return all(str(image_id) in table for table in self._tables.values()) and self._get_rgb_path(image_id).exists()

    def remove_frame(self, image_id: int) -> None:
        """Remove the entries of `image_id` from the tables."""
        for table in self._tables.values():
            table.pop(str(image_id), None)

    def add_frame(self, frame: Frame) -> None:
        """Write the images of `frame`, and add its entries. Depths beyond 16 bits are stored as not measured."""
        assert frame.read_rgb and frame.read_depth
        stem, depth_mm = f"{frame.image_id:06d}", frame.read_depth() / METERS_PER_MILLIMETER
        write_image(self._get_rgb_path(frame.image_id), Image.fromarray(frame.read_rgb()), quality=92, compress_level=1)
        depth_scale = 0.1 if self._is_lossless and depth_mm.max() < 0.1 * MAX_DEPTH_COUNT else 1.0
        counts = np.rint(depth_mm / depth_scale)
        depth_image = Image.fromarray(np.where(counts <= MAX_DEPTH_COUNT, counts, 0).astype(np.uint16))
        write_image(self._directory / "depth" / f"{stem}.png", depth_image, compress_level=1)
        for index, instance in enumerate(frame.instances):
            assert instance.read_mask
            mask_image = Image.fromarray(instance.read_mask() * np.uint8(255))
            write_image(self._directory / "mask_visib" / f"{stem}_{index:06d}.png", mask_image)
        camera = {"cam_K": frame.intrinsics.ravel().tolist(), "depth_scale": depth_scale}
        infos = [{"visib_fract": instance.visible_fraction} for instance in frame.instances]
        annotations = [
            {
                "obj_id": instance.object_id,
                "cam_R_m2c": instance.pose.rotation.ravel().tolist(),
                "cam_t_m2c": (instance.pose.translation / METERS_PER_MILLIMETER).tolist(),
            }
            for instance in frame.instances
        ]
        for table, entry in zip(self._tables.values(), (camera, infos, annotations)):
            table[str(frame.image_id)] = entry

    def write_tables(self) -> None:
        """Write the cameras and labels of all frames."""
        for path, table in self._tables.items():
            write_json(path, table)


def write_scene(scene_directory: Path, frames: Iterable[Frame]) -> None:
    """Write `frames` to `scene_directory`. `scene_gt.json` is written last, so it marks a complete scene."""
    writer = SceneWriter(scene_directory)
    for frame in frames:
        writer.add_frame(frame)
    writer.write_tables()
