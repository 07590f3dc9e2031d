"""SIGTERM and Ctrl-C, as a request that all processes obey at the same point."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from vlp_jax.console import log
from vlp_jax.errors import Stopped
from vlp_jax.train.distributed import hosts
from vlp_jax.train.distributed.mesh import deal, replicated

SIGNALS = (signal.SIGTERM, signal.SIGINT)


@contextlib.contextmanager
def stoppable(mesh: Mesh) -> Iterator[Callable[[], None]]:
    """Yields a function that raises `Stopped` if any process had a signal. All must call it at the same points."""
    received, votes = list[int](), list[jax.Array]()
    highest = jax.jit(lambda votes: votes["signal"].max(), out_shardings=replicated(mesh))

    def handle(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt  # Whoever presses twice does not want to wait.
        received.append(number)

    def check() -> None:
        agreed = received[0] if received else 0
        if hosts.several():  # A vote is read at the next call, so that nobody waits for the devices.
            votes.append(highest(deal([{"signal": np.int32(agreed)}] * len(mesh.local_devices), mesh)))
            agreed = int(votes.pop(0)) if len(votes) > 1 else 0
        if agreed:
            raise Stopped(agreed)

    with contextlib.ExitStack() as stack:
        for number in SIGNALS if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, handle))
        yield check
        if late := max(hosts.gathered(received[0] if received else 0)):  # It came after the last check.
            log.info("Stopped after the last step. The same command gives the closing scores.")
            raise Stopped(late)
