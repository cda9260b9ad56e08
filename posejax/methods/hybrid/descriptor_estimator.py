"""`hybrid_rgb`'s first poses from pretrained descriptors, and the selection among them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from posejax.geometry.platforms import map_examples
from posejax.geometry.transforms import compose_poses
from posejax.inputs.crops import View
from posejax.inputs.synthetic import Viewpoints
from posejax.inputs.textures import generate_textures
from posejax.methods.hybrid.refiner import FlowRefiner
from posejax.methods.hybrid.view_search import MatchMap, create_match_map, score_poses, search_views
from posejax.methods.hybrid.view_tables import ViewTable, build_view_table
from posejax.methods.zero_shot.method import CROP_MARGIN, ZeroShot
from posejax.methods.zero_shot.weights import load_encoder_params
from posejax.pipeline.protocols import PipelineInputs, PoseHypotheses, Variables
from posejax.registration.matching import Evidence
from posejax.registration.surfaces import build_surface_model, check_faces
from posejax.terminal import show_progress
from posejax.types import Objects, Patch, Pose

if TYPE_CHECKING:
    from posejax.methods.hybrid.rgb import HybridRGB

_SELECTION_STEP_COUNT = 2
_ERROR_WEIGHT = 50.0  # of the refiner's log error, relative to the log likelihood ratios before and after it
_SCORE_SCALE = 30.0  # the log likelihood ratio at which the score is 0.73


def _get_object_row(inputs: PipelineInputs, object_id: Array) -> tuple[ViewTable, Array, Array]:
    """Return the view table, the center and the symmetric rotations of one object."""
    table = ViewTable(*(inputs.variables["descriptors"][name] for name in ViewTable._fields))
    index, objects = jnp.argmax(object_id == inputs.objects.ids), inputs.objects
    return jax.tree.map(lambda x: jnp.asarray(x)[index], (table, objects.centers, objects.symmetries[..., :3]))


def _convert_to_scores(log_ratios: Array) -> Array:
    return jax.nn.sigmoid(log_ratios / _SCORE_SCALE)


@dataclass(frozen=True)
class DescriptorEstimator:
    """A `CoarseEstimator` without training. It searches for the views of the mesh that match DINOv2's tokens."""

    method: "HybridRGB"

    @property
    def _zero_shot(self) -> ZeroShot:
        return ZeroShot(self.method.object_count, self.method.encoder, view_count=self.method.view_count)

    def describe_objects(self, objects: Objects, viewpoints: Viewpoints) -> Variables:
        check_faces(objects)
        encoder_params, rows = load_encoder_params(self.method.encoder), []
        device_params, backgrounds = jax.device_put((encoder_params, generate_textures()))
        with show_progress("Describing", len(objects)) as update_progress:
            for index, (_, model) in enumerate(sorted(objects.items())):
                update_progress(index, model.name)
                table = build_view_table(model, surface := build_surface_model(model), viewpoints)
                rotations = table.rotations[: self.method.view_count]
                descriptors = self._zero_shot.describe_object(model, surface, device_params, backgrounds, rotations)
                rows.append(table._asdict() | descriptors._asdict())
            update_progress(len(objects), "")
        return {"encoder": encoder_params, "descriptors": jax.tree.map(lambda *leaves: np.stack(leaves), *rows)}

    def estimate_poses(self, inputs: PipelineInputs) -> PoseHypotheses:
        def search_example(example: tuple[Patch, Evidence]) -> PoseHypotheses:
            patch, evidence = example
            table, center, symmetries = _get_object_row(inputs, patch.object_id)
            matches = create_match_map(evidence, patch.box, CROP_MARGIN)
            poses, log_ratios = search_views(table, matches, symmetries, self.method.hypotheses)
            poses = jax.vmap(lambda x: evidence.view.to_camera(compose_poses(x, Pose(jnp.eye(3), -center))))(poses)
            features = evidence.view, matches, log_ratios
            return PoseHypotheses(poses, _convert_to_scores(log_ratios), jnp.isfinite(log_ratios), features=features)

        return map_examples(search_example, (inputs.patches, self._zero_shot.compute_evidence(inputs)))


@dataclass(frozen=True)
class HypothesisSelector:
    """A `Refiner` that briefly refines each hypothesis of `DescriptorEstimator`, and keeps the best."""

    refiner: FlowRefiner

    def refine_poses(self, inputs: PipelineInputs, hypotheses: PoseHypotheses) -> PoseHypotheses:
        def refine_hypothesis(poses: Pose) -> Any:
            fits = self.refiner.iterate_fits(inputs, poses, _SELECTION_STEP_COUNT)
            return jax.tree.map(lambda x: x[-1], (fits.pose, fits.log_error))

        def select_pose(example: tuple[Array, tuple[View, MatchMap, Array], Pose, Array]) -> PoseHypotheses:
            object_id, (view, matches, initial_log_ratios), poses, log_errors = example
            table, center, _ = _get_object_row(inputs, object_id)
            centered_poses = jax.vmap(lambda x: view.to_view(compose_poses(x, Pose(jnp.eye(3), center))))(poses)
            log_ratios = score_poses(table, matches, centered_poses)
            ranks = initial_log_ratios + log_ratios - _ERROR_WEIGHT * log_errors
            index = jnp.argmax(jnp.nan_to_num(ranks, nan=-jnp.inf))[None]
            best_poses, log_ratios = jax.tree.map(lambda x: x[index], (poses, log_ratios))
            return PoseHypotheses(best_poses, _convert_to_scores(log_ratios), jnp.isfinite(log_ratios))

        def swap_axes(tree: Any) -> Any:
            return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)

        poses, log_errors = swap_axes(jax.lax.map(refine_hypothesis, swap_axes(hypotheses.pose)))
        return map_examples(select_pose, (inputs.patches.object_id, hypotheses.features, poses, log_errors))
