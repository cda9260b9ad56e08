"""`init_from`: the initial variables of a run, from another run with other objects or stages."""

import logging
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from posejax import methods
from posejax.pipeline.protocols import Variables
from posejax.runs.directory import Run
from posejax.runs.loading import restore_estimator
from posejax.runs.migration import get_stored_method_class
from posejax.runs.object_matching import find_same_object
from posejax.types import Objects, UserError

logger = logging.getLogger(__name__)


def _get_shapes(variables: Variables) -> dict[tuple[str, ...], tuple[int, ...]]:
    return {path: leaf.shape for path, leaf in flatten_dict(variables).items()}


def _format_shape(shape: tuple[int, ...] | None) -> str:
    return "absent" if shape is None else str(list(shape))


class WarmStart:
    """The variables of `source`, checked against a model whose `model` section is `model_config`.

    An axis whose length depends on the object count has one contiguous block per object, in the order of the ids.
    """

    def __init__(self, source: Run, model_config: Mapping[str, Any], objects: Objects) -> None:
        """Raise `UserError` for the first variable that differs in a stage of both models."""
        method_class = get_stored_method_class(model_config)
        model = methods.build_model(model_config, len(source.objects), method_class)
        stage_names = [stage.name for stage in model.stages]
        estimator, step = restore_estimator(source)
        variables = {name: estimator.variables[name] for name in stage_names if name in estimator.variables}
        if not variables:
            raise UserError(f"{source.path} has none of the stages {', '.join(stage_names)}, so it cannot be loaded.")
        shapes = model.get_variable_shapes()
        stored, expected = _get_shapes(variables), _get_shapes({name: shapes[name] for name in variables})
        for path in sorted(stored | expected, key=lambda path: (stage_names.index(path[0]), path[1] != "params", path)):
            if stored.get(path) != expected.get(path):
                raise UserError(
                    f"{source.path} is incompatible: {'/'.join(path)} is {_format_shape(stored.get(path))} there and "
                    f"{_format_shape(expected.get(path))} here. Omit the model settings that differ from that run's."
                )
        self._variables, self._source_object_count = flatten_dict(variables), len(source.objects)
        source_ids = {object_id: find_same_object(objects[object_id], source.objects) for object_id in sorted(objects)}
        self._source_rows = [None if i is None else sorted(source.objects).index(i) for i in source_ids.values()]
        self._object_axes: dict[tuple[str, ...], int] = {}
        if self._source_rows != list(range(len(source.objects))):
            larger_model = methods.build_model(model_config, len(source.objects) + 1, method_class)
            larger = _get_shapes(larger_model.get_variable_shapes())
            self._object_axes = {
                path: int(np.argmax(np.not_equal(shape, larger[path])))
                for path, shape in stored.items()
                if shape != larger[path]
            }
        names_by_label = {
            "Loaded stages": list(variables),
            "New stages": [name for name in stage_names if name not in variables],
            "Omitted stages": [name for name in source.steps if name not in variables],
            "Loaded objects": [objects[i].name for i, source_id in source_ids.items() if source_id is not None],
            "New objects": [objects[i].name for i, source_id in source_ids.items() if source_id is None],
            "Omitted objects": [x.name for i, x in source.objects.items() if i not in source_ids.values()],
        }
        details = " ".join(f"{label}: {', '.join(names)}." for label, names in names_by_label.items() if names)
        logger.info(f"Starting from {source.path} at step {step:,}. {details}")

    def _transfer_rows(self, stored: np.ndarray, initial: np.ndarray, axis: int) -> np.ndarray:
        stored_blocks = np.split(stored, self._source_object_count, axis)
        blocks = zip(self._source_rows, np.split(initial, len(self._source_rows), axis))
        return np.concatenate([block if row is None else stored_blocks[row] for row, block in blocks], axis)

    def transfer_variables(self, initial_variables: Variables) -> Variables:
        """Return the stages of the source, with the rows of new objects from `initial_variables`."""
        initial = flatten_dict(jax.device_get(initial_variables))
        rows = {
            path: self._transfer_rows(self._variables[path], initial[path], axis)
            for path, axis in self._object_axes.items()
        }
        return unflatten_dict(self._variables | rows)
