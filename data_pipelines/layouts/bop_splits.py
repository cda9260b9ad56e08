"""Discovery of the splits, sensors and list files in a directory with BOP's layout."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from posejax.types import UserError


class Scene(NamedTuple):
    """The files of one sensor in a scene directory."""

    directory: Path
    sensor: str  # "" in a dataset with one sensor
    has_labels: bool

    def get_path(self, stem: str, suffix: str = "") -> Path:
        """Return the path of the entry `stem`, such as "rgb" or "scene_gt", for this sensor."""
        return self.directory / (f"{stem}_{self.sensor}{suffix}" if self.sensor else stem + suffix)


class Split(NamedTuple):
    """The `scenes` of one sensor in one directory. `list_paths`, if any, select a subset of their images."""

    scenes: list[Scene]
    list_paths: tuple[Path, ...] = ()

    @property
    def has_labels(self) -> bool:
        return any(scene.has_labels for scene in self.scenes)


def find_entry(root: Path, name: str) -> Path:
    """Return the path of the file or directory `name` in `root` or in one of its direct subdirectories.

    Extracting an archive often adds a directory level, as in `ycbv/ycbv/` or `lm/lm_models/`.
    """
    nested_paths = [] if (root / name).exists() else sorted(root.glob(f"[!._]*/{name}"))
    if len(nested_paths) > 1:
        raise UserError(
            f"{root} contains both {nested_paths[0]} and {nested_paths[1]}. "
            "Set --data to the directory of a single dataset."
        )
    return nested_paths[0] if nested_paths else root / name


def _list_subdirectories(directory: Path, name_pattern: str = r"[^._].*") -> list[Path]:
    return sorted(path for path in directory.glob("*") if re.fullmatch(name_pattern, path.name) and path.is_dir())


def _list_scenes(split_directory: Path) -> Iterator[Scene]:
    for directory in _list_subdirectories(split_directory, r"[0-9]+"):
        names = {path.name for path in directory.glob("*")}
        if {"scene_gt.json", "scene_camera.json"} & names:
            yield Scene(directory, "", "scene_gt.json" in names)
        for sensor in re.findall(r"(?m)^scene_camera_(.+)\.json$", "\n".join(sorted(names))):
            if {f"scene_gt_{sensor}.json", f"rgb_{sensor}", f"gray_{sensor}"} & names:
                yield Scene(directory, sensor, f"scene_gt_{sensor}.json" in names)


def _find_split_lists(root: Path) -> dict[str, list[Path]]:
    """Return GDR-Net's `image_set` list files by split name. Each selects a subset of BOP's `test` directory."""
    split_lists = defaultdict(list)
    for path in sorted(find_entry(root, "image_set").glob("[!.]*.txt")):
        if match := re.fullmatch(r"keyframe|.+?_((?:no_|No)?bop_test|train|test)", path.stem):
            split_lists[match[1] or "keyframes"].append(path)
    if "test" not in split_lists and "bop_test" in split_lists:
        split_lists["test"] = split_lists.pop("bop_test")
    return split_lists


def find_splits(root: Path) -> dict[str, Split]:
    """Return the splits in `root` by name.

    A directory with several sensors has a split `<name>_<sensor>` for each. If list files define a split with the
    same name as a directory, the full directory is the split `<name>_bop`.
    """
    parents = _list_subdirectories(root)
    directories = [*parents, *(child for parent in parents for child in _list_subdirectories(parent))]
    splits = {}
    for name in sorted({directory.name for directory in directories if any(_list_scenes(directory))}):
        scenes_by_sensor = defaultdict(list)
        for scene in _list_scenes(find_entry(root, name)):
            scenes_by_sensor[scene.sensor].append(scene)
        for sensor, scenes in scenes_by_sensor.items():
            splits[f"{name}_{sensor}" if sensor and len(scenes_by_sensor) > 1 else name] = Split(scenes)
    split_lists = _find_split_lists(root) if "test" in splits else {}
    list_splits = {name: Split(splits["test"].scenes, tuple(paths)) for name, paths in split_lists.items()}
    return list_splits | {name + "_bop" * (name in list_splits): split for name, split in splits.items()}
