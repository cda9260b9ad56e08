"""The benchmark registry and its command: `python -m benchmarks [NAME...] --json FILE`."""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path

import click

from benchmarks.harness import Case, measure_case
from posejax.evaluation.tables import Table
from posejax.files import write_json
from posejax.runs.process import configure_allocator


def _build_case(module_name: str, function_name: str, *arguments: object) -> Case:
    """Import `module_name` on demand and build its case, so that a case requires only its baseline's packages."""
    return getattr(import_module(f"benchmarks.{module_name}"), function_name)(*arguments)


CASES: dict[str, Callable[[], Case]] = {
    "hybrid/infer/1": partial(_build_case, "networks", "build_hybrid_inference_case", False),
    "hybrid/search/1": partial(_build_case, "networks", "build_hybrid_inference_case", True),
    "hybrid/train/16": partial(_build_case, "networks", "build_hybrid_training_case"),
    "zero_shot/encode/1": partial(_build_case, "zero_shot", "build_encoder_case"),
    "zero_shot/infer/1": partial(_build_case, "zero_shot", "build_inference_case"),
    "zero_shot/refine/1": partial(_build_case, "zero_shot", "build_inference_case", True),
    "zero_shot/onboard": partial(_build_case, "zero_shot", "build_onboarding_case"),
    "track/step": partial(_build_case, "tracking", "build_step_case"),
    "lightfusion/infer/1": partial(_build_case, "networks", "build_inference_case", "lightfusion", 1),
    "lightfusion/infer/16": partial(_build_case, "networks", "build_inference_case", "lightfusion", 16),
    "lightfusion/train/16": partial(_build_case, "networks", "build_training_case", "lightfusion", 16),
    "densefusion/infer/1": partial(_build_case, "networks", "build_inference_case", "densefusion", 1),
    "densefusion/train/16": partial(_build_case, "networks", "build_training_case", "densefusion", 16),
    "fusionnetv2/infer/1": partial(_build_case, "rgb_networks", "build_inference_case", "fusionnetv2", 1),
    "fusionnetv2/infer/16": partial(_build_case, "rgb_networks", "build_inference_case", "fusionnetv2", 16),
    "fusionnetv2/train/16": partial(_build_case, "rgb_networks", "build_training_case", "fusionnetv2", 16),
    "epropnp/infer/1": partial(_build_case, "rgb_networks", "build_inference_case", "epropnp", 1),
    "epropnp/train/16": partial(_build_case, "rgb_networks", "build_training_case", "epropnp", 16),
    "onnx/hybrid": partial(_build_case, "onnx_export", "build_inference_case", "hybrid", False),
    "onnx/hybrid/search": partial(_build_case, "onnx_export", "build_inference_case", "hybrid", True),
    "onnx/hybrid_rgb": partial(_build_case, "onnx_export", "build_inference_case", "hybrid_rgb", False),
    "onnx/lightfusion": partial(_build_case, "onnx_export", "build_inference_case", "lightfusion", False),
    "pnp/lm": partial(_build_case, "pnp", "build_levenberg_marquardt_case"),
    "pnp/monte_carlo": partial(_build_case, "pnp", "build_monte_carlo_case"),
    "geometry/rasteriser": partial(_build_case, "geometry", "build_rasterizer_case"),
    "geometry/fps": partial(_build_case, "geometry", "build_farthest_point_case"),
    "geometry/ball_query": partial(_build_case, "geometry", "build_ball_query_case"),
    "input/tfdata": partial(_build_case, "inputs", "build_tfdata_case"),
    "score/adds": partial(_build_case, "scoring", "build_add_s_case"),
    "score/mssd": partial(_build_case, "scoring", "build_mssd_case"),
    "score/vsd": partial(_build_case, "scoring", "build_vsd_case"),
}


def _matches_case(name: str, case_name: str) -> bool:
    """Return whether `name` equals `case_name` or, if it is not a key of `CASES`, is a prefix of it."""
    return case_name == name if name in CASES else case_name.startswith(name)


def _format_comparison(posejax_seconds: float, baseline_seconds: float | None) -> list[str]:
    """Return the table cells of a baseline: its time in milliseconds, and its ratio to `posejax_seconds`."""
    if baseline_seconds is None:
        return ["", ""]
    return [f"{1000 * baseline_seconds:.3f}", f"{baseline_seconds / posejax_seconds:.2f}"]


@click.command()
@click.argument("names", nargs=-1)
@click.option("--json", "json_file", type=click.Path(dir_okay=False, path_type=Path), help="Write the results as JSON.")
@click.option("--seconds", "duration_seconds", default=6.0, show_default=True, help="Minimum duration per benchmark.")
@click.option("--no-torch-compile", is_flag=True, help="Omit the torch.compile baselines, which take minutes to build.")
def main(names: tuple[str, ...], json_file: Path | None, duration_seconds: float, no_torch_compile: bool) -> None:
    """Time posejax against its baselines. Each of NAMES is a benchmark name or a prefix. Default: all benchmarks."""
    for name in names:
        if not any(_matches_case(name, case_name) for case_name in CASES):
            raise click.UsageError(f"Unknown benchmark {name!r}. Expected one of: {', '.join(CASES)}.")
    configure_allocator()  # As in the posejax commands. It also applies to the baselines, which share the process.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch also needs GPU memory.
    results, rows = [], []
    for case_name, build_case in CASES.items():
        if names and not any(_matches_case(name, case_name) for name in names):
            continue
        click.echo(f"Timing {case_name}", err=True)
        case = build_case()._replace(run_compiled_baseline=None) if no_torch_compile else build_case()
        results.append(result := measure_case(case_name, case, duration_seconds))
        cells = [case_name, f"{1000 * result['ours_s']:.3f}"]
        for key in ("baseline_s", "compiled_baseline_s"):
            cells += _format_comparison(result["ours_s"], result[key])
        rows.append([*cells, f"{result['compile_s']:.1f}", result["baseline"]])
        if json_file:
            write_json(json_file, results)
    header = [
        "Benchmark",
        "posejax, ms",
        "Baseline, ms",
        "Ratio",
        "torch.compile, ms",
        "Ratio",
        "Compile, s",
        "Baseline",
    ]
    Table(f"Median times on {results[0]['device']}", header, rows).print_table()


if __name__ == "__main__":
    main()
