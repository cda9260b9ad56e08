"""Training metrics: averaged losses, validation accuracy, and the limit on consecutive non-finite steps."""

import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np

from posejax import distributed
from posejax.evaluation.batched_errors import PosePairs, compute_add_or_add_s
from posejax.paths import is_remote
from posejax.pipeline.estimator import Estimator
from posejax.runs.directory import Run
from posejax.training.event_files import Event, EventsWriter, SessionLog, scalar
from posejax.types import Patch, Pose, UserError

MAX_CONSECUTIVE_SKIPS = 10


def compute_validation_errors(estimator: Estimator, patches: Sequence[Patch]) -> np.ndarray:
    """Return the ADD(-S) error of each labeled patch in diameters, or infinity if it has no pose."""
    errors = np.full(len(patches), np.inf)
    predictions = estimator.estimate_poses(patches)
    for object_id, model in estimator.objects.items():
        rows = {
            index: (prediction.pose, Pose(patch.rotation, patch.translation), patch.intrinsics)
            for index, (patch, prediction) in enumerate(zip(patches, predictions))
            if prediction.pose is not None and prediction.object_id == object_id
        }
        if rows:
            errors[list(rows)] = compute_add_or_add_s(model, PosePairs.from_rows(rows.values())) / model.diameter
    return errors


def compute_validation_accuracy(estimator: Estimator, patches: Sequence[Patch]) -> dict[str, float]:
    """Return the percentage of errors under 0.02, 0.05 and 0.1 diameters, by the keys of `history.json`."""
    errors = compute_validation_errors(estimator, patches)
    return {f"held_out/add_{threshold}d": 100 * float(np.mean(errors < threshold)) for threshold in (0.02, 0.05, 0.1)}


class Monitor:
    """Collects each step's metrics, and writes their means to TensorBoard and to the run's history."""

    def __init__(self, run: Run, step: int) -> None:
        self.history = [row for row in run.read_history() if row["step"] <= step]
        self._run, self._writer = run, None
        self._staging_directory = TemporaryDirectory() if is_remote(run.path) else None
        self.directory = Path(self._staging_directory.name) if self._staging_directory else run.path.resolve() / "logs"
        if distributed.is_primary_process():
            # SummaryWriter's thread would terminate on a full disk, and training would block on its queue.
            self.directory.mkdir(exist_ok=True)
            self._writer = EventsWriter(str(self.directory / "events"))
        self._write_event(step + 1, session_log=SessionLog(status=SessionLog.START))  # It purges later steps.
        self._rows: list[dict[str, float]] = []
        self._skip_count = self._consecutive_skip_count = 0
        self._learning_rate = self._seconds = self._input_seconds = 0.0

    def _write_event(self, step: int, **content: Any) -> None:
        if self._writer:
            self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
            self._writer.flush()

    def add_metrics(self, step: int, row: dict[str, float], seconds: float, input_seconds: float) -> None:
        """Add the metrics `row` of a step that took `seconds`, of which it waited `input_seconds` for its input."""
        self._learning_rate = row.pop("learning_rate")
        self._seconds, self._input_seconds = self._seconds + seconds, self._input_seconds + input_seconds
        if row.pop("finite"):
            self._rows.append(row)
            self._consecutive_skip_count = 0
            return
        self._skip_count += 1
        self._consecutive_skip_count += 1
        if self._consecutive_skip_count >= MAX_CONSECUTIVE_SKIPS:
            names = ", ".join(name for name, value in row.items() if not np.isfinite(value))
            raise UserError(
                f"Stopped at step {step}: {names or 'the batch statistics'} not finite for "
                f"{MAX_CONSECUTIVE_SKIPS} consecutive steps, which were skipped. "
                "Lower optimiser.learning_rate, or check the labels' units."
            )

    def compute_means(self, stage_name: str) -> dict[str, float]:
        """Return the mean metrics since the last `write_row`, with the throughput and the latest learning rate."""
        names = self._rows[0] if self._rows else ()
        means = {f"{stage_name}/{name}": float(np.mean([row[name] for row in self._rows])) for name in names}
        step_rate = (len(self._rows) + self._skip_count) / self._seconds
        return means | {
            "steps_per_second": step_rate,
            "examples_per_second": step_rate * self._run.config["batch_size"],
            "input_wait_fraction": self._input_seconds / self._seconds,
            "skipped_steps": self._skip_count,
            "learning_rate": self._learning_rate,
        }

    def write_row(self, step: int, row: Mapping[str, float]) -> None:
        """Log `row`, and start a new averaging interval."""
        for name, value in row.items():
            self._write_event(step, summary=scalar(name, value))
        self.history.append({"step": step, **row})
        self._rows, self._skip_count = [], 0
        self._seconds = self._input_seconds = 0.0

    def record_profile(self) -> AbstractContextManager[Any]:
        """Return a context that writes a trace of the devices for TensorBoard."""
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        return jax.profiler.trace(self.directory, profiler_options=options)

    def save_logs(self) -> None:
        """Write `history.json`, and upload the logs of a run in a bucket."""
        if not self._writer:
            return
        self._run.write_history(self.history)
        for path in filter(Path.is_file, self.directory.rglob("*")) if self._staging_directory else ():
            destination = self._run.path / "logs" / path.relative_to(self.directory).as_posix()
            destination.parent.mkdir(parents=True, exist_ok=True)
            destination.write_bytes(path.read_bytes())

    def close(self) -> None:
        """Close the event file."""
        if self._writer:
            self._writer.close()
        if self._staging_directory:
            self._staging_directory.cleanup()
