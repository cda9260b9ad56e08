"""Everything that runs of earlier releases need: the settings that their formats lack, and their networks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from posejax import methods
from posejax.config.flattening import flatten_config
from posejax.config.validation import KEYS_MUTABLE_ON_RESUME
from posejax.geometry.meshes import compute_bounds
from posejax.layers.assa import ASSA
from posejax.layers.basic import Mode
from posejax.layers.ebb import LightEBB
from posejax.layers.hybrid import HybridNet
from posejax.methods.hybrid.method import Hybrid
from posejax.methods.hybrid.rgb import HybridRGB
from posejax.ops.points import compute_squared_distances
from posejax.types import ObjectModel, Objects

FORMAT_VERSION = 5

# By format version: the keys that it added, with the values that reproduce the behavior of earlier versions.
_ADDED_KEYS: dict[int, dict[str, Any]] = {
    2: {
        "backbone_weights": "",
        "augment.background": 0.0,
        "augment.occlusion": 0.0,
        "data.backgrounds": "",
        "model.segmenter_share": 0.0,
        "model.segmenter_side": 320,
        "model.segmenter_width": 16,
        "renders.reuse": 4,
        "renders.share": 0.0,
    },
    4: {"augment.occluder_size": 0.5, "augment.blur": 0.0, "augment.shading": 0.0},
    5: {
        "model.search": False,
        "renders.neighbors": 0,
        "renders.all_views": False,
        "renders.appearance": 0.0,
        "renders.up": "",
        "renders.upright_share": 1.0,
        "init_from": "",
        "norm_batch_size": 0,
        "log.block_steps": 0,
        "log.profile": False,
    },
}
_ADDED_HYBRID_KEYS: dict[int, dict[str, Any]] = {
    2: {
        "model.looks": 1,
        "model.monte_carlo_weight": 0.0,
        "model.refine": False,
        "model.sensor_error": 0.003,
        "model.step_weight": 0.0,
    },
    3: {"model.fine_blocks": 0, "model.learnt_weights": False, "model.early_blocks": True},
}
_ADDED_RGB_KEYS: dict[int, dict[str, Any]] = {
    4: {"model.refiner_share": 0.0, "model.refiner_steps": 8},
    5: {
        "model.refiner_backbone": "shufflenet",
        "model.refiner_noise": 1.0,
        "model.encoder": "",
        "model.view_count": 192,
        "model.hypotheses": 4,
        "model.support_axis": "",
    },
}
_ADDED_REGRESSION_KEYS: dict[int, dict[str, Any]] = {5: {"model.shape_weight": 0.0}}
_ADDED_KEYS_BY_MODEL = {
    "densefusion": [_ADDED_REGRESSION_KEYS],
    "lightfusion": [_ADDED_REGRESSION_KEYS],
    "hybrid": [_ADDED_HYBRID_KEYS],
    "hybrid_rgb": [_ADDED_HYBRID_KEYS, _ADDED_RGB_KEYS],
}


def migrate_config(config: dict[str, Any], version: int) -> dict[str, Any]:
    """Return the complete current equivalent of a `config` that was stored in format `version`."""
    values = flatten_dict(config, sep=".")
    for added_keys in (_ADDED_KEYS, *_ADDED_KEYS_BY_MODEL.get(values["model.name"], ())):
        for key_version in range(version, FORMAT_VERSION + 1):  # Its own format may have gained keys.
            values = added_keys.get(key_version, {}) | values
    return unflatten_dict(values, sep=".")


def get_resume_defaults(config: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Return the defaults under which the command that started a run resumes it.

    Defaults differ between format versions, so for an earlier `version` the stored `config` replaces them.
    """
    values = flatten_config(config) if version < FORMAT_VERSION else {}
    return {key: value for key, value in values.items() if not key.startswith(KEYS_MUTABLE_ON_RESUME)}


def restore_stored_meshes(stored: Objects, objects: Objects, with_symmetries: bool) -> Objects:
    """Return `objects` with the meshes, and optionally the symmetries, in `stored` where the surfaces are equal.

    A run of format 1-4 resumes with these, because its release read colors and found symmetries differently.
    """
    fields = ("mesh", *("symmetric", "discrete_symmetries", "continuous_symmetries") * with_symmetries)

    def restore_object(model: ObjectModel) -> ObjectModel:
        other = stored.get(model.id, model)
        is_equal = np.allclose(compute_bounds(model.mesh), compute_bounds(other.mesh), atol=1e-6)
        is_equal &= len(model.scoring_mesh.faces) == len(other.scoring_mesh.faces)
        return replace(model, **{name: getattr(other, name) for name in fields}) if is_equal else model

    return {object_id: restore_object(model) for object_id, model in objects.items()}


class _EarlyHybridNet(HybridNet):
    """The network of runs with `model.early_blocks`: EBBs on the features, and two ASSA blocks."""

    def _boost_edges(self, x: Array, image: Array, mode: Mode, name: str) -> Array:
        return LightEBB(name=name)(x, mode)

    def _encode_points(self, cloud: Array, features: Array, mode: Mode) -> Array:
        batch_size, width = len(cloud), self.width
        points = cloud.reshape(batch_size, -1, 3)
        centers, x = ASSA((width, 3 * width, 2 * width), 32, 0.6, 16, name="assa1")(points, features, mode)
        centers, x = ASSA((2 * width, 3 * width, 4 * width), None, 1.2, 8, name="assa2")(centers, x, mode)
        distances = jax.vmap(compute_squared_distances)(cloud[:, ::2, ::2].reshape(batch_size, -1, 3), centers)
        return nn.softmax(-10 * distances).astype(x.dtype) @ x


@dataclass(frozen=True)
class _EarlyBlocksMixin:
    """The `early_blocks` setting, which the hybrids of release 0.1.0 and earlier store."""

    early_blocks: bool = False

    @property
    def network_class(self) -> type[HybridNet]:
        return _EarlyHybridNet if self.early_blocks else HybridNet


@dataclass(frozen=True)
class _StoredHybrid(_EarlyBlocksMixin, Hybrid):
    pass


@dataclass(frozen=True)
class _StoredHybridRGB(_EarlyBlocksMixin, HybridRGB):
    pass


_CLASSES_WITH_EARLY_BLOCKS: dict[str, methods.MethodClass] = {"hybrid": _StoredHybrid, "hybrid_rgb": _StoredHybridRGB}


def get_stored_method_class(model_config: Mapping[str, Any]) -> methods.MethodClass:
    """Return the class whose fields are those of a migrated `model` section."""
    name = model_config["name"]
    if "early_blocks" in model_config and name in _CLASSES_WITH_EARLY_BLOCKS:
        return _CLASSES_WITH_EARLY_BLOCKS[name]
    return methods.get_method_class(name)
