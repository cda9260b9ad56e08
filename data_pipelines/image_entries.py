"""Assignment of the entries of a detections or poses file to image files."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from posejax.paths import resolve_path
from posejax.types import Objects, UserError


class ImageEntry(NamedTuple):
    """One detection or pose in a file."""

    scene_id: int | None
    image: int | str  # an id, or a file name
    object_id: int | str  # or a name that the object table lacks
    value: Any


def parse_image_id(image_name: str) -> int | None:
    """Return the last number in the stem of `image_name`, or None."""
    numbers = re.findall("[0-9]+", Path(image_name).stem)
    return int(numbers[-1]) if numbers else None


def resolve_categories(names: Mapping[int, str], objects: Objects) -> Mapping[int, int | str]:
    """Return the object ids of a file's categories by their `names`, or {} if none is an object's and ids apply."""
    ids = {model.name.lower(): model.id for model in objects.values()} | {x.name: x.id for x in objects.values()}
    object_ids = {key: ids.get(name, ids.get(name.lower(), name)) for key, name in names.items()}
    return object_ids if objects.keys() & set(object_ids.values()) else {}


def _select_scene(path: Path, entries: Sequence[ImageEntry], image_path: Path) -> list[ImageEntry]:
    """Return the entries of the scene of `image_path`, which is SCENE/rgb/NAME in BOP's layout."""
    scene_ids = {entry.scene_id for entry in entries if entry.scene_id is not None}
    directory_name = resolve_path(image_path.parent).parent.name
    is_scene_directory = re.fullmatch("[0-9]{6}", directory_name)
    if len(scene_ids) <= (0 if is_scene_directory else 1):
        return list(entries)
    if not is_scene_directory or int(directory_name) not in scene_ids:
        raise UserError(
            f"{path} has the scene ids {sorted(scene_ids)}, and {image_path.parent} is not in the directory of one, "
            f"such as {min(scene_ids):06d}/rgb. Keep only the entries of these images, without other scenes."
        )
    return [entry for entry in entries if entry.scene_id == int(directory_name)]


def group_by_image(
    path: Path, entries: Sequence[ImageEntry], image_paths: Sequence[Path], objects: Objects, selection: Collection[int]
) -> dict[Path, list[ImageEntry]]:
    """Return the `entries` of the file `path` for each of `image_paths`.

    A `selection` of object ids omits the others. Without one, an id that `objects` lacks raises `UserError`.
    """
    paths_by_key = defaultdict[int | str | None, list[Path]](list)
    for image_path in image_paths:
        for key in {image_path.name, image_path.stem, parse_image_id(image_path.name)}:
            paths_by_key[key].append(image_path)
    groups: dict[Path, list[ImageEntry]] = {image_path: [] for image_path in image_paths}
    has_match = False
    for entry in _select_scene(path, entries, image_paths[0]):
        name = PureWindowsPath(str(entry.image))  # It accepts both separators.
        keys: list[int | str] = [entry.image] if isinstance(entry.image, int) else [name.name, name.stem]
        if not (matches := next(filter(None, map(paths_by_key.get, keys)), None)):
            continue
        if len(matches) > 1:
            raise UserError(f"{path}: image {entry.image} matches both {matches[0]} and {matches[1].name}. Move one.")
        if not selection and entry.object_id not in objects:
            choices = ", ".join(f"{model.name} ({model.id})" for model in objects.values())
            raise UserError(
                f"{path}: image {entry.image} has object {entry.object_id!r}, and the run has only {choices}. "
                "Write those ids, or select the objects to keep with --objects."
            )
        has_match = True
        groups[matches[0]] += [entry] * (entry.object_id in (selection or objects))
    if entries and not has_match:
        raise UserError(
            f"{path} names none of the images: it has image {entries[0].image!r}, and they are named like "
            f"{image_paths[0].name}. An image id must be the last number in a file's name."
        )
    return groups
