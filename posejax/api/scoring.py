"""`score_results`, the function behind `posejax score`."""

import json
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from data_pipelines.layouts import TEST_SPLITS
from data_pipelines.mat_results import read_mat_results
from data_pipelines.sources import open_data_source
from posejax.api.arguments import to_tuple
from posejax.evaluation.bop_names import find_bop_name, get_vsd_delta, override_vsd_delta
from posejax.evaluation.consistency import check_ids
from posejax.evaluation.report import EVALUATION_NAMES, write_evaluation
from posejax.evaluation.results import read_results
from posejax.evaluation.scoring import check_scoring_options, score, select_task
from posejax.object_names import ObjectNames
from posejax.outputs import claim_files
from posejax.paths import parse_path, resolve_path
from posejax.runs.process import enable_compilation_cache
from posejax.types import PathLike, UserError


def score_results(
    results: PathLike,
    *,
    data: PathLike,
    split: str | None = None,
    output_directory: PathLike | None = None,
    objects: ObjectNames = "",
    protocols: str | Iterable[str] = (),
    quirks: str | Iterable[str] = (),
    all_instances: bool = False,
    regions: str = "unknown",
    vsd_delta_mm: float | None = None,
    use_icp: bool = False,
) -> dict[str, Any]:
    """Score any method's results, and return the contents of `metrics.json`.

    `results` is a BOP results file, or a directory of PoseCNN's or DenseFusion's `.mat` files for YCB-Video.
    `use_icp` selects PoseCNN's poses after ICP. `regions` describes the method's detections, and is only recorded.
    See `evaluate_run` for the other arguments.
    """
    enable_compilation_cache()
    check_scoring_options(protocols := to_tuple(protocols), quirks := to_tuple(quirks))
    path = parse_path(results)
    if use_icp and not path.is_dir():
        raise UserError(f"--icp applies to a directory of PoseCNN's .mat files, and {path} is not a directory.")
    dataset = open_data_source(data).image_source.read_split(split or TEST_SPLITS, objects, all_instances)
    if not dataset.has_labels:
        raise UserError(
            f"{data}, split {dataset.split}, has no labels (scene_gt.json). Submit {path.name} to BOP's evaluation "
            "server, or select another --split."
        )
    if path.is_dir():
        rows, method = read_mat_results(path, dataset, use_icp), resolve_path(path).name + " with ICP" * use_icp
    else:
        rows, (method, _, submission_name) = read_results(path), path.stem.partition("_")
        if bop_name := find_bop_name(submission_name.partition("-")[0]):  # The toolkit identifies the dataset by it.
            dataset = replace(dataset, vsd_delta=min(dataset.vsd_delta, get_vsd_delta(bop_name)))
    dataset = select_task(override_vsd_delta(dataset, vsd_delta_mm), protocols)
    check_ids(path, [row[:3] for row in rows], dataset, "obj_id")
    directory = parse_path(output_directory) if output_directory else None
    with claim_files(directory, EVALUATION_NAMES) if directory else nullcontext():
        evaluation = score(dataset, rows, protocols, quirks, method, regions)
        if directory:
            write_evaluation(evaluation, directory)
    return json.loads(json.dumps(evaluation.metrics))
