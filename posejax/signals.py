"""SIGINT and SIGTERM: their conversion to exceptions, and their deferral until work is saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_received_signals = ContextVar[list[int]]("received_signals")


class TerminationRequest(KeyboardInterrupt):
    """SIGTERM, as the command line receives it."""


@contextmanager
def _install_handler(handler: Any, *numbers: int) -> Iterator[None]:
    """Handle the signals `numbers` that are not ignored. Only the main thread can."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        number: signal.signal(number, handler)
        for number in numbers
        if is_main_thread and signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler or signal.SIG_DFL)


@contextmanager
def raise_on_sigterm() -> Iterator[None]:
    """Make SIGTERM unwind the stack as Ctrl-C does, so that finished work is written and locks are released."""

    def raise_request(*_: Any) -> None:
        raise TerminationRequest

    with _install_handler(raise_request, signal.SIGTERM):
        yield


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yield the list of the SIGINT and SIGTERM numbers received. The first is delivered on a normal exit.

    Nested contexts share the list, and only the outermost delivers.
    """
    if (numbers := _received_signals.get(None)) is not None:
        yield numbers
        return
    token = _received_signals.set(numbers := [])
    try:
        with _install_handler(lambda number, _: numbers.append(number), signal.SIGINT, signal.SIGTERM):
            yield numbers
    finally:
        _received_signals.reset(token)
    if numbers:
        signal.raise_signal(numbers[0])
