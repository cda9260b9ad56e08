"""Process setup and output that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click


def configure_process(
    coordinator: str | None = None, host_count: int | None = None, host_index: int | None = None
) -> None:
    """Configure the allocator and the compilation cache, and connect to any other hosts."""
    from posejax.distributed import connect_processes
    from posejax.runs.process import speed_up

    speed_up()
    connect_processes(coordinator, host_count, host_index)


def print_metrics(metrics: dict[str, Any], output_directory: Path) -> None:
    """Print an evaluation's tables and the paths of its files, on the primary process only."""
    from posejax.distributed import is_primary_process
    from posejax.evaluation.tables import build_protocol_tables, escape_control_characters, format_evaluation_header

    if not is_primary_process():
        return
    click.echo(escape_control_characters(format_evaluation_header(metrics)) + "\n")
    for table in build_protocol_tables(metrics):
        table.print_table()
    click.echo(f"Report: {output_directory / 'report.html'}")
    if (output_directory / "overlays").exists():
        click.echo(f"Overlays: {output_directory / 'overlays'}")


def write_drawn_image(output_file: Path, comment: bytes, draw_image: Callable[[], Any]) -> None:
    """Write the result of `draw_image` with `comment`, which identifies a file that may be replaced."""
    from PIL.PngImagePlugin import PngInfo

    from posejax.files import write_image
    from posejax.outputs import check_file_owner

    if output_file.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise click.UsageError(f"--out must be a PNG or JPEG file, got {output_file}.")
    check_file_owner(output_file, lambda path: comment in path.read_bytes())
    image, png_info = draw_image(), PngInfo()
    png_info.add_text("Comment", comment)
    output_file.parent.mkdir(parents=True, exist_ok=True)
    write_image(output_file, image, comment=comment, pnginfo=png_info)
