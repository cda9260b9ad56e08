"""The files of a model-labeled data set. Later commands resume a scene or add one, and keep all labels."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from data_pipelines.image_entries import parse_image_id
from data_pipelines.io.bop_writer import SceneWriter, write_objects
from data_pipelines.labeling.marker import SCENE_RECORD_NAME
from posejax.files import read_json, translate_read_errors, write_image, write_json
from posejax.types import Frame, Objects, UserError

_MARKER = {"labels": "model-labeled"}


class ImageResult(NamedTuple):
    """The outcome for one image file."""

    image_path: Path
    status: str  # "accepted", "rejected" or "failed"
    reason: str | None = None
    digest: str | None = None  # see `compute_image_digest`
    poses: Sequence[dict[str, Any]] = ()  # the name and confidence of each candidate
    overlay: Image.Image | None = None
    frame: Frame | None = None  # if it is accepted
    shape: tuple[int, ...] | None = None  # of the sensor's image


def compute_image_digest(image_path: Path) -> str:
    """Return an identifier of the name and the contents of `image_path`."""
    with translate_read_errors(image_path, "an image"):
        return hashlib.sha256(ascii(image_path.name).encode() + image_path.read_bytes()).hexdigest()[:16]


def store_objects(root: Path, objects: Objects, object_ids: Collection[int]) -> None:
    """Add the meshes of `object_ids` to `root`. Raise `UserError` if an id there is another mesh in `objects`."""
    path = root / "labeling.json"
    with translate_read_errors(path, "the record of `posejax label`"):
        digests = dict(read_json(path)["meshes"]) if path.exists() else {}
    new_objects = {}
    for object_id in object_ids:
        digest = hashlib.sha256(objects[object_id].mesh.vertices.tobytes()).hexdigest()[:16]
        if str(object_id) not in digests:
            new_objects[object_id] = objects[object_id]
        if digests.setdefault(str(object_id), digest) != digest:
            raise UserError(
                f"Object {object_id} in {root / 'models'} is not the run's object {object_id} "
                f"({objects[object_id].name}). Use a run with the same meshes and ids, or change --out."
            )
    write_objects(root, new_objects, append=True)
    write_json(path, _MARKER | {"meshes": digests})


def read_scene_records(root: Path) -> dict[int, dict[str, Any]]:
    """Return the contents of each scene's `scene_labeling.json`, by scene id."""
    records = {}
    for path in sorted(root.glob(f"train/*/{SCENE_RECORD_NAME}")):
        with translate_read_errors(path, "the record of `posejax label`"):
            record = read_json(path)
            records[int(path.parent.name)] = record | {"source": record["source"], "images": list(record["images"])}
    return records


class LabeledScene:
    """The scene in `root` for the images in the directory `source`. `record` is its `scene_labeling.json`."""

    def __init__(self, root: Path, source: Path) -> None:
        records = read_scene_records(root)
        unused_ids = (index for index in count() if not (root / "train" / f"{index:06d}").exists())
        scene_ids = (index for index, record in records.items() if record["source"] == str(source))
        scene_id = next(scene_ids, next(unused_ids))
        self._root, self._directory = root, root / "train" / f"{scene_id:06d}"
        self.record = records.get(scene_id, _MARKER | {"source": str(source), "scene_id": scene_id, "images": []})
        self._writer = SceneWriter(self._directory, is_lossless=True, append=True)
        (root / "review").mkdir(exist_ok=True)
        # Labeled and removed images are final, and are keyed by digest. The others are tried again, and keyed by name.
        self._entries = {x["digest"] if "image_id" in x else x["image"]: x for x in self.record["images"]}
        self._image_ids = {entry["image_id"] for entry in self._entries.values() if "image_id" in entry}
        self.final_digests = {entry["digest"] for entry in self._entries.values() if "image_id" in entry}
        for entry in self._entries.values():
            if entry["status"] == "accepted" and not self._writer.has_frame(entry["image_id"]):
                self._writer.remove_frame(entry["image_id"])
                entry |= {"status": "removed", "reason": "Its color image or its labels were deleted."}
        if not self._image_ids:
            self.record.pop("image_shape", None)
        if scene_id not in records:
            write_json(self._directory / SCENE_RECORD_NAME, self.record)

    def add_result(self, result: ImageResult) -> None:
        """Write the images of `result`. One whose size differs from that of the scene's first is a failure."""
        name = result.image_path.name
        if result.shape and (shape := tuple(self.record.setdefault("image_shape", list(result.shape)))) != result.shape:
            reason = (
                f"{result.image_path} has shape {result.shape}, expected {shape} as in the first image. "
                "Label each resolution from its own directory, with its own camera."
            )
            result = ImageResult(result.image_path, "failed", reason)
        entry: dict[str, Any] = {
            "image": name,
            "status": result.status,
            "reason": result.reason,
            "poses": list(result.poses),
        }
        if result.overlay:
            entry["overlay"] = overlay_name = f"review/{result.digest}.jpg"
            write_image(self._root / overlay_name, result.overlay)
        if result.frame:
            if (image_id := parse_image_id(name)) is None or image_id in self._image_ids or image_id > 999_999:
                image_id = max(self._image_ids, default=-1) + 1
            self._writer.add_frame(replace(result.frame, image_id=image_id))
            self._image_ids.add(image_id)
            self._entries.pop(name, None)
            entry |= {"image_id": image_id, "digest": result.digest}
        self._entries[result.digest if result.frame else name] = entry

    def write_tables(self) -> None:
        """Write BOP's tables and then the record, so that a frame is labeled again if the process is killed between."""
        if self._image_ids:
            self._writer.write_tables()
        self.record["images"] = list(self._entries.values())
        write_json(self._directory / SCENE_RECORD_NAME, self.record)
