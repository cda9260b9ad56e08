"""Data types, limits and exceptions that all packages share. This module does not import JAX."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

AXIS_NAMES = ("x", "y", "z", "-x", "-y", "-z")
PATCH_SIZE, PATCH_MARGIN = 128, 2.0  # The defaults of `PatchSpec`.
CONFIDENCE_THRESHOLD = 0.3  # A pose with a lower score is unreliable.
MAX_PIXEL_COUNT = 64_000_000  # per image
MAX_INSTANCE_COUNT = 1000  # per image

AnyArray = Any
"""A NumPy array on the host, or a JAX array on a device."""

PathLike = str | Path
QuaternionOrder = Literal["xyzw", "wxyz"]


class UserError(Exception):
    """Invalid input files or options. The message names the location, the actual value and the fix."""


class TrainingInterruptedError(Exception):
    """SIGTERM stopped training after a checkpoint was saved. The same call resumes the run."""


def _is_scalar_first(order: QuaternionOrder) -> bool:
    if order not in ("xyzw", "wxyz"):
        raise UserError(f'order must be "xyzw" or "wxyz", got {order!r}.')
    return order == "wxyz"


class Pose(NamedTuple):
    """A rigid transform that maps an object point x to the camera frame as `rotation @ x + translation`, in meters.

    The methods use NumPy and accept leading batch axes. `posejax.geometry` has the equivalents for `jit`.
    """

    rotation: AnyArray  # [3, 3]
    translation: AnyArray  # [3]

    @classmethod
    def from_matrix(cls, matrix: ArrayLike) -> "Pose":
        """Create a pose from a homogeneous `matrix` [4, 4]."""
        values = np.array(matrix, float)
        if values.shape[-2:] != (4, 4):
            raise UserError(f"matrix must have shape [4, 4], got {values.shape}.")
        if not np.allclose(values[..., 3, :], [0, 0, 0, 1], atol=1e-6):
            raise UserError("The last row of matrix must be [0, 0, 0, 1]. If that is its last column, transpose it.")
        return cls(values[..., :3, :3], values[..., :3, 3])

    @classmethod
    def from_quaternion(cls, quaternion: ArrayLike, translation: ArrayLike, *, order: QuaternionOrder) -> "Pose":
        """Create a pose from a `quaternion` [4], which is normalized. ROS and SciPy use the `order` "xyzw"."""
        from scipy.spatial.transform import Rotation

        rotation = Rotation.from_quat(quaternion, scalar_first=_is_scalar_first(order))
        return cls(rotation.as_matrix(), np.array(translation, float))

    def get_matrix(self) -> np.ndarray:
        """Return the homogeneous matrix [4, 4]."""
        matrix = np.tile(np.eye(4), (*np.shape(self.translation)[:-1], 1, 1))
        matrix[..., :3, :3], matrix[..., :3, 3] = self
        return matrix

    def get_quaternion(self, *, order: QuaternionOrder) -> np.ndarray:
        """Return the rotation as a unit quaternion [4] with w >= 0. ROS and SciPy use the `order` "xyzw"."""
        from scipy.spatial.transform import Rotation

        rotation = Rotation.from_matrix(np.array(self.rotation, float))
        return rotation.as_quat(canonical=True, scalar_first=_is_scalar_first(order))

    def invert(self) -> "Pose":
        """Return the inverse transform, from the camera frame to the object frame."""
        rotation = np.asarray(self.rotation).mT
        return Pose(rotation, -np.matvec(rotation, self.translation))

    def compose(self, inner: "Pose") -> "Pose":
        """Return the transform that applies `inner` and then this pose."""
        return Pose.from_matrix(self.get_matrix() @ inner.get_matrix())


@dataclass(frozen=True, eq=False)
class Mesh:
    """A triangle mesh in meters. A point cloud has no faces."""

    vertices: np.ndarray  # [V, 3]
    faces: np.ndarray  # [F, 3] int32
    colors: np.ndarray  # [V, 3] in [0, 1]
    uv: np.ndarray | None = None  # [V, 2]: coordinates in `texture`, from its bottom left corner. They repeat.
    texture: np.ndarray | None = None  # [H, W, 3] uint8. If present, `colors` are its values at the vertices.

    @property
    def has_colors(self) -> bool:
        """False for a mesh in one shade of gray, which is how a file without colors is read."""
        return bool(np.ptp(self.colors if self.texture is None else self.texture))


@dataclass(frozen=True, eq=False)
class ObjectModel:
    """One rigid object: a row of the object table."""

    id: int
    name: str
    mesh: Mesh  # for rendering and training
    scoring_mesh: Mesh  # Pose errors are computed over its vertices.
    diameter: float
    symmetric: bool = False  # whether ADD(-S) means ADD-S
    discrete_symmetries: np.ndarray = field(default_factory=lambda: np.zeros((0, 4, 4)))  # without the identity
    continuous_symmetries: np.ndarray = field(default_factory=lambda: np.zeros((0, 2, 3)))  # axis, offset
    file: Path | None = field(default=None, compare=False)  # of the mesh, for error messages


Objects = Mapping[int, ObjectModel]
"""The object table, by id."""


VSD_DELTA = 0.015  # BOP's default, in meters: a surface farther behind the measured one is occluded.

ImageKey = tuple[int, int]
"""A scene id and an image id."""


@dataclass(frozen=True, eq=False)
class Instance:
    """One labeled object in a frame."""

    object_id: int
    pose: Pose
    visible_fraction: float | None = None
    is_target: bool = True  # False if the benchmark does not score this instance
    read_mask: Callable[[], np.ndarray] | None = None  # [H, W] bool: the visible pixels
    mask_is_derived: bool = False  # A mask that is rendered from the pose cannot validate the pose.


@dataclass(frozen=True, eq=False)
class Frame:
    """One image with its labels. Pixels are read on demand, and integer coordinates are pixel centers."""

    scene_id: int
    image_id: int
    intrinsics: np.ndarray  # [3, 3]
    instances: tuple[Instance, ...]
    read_rgb: Callable[[], np.ndarray] | None  # [H, W, 3] uint8
    read_depth: Callable[[], np.ndarray] | None  # [H, W] float32 meters, 0 where not measured
    read_stored_regions: Callable[[], "list[Region]"] | None = None  # detections that a benchmark distributes
    label_file: Path | None = None  # for error messages
    camera_file: Path | None = None  # for error messages
    target_counts: Mapping[int, int] | None = None  # replaces the counts of the labeled targets, by object id

    @property
    def key(self) -> ImageKey:
        return self.scene_id, self.image_id

    def count_targets(self) -> Mapping[int, int]:
        """Return the maximum number of estimates that are scored for each object id."""
        if self.target_counts is not None:
            return self.target_counts
        return Counter(instance.object_id for instance in self.instances if instance.is_target)

    def __str__(self) -> str:
        return f"scene {self.scene_id}, image {self.image_id}"


class AbsentTarget(NamedTuple):
    """An entry of a target list that the data lacks."""

    object_id: int | None  # None if the entry is an entire image
    message: str


@dataclass(frozen=True, eq=False)
class Dataset:
    """One split of a data directory."""

    root: Path
    split: str
    benchmark: str  # "linemod", "occlusion", "ycbv" or "custom"
    objects: Objects
    frames: Sequence[Frame]
    image_width: int | None  # None if the directory does not record it
    has_target_list: bool = False  # whether a BOP targets file selected the targets
    notes: tuple[str, ...] = ()  # missing files, and the reader's assumptions about them
    has_labels: bool = True  # False for a test split whose labels are private
    absent_targets: tuple[AbsentTarget, ...] = ()  # If there are any, the split cannot be scored.
    detection_images: frozenset[ImageKey] = frozenset()  # the images of BOP's detection task, if a list names them
    is_detection_task: bool = False  # whether the targets are those of the detection task, not of localization
    excluded_object_ids: frozenset[int] = frozenset()  # objects of the directory that are not selected
    vsd_delta: float = VSD_DELTA
    submission_name: str = ""  # DATASET-SPLIT in the name of a BOP results file


@dataclass(frozen=True, eq=False)
class Region:
    """A detection: an object's box in an image, and optionally its mask."""

    object_id: int
    box: np.ndarray  # [4]: x, y, width, height
    score: float = 1.0
    read_mask: Callable[[], np.ndarray] | None = None
    is_mask_coarse: bool = False  # Only a method that needs a mask then reads it.


class PatchSpec(NamedTuple):
    """The geometry of square patches."""

    size: int  # in pixels
    margin: float  # the field of view, as a multiple of the box's longer side


class Patch(NamedTuple):
    """A fixed-size, unaugmented window around one instance. A batch has one more leading axis.

    The labels (`surface` and the pose) are zero in a patch for prediction, unless the pose is one to refine.
    """

    rgb: AnyArray  # [H, W, 3] uint8
    depth: AnyArray  # [H, W] uint16: the sensor's depth, 0 where not measured
    surface: AnyArray  # [H, W] uint16: the depth of the posed mesh, 0 outside it
    depth_unit: AnyArray  # meters per count of `depth` and `surface`
    mask: AnyArray  # [H, W] bool: the visible pixels
    intrinsics: AnyArray  # [3, 3], in patch pixels
    box: AnyArray  # [4]: x, y, width, height in patch pixels
    rotation: AnyArray  # [3, 3]
    translation: AnyArray  # [3]
    object_id: AnyArray
    scene_id: AnyArray
    image_id: AnyArray


class Result(NamedTuple):
    """One row of a BOP results file."""

    scene_id: int
    image_id: int
    object_id: int
    score: float
    pose: Pose
    seconds: float = -1.0  # for the entire image, or -1 if unknown


class Prediction(NamedTuple):
    """The estimate for one region. If the object was not found in it, `pose` is None and `score` is 0."""

    object_id: int
    pose: Pose | None  # NumPy arrays, in meters
    score: float  # in [0, 1]
    covariance: np.ndarray | None = None  # [6, 6] as in `pnp.Solution`, or None for a method without PnP
    box: np.ndarray | None = None  # of the region: x, y, width, height
    size_ratio: float | None = None  # the measured object's size divided by the mesh's, or None without `model.search`
