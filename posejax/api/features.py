"""`draw_feature_maps`, the function behind `posejax features`."""

from collections.abc import Iterable
from itertools import islice

import jax
from PIL import Image

from data_pipelines.detections import GroundTruthDetector
from data_pipelines.layouts import TEST_SPLITS, select_objects
from data_pipelines.sources import open_data_source
from posejax.api.arguments import to_tuple
from posejax.evaluation.features import draw_feature_grid
from posejax.evaluation.inference import extract_detected_patches
from posejax.inputs.patches import stack_patches
from posejax.methods.base import SupportsFeatureMaps
from posejax.object_names import ObjectNames
from posejax.pipeline.protocols import PipelineInputs
from posejax.runs.loading import load
from posejax.types import PathLike, UserError


def draw_feature_maps(
    runs: PathLike | Iterable[PathLike],
    *,
    data: PathLike,
    split: str | None = None,
    objects: ObjectNames = "",
    count: int = 4,
) -> Image.Image:
    """Draw the mean activations of each run's first two stages for `count` instances, as in FusionNetV2's Figure 1."""
    estimators = {str(run): load(run) for run in to_tuple(runs)}
    dataset = open_data_source(data).image_source.read_split(split or TEST_SPLITS, objects)
    for estimator in estimators.values():
        dataset = select_objects(dataset, estimator.objects)
    frames = [frame for frame in dataset.frames if frame.instances]
    frames, detector, maps_by_run = frames[:: max(len(frames) // count, 1)][:count], GroundTruthDetector(dataset), {}
    for name, estimator in estimators.items():
        if not isinstance(component := estimator.pipeline.coarse_estimator, SupportsFeatureMaps):
            raise UserError(f"{name} has no feature maps to draw. Give runs of fusionnetv2, fusionnet or epropnp.")
        scored_patches = islice(extract_detected_patches(estimator, detector, frames, dataset.objects), count)
        if not (patches := [patch for patch, _ in scored_patches]):
            raise UserError(f"{data}, split {dataset.split}, has no object that all the runs were trained on.")
        inputs = PipelineInputs(estimator.variables, stack_patches(patches), estimator.object_arrays)
        maps_by_run[name] = jax.jit(component.compute_feature_maps)(inputs)
    return draw_feature_grid(maps_by_run)
