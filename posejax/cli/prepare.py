"""`posejax prepare`."""

from typing import Any

import click

import posejax
from posejax.cli import options
from posejax.types import PATCH_MARGIN, PATCH_SIZE


@click.command("prepare")
@options.data
@options.output_directory
@options.splits
@options.objects
@click.option("--patch-size", type=click.IntRange(16, 1024), default=PATCH_SIZE, show_default=True, help="In pixels.")
@click.option(
    "--patch-margin", type=click.FloatRange(1, 8), default=PATCH_MARGIN, show_default=True, help="Times the box's side."
)
@options.no_check
def run_command(no_check: bool, **arguments: Any) -> None:
    """Extract a data set into TFDS records. Training streams them through tf.data."""
    posejax.prepare_dataset(**arguments, check_labels=not no_check)
