"""The composition of a detector, a coarse estimator, refiners and a verifier."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from posejax.geometry.cameras import compute_mask_box
from posejax.inputs.patches import Window, create_snapped_window, create_square_window
from posejax.pipeline.protocols import CoarseEstimator, Detector, PipelineInputs, PoseEstimate, Refiner, Verifier
from posejax.types import PatchSpec


@dataclass(frozen=True)
class InputSpec:
    """What a pipeline requires of each region."""

    patch_spec: PatchSpec | None  # None selects DenseFusion's unresized windows, whose size varies.
    needs_depth: bool = False
    needs_mask: bool = False  # The window is then centered on the mask, not on the box.
    needs_surfaces: bool = (
        False  # Whether `ObjectArrays.surfaces` is read. Pixels outside a given mask are then ignored.
    )
    needs_initial_pose: bool = False  # Regions are then `PosedRegion`s, and a patch's pose is the one to refine.

    def create_window(self, box: np.ndarray, mask: np.ndarray | None, image_shape: tuple[int, ...]) -> Window:
        """Return the part of an image to extract for a region. `mask` is read only if `needs_mask`."""
        if self.patch_spec is None:
            return create_snapped_window(box, image_shape)
        return create_square_window(
            compute_mask_box(mask) if self.needs_mask and mask is not None else box, *self.patch_spec
        )


@dataclass(frozen=True)
class Pipeline:
    """The components between an image and its poses."""

    input_spec: InputSpec
    coarse_estimator: CoarseEstimator
    refiners: tuple[Refiner, ...] = ()
    verifier: Verifier | None = None
    detector: Detector | None = field(default=None, compare=False)  # It is not part of the compilation's key.
    support_axis: str = field(default="", compare=False)  # If set, an image's objects stand on one plane, with it up.

    def estimate_poses(self, inputs: PipelineInputs) -> PoseEstimate:
        """Run the compiled components, and return each patch's best-scored valid hypothesis, or a score of 0."""
        hypotheses = self.coarse_estimator.estimate_poses(inputs)
        for refiner in self.refiners:
            hypotheses = refiner.refine_poses(inputs, hypotheses)
        scores = self.verifier.score_poses(inputs, hypotheses) if self.verifier else hypotheses.score
        rotations, translations = hypotheses.pose
        valid = hypotheses.valid & jnp.isfinite(scores + rotations.sum(axis=(2, 3)) + translations.sum(axis=2))
        best_indices = jnp.argmax(jnp.where(valid, scores, -jnp.inf), axis=1)
        estimates = PoseEstimate(
            hypotheses.pose, jnp.where(valid, scores, 0), valid, hypotheses.covariance, hypotheses.size_ratio
        )
        return jax.vmap(lambda example, index: jax.tree.map(lambda x: x[index], example))(estimates, best_indices)
