"""The output directory of `predict`: `poses.json` and `overlays/`."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from posejax.files import open_atomic_writer, read_json, write_json
from posejax.types import UserError

POSE_CONVENTIONS = {"units": "metres", "frame": "object to OpenCV camera"}


def _get_overlay_name(image_name: str) -> str:
    return f"{image_name.rpartition('.')[0] or image_name}.jpg"


def _get_signature(overlay_name: str) -> bytes:
    """Return the JPEG comment that identifies an overlay. It includes the name, so a renamed copy is the user's."""
    return f"posejax predict: {overlay_name}".encode(errors="backslashreplace")


def _has_signature(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return _get_signature(path.name) in file.read(1024)
    return False


def _list_unsigned_overlays(poses_path: Path) -> set[str]:
    """Return the overlay names of a `poses.json` without `failures`, whose release did not sign its overlays."""
    with suppress(UserError, KeyError, TypeError, AttributeError):
        document = read_json(poses_path)
        if document.keys() == {*POSE_CONVENTIONS, "images"}:
            return {_get_overlay_name(entry["image"]) for entry in document["images"]}
    return set()


def write_overlay(directory: Path, image_name: str, overlay: Image.Image) -> None:
    """Write the `overlay` of the image `image_name` atomically."""
    path = directory / "overlays" / _get_overlay_name(image_name)
    with open_atomic_writer(path) as file:
        overlay.save(file, "JPEG", comment=_get_signature(path.name))


def write_poses(directory: Path, document: dict[str, Any]) -> None:
    """Write `document` as `poses.json`, and delete the overlays that `predict` wrote for any other images."""
    unsigned_names = _list_unsigned_overlays(directory / "poses.json")
    write_json(directory / "poses.json", document)
    current_names = {_get_overlay_name(entry["image"]) for entry in document["images"]}
    for path in list((directory / "overlays").glob("*.jpg")):
        if path.name not in current_names and (path.name in unsigned_names or _has_signature(path)):
            path.unlink()
