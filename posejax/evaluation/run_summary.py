"""The entries of `metrics.json` that describe the evaluated run."""

from collections.abc import Mapping
from typing import Any

from posejax.pipeline.estimator import Estimator
from posejax.pipeline.model_size import count_multiply_accumulates, count_parameters
from posejax.runs.directory import Run


def describe_run(
    run: Run, overrides: Mapping[str, Any], estimator: Estimator, step: int, counts_operations: bool
) -> dict[str, Any]:
    """Return the config of `run` under `overrides`, and the size of its method, without a segmenter or the search."""
    method, variables, flop_count = run.build_model(overrides).method, estimator.variables, None
    networks = [variables[stage.name] for stage in method.stages]
    networks += [{"params": variables["encoder"]}] if "encoder" in variables else []
    if counts_operations:
        arguments = variables, estimator.object_arrays, run.config["data"]["patch_size"]
        flop_count = 2 * count_multiply_accumulates(method.pipeline, *arguments)
    return {
        "config": run.config | {"model": run.resolve_model_config(overrides)},
        "seed": run.config["seed"],
        "step": step,
        "total_steps": run.total_steps,
        "training_fingerprint": run.fingerprint,
        "parameter_count": sum(map(count_parameters, networks)),
        "flop_count": flop_count,
    }
