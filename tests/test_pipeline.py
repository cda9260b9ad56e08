"""The composition of pipeline components, with stub components whose results are known."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
import pytest

from data_pipelines.demo_objects import INTRINSICS, create_demo_objects
from posejax import Pose, UserError
from posejax.object_names import resolve_object_ids
from posejax.pipeline.composition import InputSpec, Pipeline
from posejax.pipeline.estimator import Estimator
from posejax.pipeline.protocols import PoseHypotheses
from posejax.types import PatchSpec, Region

OBJECTS = create_demo_objects()
RGB, BOX = np.zeros((240, 320, 3), np.uint8), np.array([10.0, 10, 20, 20])


@dataclass(frozen=True)
class FixedEstimator:
    """Hypothesis k is at depth `depths[k]`."""

    depths: tuple = (1.0, 2.0, 3.0)
    scores: tuple = (0.5, 0.8, 0.9)
    valid: tuple = (True, True, False)

    def estimate_poses(self, inputs):
        shape = (len(inputs.patches.rgb), len(self.depths))
        depths, scores, valid = (jnp.broadcast_to(jnp.array(x), shape) for x in (self.depths, self.scores, self.valid))
        poses = Pose(jnp.broadcast_to(jnp.eye(3), (*shape, 3, 3)), depths[..., None] * jnp.array([0, 0, 1]))
        return PoseHypotheses(poses, scores, valid)


@dataclass(frozen=True)
class ShiftRefiner:
    """Multiplies x by `factor`, and then adds the object id."""

    factor: float

    def refine_poses(self, inputs, hypotheses):
        def shift_poses(poses, object_ids):
            return poses._replace(translation=poses.translation.at[:, 0].mul(self.factor).at[:, 0].add(object_ids))

        return hypotheses.map_poses(shift_poses, inputs.patches.object_id)


@dataclass(frozen=True)
class DepthVerifier:
    def score_poses(self, inputs, hypotheses):
        return 0.6 / hypotheses.pose.translation[..., 2]


class FixedDetector:
    def detect_regions(self, context, observation, object_ids):
        return [Region(1, BOX, 0.5), Region(2, BOX, 1.0), Region(3, BOX, 0.1)]


def create_estimator(coarse_estimator=None, **components):
    return Estimator(
        Pipeline(InputSpec(PatchSpec(16, 2.0)), coarse_estimator or FixedEstimator(), **components), {}, OBJECTS
    )


@pytest.mark.parametrize(
    ("coarse_estimator", "depth", "score"),
    [(FixedEstimator(), 2, 0.8), (FixedEstimator(depths=(1.0, np.nan, 3.0)), 1, 0.5)],
)
def test_predict_returns_best_valid_finite_hypothesis(coarse_estimator, depth, score):
    (prediction,) = create_estimator(coarse_estimator).predict(RGB, INTRINSICS, boxes=[BOX], objects=[1])
    assert (prediction.pose.translation[2], prediction.score) == pytest.approx((depth, score))


def test_predict_returns_no_pose_without_valid_hypothesis():
    estimator = create_estimator(FixedEstimator(valid=(False,) * 3))
    assert estimator.predict(RGB, INTRINSICS, boxes=[BOX], objects=[1])[0][:3] == (1, None, 0.0)


def test_refiners_run_in_order_and_verifier_selects():
    estimator = create_estimator(refiners=(ShiftRefiner(0.0), ShiftRefiner(10.0)), verifier=DepthVerifier())
    predictions = estimator.predict(RGB, INTRINSICS, boxes=[BOX] * 12, objects=[1, 2, 3] * 4)
    expected = [[11 * object_id, 0, 1] for object_id in [1, 2, 3] * 4]
    np.testing.assert_allclose([prediction.pose.translation for prediction in predictions], expected)
    np.testing.assert_allclose([prediction.score for prediction in predictions], 0.6, rtol=1e-6)


def test_predict_ranks_detections_by_product_of_scores():
    estimator = create_estimator(detector=FixedDetector())
    predictions = estimator.predict(RGB, INTRINSICS)
    np.testing.assert_allclose([(p.object_id, p.score) for p in predictions], [(2, 0.8), (1, 0.4)], rtol=1e-6)
    assert [prediction.object_id for prediction in estimator.predict(RGB, INTRINSICS, objects=["duck"])] == [1]


def test_resolve_object_ids_accepts_names_and_ids():
    assert resolve_object_ids(OBJECTS, " Spool,1,,duck") == resolve_object_ids(OBJECTS, [np.int64(3), "1", "duck"])
    assert resolve_object_ids(OBJECTS, "spool,1,duck") == [3, 1, 1]
    ambiguous = {1: replace(OBJECTS[1], name="2"), 2: replace(OBJECTS[2], name="a"), 3: replace(OBJECTS[3], name="A")}
    assert resolve_object_ids(ambiguous, ["2", 2, "a", "A"]) == [1, 2, 2, 3]
    with pytest.raises(UserError, match=r"no object 'cat'.*duck \(1\)"):
        resolve_object_ids(OBJECTS, "cat")
