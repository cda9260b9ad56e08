"""Log messages and progress bars on standard error. Both are off unless the command line enables them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich import progress
from rich.console import Console
from rich.text import Text

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_is_enabled = ContextVar("is_enabled", default=False)


class _ConsoleHandler(logging.Handler):
    """Prints above any progress bar. Rich's own handler would wrap lines and add columns."""

    def emit(self, record: logging.LogRecord) -> None:
        _console.print(self.format(record))


@contextmanager
def enable_terminal_output() -> Iterator[None]:
    """Print the `posejax` logger's messages from level INFO, and show progress bars."""
    logger, handler, token = logging.getLogger("posejax"), _ConsoleHandler(), _is_enabled.set(True)
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # Abseil installs a root handler, which would print each message again.
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
        _is_enabled.reset(token)


class _RateColumn(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        return Text(f"{task.speed:.3g}/s" if task.speed else "")


@contextmanager
def show_progress(
    label: str, total: int, completed: int = 0, transient: bool = False
) -> Iterator[Callable[[int, str], None]]:
    """Show the count, the rate and the remaining time. Call the yielded function with the count and a status text."""
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(20),
        progress.MofNCompleteColumn(),
        _RateColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[status]}", markup=False),
    )
    if not (_is_enabled.get() and _console.is_terminal):
        yield lambda count, status: None
        return
    with progress.Progress(*columns, console=_console, transient=transient, refresh_per_second=2) as bar:
        task = bar.add_task(label, total=total, completed=completed, status="")
        yield lambda count, status: bar.update(task, completed=count, status=status)
