"""`posejax check`."""

from typing import Any

import click

import posejax
from posejax.cli import options
from posejax.cli.runtime import configure_process
from posejax.types import UserError


@click.command("check")
@options.data
@click.option(
    "--out",
    "output_directory",
    type=options.NEW_DIRECTORY,
    default="posejax-check",
    show_default=True,
    help="For the overlays.",
)
@options.splits
@options.objects
def run_command(**arguments: Any) -> None:
    """Find label errors in a data set. It reads every file, and checks the units, axes and cameras."""
    from posejax.evaluation.tables import escape_control_characters

    configure_process()
    report = posejax.check_dataset(**arguments)
    for line in report.summary:
        click.echo(escape_control_characters(line))
    if report.errors:
        raise UserError("\n".join(report.errors))
    click.echo(f"No label error was found. The overlays are in {arguments['output_directory']}.")
