"""`posejax onboard`."""

from pathlib import Path
from typing import Any

import click

import posejax
from posejax.cli import options
from posejax.cli.runtime import configure_process


@click.command("onboard")
@options.add_mesh_options
@click.argument("more_meshes", nargs=-1, type=options.FILE_OR_DIRECTORY, metavar="[PATH]...")
@options.output_directory
@options.overrides
def run_command(meshes: tuple[Path, ...], more_meshes: tuple[Path, ...], **arguments: Any) -> None:
    """Prepare meshes for zero_shot, which needs no training. Onboarding into an existing run adds objects."""
    configure_process()
    posejax.onboard_meshes(meshes=meshes + more_meshes, **arguments)
