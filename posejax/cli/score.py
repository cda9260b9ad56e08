"""`posejax score`."""

from typing import Any

import click

import posejax
from posejax.cli import options
from posejax.cli.runtime import print_metrics


@click.command("score")
@click.argument("results", metavar="RESULTS", type=options.FILE_OR_DIRECTORY)
@options.data
@options.output_directory
@options.split
@options.objects
@options.protocols
@options.quirks
@options.all_instances
@click.option("--regions", default="unknown", metavar="TEXT", help="The source of the method's regions, to record.")
@options.vsd_delta
@click.option("--icp", "use_icp", is_flag=True, help="Of PoseCNN's .mat files, score the poses after ICP.")
def run_command(**arguments: Any) -> None:
    """Score any method's BOP results file, or a directory of YCB-Video .mat results. It needs no images."""
    print_metrics(posejax.score_results(**arguments), arguments["output_directory"])
