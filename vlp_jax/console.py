"""What a command shows: its messages, its results, a progress bar, and how it ends.

If the reader of standard output, such as `head`, stops early, `predict` and `search` stop too, and other commands
finish silently. Text on standard output gets no apostrophe against spreadsheet formulas.
"""

import contextlib
import io
import logging
import os
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import TextIO

from vlp_jax.errors import Stopped, UserError, first_line

# How XLA, C++ libraries and threads report a lack of memory.
_EXHAUSTED = re.compile(r"RESOURCE_EXHAUSTED|out of memory|bad_alloc|can't start new thread", re.IGNORECASE)


def _encodable(record: logging.LogRecord) -> bool:
    """Escape the bytes of a path or a user's text that are not Unicode, for which a handler would drop the message."""
    record.msg = record.getMessage().encode(errors="backslashreplace").decode()
    record.args = None
    return True


log = logging.getLogger("vlp_jax")
log.addFilter(_encodable)


def run_command(command: Callable[[], None]) -> int:
    """Run a command with messages switched on, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A user's path may not fit the terminal's encoding.
    try:
        with printing(), flushed():
            command()
    except UserError as error:
        _write(f"error: {error}\n", sys.stderr)
        return 2
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        remedy = "Check the path, its permissions and the free space."
        _write(f"error: {place}{error.strerror or error}. {remedy}\n", sys.stderr)
        return 2
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _EXHAUSTED.search(str(error)):
            raise
        traceback.clear_frames(error.__traceback__)  # They hold what filled the memory.
        cause = f" ({first_line(error)})" if str(error) else ""
        _write(f"error: Out of memory{cause}. Give the command more memory, or a smaller input.\n", sys.stderr)
        return 2
    except Stopped as stop:
        return 128 + stop.signal
    except KeyboardInterrupt:
        _write("Interrupted. The same command continues from what was saved.\n", sys.stderr)
        return 130
    return 0


@contextlib.contextmanager
def printing(shown: bool = True) -> Iterator[None]:
    """Switch messages on, so that a workdir's log has them all. Unless `shown`, only warnings are printed."""
    printer = _Printer(logging.INFO if shown else logging.WARNING)
    level, propagate = log.level, log.propagate
    log.setLevel(logging.DEBUG)
    log.propagate = False
    log.addHandler(printer)
    try:
        yield
    finally:
        log.removeHandler(printer)
        log.setLevel(level)
        log.propagate = propagate


@contextlib.contextmanager
def flushed() -> Iterator[None]:
    """Flush standard output afterwards. In Python's own flush at exit a closed pipe is an error, even after --help."""
    try:
        yield
    finally:
        _write("", sys.stdout)


def print_results(lines: Callable[[], Iterable[str]]) -> None:
    """Print `lines` to standard output, for as long as it is read. Meanwhile messages go to standard error."""
    results = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):
        for line in lines():
            if not _write(f"{line}\n", results):
                return


def printable(text: str) -> str:
    """Return `text` with spaces for whatever would break a line or a table's cell in a terminal."""
    return "".join(c if c.isprintable() else " " for c in text)


@contextlib.contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yield `update(done, note)`, which draws a bar on a terminal and does nothing elsewhere."""
    from rich import progress as bars

    columns = (
        bars.TextColumn(label, markup=False),
        bars.BarColumn(bar_width=24),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.description}", markup=False),
    )
    shown = on_terminal() and log.isEnabledFor(logging.INFO) and not _silenced()
    with bars.Progress(*columns, disable=not shown, refresh_per_second=4) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda done, note: bar.update(task, completed=done, description=note)


@contextlib.contextmanager
def counting(label: str, total: int, nouns: str, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function that counts finished items: on a bar, or without a terminal in a line every half minute."""
    done_before = done
    started = logged = time.monotonic()

    def count(finished: int) -> None:
        nonlocal done, logged
        done += finished
        now = time.monotonic()
        rate = (done - done_before) / max(now - started, 1e-6)
        update(done, f"{rate:.1f} {nouns}/s")
        if not on_terminal() and (now - logged >= 30 or done == total):
            logged = now
            log.info(f"{done}/{total} {nouns}, {rate:.1f} a second, {(total - done) / rate / 60:.0f} min left")

    with progress(label, total, done) as update:
        yield count


def on_terminal() -> bool:
    """Return whether output goes to a terminal. That of mpirun does not count, since mpirun may write to a file."""
    return sys.stdout.isatty() and "OMPI_COMM_WORLD_SIZE" not in os.environ


class _Printer(logging.Handler):
    """A handler that prints warnings to standard error, and other messages to standard output.

    It looks up the stream for each message, because a progress bar swaps it to keep messages above the bar.
    """

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            _write(f"warning: {record.getMessage()}\n", sys.stderr)
        else:
            _write(f"{record.getMessage()}\n", sys.stdout)


def _silenced() -> bool:
    return any(isinstance(handler, _Printer) and handler.level > logging.INFO for handler in log.handlers)


def _write(text: str, stream: TextIO) -> bool:
    """Write `text`, and return False if the reader, such as `head`, has gone. Later text is then dropped."""
    try:
        print(text, end="", file=stream, flush=True)
    except BrokenPipeError:
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), stream.fileno())
        return False
    return True
