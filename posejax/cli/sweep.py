"""`posejax sweep`."""

from typing import Any

import click

import posejax
from posejax.cli import options
from posejax.cli.runtime import configure_process


def _parse_seeds(context: click.Context, parameter: click.Parameter, text: str) -> list[int]:
    try:
        return list(map(int, text.split(",")))
    except ValueError as error:
        raise click.BadParameter(f"Expected integers such as 0,1,2, got {text!r}.") from error


@click.command("sweep")
@click.argument("configs", metavar="CONFIG...", nargs=-1, required=True, type=options.FILE)
@click.option("--data", type=options.DIRECTORY, help="A data set to train on. Its layout is detected.")
@options.add_mesh_options
@click.option("--test-data", type=options.DIRECTORY, help="The data set to evaluate on. Default: --data.")
@options.output_directory
@click.option("--seeds", default="0", show_default=True, metavar="LIST", callback=_parse_seeds, help="Such as 0,1,2.")
@options.steps
@options.minutes
@options.overrides
@options.objects
@options.no_check
@options.split
@options.detections
@options.regions
@options.protocols
@options.quirks
@options.metric
def run_command(no_check: bool, **arguments: Any) -> None:
    """Train and evaluate each config with each seed, and compare them. The same command again resumes it."""
    configure_process()
    posejax.run_sweep(**arguments, check_labels=not no_check).print_table()
