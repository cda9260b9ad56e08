"""`posejax demo`."""

from pathlib import Path

import click

import posejax
from posejax.cli import options
from posejax.cli.runtime import configure_process, print_metrics


@click.command("demo")
@click.option(
    "--out",
    "output_directory",
    type=options.NEW_DIRECTORY,
    default="posejax-demo",
    show_default=True,
    help="The directory to write.",
)
@click.option("--minutes", type=options.POSITIVE_FLOAT, default=2.0, show_default=True, help="Of training.")
def run_command(output_directory: Path, minutes: float) -> None:
    """Create an object, render it, train, and score on unseen views."""
    configure_process()
    print_metrics(posejax.run_demo(output_directory, minutes=minutes), output_directory / "evaluation")
