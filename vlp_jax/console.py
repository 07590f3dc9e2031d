"""What a command shows: messages, progress, and how it ends."""

import contextlib
import io
import logging
import os
import sys
from collections.abc import Callable, Iterator

from vlp_jax.errors import Stopped, UserError

log = logging.getLogger("vlp_jax")


class _Printer(logging.Handler):
    """Looks up the stream for each message, because a progress bar swaps it to keep messages above the bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            print(f"warning: {record.getMessage()}", file=sys.stderr, flush=True)
        else:
            print(record.getMessage(), flush=True)


def run_command(command: Callable[[], None]) -> int:
    """Runs a command with messages switched on, and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A user's path may not fit the terminal's encoding.
    printer = _Printer(logging.INFO)
    log.setLevel(logging.DEBUG)
    log.propagate = False
    log.addHandler(printer)
    try:
        command()
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        print(
            f"error: {place}{error.strerror or error}. Check the path, its permissions and the free space.",
            file=sys.stderr,
        )
        return 2
    except Stopped as stop:
        return 128 + stop.signal
    except KeyboardInterrupt:
        print("Interrupted. The same command continues from what was saved.", file=sys.stderr)
        return 130
    finally:
        log.removeHandler(printer)
        log.propagate = True
    return 0


def on_terminal() -> bool:
    """mpirun gives its processes a terminal even when it writes to a file itself."""
    return sys.stdout.isatty() and "OMPI_COMM_WORLD_SIZE" not in os.environ


@contextlib.contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yields `update(done, note)`, which draws a bar on a terminal and does nothing elsewhere."""
    from rich import progress as bars

    columns = (
        bars.TextColumn(label, markup=False),
        bars.BarColumn(bar_width=24),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.description}", markup=False),
    )
    shown = on_terminal() and log.isEnabledFor(logging.INFO)
    with bars.Progress(*columns, disable=not shown, refresh_per_second=4) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda done, note: bar.update(task, completed=done, description=note)
