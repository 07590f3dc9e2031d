"""What the processes of one run tell each other, including when to stop.

All of them must make the same calls, in the same order.
"""

import contextlib
import json
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from vlp_jax.console import log
from vlp_jax.errors import Stopped, UserError
from vlp_jax.train.distributed.mesh import replicated, shard_packs

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_SHORTEST = 4096  # bytes of a message. Lengths are powers of two, since each compiles.


def several() -> bool:
    """Return whether the run has more than one process."""
    return jax.process_count() > 1


def is_first() -> bool:
    """Return whether this is the first process, which alone writes logs, scores and the checkpoints' records."""
    return jax.process_index() == 0


def describe_devices() -> str:
    """Return words such as "8 x NVIDIA H100 in 2 processes"."""
    words = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    return f"{words} in {jax.process_count()} processes" if several() else words


def all_gather(value: Any) -> list[Any]:
    """Return each process's value, which must be JSON."""
    if not several():
        return [value]
    text = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    padded = np.frombuffer(text.ljust(max(_SHORTEST, 1 << longest.bit_length())), np.uint8)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def once(action: Callable[[], Any]) -> Any:
    """Run `action` on the first process. All get its result, which must be JSON, or its `UserError`."""
    if not several():
        return action()
    result = fault = None
    try:
        result = action() if is_first() else None
    except UserError as error:
        fault = str(error)
    result, fault = all_gather([result, fault])[0]
    if fault:
        raise UserError(fault)
    return result


def require_same(things: Mapping[str, Any], remedy: str) -> None:
    """Refuse to go on if the processes differ in any of `things`, whose keys are plural nouns."""
    first, *others = all_gather(dict(things))
    for number, other in enumerate(others, 1):
        if differing := [name for name in first | other if first.get(name) != other.get(name)]:
            raise UserError(f"Processes 0 and {number} have different {differing[0]}. {remedy}")


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Let SIGTERM and Ctrl-C raise `Stopped` at once, for long work before the first step.

    One of several processes cannot wait for the others to agree, so there a signal ends it as it does in start-up.
    """

    def handle(number: int, frame: FrameType | None) -> None:
        raise Stopped(number)

    try:
        with contextlib.nullcontext() if several() else _handling_signals(handle):
            yield
    except Stopped:
        log.info("Stopped before training. The same command goes on with the run.")
        raise


@contextlib.contextmanager
def stoppable(mesh: Mesh) -> Iterator[Callable[[], None]]:
    """Turn SIGTERM and Ctrl-C into a request that all processes obey at the same point.

    It yields a function that raises `Stopped` if any process has had a signal. All must call it at the same points.
    """
    received: list[int] = []
    votes: list[jax.Array] = []
    highest = jax.jit(lambda votes: votes["signal"].max(), out_shardings=replicated(mesh))

    def handle(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt  # Whoever presses twice does not want to wait.
        received.append(number)

    def check() -> None:
        agreed = received[0] if received else 0
        if several():  # A vote is read at the next call, so that nobody waits for the devices.
            ballots = [{"signal": np.int32(agreed)}] * len(mesh.local_devices)
            votes.append(highest(shard_packs(ballots, mesh)))
            agreed = int(votes.pop(0)) if len(votes) > 1 else 0
        if agreed:
            raise Stopped(agreed)

    with _handling_signals(handle):
        yield check
        if late := max(all_gather(received[0] if received else 0)):  # It came after the last check.
            log.info("Stopped after the last step. The same command gives the final scores.")
            raise Stopped(late)


@contextlib.contextmanager
def _handling_signals(handle: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Give the stop signals to `handle`, unless this is not the main thread, which alone may do so."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                earlier_handler = signal.signal(number, handle)
                stack.callback(signal.signal, number, earlier_handler)
        yield
