"""The training loop: it starts or resumes a run, logs, and saves checkpoints."""

import logging
import signal
import time
from collections import Counter
from contextlib import closing, nullcontext
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from posejax import distributed
from posejax.methods.base import Model, SupportsDescriptors
from posejax.paths import parse_path
from posejax.pipeline.estimator import Estimator
from posejax.pipeline.model_size import count_multiply_accumulates, count_parameters
from posejax.pipeline.protocols import Variables
from posejax.registration.surfaces import build_surface_models, check_faces
from posejax.runs import checkpoints
from posejax.runs.directory import Run, claim_run_directory, open_resumable_run, open_run
from posejax.runs.loading import create_estimator, restore_estimator
from posejax.runs.object_store import load_surfaces, save_surfaces
from posejax.runs.onboarded import load_onboarded_variables, save_descriptors, save_encoder
from posejax.runs.training_records import check_same_data, copy_record_summaries, save_record_summary
from posejax.runs.warm_start import WarmStart
from posejax.signals import defer_signals
from posejax.terminal import show_progress
from posejax.training.batches import BatchSampler
from posejax.training.block import has_variable_loops
from posejax.training.block_timer import BlockTimer
from posejax.training.budget import plan_steps_for_deadline, select_block_length, split_steps
from posejax.training.data import TrainingData
from posejax.training.monitor import Monitor, compute_validation_accuracy
from posejax.training.step import TrainState
from posejax.training.trainer import Trainer
from posejax.types import TrainingInterruptedError, UserError

logger = logging.getLogger(__name__)

_PROFILED_BLOCK_NUMBER = 3  # of each stage. Earlier ones compile, and measure the step time.
_MAX_STARTUP_FRACTION = 0.35  # of `minutes`. Beyond it, there is no time to compile the predictor for validation.


def _is_due(step: int, step_count: int, event_count: int) -> bool:
    """Return whether `step`, counted from 1, is one of `event_count` evenly spaced steps that end at `step_count`."""
    return step * event_count // step_count > (step - 1) * event_count // step_count


def _locate_step(stage_steps: dict[str, int], step: int) -> tuple[str, int, int]:
    """Return the stage of the run's `step`, the step within that stage, and the stage's step count."""
    for name, count in stage_steps.items():
        if step < count:
            return name, step, count
        step -= count
    raise IndexError(step)


def _format_losses(row: dict[str, float]) -> str:
    return ", ".join(f"{name.replace('/', ' ')} {value:.4f}" for name, value in row.items() if name.endswith("/loss"))


class TrainingLoop:
    """Trains `model` on `data`."""

    def __init__(self, model: Model, config: ConfigDict, data: TrainingData) -> None:
        self._model, self._config, self._data = model, config, data
        self._trainer = Trainer(model, config, data.objects, data.backgrounds)
        self._descriptor_variables: Variables = {}  # for a `SupportsDescriptors`

    @cached_property
    def _operation_count(self) -> int:
        """The multiply-accumulates for predicting from one crop."""
        variables = self._trainer.get_state_shapes().variables | self._descriptor_variables
        arguments = variables, self._trainer.objects, self._config.data.patch_size
        return count_multiply_accumulates(self._model.method.pipeline, *arguments)

    @cached_property
    def _sampler(self) -> BatchSampler:
        return BatchSampler(self._data, self._config, select_block_length(self._config, self._operation_count))

    def train_run(self, path: Path, start_time: float | None = None) -> Estimator:
        """Train into the directory `path`, from its latest checkpoint if any, and return the final estimator.

        `config.minutes` count from `start_time`, a `time.monotonic()` value. SIGTERM saves a checkpoint and raises
        `TrainingInterruptedError`. SIGINT saves one and raises `KeyboardInterrupt`.
        """
        start_time = start_time or time.monotonic()
        with claim_run_directory(path) if distributed.is_primary_process() else nullcontext():
            run = open_resumable_run(path, self._config)
            signature = [self._data.fingerprint, repr(self._config), run is None]
            if any(other != signature for other in distributed.gather_values(signature)):
                raise UserError("The hosts differ in their data or settings, or do not share the --out directory.")
            if run is None:
                run, first_step = self._create_run(path, start_time), 0
                state = self._trainer.initialize_state()
            else:
                if run.fingerprint != self._data.fingerprint:
                    raise UserError(f"{path} was trained on other data. Give it the same --data, or change --out.")
                check_same_data(path, run.objects, self._data.objects, self._data.summarize_records())
                if checkpoints.get_checkpoint_steps(path)[0] == run.total_steps:
                    estimator, step = restore_estimator(run)
                    if step == run.total_steps:
                        logger.info(f"{path} is already finished.")
                        return estimator
                if isinstance(self._model.pipeline.coarse_estimator, SupportsDescriptors):
                    self._descriptor_variables = load_onboarded_variables(path, run.objects)
                state, first_step = self._restore_state(run)
            with defer_signals() as received_signals, checkpoints.open_checkpoint_writer(path) as manager:
                state = self._run_steps(run, manager, state, first_step, received_signals)
            self._save_surfaces(path)
            return create_estimator(run, self._model, state.variables | self._descriptor_variables)

    def _save_surfaces(self, path: Path) -> None:
        """Store the surface models, if the pipeline reads them. Without the file, an estimator builds them."""
        objects, is_needed = self._data.objects, self._model.pipeline.input_spec.needs_surfaces
        if is_needed and distributed.is_primary_process() and load_surfaces(path, objects) is None:
            save_surfaces(path, objects, build_surface_models(objects))

    def _create_estimator(self, variables: Variables) -> Estimator:
        """Return the estimator for validation, which measures the networks without the search."""
        return Estimator(self._model.method.pipeline, variables | self._descriptor_variables, self._data.objects)

    def _create_run(self, path: Path, start_time: float) -> Run:
        """Log the model's size, plan the step counts, and write the metadata."""
        trainer, variables = self._trainer, self._trainer.get_state_shapes().variables
        source = open_run(parse_path(self._config.init_from)) if self._config.init_from else None
        if source:
            trainer.warm_start = WarmStart(source, self._config.model, self._data.objects)
        trainer.load_backbone()  # Invalid weights are refused before any slow step.
        if isinstance(coarse_estimator := self._model.pipeline.coarse_estimator, SupportsDescriptors):
            self._descriptor_variables = coarse_estimator.describe_objects(self._data.objects, self._data.viewpoints)
        trainer.compile_in_background(self._sampler.prepare_block(0, 0)[0])
        parameter_counts = " + ".join(f"{count_parameters(variables[stage.name]):,}" for stage in self._model.stages)
        logger.info(
            f"{self._config.model.name}: {parameter_counts} parameters, {self._operation_count / 1e6:,.0f}M "
            f"multiply-accumulates per crop. {self._data.record_count:,} training records, "
            f"{len(self._sampler.validation_patches)} for validation. "
            f"{jax.device_count()} x {jax.devices()[0].device_kind}."
        )
        if self._model.pipeline.input_spec.needs_surfaces:
            check_faces(self._data.objects)
        if self._config.minutes:  # Their time counts toward the budget. Otherwise the first step need not wait.
            self._save_surfaces(path)
        steps = distributed.gather_values(self._plan_steps(start_time))[0]
        run = Run(path, self._config.to_dict(), self._data.objects, steps, self._data.fingerprint)
        if distributed.is_primary_process():
            save_record_summary(path, self._data.summarize_records())
            if source:
                copy_record_summaries(source.path, path)
            if self._descriptor_variables:
                save_encoder(path, self._descriptor_variables["encoder"])
                save_descriptors(path, self._data.objects, self._descriptor_variables["descriptors"])
            run.write_metadata()
        return run

    def _plan_steps(self, start_time: float) -> dict[str, int]:
        config, trainer, sampler = self._config, self._trainer, self._sampler
        if not config.minutes:
            return split_steps(config.steps, self._model.stages)

        def estimate_validation_seconds() -> float:
            is_late = time.monotonic() - start_time > _MAX_STARTUP_FRACTION * 60 * config.minutes
            if sampler.validation_patches and is_late:
                logger.info("Start-up took over a third of the time budget, so validation is skipped.")
                sampler.validation_patches = ()
            if not sampler.validation_patches:
                return 0.0
            estimator = self._create_estimator(trainer.initialize_state().variables)
            compute_validation_accuracy(estimator, sampler.validation_patches)  # This includes the compilation.
            validation_start_time = time.monotonic()
            compute_validation_accuracy(estimator, sampler.validation_patches)
            return (time.monotonic() - validation_start_time) * config.log.evaluations * len(self._model.stages)

        return plan_steps_for_deadline(trainer, sampler, start_time + 60 * config.minutes, estimate_validation_seconds)

    def _restore_state(self, run: Run) -> tuple[TrainState, int]:
        """Return the state at the latest intact checkpoint, and its step."""
        template = self._trainer.get_state_shapes().to_checkpoint_items()
        items, step = checkpoints.restore_checkpoint(run.path, template, self._trainer.replicated)
        logger.info(f"Resuming at step {step:,} of {run.total_steps:,}.")
        if distributed.is_primary_process():
            checkpoints.delete_later_checkpoints(run.path, step)
        if any(other != step for other in distributed.gather_values(step)):
            raise UserError(f"The hosts restored different checkpoints of {run.path}. Repeat the command.")
        return TrainState.from_checkpoint_items(items), step

    def _report_progress(self, run: Run, state: TrainState, step: int, row: dict[str, float]) -> dict[str, float]:
        """Log a progress line for `row`, and return the validation accuracy."""
        accuracy = {}
        if self._sampler.validation_patches and distributed.is_primary_process():
            accuracy = compute_validation_accuracy(
                self._create_estimator(state.variables), self._sampler.validation_patches
            )
        percentages = " / ".join(f"{value:.0f}" for value in accuracy.values())
        validation = f", validation {percentages}% at 0.02d / 0.05d / 0.1d" if accuracy else ""
        remaining = timedelta(seconds=round((run.total_steps - step) / row["steps_per_second"]))
        throughput = f"{row['examples_per_second']:,.0f} examples/s, {row['input_wait_fraction']:.0%} input wait"
        logger.info(f"Step {step:,}: {_format_losses(row)}{validation}, {throughput}, {remaining} left")
        return accuracy

    def _run_block(
        self, run: Run, monitor: Monitor, state: TrainState, step: int, max_count: int
    ) -> tuple[TrainState, int, float]:
        """Run and log up to `max_count` steps from `step`. Return the state, the next step and the time per step."""
        log_config, start_time = self._config.log, time.monotonic()
        stage_name, stage_step, stage_step_count = _locate_step(run.steps, step)
        # A block ends where the state is validated.
        evaluation_index = stage_step * log_config.evaluations // stage_step_count + 1
        evaluation_step = -(-evaluation_index * stage_step_count // log_config.evaluations)
        batches, count = self._sampler.prepare_block(step, min(max_count, evaluation_step - stage_step))
        input_seconds, counters = time.monotonic() - start_time, (step, stage_step, stage_step_count)
        state, metrics = self._trainer.run_block(stage_name, state, batches, counters, count)
        seconds = time.monotonic() - start_time
        for offset, values in enumerate(zip(*(column.tolist() for column in metrics.values())), 1):
            monitor.add_metrics(step + offset, dict(zip(metrics, values)), seconds / count, input_seconds / count)
            should_report = stage_step + offset == evaluation_step
            if should_report or _is_due(stage_step + offset, stage_step_count, log_config.points):
                row = monitor.compute_means(stage_name)
                accuracy = self._report_progress(run, state, step + offset, row) if should_report else {}
                monitor.write_row(step + offset, row | accuracy)
        return state, step + count, seconds / count

    def _run_steps(
        self, run: Run, manager: Any, state: TrainState, step: int, received_signals: list[int]
    ) -> TrainState:
        log_config, is_variable = self._config.log, has_variable_loops(jax.devices())
        timer, max_count = BlockTimer(log_config.checkpoint_seconds, received_signals), 1
        with (
            closing(Monitor(run, step)) as monitor,
            show_progress("Training", run.total_steps, step) as update_progress,
        ):
            block_counts = Counter[str]()
            while step < run.total_steps:
                block_counts[stage_name := _locate_step(run.steps, step)[0]] += 1
                if log_config.block_steps or not is_variable:
                    max_count = self._sampler.block_length
                elif block_counts[stage_name] == 1:  # Its step time is unknown.
                    max_count = 1
                is_profiled = log_config.profile and block_counts[stage_name] == _PROFILED_BLOCK_NUMBER
                with monitor.record_profile() if is_profiled else nullcontext():
                    state, step, step_seconds = self._run_block(run, monitor, state, step, max_count)
                update_progress(step, _format_losses(monitor.history[-1]) if monitor.history else "")
                should_save, signal_number, max_count = timer.decide_next_block(step_seconds)
                if should_save or step == run.total_steps:
                    monitor.save_logs()
                    checkpoints.save_checkpoint(manager, step, state.to_checkpoint_items())
                if signal_number and step < run.total_steps:
                    error_type = KeyboardInterrupt if signal_number == signal.SIGINT else TrainingInterruptedError
                    name = signal.Signals(signal_number).name
                    raise error_type(f"Stopped by {name}. Saved step {step:,}: the same command resumes it.")
        return state
