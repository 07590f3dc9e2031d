"""Kills a run at random moments, and compares its end with an unbroken run: python -m benchmarks.kills"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from vlp_jax import catalogue
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.train.checkpoint.storage import saved_steps
from vlp_jax.train.workdir.contents import CHECKPOINTS, METRICS

_RUN = "--config=affection --config.model.dropout=0.1 --config.steps=1200 --config.log_every=1 "
_RUN += "--config.checkpoint_every=10 --config.eval_every=30"
_MOMENTS = ("starting", "training", "training", "saving", "saving")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the run.", allow_abbrev=False)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args, more = parser.parse_known_args()
    rng, command = random.Random(args.seed), [sys.executable, "-m", "vlp_jax.main", *_RUN.split(), *more]
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, broken = Path(scratch, "unbroken"), Path(scratch, "broken")
        subprocess.run([*command, f"--workdir={unbroken}"], check=True, stdout=subprocess.DEVNULL)
        for number in range(1, args.kills + 1):
            moment = rng.choice(_MOMENTS)
            if not _killed([*command, f"--workdir={broken}"], broken, moment, rng):
                sys.exit(f"The run ended by itself before kill {number}. If it did not fail, raise --config.steps.")
            left = f"last checkpoint {max(saved_steps(broken), default=0)}" + ", and a part of one" * _saving(broken)
            print(f"kill {number} while {moment}: {left}", flush=True)
        subprocess.run([*command, f"--workdir={broken}"], check=True, stdout=subprocess.DEVNULL)
        found, expected = (load_model(str(folder), catalogue.families()).weights for folder in (broken, unbroken))
        verdicts = {
            "the same weights": all(np.array_equal(found[path], expected[path]) for path in expected),
            "the same entries, each once": _entries(broken) == _entries(unbroken),
            "the same checkpoints": sorted(path.name for path in (broken / CHECKPOINTS).iterdir())
            == sorted(path.name for path in (unbroken / CHECKPOINTS).iterdir()),
        }
    print(json.dumps(verdicts))
    return int(not all(verdicts.values()))


def _killed(command: list[str], workdir: Path, moment: str, rng: random.Random) -> bool:
    with (
        tempfile.NamedTemporaryFile() as out,
        subprocess.Popen(command, stdout=out, stderr=out, start_new_session=True) as process,
    ):

        def wait_for(event: Callable[[], bool]) -> None:
            while process.poll() is None and not event():
                time.sleep(0.002)

        wait_for(lambda: (b"Plan:" if moment == "starting" else b"\nstep ") in Path(out.name).read_bytes())
        time.sleep(rng.uniform(0, 0.1 if moment == "starting" else 1))
        if moment == "saving":
            wait_for(lambda: _saving(workdir))
            time.sleep(rng.uniform(0, 0.2))
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        if process.wait() > 0:
            print(Path(out.name).read_text()[-2000:], file=sys.stderr)
    return process.returncode == -signal.SIGKILL


def _saving(workdir: Path) -> bool:
    return any((workdir / CHECKPOINTS).glob("*.*"))


def _entries(workdir: Path) -> list[dict[str, float]]:
    entries = map(json.loads, (workdir / METRICS).read_text().splitlines())
    return [{key: value for key, value in entry.items() if "second" not in key} for entry in entries]


if __name__ == "__main__":
    sys.exit(main())
