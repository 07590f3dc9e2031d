"""The ways in which a command ends early: a fault that a user can put right, or a request to stop."""

import difflib
from collections.abc import Iterable, Sequence


class UserError(Exception):
    """A fault that the user can put right. Its message says what is wrong, where, and the remedy.

    Commands print it without a traceback, and exit with status 2.
    """


class Stopped(BaseException):
    """A signal's request that a run should end. Commands exit with 128 plus its number, as a shell reports it."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


def closest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the likeliest of `known` for a misspelt `word`, or else all of them."""
    options = sorted(known)
    near = difflib.get_close_matches(word, options, n=1)
    return f"Did you mean {near[0]}?" if near else f"Choose from: {', '.join(options)}."


def some(names: Sequence[str], most: int = 5) -> str:
    """List the first few of `names`, and say how many more there are."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def first_line(error: BaseException) -> str:
    """Return the start of a library's error message, which may be empty or pages long."""
    return str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__
