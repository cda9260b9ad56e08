"""`posejax label`."""

from typing import Any

import click

import posejax
from posejax.cli import options
from posejax.cli.runtime import configure_process
from posejax.types import CONFIDENCE_THRESHOLD, UserError


@click.command("label")
@click.argument("run", type=options.DIRECTORY)
@click.option("--rgb", type=options.FILE_OR_DIRECTORY, required=True, help="An image, or a directory of them.")
@click.option("--depth", type=options.FILE_OR_DIRECTORY, required=True, help="Depth maps, named as the images are.")
@click.option("--depth-scale", type=options.POSITIVE_FLOAT, help="Millimeters per count. Default: from the files.")
@click.option("--camera", type=options.FILE, required=True, help="The calibration: JSON, YAML, XML, NumPy or text.")
@click.option("--detections", type=options.FILE, help="BOP or COCO detections, instead of the run's own.")
@options.create_objects_option("The objects that every image shows, repeated for each instance. Default: any.")
@click.option("--min-confidence", default=CONFIDENCE_THRESHOLD, show_default=True, help="Of every pose in an image.")
@options.overrides
@options.output_directory
def run_command(**arguments: Any) -> None:
    """Write confident poses and their masks as a model-labeled BOP data set."""
    configure_process()
    statuses = [entry["status"] for entry in posejax.label_images(**arguments)["images"]]
    if "failed" in statuses:
        raise UserError(f"Failed images: {statuses.count('failed')}. review.html lists them. The others are written.")
    if "accepted" not in statuses:
        raise UserError("No image is accepted. Check the depth's unit, the intrinsics, and the mesh's unit.")
