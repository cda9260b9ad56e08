"""The command line. Each command calls one API function, and imports JAX only when it runs."""

import atexit
import errno
import gc
import signal
import sys
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import click

from posejax import __version__
from posejax.cli import (
    check,
    compare,
    demo,
    evaluate,
    export,
    features,
    import_torch,
    label,
    onboard,
    predict,
    prepare,
    preview,
    score,
    sweep,
    track,
    train,
)
from posejax.signals import TerminationRequest, raise_on_sigterm
from posejax.terminal import enable_terminal_output
from posejax.types import TrainingInterruptedError, UserError


class _CommandGroup(click.Group):
    def resolve_command(self, context: click.Context, arguments: list[str]) -> Any:
        """Refuse a repeated option that takes one value, of which click would keep the last."""
        name, command, remaining = super().resolve_command(context, arguments)
        assert command is not None
        *_, parameters = command.make_parser(click.Context(command, context, name)).parse_args(list(remaining))
        for parameter, count in Counter(parameters).items():
            if count > 1 and isinstance(parameter, click.Option) and not (parameter.multiple or parameter.is_flag):
                raise UserError(f"{parameter.opts[0]} is given {count} times, and takes one value.")
        return name, command, remaining

    def invoke(self, context: click.Context) -> Any:
        """Exit with the shell's status for a signal. Click would exit with 1."""
        try:
            with raise_on_sigterm():
                return super().invoke(context)
        except (KeyboardInterrupt, TrainingInterruptedError) as interruption:
            is_sigterm = isinstance(interruption, TerminationRequest | TrainingInterruptedError)
            number = signal.SIGTERM if is_sigterm else signal.SIGINT
            click.echo(str(interruption) or f"Stopped by {number.name}.", err=True)
            sys.exit(128 + number)


@click.group(cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__)
def posejax() -> None:
    """6D object pose estimation in JAX."""


for module in (
    *(demo, onboard, check, preview, train, predict, track, label, export),
    *(evaluate, score, compare, sweep, prepare, import_torch, features),
):
    posejax.add_command(module.run_command)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. Invalid input gives one message and exit status 2."""
    gc.set_threshold(100_000)  # Importing and tracing allocate millions of objects, and free almost none.
    atexit.register(gc.freeze)  # The interpreter would otherwise traverse them all when it exits.
    try:
        with enable_terminal_output():
            posejax.main(arguments, prog_name="posejax", obj=time.monotonic())
    except (UserError, OSError) as error:
        is_disk_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        click.echo(f"Error: {error}" + (". Free disk space, and repeat the command." if is_disk_full else ""), err=True)
        sys.exit(2)
