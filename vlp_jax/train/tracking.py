"""Copies a run's log entries to Weights & Biases, if `wandb_project` asks for that."""

import contextlib
import os
import uuid
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.errors import UserError, first_line
from vlp_jax.train import hosts, names
from vlp_jax.train.settings import Settings


def require_extra(settings: Settings) -> None:
    """Only the first process needs it. A folder of W&B's logs can be imported too, but has no origin."""
    if settings.wandb_project and not hosts.once(lambda: getattr(find_spec("wandb"), "origin", None)):
        raise UserError("config.wandb_project needs the wandb extra. Run pip install '.[wandb]'.")


class Tracker:
    """Does nothing until it is started. From then on, no fault of the service stops the training."""

    def __init__(self) -> None:
        self._run: Any = None
        self._failed = False

    def start(self, settings: Settings, folder: Path) -> None:
        import wandb

        path = folder / names.WANDB
        name = files.read_json_object(path).get("id") if path.exists() else None
        try:
            self._run = wandb.init(
                project=settings.wandb_project,
                id=(name := name or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]),
                name=os.environ.get("WANDB_NAME") or folder.resolve().name,
                dir=str(folder),
                resume="allow",
                # It would wrap the streams that the progress bar swaps, and bury our closing scores under its own.
                settings=wandb.Settings(console="off", quiet=True),
            )
            self._run.config.update(settings.model_dump(mode="json"), allow_val_change=True)
            # W&B drops entries that go back on its own count of steps, as those of a killed run's successor do.
            self._run.define_metric("*", step_metric="step")
        except Exception as error:  # Its errors have no common class.
            raise UserError(
                f"Weights & Biases did not start ({first_line(error)}). Run `wandb login`, set WANDB_MODE=offline, "
                "or leave out config.wandb_project."
            ) from error
        files.write_json(path, {"id": name})

    def add(self, step: int, figures: Mapping[str, float]) -> None:
        if self._run and not self._failed:
            with self._tolerated():
                self._run.log({"step": step, **figures})

    def finish(self, status: int) -> None:
        if self._run:
            with self._tolerated():
                self._run.finish(exit_code=status)

    @contextlib.contextmanager
    def _tolerated(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._failed:
                log.warning(
                    f"Weights & Biases failed ({first_line(error)}), and gets no more. {names.METRICS} has all."
                )
            self._failed = True


@contextlib.contextmanager
def tracked(settings: Settings, folder: Path) -> Iterator[Tracker]:
    """The first process continues the W&B run that the workdir names, or begins one."""
    tracker, status = Tracker(), 1
    try:
        if settings.wandb_project:
            hosts.once(lambda: tracker.start(settings, folder))
        yield tracker
        status = 0
    finally:
        tracker.finish(status)
