"""`posejax eval`."""

from typing import Any

import click

import posejax
from posejax.api.arguments import check_region_arguments
from posejax.cli import options
from posejax.cli.runtime import configure_process, print_metrics


@click.command("eval")
@click.argument("run", type=options.DIRECTORY)
@options.data
@options.output_directory
@options.split
@options.detections
@options.regions
@click.option("--initial-poses", type=options.FILE, help="Poses to refine: a BOP results file or a poses.json.")
@options.objects
@options.protocols
@options.quirks
@options.all_instances
@options.vsd_delta
@options.overrides
@options.add_host_options
def run_command(coordinator: str | None, host_count: int | None, host_index: int | None, **arguments: Any) -> None:
    """Predict poses on a split and score them."""
    check_region_arguments(arguments["detections"], arguments["regions"], arguments["initial_poses"])
    configure_process(coordinator, host_count, host_index)
    print_metrics(posejax.evaluate_run(**arguments), arguments["output_directory"])
