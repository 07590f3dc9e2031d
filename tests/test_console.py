import os
import subprocess
import sys

import pytest

COMMAND = """
import itertools, pathlib, sys
from vlp_jax import console, errors

def command():
    {}
    pathlib.Path(sys.argv[1]).touch()

sys.exit(console.run_command(command))
"""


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
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-c", COMMAND.format(line), tmp_path / "finished"]
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    ran = subprocess.run(command, stdout=writer, stderr=writer if status else subprocess.PIPE, env=buffered, timeout=60)
    os.close(writer)
    assert (ran.returncode, ran.stderr or b"", (tmp_path / "finished").exists()) == (status, b"", not status)
