"""The protocols of pipeline components and training stages, and the values that they exchange.

A component that runs under `jit` is a static argument, so it must be hashable: use a frozen dataclass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax import Array

from posejax.inputs.augment import Augmentation
from posejax.inputs.backgrounds import BackgroundBank
from posejax.layers.basic import Mode
from posejax.pipeline.objects import ObjectArrays
from posejax.registration.matching import Evidence
from posejax.types import Objects, Patch, Pose, Prediction, Region

Collections = dict[str, Any]
"""One network's Flax collections. "params" are optimized, and the loss updates the others, such as "batch_stats"."""

Variables = dict[str, Collections]
"""Collections by stage name."""


@dataclass(frozen=True)
class Observation:
    """One image without its labels. It is decoded on first access."""

    read_images: Callable[[], tuple[np.ndarray, np.ndarray | None]]
    intrinsics: np.ndarray
    scene_id: int = 0
    image_id: int = 0

    @cached_property
    def _images(self) -> tuple[np.ndarray, np.ndarray | None]:
        return self.read_images()

    @property
    def rgb(self) -> np.ndarray:
        """[H, W, 3] uint8."""
        return self._images[0]

    @property
    def depth(self) -> np.ndarray | None:
        """[H, W] in meters, or None."""
        return self._images[1]


class PipelineInputs(NamedTuple):
    """The arguments of every compiled component."""

    variables: Variables
    patches: Patch  # [batch]
    objects: ObjectArrays


class PoseHypotheses(NamedTuple):
    """Candidate poses in the camera frame, with leading axes [batch, hypothesis]."""

    pose: Pose
    score: Array  # in [0, 1]
    valid: Array  # bool. The other fields of an invalid hypothesis are undefined.
    covariance: Array | None = None  # [..., 6, 6] as in `pnp.Solution`
    size_ratio: Array | None = None  # the measured object's size divided by the mesh's
    features: Any = None  # Arrays [batch, ...] that a component passes to a later one of its own.
    evidence: Evidence | None = None  # [batch, ...], which guides the hypothesis search

    def map_poses(self, function: Callable[[Pose, Any], Pose], examples: Any) -> "PoseHypotheses":
        """Replace the poses by `function(poses, examples)`, called on one flat batch of batch x hypothesis rows.

        Each leaf of `examples` [batch, ...] is repeated for each hypothesis.
        """
        batch_size, count = self.score.shape
        poses = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), self.pose)
        poses = function(poses, jax.tree.map(lambda x: x.repeat(count, axis=0), examples))
        return self._replace(pose=jax.tree.map(lambda x: x.reshape(batch_size, count, *x.shape[1:]), poses))


class PoseEstimate(NamedTuple):
    """One pose per example, with the fields of `PoseHypotheses`."""

    pose: Pose
    score: Array
    valid: Array
    covariance: Array | None = None
    size_ratio: Array | None = None

    def to_hypotheses(self, features: Any = None, evidence: Evidence | None = None) -> PoseHypotheses:
        """Add a hypothesis axis of length 1 to a batch of estimates."""
        return PoseHypotheses(*jax.tree.map(lambda x: x[:, None], tuple(self)), features, evidence)  # type: ignore[call-arg]


class DetectionContext(NamedTuple):
    """What a detector may use of its estimator."""

    variables: Variables  # on a device
    objects: Objects  # the whole table
    estimate_poses: Callable[[Observation, Sequence[Region]], list[Prediction]]  # of each region on its own
    find_explained_pixels: Callable[[Observation, Prediction], np.ndarray]  # [H, W] bool, for pipelines with surfaces


class Detector(Protocol):
    """Finds objects in an image. It runs on the host."""

    def detect_regions(
        self, context: DetectionContext, observation: Observation, object_ids: Sequence[int]
    ) -> list[Region]:
        """Return the regions of `object_ids` in `observation`. Those of other objects are discarded."""


class CoarseEstimator(Protocol):
    """Proposes poses for patches. It runs under `jit`."""

    def estimate_poses(self, inputs: PipelineInputs) -> PoseHypotheses:
        """Return hypotheses for each patch, without reading its labels. No example affects another."""


class Refiner(Protocol):
    """Improves hypotheses, or adds more. It runs under `jit`."""

    def refine_poses(self, inputs: PipelineInputs, hypotheses: PoseHypotheses) -> PoseHypotheses:
        """Return the hypotheses that replace `hypotheses`."""


class Verifier(Protocol):
    """Scores the final hypotheses. It runs under `jit`."""

    def score_poses(self, inputs: PipelineInputs, hypotheses: PoseHypotheses) -> Array:
        """Return scores [batch, hypothesis] in [0, 1]."""


class Loss(NamedTuple):
    """Batch means of the `total` loss and its `terms`, with updated batch statistics in `updates`."""

    total: Array
    terms: dict[str, Array]  # for logging
    updates: Collections  # the stage's collections other than "params"


class TrainingContext(NamedTuple):
    """The inputs of a loss that are the same for every example."""

    mode: Mode
    augmentation: Augmentation
    backgrounds: BackgroundBank | None = None


class TrainingStage(Protocol):
    """One network and its loss. The stages of a run are trained in sequence."""

    @property
    def name(self) -> str:
        """The key of its collections in `Variables` and in checkpoints."""

    @property
    def budget_fraction(self) -> float:
        """Its part of the run's steps or minutes, relative to the sum over all stages."""

    @property
    def requires_frames(self) -> bool:
        """Whether its loss reads full frames from `TrainingContext.backgrounds`."""

    def initialize_variables(self, key: Array) -> Collections:
        """Return the network's initial collections."""

    def compute_loss(self, inputs: PipelineInputs, keys: Array, context: TrainingContext) -> Loss:
        """Augment the batch and return its loss. All randomness derives from `keys`, one per example."""
