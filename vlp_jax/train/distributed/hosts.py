"""What the processes of one run tell each other. All of them must make the same calls, in the same order."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from vlp_jax.errors import UserError

_SHORTEST = 4096  # bytes of a message. Lengths are powers of two, since each compiles.


def several() -> bool:
    return jax.process_count() > 1


def is_first() -> bool:
    """The first process alone writes logs, scores and the checkpoints' records."""
    return jax.process_index() == 0


def gathered(value: Any) -> list[Any]:
    """Each process's value, which must be JSON."""
    if not several():
        return [value]
    text = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    padded = np.frombuffer(text.ljust(max(_SHORTEST, 1 << longest.bit_length())), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def once(action: Callable[[], Any]) -> Any:
    """Runs on the first process. All get its result, which must be JSON, or its `UserError`."""
    if not several():
        return action()
    result = fault = None
    try:
        result = action() if is_first() else None
    except UserError as error:
        fault = str(error)
    result, fault = gathered([result, fault])[0]
    if fault:
        raise UserError(fault)
    return result


def require_same(things: Mapping[str, Any], remedy: str) -> None:
    """The keys are plural nouns."""
    first, *others = gathered(dict(things))
    for number, theirs in enumerate(others, 1):
        if differing := [name for name in first | theirs if first.get(name) != theirs.get(name)]:
            raise UserError(f"Processes 0 and {number} have different {differing[0]}. {remedy}")
