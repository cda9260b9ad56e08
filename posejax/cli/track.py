"""`posejax track`."""

from typing import Any

import click

import posejax
from posejax.cli import options
from posejax.cli.runtime import configure_process
from posejax.types import UserError


@click.command("track")
@click.argument("run", type=options.DIRECTORY)
@click.option("--rgb", type=options.FILE_OR_DIRECTORY, required=True, help="A video, or a directory of images.")
@click.option("--depth", type=options.FILE_OR_DIRECTORY, required=True, help="A 16-bit video, or a directory of maps.")
@click.option("--depth-scale", type=options.POSITIVE_FLOAT, help="Millimeters per count. Default: from the files.")
@click.option("--camera", type=options.FILE, required=True, help="The calibration: JSON, YAML, XML, NumPy or text.")
@click.option(
    "--box", "boxes", multiple=True, metavar="X,Y,W,H", callback=options.parse_boxes, help="In the first frame."
)
@click.option("--initial-poses", type=options.FILE, help="Those in the first frame: BOP CSV or poses.json.")
@options.create_objects_option("The object in each box, and those to detect.")
@click.option(
    "--detection-interval",
    type=click.IntRange(min=0),
    default=300,
    show_default=True,
    help="Frames between detections of further instances. 0 disables the detector.",
)
@click.option("--overlay/--no-overlay", default=True, help="Write overlay.mp4.")
@click.option("--frame-rate", type=options.POSITIVE_FLOAT, help="Of overlay.mp4. Default: that of --rgb, or 30.")
@options.overrides
@options.output_directory
def run_command(**arguments: Any) -> None:
    """Follow objects through an RGB-D video, under stable track ids."""
    configure_process()
    if failure_count := posejax.track_files(**arguments)["failure_count"]:
        raise UserError(f"Failed frames: {failure_count}. tracks.jsonl lists them, and has the poses of the others.")
