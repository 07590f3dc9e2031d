"""Helpers that start runs and compare their workdirs."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

from vlp_jax import catalogue
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.train.checkpoint.storage import saved_steps
from vlp_jax.train.loop import Loop
from vlp_jax.train.step import Stepper

TIMINGS = ("train/examples_per_second", "train/tokens_per_second", "train/data_wait_seconds", "train/utilisation")


def arguments(recipe, workdir, overrides):
    return [f"--config={recipe}", f"--workdir={workdir}", *(f"--config.{k}={v}" for k, v in overrides.items())]


def launch(flags, devices=1, program=("-m", "vlp_jax.main"), **environment):
    """Start a command in a process group of its own, as a terminal or a scheduler does. Errors join its output."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)} | environment
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, *program, *flags], env=environment, start_new_session=True, **streams)


def finish(process, status=0):
    """Wait for a process, check its status unless that is None, and return the rest of its output."""
    with process:
        out = process.stdout.read()
    assert status is None or process.returncode == status, out[-3000:]
    return out


def read_until(process, start):
    seen = []
    for line in process.stdout:
        if line.startswith(start):
            return
        seen.append(line)
    pytest.fail(f"No line began with {start!r}:\n{''.join(seen)[-3000:]}")


@contextlib.contextmanager
def two_hosts(flags, devices=2, scheduler=None):
    """Yield two processes on loopback, which get their numbers from flags or from a scheduler's variables."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        flags = [*flags, f"--coordinator=127.0.0.1:{spare.getsockname()[1]}"]
    processes = [
        launch(flags, devices, **scheduler(number))
        if scheduler
        else launch([*flags, "--processes=2", f"--process={number}"], devices)
        for number in range(2)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            with process:
                process.kill()


@contextlib.contextmanager
def signalled(step, number=signal.SIGTERM):
    """Send this process a real signal while a run within it makes `step`."""
    real = Loop._step

    def interrupted(loop, state):
        if int(state.step) + 1 == step:
            signal.raise_signal(number)
        return real(loop, state)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Loop, "_step", interrupted)
        yield


@contextlib.contextmanager
def sharing_steps():
    """Give the runs within it the compiled steps of the first. They must have the same settings and devices."""
    steppers = []

    def shared(*arguments):
        if not steppers:
            steppers.append(Stepper(*arguments))
        return steppers[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vlp_jax.train.run_plan.Stepper", shared)
        yield


def entries(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def without_timings(folder):
    return [{key: value for key, value in entry.items() if key not in TIMINGS} for entry in entries(folder)]


def weights(folder):
    return load_model(str(folder), catalogue.families()).weights


def outputs(folder):
    found = (path for name in ("eval*.json", "predictions/**/*.*") for path in folder.glob(name))
    return {path.relative_to(folder): path.read_text() for path in found}


def assert_identical(folder, expected):
    assert without_timings(folder) == without_timings(expected)
    jax.tree.map(np.testing.assert_array_equal, weights(folder), weights(expected))
    assert outputs(folder) == outputs(expected)
    assert saved_steps(folder)[-1] == saved_steps(expected)[-1]


def assert_close(folder, expected):
    for found, entry in zip(without_timings(folder), without_timings(expected), strict=True):
        assert found == pytest.approx(entry, rel=2e-4, abs=1e-5)
    found = weights(folder)
    for path, weight in weights(expected).items():
        np.testing.assert_allclose(found[path], weight, rtol=1e-3, atol=2e-5, err_msg=path)
    assert outputs(folder).keys() == outputs(expected).keys()
