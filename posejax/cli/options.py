"""Options that several commands share. Their parameter names are those of the API's functions."""

import math
from typing import Any

import click

from posejax.api.arguments import REGION_SOURCES
from posejax.evaluation.protocols import PROTOCOLS, QUIRKS
from posejax.paths import is_remote, parse_path


class _PathType(click.Path):
    """A local path with click's checks, or a `gs://` URL."""

    def convert(self, value: Any, parameter: click.Parameter | None, context: click.Context | None) -> Any:
        if not is_remote(path := parse_path(value)):
            super().convert(value, parameter, context)
        elif self.exists and not path.exists():
            self.fail(f"{path} does not exist.", parameter, context)
        return path


DIRECTORY = _PathType(exists=True, file_okay=False)
FILE = _PathType(exists=True, dir_okay=False)
FILE_OR_DIRECTORY = _PathType(exists=True)
NEW_DIRECTORY = _PathType(file_okay=False)
NEW_FILE = _PathType(dir_okay=False)
POSITIVE_FLOAT = click.FloatRange(min=0, min_open=True)


def _parse_assignments(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    """Split each KEY=VALUE. The values stay strings until the config gives them their types."""
    pairs = [text.split("=", 1) for text in texts]
    for pair in pairs:
        if len(pair) != 2:
            raise click.BadParameter(f"Expected key=value, got {pair[0]!r}.")
    return {key.strip(): value.strip() for key, value in pairs}


def parse_boxes(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> list[list[float]] | None:
    """Convert each X,Y,W,H of a `--box` option."""
    try:
        boxes = [[float(x), float(y), float(w), float(h)] for x, y, w, h in (text.split(",") for text in texts)]
    except ValueError as error:
        raise click.BadParameter("Expected four numbers: X,Y,W,H.") from error
    if not all(math.isfinite(sum(box)) and min(box[2:]) > 0 for box in boxes):
        raise click.BadParameter("The width and the height must be positive.")
    return boxes or None


def create_objects_option(help_text: str) -> Any:
    """Return the `--objects` option, whose repetitions are concatenated."""
    return click.option(
        "--objects", multiple=True, metavar="LIST", callback=lambda _, __, texts: ",".join(texts), help=help_text
    )


data = click.option("--data", type=DIRECTORY, required=True, help="A data set. Its layout is detected.")
output_directory = click.option(
    "--out", "output_directory", type=NEW_DIRECTORY, required=True, help="The directory to write."
)
objects = create_objects_option("Names or ids, such as cat,8. Default: all.")
overrides = click.option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", callback=_parse_assignments, help="Change one setting."
)
split = click.option("--split", metavar="NAME", help="Default: test, or val if there is none.")
splits = click.option("--split", "splits", multiple=True, metavar="NAME", help="May be repeated. Default: every split.")
protocols = click.option(
    "--protocol",
    "protocols",
    multiple=True,
    type=click.Choice(list(PROTOCOLS)),
    help="May be repeated. Default: the data's own, fusionnetv2 and bop19 or bop24.",
)
quirks = click.option(
    "--quirk",
    "quirks",
    multiple=True,
    type=click.Choice(list(QUIRKS)),
    help="Score as one of the original programs does. May be repeated.",
)
vsd_delta = click.option(
    "--vsd-delta-mm", type=POSITIVE_FLOAT, help="VSD's occlusion tolerance. Default: 5 for ITODD, otherwise 15."
)
steps = click.option("--steps", type=click.IntRange(min=1), help="Train for this many steps.")
minutes = click.option("--minutes", type=POSITIVE_FLOAT, help="Fit the training command into this time.")
detections = click.option("--detections", type=FILE, help="A detector's boxes or masks, in BOP's format.")
regions = click.option(
    "--regions",
    type=click.Choice(REGION_SOURCES),
    help="The labeled regions (the default), those that the benchmark distributes, or the run's own.",
)
metric = click.option("--metric", metavar="KEY", help="Such as add_0.05d. Default: the benchmark's.")
output_image = click.option("--out", "output_file", type=NEW_FILE, required=True, help="The PNG or JPEG file to write.")
no_check = click.option("--no-check", is_flag=True, help="Skip the comparison of the labels with the images.")
all_instances = click.option("--all-instances", is_flag=True, help="Ignore BOP's list of targets.")


def add_host_options(command: Any) -> Any:
    """Add the arguments of `connect_processes` to `command`."""
    for option in (
        click.option("--host", "host_index", type=click.IntRange(min=0), help="This process's index, from 0."),
        click.option("--hosts", "host_count", type=click.IntRange(min=1), help="The number of processes."),
        click.option("--coordinator", metavar="ADDRESS:PORT", help="Host 0's, or auto under Slurm and on TPU VMs."),
    ):
        command = option(command)
    return command


def add_mesh_options(command: Any) -> Any:
    """Add the arguments of `read_custom_objects` to `command`."""
    path_type, unit_type = FILE_OR_DIRECTORY, click.Choice(["mm", "cm", "m", "in"])
    for option in (
        click.option("--symmetry", "symmetries", multiple=True, metavar="[NAME=]AXES", help="Such as z, z:4 or auto."),
        click.option("--units", type=unit_type, help="Of the meshes. Default: mm, and m for GLB."),
        click.option(
            "--mesh",
            "meshes",
            type=path_type,
            multiple=True,
            help="A mesh, or a BOP models directory. May be repeated.",
        ),
    ):
        command = option(command)
    return command


def add_training_options(command: Any) -> Any:
    """Add the arguments that select the data, the model and the settings of `train_model` to `command`."""
    for option in (
        objects,
        overrides,
        click.option("--init-from", type=NEW_DIRECTORY, metavar="RUN", help="Start from its weights and settings."),
        click.option("--config", type=FILE, help="A Python file with get_config()."),
        click.option("--with-segmenter/--without-segmenter", default=None, help="Default: with it for --mesh only."),
        click.option("--model", metavar="NAME", help="Default: hybrid, or hybrid_rgb if the data has no depth."),
        add_mesh_options,
        click.option("--data", type=DIRECTORY, help="A data set. Its layout is detected."),
    ):
        command = option(command)
    return command
