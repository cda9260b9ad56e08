"""`python -m benchmarks.commands RUN SCENE [NAME...]`: the time and peak memory of whole commands."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from posejax.cli import options
from posejax.evaluation.tables import Table
from posejax.files import read_json, write_json

_SCALE = 10
_IMAGES = "--rgb {data}/rgb --depth {data}/depth --camera {data}/camera.json"
# Each `{count}` is 1 or `_SCALE`, and `{data}` holds that many copies of the scene.
COMMANDS = {
    "check": "check --data {data} --split train --out {out}",
    "prepare": "prepare --data {data} --split train --out {out}",
    "preview": "preview --data {data} --count {count}6 --out {out}.png",
    "train": "train --data {data} --steps {count}0 --set data.holdout=0 --out {out}",
    "sweep": "sweep {data}/config.py --data {data} --split train --steps {count}0 --out {out}",
    "eval": "eval {run} --data {data} --split train --out {data}/scores",
    "score": "score {data}/scores/results.csv --data {data} --split train --out {out}",
    "compare": "compare {data}/scores {data}/scores",
    "predict": "predict {run} " + _IMAGES + " --detections {data}/detections.json --out {out}",
    "label": "label {run} " + _IMAGES + " --detections {data}/detections.json --out {out}",
    "onboard": "onboard --mesh {data}/models --out {out}",
    "export": "export {run} --out {out}.onnx",
}
_FIXED_SIZE_NAMES = ("onboard", "export")


def create_copies(scene: Path, directory: Path, count: int) -> None:
    """Link `count` copies of the BOP `scene` into `directory`, as a data set and as directories of images."""
    for name in ("train", "rgb", "depth"):
        (directory / name).mkdir(parents=True)
    (directory / "models").symlink_to(scene.parents[1] / "models")
    labels, boxes, cameras = (read_json(scene / f"scene_{name}.json") for name in ("gt", "gt_info", "camera"))
    detections = []
    for copy_index in range(count):
        (directory / "train" / f"{copy_index:06d}").symlink_to(scene)
        for index, key in enumerate(labels, copy_index * len(labels)):
            for name in ("rgb", "depth"):
                (path,) = (scene / name).glob(f"{int(key):06d}.*")
                (directory / name / f"{index:06d}{path.suffix}").symlink_to(path)
            detections += [
                {"scene_id": 0, "image_id": index, "category_id": label["obj_id"], "bbox": box["bbox_obj"], "score": 1}
                for label, box in zip(labels[key], boxes[key])
            ]
    (directory / "config.py").write_text("def get_config():\n    return {}\n")
    write_json(directory / "camera.json", next(iter(cameras.values())))
    write_json(directory / "detections.json", detections)


def measure_command(arguments: list[str], cache_directory: Path) -> tuple[float, float]:
    """Run `posejax` with `arguments`, and return its seconds and its peak memory in GB, as Linux reports it."""
    environment, start_time = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache_directory)}, time.perf_counter()
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-m", "posejax", *arguments]
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            log.seek(0)
            raise click.ClickException(f"posejax {shlex.join(arguments)} failed:\n{log.read()}")
    return time.perf_counter() - start_time, usage.ru_maxrss / 1e6


@click.command()
@click.argument("run", type=options.DIRECTORY)
@click.argument("scene", type=options.DIRECTORY)
@click.argument("names", nargs=-1, type=click.Choice(list(COMMANDS)))
def run_command(run: Path, scene: Path, names: tuple[str, ...]) -> None:
    """Time commands with RUN on the BOP SCENE: first, repeated, and on ten copies. They share one new cache.

    `score` and `compare` read the output of `eval`. Default NAMES: all.
    """
    rows = []
    with tempfile.TemporaryDirectory() as temporary_name:
        directory = Path(temporary_name)
        for count in (1, _SCALE):
            create_copies(scene.resolve(), directory / f"data{count}", count)
        for name in names or COMMANDS:
            cells = []
            for index, count in enumerate((1, 1) if name in _FIXED_SIZE_NAMES else (1, 1, _SCALE)):
                paths = {"data": directory / f"data{count}", "out": directory / f"{name}{index}"}
                arguments = [part.format(run=run, count=count, **paths) for part in COMMANDS[name].split()]
                seconds, gigabytes = measure_command(arguments, directory / "cache")
                cells += [f"{seconds:.1f}", f"{gigabytes:.1f}"] if index else [f"{seconds:.1f}"]
            rows.append([name, *cells, "", ""][:6])
            click.echo(" ".join(rows[-1]), err=True)
    header = ["Command", "First, s", "Repeated, s", "Peak, GB", "Ten times, s", "Peak, GB"]
    Table("Wall-clock times", header, rows).print_table()


if __name__ == "__main__":
    run_command()
