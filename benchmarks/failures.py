"""Finds out from a command's output why it failed.

The last line seldom says: JAX ends a traceback with a note, pytest with a count, and a baseline with our own error.
"""

import re
import signal
from collections.abc import Sequence

_MOST_ERRORS, _MOST_CHARACTERS = 3, 400

_ERRORS = re.compile(
    r"""
    ^(?P<ignored>Exception\ ignored.*\n)?Traceback\ .*\n(?:\ .*\n|\n)*(?P<raised>\S.*(?:(?<=:)\ *\n+.*)?)
    | ^(?P<asserted>(?:E(?:\ .*)?\n)+)         # pytest's
    | ^error:\ (?P<refused>.*)                 # our commands'
    | ^F\d{4}\ .*?\]\ (?P<aborted>.*)          # XLA's fatal checks
    """,
    re.MULTILINE | re.VERBOSE,
)


def failure(status: int, lines: Sequence[str]) -> str:
    """Describe in one line how a command ended, and its first errors. Without an error, its last line stands in."""
    ending = f"by signal {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
    messages = []
    for match in _ERRORS.finditer("\n".join([*lines, ""])):
        if not match["ignored"]:  # Python goes on after those, which mostly come from a library's clean-up.
            text = re.sub(r"(?m)^E\b", "", match[match.lastgroup or 0])
            messages.append(" ".join(text.split()))
    first = list(dict.fromkeys(messages))[:_MOST_ERRORS] or lines[-1:] or ["no output"]
    return f"failed {ending}: " + " Then: ".join(message[:_MOST_CHARACTERS] for message in first)
