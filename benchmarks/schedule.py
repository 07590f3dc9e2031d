"""Runs commands side by side within a budget of time, and gives one at a time the whole machine to be timed on."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from vlp_jax.console import log

_POLL_SECONDS = 0.05


@dataclasses.dataclass
class Job:
    """A command, and what has become of it."""

    name: str
    command: Sequence[str]
    output: Path
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)
    gate: Path | None = None  # It makes this file to ask for the machine, and has that from the file's removal on.
    slots: int = 1  # its share of the memory and cores
    urgent: bool = False  # While it runs, no other job gets the machine to itself.
    status: int | None = None  # None if the budget cut it off, or left it out
    paused_seconds: float = 0.0

    def lines(self) -> list[str]:
        return self.output.read_text(errors="replace").splitlines() if self.output.exists() else []


class Schedule:
    """Jobs start in order. While one is timed the others are stopped.

    A lock around the timing would not do: their compilers would take cores from a side that is bound by kernel
    launches, and their warm-up would share the device.
    """

    def __init__(
        self, jobs: Sequence[Job], slots: int, longest_turn: float, on_end: Callable[[Job], None] = lambda job: None
    ) -> None:
        self._waiting, self._slots, self._longest_turn, self._on_end = list(jobs), slots, longest_turn, on_end
        self._running: list[tuple[Job, subprocess.Popen[bytes]]] = []
        self._began = time.monotonic()

    def put_first(self, job: Job) -> None:
        """Add a job, which starts before those that wait."""
        self._waiting.insert(0, job)

    def run(self, deadline: float) -> None:
        """By `time.monotonic`. No process is left when it returns."""
        try:
            while (self._waiting or self._running) and time.monotonic() < deadline:
                self._start()
                eligible = [(job, own) for job, own in self._running if job.urgent] or self._running
                if ready := next(((job, own) for job, own in eligible if job.gate and job.gate.exists()), None):
                    self._alone(*ready, deadline)
                time.sleep(_POLL_SECONDS)
                self._collect()
        finally:
            for _, process in self._running:
                _signal(process, signal.SIGKILL)
            for _, process in self._running:
                process.wait()

    def _start(self) -> None:
        while self._waiting:
            job = self._waiting[0]
            if self._running and job.slots + sum(other.slots for other, _ in self._running) > self._slots:
                return
            with self._waiting.pop(0).output.open("wb") as output:
                process = subprocess.Popen(
                    job.command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    env={**os.environ, **job.variables},
                    process_group=0,  # So that a signal reaches its workers too.
                )
            self._running.append((job, process))
            self._say(job, "started")

    def _alone(self, job: Job, process: subprocess.Popen[bytes], deadline: float) -> None:
        others, began = [(other, own) for other, own in self._running if other is not job], time.monotonic()
        for _, own in others:
            _signal(own, signal.SIGSTOP)
        self._say(job, "is timed")
        if job.gate:
            job.gate.unlink()
        try:
            process.wait(min(self._longest_turn, deadline - began))
        except subprocess.TimeoutExpired:
            _signal(process, signal.SIGKILL)
            process.wait()
            if self._longest_turn < deadline - began:  # It hangs, and the budget is not to blame.
                with job.output.open("a") as output:
                    output.write(f"\nerror: Its timing took over {self._longest_turn:g} s, so it was ended.\n")
            else:
                self._running.remove((job, process))
        for other, own in others:
            other.paused_seconds += time.monotonic() - began
            _signal(own, signal.SIGCONT)

    def _collect(self) -> None:
        for job, process in list(self._running):
            if process.poll() is not None:
                job.status = process.returncode
                _signal(process, signal.SIGKILL)  # A worker that outlived it would hold the device's memory.
                self._running.remove((job, process))
                self._say(job, "ended")
                self._on_end(job)

    def _say(self, job: Job, what: str) -> None:
        log.info(f"{time.monotonic() - self._began:4.0f} s  {job.name} {what}")


def _signal(process: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)
