"""status.json: on which devices a run last trained, where it was resumed, and what broke it off."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import pydantic

from vlp_jax import files
from vlp_jax.errors import UserError, first_line
from vlp_jax.train.names import METRICS, STATUS


class Status(pydantic.BaseModel):
    devices: str = ""
    resumed: list[int] = []  # after these steps
    error: str = ""  # that ended the latest training


def read_status(workdir: Path) -> Status:
    if not (path := workdir / STATUS).exists():
        return Status()
    try:
        return Status.model_validate(files.read_json_object(path))
    except pydantic.ValidationError as error:
        raise UserError(f"{path} is damaged. Delete it: only reports read it.") from error


@contextlib.contextmanager
def recorded(workdir: Path, devices: str) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the steps done, once training begins. A refusal before that fails no older run."""
    status, begun = Status(devices=devices), not (workdir / METRICS).exists()

    def begin(done: int) -> None:
        nonlocal begun
        begun = True
        if done:
            with contextlib.suppress(UserError):
                status.resumed = read_status(workdir).resumed
            status.resumed.append(done)
        _write(workdir, status)

    try:
        yield begin
    except Exception as error:
        if begun:
            known = isinstance(error, UserError)
            status.error = str(error) if known else f"{type(error).__name__}: {first_line(error)}"
            _write(workdir, status)
        raise


def _write(workdir: Path, status: Status) -> None:
    with contextlib.suppress(OSError):  # On a full disk the next save fails the run, with one message.
        files.write_json(workdir / STATUS, status.model_dump())
