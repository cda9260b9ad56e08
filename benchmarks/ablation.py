"""An ablation study of the hybrid method on validation frames: `python -m benchmarks.ablation DATA OUT`."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import jax
import numpy as np

from data_pipelines.sources import open_data_source
from posejax import methods
from posejax.config.overrides import resolve_config
from posejax.evaluation.tables import Table
from posejax.inputs.augment import Augmentation
from posejax.inputs.patches import select_patches, stack_patches
from posejax.runs.directory import open_run
from posejax.runs.loading import load
from posejax.runs.process import speed_up
from posejax.training.loop import TrainingLoop
from posejax.training.monitor import compute_validation_errors
from posejax.types import Patch

BASE_OVERRIDES = {"data.holdout": 0.33, "log.evaluations": 1, "optimiser.name": "muon", "augment.occlusion": 0.3}
BASE_OVERRIDES |= {"renders.share": 0.0, "model.refine": False, "model.search": False, "model.looks": 1}
# The training overrides and the prediction overrides of each table row.
VARIANTS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "Baseline": ({}, {}),
    "With refinement": ({}, {"model.refine": True, "model.sensor_error": 0.0}),
    "With three views": ({}, {"model.looks": 3}),
    "Without depth residuals": ({}, {"model.depth_weight": 0.0}),
    "With AdamW": ({"optimiser.name": "adamw"}, {}),
    "With 50% renders": ({"renders.share": 0.5}, {}),
    "Without EBB": ({"model.ebb": False}, {}),
    "Without ASSA": ({"model.assa": False}, {}),
    "With the Monte-Carlo loss": ({"model.monte_carlo_weight": 0.003}, {}),
}


def _occlude_patches(patches: Sequence[Patch], textures: np.ndarray) -> list[Patch]:
    """Return four copies of each of `patches`, each occluded by a random ellipse filled from `textures`."""
    batch = stack_patches([*patches] * 4)
    keys = jax.random.split(jax.random.key(1), len(batch.rgb))
    occlude_batch = jax.jit(jax.vmap(Augmentation(occlusion=1).augment_surroundings, (0, 0, None)))
    occluded_batch = jax.device_get(occlude_batch(keys, batch, textures))
    return [select_patches(occluded_batch, index) for index in range(len(batch.rgb))]


def _format_mean_error(errors: np.ndarray) -> str:
    """Format the mean and the standard error of `errors`, clipped to 0.2 diameters, in percent."""
    clipped_errors = np.minimum(errors, 0.2)
    return f"{100 * clipped_errors.mean():.2f} ± {100 * clipped_errors.std() / len(errors) ** 0.5:.2f}"


@click.command()
@click.argument("data_directory", metavar="DATA", type=click.Path(exists=True, path_type=Path))
@click.argument("output_directory", metavar="OUT", type=click.Path(path_type=Path))
@click.option("--steps", "step_count", default=700, show_default=True)
def main(data_directory: Path, output_directory: Path, step_count: int) -> None:
    """Train or reuse a run in OUT for each variant. Errors are mean ADD(-S), clipped to 20% of the diameter."""
    speed_up()
    base_config = resolve_config(BASE_OVERRIDES)
    base_model = methods.build_model(base_config.model, 1)  # It selects the inputs to read, for any object count.
    data = open_data_source(data_directory).open_training_data(base_config, base_model, check_labels=False)
    occluded_patches = _occlude_patches(data.validation_patches, data.backgrounds.textures)
    rows = []
    for name, (training_overrides, prediction_overrides) in VARIANTS.items():
        run_directory = output_directory / ("-".join(training_overrides) or "base")
        config = resolve_config(BASE_OVERRIDES | training_overrides | {"steps": step_count})
        TrainingLoop(methods.build_model(config.model, len(data.objects)), config, data).train_run(run_directory)
        estimator = load(run_directory, prediction_overrides)
        unoccluded_errors = compute_validation_errors(estimator, data.validation_patches)  # Includes compilation.
        start_time = time.perf_counter()
        occluded_errors = compute_validation_errors(estimator, occluded_patches)
        pose_seconds = (time.perf_counter() - start_time) / len(occluded_patches)
        step_seconds = 1 / np.median([row["steps_per_second"] for row in open_run(run_directory).read_history()])
        error_cells = map(_format_mean_error, (unoccluded_errors, occluded_errors))
        rows.append([name, *error_cells, f"{1000 * step_seconds:.0f}", f"{1000 * pose_seconds:.1f}"])
        click.echo(" | ".join(rows[-1]))
    Table(f"After {step_count} steps", ["", "Error, %", "Occluded, %", "Step, ms", "Pose, ms"], rows).print_table()


if __name__ == "__main__":
    main()
