"""`posejax train`."""

from typing import Any

import click

import posejax
from posejax.api.arguments import check_training_arguments
from posejax.cli import options
from posejax.cli.runtime import configure_process


@click.command("train")
@options.add_training_options
@options.output_directory
@options.steps
@options.minutes
@options.no_check
@click.option("--profile", is_flag=True, help="Write a trace for TensorBoard into the run's logs.")
@options.add_host_options
@click.pass_obj
def run_command(
    start_time: float,
    no_check: bool,
    coordinator: str | None,
    host_count: int | None,
    host_index: int | None,
    **arguments: Any,
) -> None:
    """Train a model on a data set, or on meshes alone. The same command again resumes it."""
    check_training_arguments(**arguments)
    configure_process(coordinator, host_count, host_index)
    posejax.train_model(**arguments, check_labels=not no_check, start_time=start_time)
