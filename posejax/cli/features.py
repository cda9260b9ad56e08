"""`posejax features`."""

from functools import partial
from pathlib import Path
from typing import Any

import click

import posejax
from posejax.cli import options
from posejax.cli.runtime import write_drawn_image

_IMAGE_COMMENT = b"Feature maps drawn by posejax"


@click.command("features")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=options.DIRECTORY)
@options.data
@options.split
@options.objects
@click.option("--count", type=click.IntRange(1, 64), default=4, show_default=True, help="Instances to show.")
@options.output_image
def run_command(output_file: Path, **arguments: Any) -> None:
    """Draw the activations of the first two stages, as in FusionNetV2's Figure 1."""
    write_drawn_image(output_file, _IMAGE_COMMENT, partial(posejax.draw_feature_maps, **arguments))
