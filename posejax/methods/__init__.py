"""The method registry. Other packages add methods through the entry-point group `posejax.methods`."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from importlib.metadata import entry_points
from typing import Any

from posejax.methods.base import Method, Model
from posejax.methods.densefusion import DenseFusion
from posejax.methods.fusionnet import EProPnP, FusionNet, FusionNetV2
from posejax.methods.hybrid.method import Hybrid
from posejax.methods.hybrid.rgb import HybridRGB
from posejax.methods.lightfusion import LightFusion
from posejax.methods.search import Search
from posejax.methods.segmenter.component import Segmenter
from posejax.methods.zero_shot.method import ZeroShot
from posejax.types import UserError

ENTRY_POINT_GROUP = "posejax.methods"

MethodClass = Callable[..., Method]

METHODS: dict[str, MethodClass] = {
    "hybrid": Hybrid,
    "hybrid_rgb": HybridRGB,
    "zero_shot": ZeroShot,
    "lightfusion": LightFusion,
    "fusionnetv2": FusionNetV2,
    "densefusion": DenseFusion,
    "fusionnet": FusionNet,
    "epropnp": EProPnP,
}
# Their fields are part of every `model` section.
_EXTENSIONS: tuple[Callable[..., Segmenter | Search], ...] = (Segmenter, Search)


def select_default_method(has_depth: bool) -> str:
    """Return the name of the method to train if the user names none."""
    return "hybrid" if has_depth else "hybrid_rgb"


def get_method_class(name: str) -> MethodClass:
    """Return a built-in method, or load the one that an installed package registers as `name`."""
    if name in METHODS:
        return METHODS[name]
    plugins = entry_points(group=ENTRY_POINT_GROUP)
    if name not in plugins.names:
        raise UserError(
            f"There is no model {name!r}. Install the package that provides it, or choose one of: "
            f"{', '.join([*METHODS, *sorted(plugins.names)])}."
        )
    return plugins[name].load()


def _get_config_fields(component: Any) -> dict[str, Any]:
    return {field.name: getattr(component, field.name) for field in fields(component)[1:]}


def get_model_defaults(method_class: MethodClass) -> dict[str, Any]:
    """Return the default `model` section for a method, without its "name"."""
    return {key: value for cls in (method_class, *_EXTENSIONS) for key, value in _get_config_fields(cls(1)).items()}


def build_model(model_config: Mapping[str, Any], object_count: int, method_class: MethodClass | None = None) -> Model:
    """Build the model for a complete `model` section. `method_class` replaces the class that it names."""
    # JSON stores tuples as lists, and components must be hashable.
    values: dict[str, Any] = {key: tuple(x) if isinstance(x, list) else x for key, x in model_config.items()}
    name = values.pop("name")
    extensions = [
        cls(object_count, **{key: values.pop(key) for key in _get_config_fields(cls(1))}) for cls in _EXTENSIONS
    ]
    method = (method_class or get_method_class(name))(object_count, **values)
    model = Model(method, tuple(method.stages), method.pipeline, method.prediction_settings)
    for extension in extensions:
        model = extension.extend_model(model)
    return model
