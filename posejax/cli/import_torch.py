"""`posejax import-torch`."""

import sys
from typing import Any

import click

import posejax
from posejax.cli import options


@click.command("import-torch")
@click.argument("weights", metavar="FILE.pth", type=options.FILE)
@click.option(
    "--model", required=True, metavar="NAME", help="densefusion, lightfusion, epropnp, fusionnet or fusionnetv2."
)
@click.option("--refiner", type=options.FILE, help="The refiner's state dict, for densefusion and lightfusion.")
@click.option("--ebb", metavar="LIST", help="The stages whose EBBs ran, for fusionnetv2: 1,2 in the paper.")
@options.data
@options.output_directory
@options.create_objects_option("The network's objects. Default: the benchmark's.")
@options.overrides
def run_command(ebb: str | None, overrides: dict[str, str], **arguments: Any) -> None:
    """Convert PyTorch weights to a run. The meshes come from --data, in the order of their ids."""
    overrides = ({} if ebb is None else {"model.ebb_stages": ebb}) | overrides
    posejax.import_weights(**arguments, overrides=overrides, prompt_user=click.prompt if sys.stdin.isatty() else None)
