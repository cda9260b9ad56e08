"""The pipeline that refines a given pose, which each patch carries in its `rotation` and `translation`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from posejax.pipeline.composition import InputSpec, Pipeline
from posejax.pipeline.objects import find_nearest_symmetric_pose
from posejax.pipeline.protocols import PipelineInputs, PoseEstimate, PoseHypotheses
from posejax.pipeline.registration import AlignmentRefiner, HypothesisSearch, RenderingVerifier
from posejax.registration.confidence import compute_confidence, compute_rank
from posejax.registration.verification import Cues
from posejax.types import CONFIDENCE_THRESHOLD, Patch, PatchSpec, Pose, UserError

_PATCH_SPEC = PatchSpec(256, 1.6)  # if the run's network is not used
_PRIOR_RANK, _PRIOR_SIGMA = 3.0, 0.25  # a Gaussian around the initial rotation: its height, and its width in radians
_MIN_RANK_GAIN = 1.0  # over the initial pose, for a hypothesis to replace it


def _append_initial_pose(patches: Patch, hypotheses: PoseHypotheses) -> PoseHypotheses:
    """Append each patch's pose. Its other fields are those of the last hypothesis, or zero if there is none."""

    def append_column(columns: Array, column: Array) -> Array:
        return jnp.concatenate([columns, column[:, None]], axis=1)

    def repeat_last_column(columns: Array) -> Array:
        return append_column(columns, columns[:, -1] if columns.size else jnp.zeros(len(columns), columns.dtype))

    poses = jax.tree.map(append_column, hypotheses.pose, Pose(patches.rotation, patches.translation))
    fields = {name: getattr(hypotheses, name) for name in ("score", "valid", "covariance", "size_ratio")}
    return hypotheses._replace(pose=poses, **jax.tree.map(repeat_last_column, fields))


@dataclass(frozen=True)
class InitialPoseEstimator:
    """A `CoarseEstimator` that returns the initial pose, for a method whose network needs a mask."""

    def estimate_poses(self, inputs: PipelineInputs) -> PoseHypotheses:
        poses, scores = Pose(inputs.patches.rotation, inputs.patches.translation), jnp.zeros(len(inputs.patches.rgb))
        return PoseEstimate(poses, scores, scores == 0).to_hypotheses()


@dataclass(frozen=True)
class InitialPoseRefiner:
    """A `Refiner` that runs `search` and `alignment` with the initial pose, and returns it unchanged as the last."""

    search: HypothesisSearch
    alignment: AlignmentRefiner

    def refine_poses(self, inputs: PipelineInputs, hypotheses: PoseHypotheses) -> PoseHypotheses:
        for refiner in (self.search, self.alignment):
            hypotheses = refiner.refine_poses(inputs, _append_initial_pose(inputs.patches, hypotheses))
        return _append_initial_pose(inputs.patches, hypotheses)


@dataclass(frozen=True)
class InitialPoseVerifier(RenderingVerifier):
    """A `RenderingVerifier` with a prior around the initial pose, which is the last hypothesis.

    A hypothesis that is a diameter or more from it is selected only if it is confident.
    """

    def rank_poses(self, model: Any, hypotheses: Any, cues: Cues) -> Array:
        poses, initial_pose = hypotheses.pose, jax.tree.map(lambda x: x[-1], hypotheses.pose)
        nearest, distances = jax.vmap(partial(find_nearest_symmetric_pose, initial_pose, model=model))(poses)
        # The prior ignores the translation, whose depth a color-only method estimates poorly.
        squared_angles = jnp.sum(jnp.square(nearest.rotation - poses.rotation), axis=(1, 2)) / 2
        ranks = compute_rank(cues) + _PRIOR_RANK * jnp.exp(-squared_angles / (2 * _PRIOR_SIGMA**2))
        is_confident = compute_confidence(cues, hypotheses.size_ratio) >= CONFIDENCE_THRESHOLD
        return jnp.where(is_confident | (distances < model.diameters), ranks, -jnp.inf).at[-1].add(_MIN_RANK_GAIN)


def create_refinement_pipeline(pipeline: Pipeline) -> Pipeline:
    """Return `pipeline` with the initial pose as one more hypothesis for the search, the refiner and the verifier."""
    spec = pipeline.input_spec
    if not spec.needs_depth:
        raise UserError("Initial poses need a run that reads depth. Use an RGB-D run, or --set model.search=true.")
    if spec.needs_mask or spec.patch_spec is None:
        pipeline = Pipeline(InputSpec(_PATCH_SPEC), InitialPoseEstimator())
    refiners = tuple(x for x in pipeline.refiners if not isinstance(x, HypothesisSearch | AlignmentRefiner))
    return Pipeline(
        replace(pipeline.input_spec, needs_depth=True, needs_surfaces=True, needs_initial_pose=True),
        pipeline.coarse_estimator,
        (*refiners, InitialPoseRefiner(HypothesisSearch(), AlignmentRefiner())),
        InitialPoseVerifier(),
    )
