"""`preview_inputs`, the function behind `posejax preview`."""

from collections.abc import Iterable, Mapping
from typing import Any

from PIL import Image

from data_pipelines.io.custom_meshes import read_custom_objects
from data_pipelines.sources import open_data_source
from data_pipelines.sources.directory import DirectorySource, SampledDirectorySource
from data_pipelines.sources.mesh import MeshSource
from posejax.api.arguments import check_training_arguments, to_tuple
from posejax.api.training_setup import collect_settings, open_model_and_data, resolve_source_config
from posejax.object_names import ObjectNames
from posejax.paths import parse_path
from posejax.runs.process import enable_compilation_cache
from posejax.training.preview import compute_preview_examples
from posejax.training.preview_sheet import draw_preview_sheet
from posejax.types import PathLike, UserError

_MAX_EXAMPLE_COUNT = 256


def preview_inputs(
    *,
    data: PathLike | None = None,
    meshes: PathLike | Iterable[PathLike] = (),
    model: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    config: PathLike | None = None,
    init_from: PathLike | None = None,
    objects: ObjectNames = "",
    units: str | None = None,
    symmetries: str | Iterable[str] = (),
    with_segmenter: bool | None = None,
    count: int = 16,
) -> Image.Image:
    """Draw `count` training examples as each network receives them, with their labels.

    The other arguments are those of `train_model`. Labels are not checked, so that wrong ones can be inspected.
    """
    mesh_paths, symmetries = list(map(parse_path, to_tuple(meshes))), to_tuple(symmetries)
    objects = ",".join(map(str, to_tuple(objects)))
    check_training_arguments(data, mesh_paths, None, None, objects, units, symmetries)
    if not 1 <= count <= _MAX_EXAMPLE_COUNT:
        raise UserError(f"count must be in [1, {_MAX_EXAMPLE_COUNT}], got {count}.")
    enable_compilation_cache()
    options = {"model.name": model, "data.objects": objects}
    settings = collect_settings(config, overrides, options, with_segmenter, init_from)
    source = open_data_source(data) if data else MeshSource(read_custom_objects(mesh_paths, units, symmetries))
    if isinstance(source, DirectorySource):  # Reading every image of a benchmark would take minutes.
        source = SampledDirectorySource(source.root, _MAX_EXAMPLE_COUNT)
    resolved_config = resolve_source_config(source, None, settings)
    built_model, training_data = open_model_and_data(source, resolved_config, check_labels=False)
    examples = compute_preview_examples(built_model, resolved_config, training_data, count)
    return draw_preview_sheet(examples, training_data.objects)
