"""The timing harness that compares a posejax callable with a baseline callable."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

_ROUND_COUNT = 5


class Case(NamedTuple):
    """One workload, implemented in posejax and in a baseline."""

    run_posejax: Callable[[], Any]
    run_baseline: Callable[[], Any]
    baseline_name: str
    item_count: int = 1  # The item count per call. Times are reported per item.
    baseline_item_count: int | None = None  # The item count per baseline call, if it differs from `item_count`.
    run_compiled_baseline: Callable[[], Any] | None = None  # The baseline under `torch.compile`.


def _measure_call_seconds(function: Callable[[], Any]) -> float:
    start_time = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start_time


def measure_case(name: str, case: Case, duration_seconds: float) -> dict[str, Any]:
    """Return the median times of `case`, measured for at least `duration_seconds`.

    The implementations are interleaved, so that a change in system load affects both.
    """
    functions = list(filter(None, (case.run_posejax, case.run_baseline, case.run_compiled_baseline)))
    first_call_seconds = list(map(_measure_call_seconds, functions))
    timings: list[list[float]] = [[] for _ in functions]
    for _ in range(_ROUND_COUNT):
        for function, call_seconds in zip(functions, timings):
            deadline = time.perf_counter() + duration_seconds / _ROUND_COUNT / len(functions)
            call_seconds.append(_measure_call_seconds(function))
            while time.perf_counter() < deadline:
                call_seconds.append(_measure_call_seconds(function))
    posejax_seconds, *baseline_medians = map(statistics.median, timings)
    baseline_seconds = [seconds / (case.baseline_item_count or case.item_count) for seconds in baseline_medians]
    return {
        "name": name,
        "ours_s": posejax_seconds / case.item_count,
        "baseline_s": baseline_seconds[0],
        "compiled_baseline_s": baseline_seconds[1] if case.run_compiled_baseline else None,
        "compile_s": max(first_call_seconds[0] - posejax_seconds, 0),
        "baseline": case.baseline_name,
        "device": jax.devices()[0].device_kind,
    }
