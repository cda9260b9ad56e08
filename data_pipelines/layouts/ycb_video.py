"""Reader for the original `YCB_Video_Dataset` layout, which is in meters and does not use BOP's model frames."""

from functools import cache, partial
from pathlib import Path

import numpy as np
from scipy.io import loadmat
from scipy.io.matlab import MatReadError

from data_pipelines.io import images
from data_pipelines.io.catalog import YCBV, CatalogEntry
from data_pipelines.io.meshes import create_point_cloud, read_mesh
from data_pipelines.io.objects import add_detected_symmetries, build_catalog_model
from data_pipelines.layouts.base import add_backgrounds, parse_positive_number, read_lines, read_numbers
from posejax.files import translate_read_errors
from posejax.geometry.meshes import compute_diameter
from posejax.types import Dataset, Frame, Instance, ObjectModel, Pose, Region

NAME = "YCB-Video"
SYNTHETIC_SCENE_ID = 1000
_SPLIT_LIST_NAMES = {"train": "train.txt", "val": "val.txt", "test": "keyframe.txt"}
_METADATA_KEYS = ("cls_indexes", "poses", "intrinsic_matrix", "factor_depth")
POSECNN_DIRECTORY_NAME = "results_PoseCNN_RSS2018"


def splits(root: Path) -> list[str]:
    if not (root / "image_sets" / "classes.txt").exists():
        return []
    listed_splits = [split for split, name in _SPLIT_LIST_NAMES.items() if (root / "image_sets" / name).exists()]
    return listed_splits + ["train_synt"] * (root / "data_syn").is_dir()


def _read_model(object_id: int, directory: Path) -> ObjectModel:
    """Read the model in `directory`, with `points.xyz` as its scoring mesh, as in published results.

    Without a textured mesh, training computes the object coordinates from the depth map.
    """
    mesh_paths = [path for path in (directory / "textured_simple.obj", directory / "textured.obj") if path.exists()]
    mesh = read_mesh(mesh_paths[0], 1.0) if mesh_paths else None
    if (directory / "points.xyz").exists() or mesh is None:
        scoring_mesh = create_point_cloud(read_numbers(directory / "points.xyz", -1, 3))
    else:
        scoring_mesh = mesh
    mesh = mesh or scoring_mesh
    is_symmetric = any(entry.symmetric for entry in YCBV.values() if entry.name == directory.name)
    catalog_entry = CatalogEntry(directory.name, 1000 * compute_diameter(mesh.vertices), is_symmetric)
    return build_catalog_model(object_id, catalog_entry, mesh, directory, scoring_mesh)


def _read_posecnn_regions(path: Path) -> list[Region]:
    with translate_read_errors(path, "PoseCNN's labels and rois", MatReadError), path.open("rb") as file:
        predictions = loadmat(file, variable_names=("labels", "rois"))
        # As in DenseFusion, inset every edge of the box by one pixel.
        return [
            Region(
                object_id,
                np.array([left + 1, top + 1, right - left - 2, bottom - top - 2], float),
                1.0,
                partial(np.equal, predictions["labels"], object_id),
            )
            for object_id, left, top, right, bottom in predictions["rois"][:, 1:6].astype(int).tolist()
        ]


def _find_image(prefix: Path, image_type: str) -> Path:
    """Return the path `<prefix>-<image_type>.png`, or the same path with another extension if only that exists."""
    path = prefix.with_name(f"{prefix.name}-{image_type}.png")
    return path if path.exists() else next(prefix.parent.glob(f"{path.stem}.*"), path)


def _read_frame(prefix: Path, posecnn_path: Path | None = None) -> Frame:
    metadata_path = prefix.with_name(f"{prefix.name}-meta.mat")
    with (
        translate_read_errors(metadata_path, f"a MATLAB file with {', '.join(_METADATA_KEYS)}", MatReadError),
        metadata_path.open("rb") as file,
    ):
        metadata, mask_path = loadmat(file, variable_names=_METADATA_KEYS), _find_image(prefix, "label")
        object_ids = metadata["cls_indexes"].ravel().astype(int).tolist()
        pose_matrices = np.moveaxis(metadata["poses"].reshape(3, 4, len(object_ids)).astype(float), 2, 0)
        mask_readers = [
            partial(images.read_mask, mask_path, object_id) if mask_path.exists() else None for object_id in object_ids
        ]
        meters_per_count = 1 / parse_positive_number(metadata["factor_depth"].item(), "factor_depth")
        return Frame(
            scene_id=int(prefix.parent.name) if prefix.parent.name.isdigit() else SYNTHETIC_SCENE_ID,
            image_id=int(prefix.name),
            intrinsics=metadata["intrinsic_matrix"].astype(float),
            instances=tuple(
                Instance(object_id, Pose(pose_matrix[:, :3], pose_matrix[:, 3]), read_mask=read_mask)
                for object_id, pose_matrix, read_mask in zip(object_ids, pose_matrices, mask_readers)
            ),
            read_rgb=partial(images.read_rgb, _find_image(prefix, "color")),
            read_depth=partial(images.read_depth, _find_image(prefix, "depth"), meters_per_count),
            read_stored_regions=partial(_read_posecnn_regions, posecnn_path) if posecnn_path else None,
            label_file=metadata_path,
            camera_file=metadata_path,
        )


def _list_frame_prefixes(root: Path, split: str) -> list[Path]:
    """Return the path prefix of every frame in `split`, such as `data/0048/000001`.

    Some downloads partition the videos into the directories data1, data2 and data3.
    """
    find_video = cache(lambda video: next(root.glob(f"data*/{video}"), root / "data" / video))
    list_path = root / "image_sets" / _SPLIT_LIST_NAMES[split]
    with translate_read_errors(list_path, "lines such as 0048/000001"):
        frame_keys = [line.replace("\\", "/").split("/")[-2:] for line in read_lines(list_path)]
        return [(root / video if video == "data_syn" else find_video(video)) / frame for video, frame in frame_keys]


def read(root: Path, split: str) -> Dataset:
    class_names = read_lines(root / "image_sets" / "classes.txt")
    objects = {
        object_id: _read_model(object_id, root / "models" / name)
        for object_id, name in enumerate(class_names, 1)
        if (root / "models" / name).is_dir()
    }
    if split == "train_synt":
        prefixes = [path.with_name(path.name.split("-")[0]) for path in sorted(root.glob("data_syn/[0-9]*-meta.mat"))]
    else:
        prefixes = _list_frame_prefixes(root, split)
    posecnn_candidates = (root / POSECNN_DIRECTORY_NAME, *root.glob(f"*/{POSECNN_DIRECTORY_NAME}"))
    posecnn_directory = next((path for path in posecnn_candidates if path.is_dir()), None)
    # A PoseCNN result file is named after the line index of its frame in keyframe.txt.
    frames = [
        _read_frame(prefix, posecnn_directory / f"{index:06d}.mat" if posecnn_directory and split == "test" else None)
        for index, prefix in enumerate(prefixes)
    ]
    if synthetic_frames := [frame for frame in frames if frame.scene_id == SYNTHETIC_SCENE_ID]:
        train_prefixes = _list_frame_prefixes(root, "train") if "train" in splits(root) else []
        real_prefixes = [prefix for prefix in train_prefixes if prefix.parent.name.isdigit()]
        background_readers = [partial(images.read_rgb, _find_image(prefix, "color")) for prefix in real_prefixes]
        real_frames = [frame for frame in frames if frame.scene_id != SYNTHETIC_SCENE_ID]
        frames = real_frames + add_backgrounds(synthetic_frames, background_readers)
    image_width = images.read_width(_find_image(prefixes[0], "color")) if prefixes else None
    return Dataset(root, split, "ycbv", add_detected_symmetries(objects), frames, image_width)
