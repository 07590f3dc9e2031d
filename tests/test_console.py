import contextlib
import logging
import os
import subprocess
import sys

import pytest

from vlp_jax import console

COMMAND = """
import itertools, pathlib, sys
from vlp_jax import console, errors

def command():
    {}
    pathlib.Path(sys.argv[1]).touch()

sys.exit(console.run_command(command))
"""


def unread(*arguments, quiet=False):
    """Runs Python with an output whose reader has gone, and if `quiet` with such an error stream too."""
    reader, writer = os.pipe()
    os.close(reader)
    errors, buffered = writer if quiet else subprocess.PIPE, os.environ | {"PYTHONUNBUFFERED": ""}
    ran = subprocess.run([sys.executable, *arguments], stdout=writer, stderr=errors, env=buffered, timeout=60)
    os.close(writer)
    return ran.returncode, ran.stderr or b""


@pytest.mark.parametrize("module", ["vlp_jax.cli", "vlp_jax.main"])
def test_help_outlives_a_closed_pipe(module):
    assert unread("-m", module, "--help") == (0, b"")


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("console.log.info('Working'); console.log.info('Still working')", 0),
        ("console.print_results(lambda: map(str, itertools.count()))", 0),
        ("print('Done')", 0),
        ("console.log.warning('Odd'); raise errors.UserError('Wrong')", 2),
    ],
)
def test_a_closed_pipe_stops_results_but_no_work_and_keeps_the_status(tmp_path, line, status):
    assert unread("-c", COMMAND.format(line), tmp_path / "finished", quiet=bool(status)) == (status, b"")
    assert (tmp_path / "finished").exists() == (not status)


def test_a_message_that_is_not_unicode_reaches_a_log_file(tmp_path, monkeypatch):
    with contextlib.closing(logging.FileHandler(tmp_path / "log.txt", encoding="utf-8")) as file:
        monkeypatch.setattr(console.log, "handlers", [file])
        console.log.warning("caf\udce9.png is 100% é")
    assert (tmp_path / "log.txt").read_text(encoding="utf-8") == "caf\\udce9.png is 100% é\n"
