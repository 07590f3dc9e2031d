"""A baseline that is a script of its own. Its argument is JSON, and it answers each line of JSON with one."""

import contextlib
import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import mkl
from benchmarks.trial import accelerated
from vlp_jax.errors import UserError


class Script:
    """The running script."""

    def __init__(self, process: Any) -> None:
        self._process = process

    def answer(self) -> Any:
        """Wait for its next line. The first says that it is ready, and names its libraries' versions."""
        line = self._process.stdout.readline()
        if not line:
            raise RuntimeError(f"The baseline ended with status {self._process.wait()}.")
        return json.loads(line)

    def ask(self, request: Any) -> Any:
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return self.answer()


def require_bench_extra(python: str) -> None:
    if subprocess.run([python, "-c", "import torch, transformers"], capture_output=True).returncode:
        raise UserError(f"{python} lacks the bench extra. Run `make baselines`, or give --torch-python.")


@contextlib.contextmanager
def script(python: str, module: str, job: dict[str, Any], scratch: Path) -> Iterator[Script]:
    """Start a module of this folder with the interpreter `python`, on the kind of device that we use."""
    require_bench_extra(python)
    job = job | {"device": "cuda" if accelerated() else "cpu"}
    command, root = [python, "-m", f"benchmarks.{module}", json.dumps(job)], Path(__file__).parent.parent
    pipe, variables = subprocess.PIPE, mkl.unhindered(scratch)
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=root, env=variables) as process:
        yield Script(process)
