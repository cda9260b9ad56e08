"""`posejax export`."""

from typing import Any

import click

import posejax
from posejax.cli import options


@click.command("export")
@click.argument("run", type=options.DIRECTORY)
@click.option("--out", "output_file", type=options.NEW_FILE, required=True, help="NAME.jax or NAME.onnx.")
@options.overrides
def run_command(**arguments: Any) -> None:
    """Write a model as one file. It maps a crop to a pose, and runs with JAX or ONNX Runtime alone."""
    posejax.export_model(**arguments)
