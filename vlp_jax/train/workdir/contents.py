"""The names of a workdir's files, and its status file. Reports read them too, so this imports no JAX."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import pydantic

from vlp_jax import files
from vlp_jax.errors import UserError, first_line

MARK = ".vlp_jax"  # It tells a workdir from another tool's folder.
LOCK = ".lock"
CONFIG = "config.json"
STATUS = "status.json"
CARD_FILES = ("model.json", "vocab.txt", "tokenizer_config.json", "vocab.json", "merges.txt", "tokenizer.json")
CHECKPOINTS = "checkpoints"
CHECKPOINTED = ".checkpointed"  # It tells a run whose checkpoints are out of reach from one that never saved any.

LOG = "log.txt"
METRICS = "metrics.jsonl"
BEST = "best/"  # in metrics.jsonl, the prefix of the best checkpoint's final scores
START = "start/"  # likewise of the starting model's, with config.best.from_start
TENSORBOARD = "tensorboard"
WANDB = "wandb.json"

SCORES = "eval.json"
SCORES_INFO = "eval_info.json"
PREDICTIONS = "predictions"
EVALUATIONS = "evaluations"  # a folder for each evaluation that is not of the run's final model on its own data
EARLIER = "earlier"  # a folder for each run that was here before the present one

RESULTS = (METRICS, SCORES, SCORES_INFO, PREDICTIONS, EVALUATIONS)
WRITTEN = (LOG, CONFIG, STATUS, WANDB, *RESULTS, *CARD_FILES, CHECKPOINTS)


def predictions_file(split: str, table: str) -> str:
    """Return the path of a table of predictions, relative to the workdir."""
    return f"{PREDICTIONS}/{split}.{table}.jsonl"


class RunStatus(pydantic.BaseModel):
    """The contents of status.json: where a run trained, when it was resumed, and what broke it off."""

    devices: str = ""
    resumed: list[int] = []  # after these steps
    error: str = ""  # that ended the latest training


def read_status(workdir: Path) -> RunStatus:
    path = workdir / STATUS
    if not path.exists():
        return RunStatus()
    try:
        return RunStatus.model_validate(files.read_json_object(path))
    except pydantic.ValidationError as error:
        raise UserError(f"{path} is damaged. Delete it: only reports read it.") from error


@contextlib.contextmanager
def recording_status(workdir: Path, devices: str) -> Iterator[Callable[[int], None]]:
    """Keep status.json up to date, and yield a function to call with the steps done once training begins.

    An error before that call is a refusal to start, which does not mark an older run as failed.
    """
    status = RunStatus(devices=devices)
    begun = not (workdir / METRICS).exists()

    def write() -> None:
        with contextlib.suppress(OSError):  # On a full disk the next save fails the run, with one message.
            files.write_json(workdir / STATUS, status.model_dump())

    def begin(done: int) -> None:
        nonlocal begun
        begun = True
        if done:
            with contextlib.suppress(UserError):
                status.resumed = read_status(workdir).resumed
            status.resumed.append(done)
        write()

    try:
        yield begin
    except Exception as error:
        if begun:
            expected = isinstance(error, UserError)
            status.error = str(error) if expected else f"{type(error).__name__}: {first_line(error)}"
            write()
        raise
