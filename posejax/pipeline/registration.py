"""The pipeline components that search, refine and verify poses against depth and color, for any method."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posejax.geometry.platforms import map_examples
from posejax.geometry.transforms import average_poses, compose_poses
from posejax.pipeline.composition import Pipeline
from posejax.pipeline.objects import ObjectArrays, find_nearest_symmetric_pose
from posejax.pipeline.protocols import PipelineInputs, PoseHypotheses
from posejax.registration.confidence import compute_confidence, compute_covariance, compute_rank
from posejax.registration.matching import Matches, create_uniform_evidence, match_points
from posejax.registration.measurements import Measurements, measure_patch
from posejax.registration.refinement import refine_pose
from posejax.registration.search import search_poses, select_distinct_poses
from posejax.registration.verification import Cues, compute_cues
from posejax.types import Patch, Pose

_MAX_AVERAGING_DISTANCE = 0.06  # between a coarse and a refined pose, in diameters
_MIN_RIVAL_DISTANCE = 0.13  # the mean point distance in diameters at which MSSD is about 0.2


class SearchFeatures(NamedTuple):
    """What the search passes to the refiner and the verifier."""

    measurements: Measurements
    matches: Matches
    coarse_pose: Pose | None
    coarse_weight: Array


def _map_hypotheses(
    function: Callable[[ObjectArrays, Patch, Any], Any], inputs: PipelineInputs, hypotheses: PoseHypotheses
) -> Any:
    """Call `function` on the object's row, the patch and the hypotheses of each example."""

    def process_example(example: tuple[Patch, PoseHypotheses]) -> Any:
        index = jnp.argmax(example[0].object_id == inputs.objects.ids)
        return function(jax.tree.map(lambda column: jnp.asarray(column)[index], inputs.objects), *example)

    if len(hypotheses.score) == 1:
        return jax.tree.map(
            lambda x: x[None], process_example(jax.tree.map(lambda x: x[0], (inputs.patches, hypotheses)))
        )
    return map_examples(process_example, (inputs.patches, hypotheses))


def _shift_origins(poses: Pose, offset: Array) -> Pose:
    """Return `poses` [N] for an object frame whose origin is at `offset`."""
    return jax.vmap(compose_poses, (0, None))(poses, Pose(jnp.eye(3), offset))


@dataclass(frozen=True)
class HypothesisSearch:
    """A `Refiner` that returns the best poses among the given ones and those that it finds in the measured points."""

    match_count: int = 384  # Each proposes one pose per rotation about its normal.
    candidate_count: int = 32  # the poses that are verified
    hypothesis_count: int = 6  # the poses that are returned

    def _search_example(self, model: Any, patch: Patch, coarse: PoseHypotheses) -> PoseHypotheses:
        surface, evidence = model.surfaces, coarse.evidence or create_uniform_evidence()
        measurements = measure_patch(patch, surface.diameter)
        matches = match_points(measurements, evidence, self.match_count)
        initial_poses = _shift_origins(coarse.pose, surface.center)
        poses = search_poses(surface, measurements, matches, initial_poses, self.candidate_count)
        ranks = compute_rank(jax.vmap(partial(compute_cues, surface, measurements, matches))(poses))
        poses = select_distinct_poses(poses, ranks, self.hypothesis_count, surface.diameter)
        coarse_pose, coarse_weight = None, jnp.zeros(())
        if coarse.evidence is not None and len(coarse.score):
            coarse_pose, coarse_weight = (
                jax.tree.map(lambda x: x[0], coarse.pose),
                evidence.pose_weight * coarse.valid[0],
            )
        return PoseHypotheses(
            pose=_shift_origins(poses, -surface.center),
            score=jnp.zeros(self.hypothesis_count),
            valid=jnp.full(self.hypothesis_count, matches.is_valid),
            features=SearchFeatures(measurements, matches, coarse_pose, coarse_weight),
        )

    def refine_poses(self, inputs: PipelineInputs, hypotheses: PoseHypotheses) -> PoseHypotheses:
        return _map_hypotheses(self._search_example, inputs, hypotheses._replace(features=None))


def _average_with_coarse_pose(model: ObjectArrays, features: SearchFeatures, pose: Pose) -> Pose:
    if features.coarse_pose is None:
        return pose
    coarse_pose, distance = find_nearest_symmetric_pose(features.coarse_pose, pose, model)
    weights = jnp.stack([1 - features.coarse_weight, features.coarse_weight])
    mean_pose = average_poses(Pose(*map(jnp.stack, zip(pose, coarse_pose))), weights, model.centers)
    return jax.tree.map(partial(jnp.where, distance < _MAX_AVERAGING_DISTANCE * model.diameters), mean_pose, pose)


@dataclass(frozen=True)
class AlignmentRefiner:
    """A `Refiner` that aligns the hypotheses of `HypothesisSearch` with depth, intensities and contours."""

    def _refine_example(self, model: Any, patch: Patch, hypotheses: PoseHypotheses) -> tuple[Pose, Array, Array]:
        surface, features = model.surfaces, hypotheses.features
        # One more copy of the best hypothesis measures the object's size.
        indices = np.append(np.arange(len(hypotheses.score)), 0)
        poses = jax.tree.map(lambda x: x[indices], _shift_origins(hypotheses.pose, surface.center))
        fit_size = np.arange(len(indices)) == len(indices) - 1
        refinements = jax.vmap(partial(refine_pose, surface, features.measurements))(poses, fit_size)
        size_ratios = jnp.full(len(hypotheses.score), refinements.size_ratio[-1])
        refinements = jax.tree.map(lambda x: x[:-1], refinements)
        poses = jax.vmap(partial(_average_with_coarse_pose, model, features))(
            _shift_origins(refinements.pose, -surface.center)
        )
        return poses, jax.vmap(partial(compute_covariance, surface))(refinements), size_ratios

    def refine_poses(self, inputs: PipelineInputs, hypotheses: PoseHypotheses) -> PoseHypotheses:
        poses, covariances, size_ratios = _map_hypotheses(self._refine_example, inputs, hypotheses)
        return hypotheses._replace(pose=poses, covariance=covariances, size_ratio=size_ratios)


@dataclass(frozen=True)
class RenderingVerifier:
    """A `Verifier` that gives the best-ranked hypothesis its probability of being correct, and the others 0."""

    def rank_poses(self, model: Any, hypotheses: Any, cues: Cues) -> Array:
        """Return the ranks [hypothesis] of one example. A subclass may add a prior."""
        return compute_rank(cues)

    def _score_example(self, model: Any, patch: Patch, hypotheses: Any) -> Array:
        surface, (measurements, matches, *_) = model.surfaces, hypotheses.features
        cues = jax.vmap(partial(compute_cues, surface, measurements, matches))(
            _shift_origins(hypotheses.pose, surface.center)
        )
        ranks = jnp.nan_to_num(self.rank_poses(model, hypotheses, cues), nan=-jnp.inf)
        best_pose = jax.tree.map(lambda x: x[jnp.argmax(ranks)], hypotheses.pose)
        _, distances = jax.vmap(partial(find_nearest_symmetric_pose, best_pose, model=model))(hypotheses.pose)
        margin = ranks.max() - jnp.where(distances > _MIN_RIVAL_DISTANCE * model.diameters, ranks, -1e9).max()
        is_best = jnp.arange(len(ranks)) == jnp.argmax(ranks)
        return jnp.where(is_best, compute_confidence(cues, hypotheses.size_ratio, margin), 0)

    def score_poses(self, inputs: PipelineInputs, hypotheses: PoseHypotheses) -> Array:
        return _map_hypotheses(self._score_example, inputs, hypotheses)


def add_registration(pipeline: Pipeline) -> Pipeline:
    """Return `pipeline` followed by the search, the refiner and the verifier."""
    return replace(
        pipeline,
        input_spec=replace(pipeline.input_spec, needs_depth=True, needs_surfaces=True),
        refiners=(*pipeline.refiners, HypothesisSearch(), AlignmentRefiner()),
        verifier=RenderingVerifier(),
    )
