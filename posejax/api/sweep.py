"""`run_sweep`, the function behind `posejax sweep`."""

import hashlib
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import posejax
from data_pipelines.detections import FileDetector
from data_pipelines.layouts import TEST_SPLITS
from data_pipelines.sources import open_data_source
from posejax.api.arguments import check_region_arguments, check_training_arguments, to_tuple
from posejax.api.comparison import compare_evaluations
from posejax.api.evaluation import evaluate_run
from posejax.api.training import train_model
from posejax.api.training_setup import collect_settings
from posejax.config.flattening import flatten_config
from posejax.evaluation.protocols import check_metric_key, resolve_protocols
from posejax.evaluation.scoring import check_scoring_options
from posejax.evaluation.tables import TABLE_FORMATS, Table
from posejax.files import read_bytes, read_text, write_text
from posejax.object_names import ObjectNames
from posejax.outputs import claim_directory
from posejax.paths import parse_path
from posejax.runs.checkpoints import get_checkpoint_steps
from posejax.runs.directory import resolve_run_config
from posejax.runs.training_records import compute_label_keys
from posejax.types import PathLike, UserError

logger = logging.getLogger(__name__)


def _name_configs(configs: Sequence[PathLike]) -> dict[str, Path]:
    names = [Path(config).stem for config in configs]
    if not names or len(set(names)) < len(names):
        raise UserError(f"Give config files with distinct names, got: {', '.join(names) or 'none'}.")
    return dict(zip(names, map(Path, configs)))


def _check_and_digest_evaluation(arguments: Mapping[str, Any], metric: str | None) -> str:
    """Validate the `arguments` of `evaluate_run`, and return a digest of them and of the labels and detections."""
    check_region_arguments(arguments["detections"], arguments["regions"])
    check_scoring_options(arguments["protocols"], arguments["quirks"])
    source = open_data_source(arguments["data"]).image_source
    dataset = source.read_split(arguments["split"] or TEST_SPLITS, arguments["objects"])
    if not dataset.has_labels:
        raise UserError(f"{dataset.root}, split {dataset.split}, has no labels to score. Select another --split.")
    check_metric_key(metric, resolve_protocols(dataset, arguments["protocols"]))
    digest = hashlib.sha256(json.dumps([posejax.__version__, arguments], default=str).encode())
    digest.update(compute_label_keys((x.object_id, x.pose) for frame in dataset.frames for x in frame.instances))
    if arguments["detections"]:
        FileDetector(dataset, path := parse_path(arguments["detections"]))
        digest.update(read_bytes(path))
    return digest.hexdigest()


def _train_and_evaluate(
    directory: Path, training: Mapping[str, Any], evaluation: Mapping[str, Any], evaluation_digest: str
) -> None:
    """Complete one run and its evaluation. The file `evaluated` holds the digest of an up-to-date evaluation."""
    run, marker_path = directory / "run", directory / "evaluated"
    previous_steps = get_checkpoint_steps(run)
    if not previous_steps:
        marker_path.unlink(missing_ok=True)
    train_model(run, **training)
    is_current = marker_path.exists() and read_text(marker_path) == evaluation_digest
    if not (
        is_current and previous_steps == get_checkpoint_steps(run) and (directory / "scores/metrics.json").exists()
    ):
        marker_path.unlink(missing_ok=True)
        evaluate_run(run, output_directory=directory / "scores", **evaluation)
        write_text(marker_path, evaluation_digest)


def run_sweep(
    configs: PathLike | Iterable[PathLike],
    output_directory: PathLike,
    *,
    data: PathLike | None = None,
    meshes: PathLike | Iterable[PathLike] = (),
    test_data: PathLike | None = None,
    seeds: int | Iterable[int] = 0,
    steps: int | None = None,
    minutes: float | None = None,
    overrides: Mapping[str, Any] | None = None,
    objects: ObjectNames = "",
    units: str | None = None,
    symmetries: str | Iterable[str] = (),
    check_labels: bool = True,
    split: str | None = None,
    detections: PathLike | None = None,
    regions: str | None = None,
    protocols: str | Iterable[str] = (),
    quirks: str | Iterable[str] = (),
    metric: str | None = None,
) -> Table:
    """Train and evaluate each of `configs` with each of `seeds`, and return their comparison. A repeated call resumes.

    `test_data` defaults to `data`, and `steps` or `minutes` apply to each run. The other arguments are those of
    `train_model`, `evaluate_run` and `compare_evaluations`.

    Raises:
      UserError: at once for invalid arguments. If a run fails, after the others are complete and the table is written.
    """
    directory, config_paths = parse_path(output_directory), _name_configs(to_tuple(configs))
    seeds, overrides = tuple(dict.fromkeys(to_tuple(seeds))), flatten_config(overrides or {})
    objects = ",".join(map(str, to_tuple(objects)))
    training: dict[str, Any] = {"data": data, "meshes": to_tuple(meshes), "steps": steps, "minutes": minutes}
    training |= {"objects": objects if data else "", "units": units, "symmetries": to_tuple(symmetries)}
    check_training_arguments(**training)
    if not (data or test_data):
        raise UserError("With --mesh, give --test-data to evaluate on.")
    if not seeds or "seed" in overrides:
        raise UserError("Give the seeds with --seeds, not with --set.")
    jobs = {f"{name}/seed_{seed}": (path, seed) for seed in seeds for name, path in config_paths.items()}
    for path, seed in jobs.values():
        resolve_run_config(None, collect_settings(path, overrides | {"seed": seed}, {}), "hybrid", not data)
    evaluation: dict[str, Any] = {"data": test_data or data, "split": split}
    evaluation |= {"detections": detections, "regions": regions}
    evaluation |= {"objects": objects, "protocols": to_tuple(protocols), "quirks": to_tuple(quirks)}
    evaluation_digest, failures = _check_and_digest_evaluation(evaluation, metric), {}

    with claim_directory(directory, "sweep"):
        for number, (name, (path, seed)) in enumerate(jobs.items(), 1):
            logger.info(f"Run {number} of {len(jobs)}: {name}")
            arguments = {"config": path, "overrides": overrides | {"seed": seed}, "check_labels": check_labels}
            try:
                _train_and_evaluate(directory / name, training | arguments, evaluation, evaluation_digest)
            except UserError as error:
                failures[name] = f"{name} failed: {error}"
                logger.warning(failures[name])
        if score_directories := {name: directory / name / "scores" for name in jobs if name not in failures}:
            table = compare_evaluations(score_directories, metric=metric)
            table.notes += failures.values()
            for suffix, format_table in TABLE_FORMATS.values():
                write_text(directory / f"table{suffix}", format_table(table))
            logger.info(f"The table is in {directory / 'table.md'}, and as .csv and .tex.")
    if failures:
        raise UserError("\n".join([f"{len(failures)} of {len(jobs)} runs failed.", *failures.values()]))
    return table
