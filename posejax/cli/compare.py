"""`posejax compare`."""

from pathlib import Path

import click

import posejax
from posejax.cli import options


@click.command("compare")
@click.argument("directories", metavar="DIR...", nargs=-1, required=True, type=options.DIRECTORY)
@options.metric
@click.option(
    "--format", "table_format", type=click.Choice(["terminal", "markdown", "latex", "csv"]), default="terminal"
)
def run_command(directories: tuple[Path, ...], metric: str | None, table_format: str) -> None:
    """Show evaluations side by side, averaged over seeds, with the published figures."""
    from posejax.evaluation.tables import TABLE_FORMATS, escape_control_characters

    table = posejax.compare_evaluations(directories, metric=metric)
    if table_format == "terminal":
        return table.print_table()
    _, format_table = TABLE_FORMATS[table_format]
    click.echo(format_table(table), nl=False)
    if table_format == "csv":
        click.echo("\n".join(map(escape_control_characters, table.notes)), err=True)
