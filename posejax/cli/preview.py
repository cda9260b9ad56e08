"""`posejax preview`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

import posejax
from posejax.api.arguments import check_training_arguments
from posejax.cli import options
from posejax.cli.runtime import configure_process, write_drawn_image

_IMAGE_COMMENT = b"Training inputs drawn by posejax"


@click.command("preview")
@options.add_training_options
@click.option("--count", type=click.IntRange(1, 256), default=16, show_default=True, help="Examples to show.")
@options.output_image
def run_command(output_file: Path, **arguments: Any) -> None:
    """Draw training inputs as the networks get them: augmented, with renders and labels."""
    check_training_arguments(steps=None, minutes=None, **arguments)
    configure_process()
    write_drawn_image(output_file, _IMAGE_COMMENT, partial(posejax.preview_inputs, **arguments))
