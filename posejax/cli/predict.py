"""`posejax predict`."""

from contextlib import nullcontext
from typing import Any

import click

import posejax
from posejax.cli import options
from posejax.cli.runtime import configure_process
from posejax.types import UserError


@click.command("predict")
@click.argument("run", type=options.DIRECTORY)
@click.option("--rgb", type=options.FILE_OR_DIRECTORY, required=True, help="An image, or a directory of them.")
@click.option(
    "--depth", type=options.FILE_OR_DIRECTORY, help="A depth map, or a directory of them named as the images are."
)
@click.option("--depth-scale", type=options.POSITIVE_FLOAT, help="Millimeters per count. Default: from the files.")
@click.option("--camera", type=options.FILE, required=True, help="The calibration: JSON, YAML, XML, NumPy or text.")
@click.option("--box", "boxes", multiple=True, metavar="X,Y,W,H", callback=options.parse_boxes, help="May be repeated.")
@click.option("--mask", "masks", multiple=True, type=options.FILE_OR_DIRECTORY, help="Masks or labels. Repeatable.")
@click.option("--detections", type=options.FILE, help="A detector's boxes or masks, in BOP's or COCO's format.")
@click.option("--initial-poses", type=options.FILE, help="Poses to refine: a BOP results file or a poses.json.")
@options.create_objects_option("The object in each box or mask, or those to detect or to read from a file.")
@options.overrides
@options.output_directory
def run_command(**arguments: Any) -> None:
    """Estimate the poses in images. Without regions or poses, the run's segmenter detects the objects."""
    configure_process()
    from posejax.runs.process import compile_quickly

    with nullcontext() if arguments["rgb"].is_dir() else compile_quickly():
        failures = posejax.predict_files(**arguments)["failures"]
    if failures:
        raise UserError(f"Failed images: {len(failures)}. poses.json lists them, and has the poses of the others.")
