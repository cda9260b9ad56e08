"""The decisions between two blocks, on which all hosts must agree: the next block's length, saving and stopping."""

import time
from typing import NamedTuple

from posejax import distributed

BLOCK_SECONDS = 2.0  # A signal is answered after the current block.


class BlockDecision(NamedTuple):
    should_save: bool
    signal_number: int  # of a signal that any host has received, or 0
    step_count: int  # that fits in `BLOCK_SECONDS` and in the checkpoint interval


class BlockTimer:
    """Orbax's time-based policy would synchronize the hosts again, and does not handle a signal to one process."""

    def __init__(self, checkpoint_seconds: float, received_signals: list[int]) -> None:
        self._checkpoint_seconds, self._received_signals = checkpoint_seconds, received_signals
        self._last_save_time = time.monotonic()

    def decide_next_block(self, step_seconds: float) -> BlockDecision:
        """Combine the hosts' timers and signals, given the duration of a step in the last block."""
        is_due = time.monotonic() - self._last_save_time > self._checkpoint_seconds
        local_values = is_due, max([0, *self._received_signals]), step_seconds
        is_due, signal_number, step_seconds = map(max, zip(*distributed.gather_values(local_values)))
        if is_due:
            self._last_save_time = time.monotonic()
        step_count = max(int(min(BLOCK_SECONDS, self._checkpoint_seconds) / step_seconds), 1)
        return BlockDecision(is_due or signal_number > 0, signal_number, step_count)
