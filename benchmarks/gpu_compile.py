"""`python -m benchmarks.gpu_compile [NAME...] --json FILE`: compile for an H100 without one. Nothing is executed."""

import mmap
import re
import time
from importlib import metadata
from pathlib import Path
from typing import Any

import click
import jax
from jax.experimental import topologies

from benchmarks.gpu_programs import BLOCK_LENGTH, PROGRAMS, Overrides
from benchmarks.hlo import count_operations
from posejax.cli import options
from posejax.evaluation.tables import Table
from posejax.files import write_json
from posejax.types import UserError

_PLUGIN = "jax-cuda13-pjrt"
_DEVICE_NAME = "NVIDIA H100 80GB HBM3"


def read_target_config() -> str:
    """Return XLA's description of an H100, a text proto that the CUDA plugin embeds."""
    try:
        library = next(file for file in metadata.files(_PLUGIN) or () if file.suffix == ".so")
    except metadata.PackageNotFoundError:
        raise click.ClickException("XLA's GPU compiler is not installed. Run: pip install '.[cuda]'") from None
    with Path(library.locate()).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        name_match = re.search(f'device_description_str: "{_DEVICE_NAME}"'.encode(), contents)
        return contents[contents.rfind(b"gpu_device_info {", 0, name_match.start()) : name_match.end()].decode()


def compile_program(name: str, target_config: str, overrides: Overrides, hlo_directory: Path | None) -> dict[str, Any]:
    """Compile the program `name` and return its statistics. `compile_s` includes tracing. Counts are per step."""
    program = PROGRAMS[name]
    topology = f"1x1x{program.device_count}"
    devices = topologies.get_topology_desc("h100", "cuda", target_config=target_config, topology=topology).devices
    start_time = time.perf_counter()
    executable = program.lower(devices, overrides).compile()
    result = {"name": name, "compile_s": time.perf_counter() - start_time}
    hlo_text = executable.as_text()
    if hlo_directory:
        hlo_directory.mkdir(parents=True, exist_ok=True)
        (hlo_directory / f"{name.replace('/', '_')}.txt").write_text(hlo_text)
    temporary_bytes = executable.memory_analysis().temp_size_in_bytes
    step_count = BLOCK_LENGTH if "/train" in name else 1
    counts = {key: round(count / step_count) for key, count in count_operations(hlo_text).items()}
    return result | counts | {"temporary_gb": temporary_bytes / 1e9}


@click.command()
@click.argument("names", nargs=-1)
@click.option("--json", "json_file", type=options.NEW_FILE, help="Write the results as JSON.")
@click.option("--hlo", "hlo_directory", type=options.NEW_DIRECTORY, help="Write each program's HLO to this directory.")
@options.overrides
def main(names: tuple[str, ...], json_file: Path | None, hlo_directory: Path | None, overrides: Overrides) -> None:
    """Compile programs for an H100. Each of NAMES is a program name or a prefix. Default: all programs."""
    selected_names = []
    for name in names or ("",):
        if not (matches := [name] if name in PROGRAMS else [key for key in PROGRAMS if key.startswith(name)]):
            raise click.UsageError(f"Unknown program {name!r}. Expected one of: {', '.join(PROGRAMS)}.")
        selected_names += matches
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    target_config, results = read_target_config(), []
    for name in dict.fromkeys(selected_names):
        click.echo(f"Compiling {name}", err=True)
        try:
            results.append(compile_program(name, target_config, overrides, hlo_directory))
        except UserError as error:
            raise click.UsageError(str(error)) from error
        jax.clear_caches()  # Otherwise `compile_s` would omit traces cached by earlier programs.
        if json_file:
            write_json(json_file, results)
    header = ["Program", "Compile, s", "Kernels", "Dynamic loops", "All-reduces", "Temporary memory, GB"]
    formats = ("", ".0f", ",", ",", ",", ".2f")
    rows = [list(map(format, result.values(), formats)) for result in results]
    Table(f"Compiled for {_DEVICE_NAME}, not run", header, rows).print_table()


if __name__ == "__main__":
    main()
