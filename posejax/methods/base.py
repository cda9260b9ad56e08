"""The `Method` protocol, its optional extensions, and the model that a config describes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
from jax import Array

from posejax.inputs.synthetic import Viewpoints
from posejax.pipeline.composition import Pipeline
from posejax.pipeline.protocols import PipelineInputs, TrainingContext, TrainingStage, Variables
from posejax.types import Objects, UserError


class Method(Protocol):
    """A frozen dataclass whose fields, after `object_count`, are the `model` section of the config."""

    @property
    def stages(self) -> Sequence[TrainingStage]:
        """The training stages, in order."""

    @property
    def pipeline(self) -> Pipeline:
        """The inference components."""

    @property
    def prediction_settings(self) -> tuple[str, ...]:
        """The fields that may be changed after training."""

    def get_defaults(self, mesh_only: bool) -> Mapping[str, Any]:
        """Return the settings that differ from the common defaults, by dotted key. `mesh_only` means no real images."""


@runtime_checkable
class SupportsTorchImport(Protocol):
    """A method that has a PyTorch original."""

    @property
    def ambiguous_torch_settings(self) -> Mapping[str, str]:
        """The settings that a state dict does not determine, by dotted key, each with the question for the user."""

    def infer_torch_config(self, state_keys: Mapping[str, Collection[str]], benchmark: str) -> Mapping[str, Any]:
        """Return the settings that reproduce the original, given the keys of each stage's state dict."""


@runtime_checkable
class SupportsFeatureMaps(Protocol):
    """A coarse estimator whose intermediate activations can be visualized."""

    def compute_feature_maps(self, inputs: PipelineInputs) -> list[Array]:
        """Return the RGB crops [B, S, S, 3], followed by one mean activation [B, H, W] per backbone stage."""


@runtime_checkable
class SupportsDescriptors(Protocol):
    """A coarse estimator whose variables are computed from the meshes before training."""

    def describe_objects(self, objects: Objects, viewpoints: Viewpoints) -> Variables:
        """Return the "encoder", and the "descriptors" with one row per object in the order of the ids."""


class InputImages(NamedTuple):
    """A batch of training inputs and labels as square images with values in [0, 1]."""

    color: Array  # [B, S, S, 3]
    label: Array  # [B, L, L, 3]: the target's color, by convention its object coordinates
    label_mask: Array  # [B, L, L] bool
    depth: Array | None = None  # [B, S, S]: 0 where it is missing, and brighter where it is nearer
    rendering: Array | None = None  # [B, S, S, 3]


@runtime_checkable
class SupportsPreview(Protocol):
    """A training stage whose inputs can be visualized."""

    def create_input_images(self, inputs: PipelineInputs, keys: Array, context: TrainingContext) -> InputImages:
        """Return the examples that `compute_loss` creates from the same arguments, without reading any variable."""


@dataclass(frozen=True)
class Model:
    """The stages and the pipeline of a method, with any components that the config adds to it."""

    method: Method
    stages: tuple[TrainingStage, ...]
    pipeline: Pipeline
    prediction_settings: tuple[str, ...]

    def initialize_variables(self, key: Array) -> Variables:
        """Return the initial collections of every stage."""
        return {stage.name: dict(stage.initialize_variables(key)) for stage in self.stages}

    def get_variable_shapes(self) -> Variables:
        """Return the shapes and dtypes of the variables, without computing them."""
        return jax.eval_shape(self.initialize_variables, jax.random.key(0))


def check_field(component: Any, name: str, is_valid: bool, requirement: str) -> None:
    """Raise `UserError` unless `is_valid`, naming the `model` setting, its `requirement` and its value."""
    if not is_valid:
        raise UserError(f"model.{name} must be {requirement}, got {getattr(component, name)!r}.")
