"""The `model.search` setting, which adds the search, refinement and verification to any method."""

from dataclasses import dataclass, replace

from posejax.methods.base import Model, check_field
from posejax.pipeline.registration import add_registration


@dataclass(frozen=True)
class Search:
    """Its fields, after `object_count`, are part of every method's `model` section."""

    object_count: int
    search: bool = False

    def extend_model(self, model: Model) -> Model:
        """Return `model` with the registration components, unless they are disabled or it has its own verifier."""
        if model.pipeline.verifier:
            return model
        model = replace(model, prediction_settings=(*model.prediction_settings, "search"))
        if not self.search:
            return model
        check_field(self, "search", model.pipeline.input_spec.patch_spec is not None, "false for crops of varying size")
        return replace(model, pipeline=add_registration(model.pipeline))
