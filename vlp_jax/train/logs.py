"""Copies a run's log entries to Weights & Biases, if `wandb_project` asks for that."""

import collections
import contextlib
import itertools
import json
import math
import os
import struct
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.data.streams import StepInfo
from vlp_jax.errors import UserError, first_line
from vlp_jax.train import names
from vlp_jax.train.distributed import hosts
from vlp_jax.train.names import METRICS, TENSORBOARD
from vlp_jax.train.recipe import Outcome
from vlp_jax.train.runner import means, merge
from vlp_jax.train.settings import Settings
from vlp_jax.train.step import Report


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


class Interval:
    """Sums over the steps since the last entry in the logs."""

    def __init__(self) -> None:
        self._began, self.waited = time.perf_counter(), 0.0
        self._sums: dict[str, float] = collections.defaultdict(float)
        self._by_source: dict[str, Outcome] = {}
        self._scales: dict[str, float] = {}
        self.last: tuple[StepInfo, Report] | None = None

    def add(self, contents: StepInfo, report: Report, seconds_at_peak: float) -> None:
        """Skipped steps count towards the speed, but not towards the losses."""
        self.last, added = (contents, report), {n: getattr(contents, n) for n in ("examples", "tokens", "slots")}
        added["seconds_at_peak"] = seconds_at_peak
        if not report.skipped_in_a_row:
            added |= {"applied": 1, "loss": means(report.outcome)["loss"], "grad_norm": float(report.grad_norm)}
            earlier = self._by_source.get(contents.source)
            self._by_source[contents.source] = merge(earlier, report.outcome) if earlier else report.outcome
        for name, value in added.items():
            self._sums[name] += value
        if report.loss_scale != 1:
            self._scales[f"{contents.objective}/loss_scale"] = float(report.loss_scale)

    def figures(self) -> dict[str, float]:
        assert self.last
        seconds, sums, (contents, report) = time.perf_counter() - self._began, self._sums, self.last
        figures = {name: sums[name] / sums["applied"] for name in ("loss", "grad_norm") if sums["applied"]}
        for source, outcome in sorted(self._by_source.items()):
            figures |= {f"{source}/{name}": value for name, value in means(outcome).items()}
        if sums["seconds_at_peak"]:
            figures["utilisation"] = sums["seconds_at_peak"] / seconds
        return figures | {
            **self._scales,
            "epoch": contents.after.epoch,
            "learning_rate": float(report.rate),
            "loss_scale": float(report.loss_scale),
            "skipped_steps": int(report.skipped),
            "fill": sums["tokens"] / sums["slots"],
            "examples_per_second": sums["examples"] / seconds,
            "tokens_per_second": sums["tokens"] / seconds,
            "data_wait_seconds": self.waited,
        }


class MetricsLog:
    """One entry per step. Opening it drops the entries after `step`, which a resumed run will write again."""

    def __init__(
        self, workdir: Path, step: int, reports: Callable[[Sequence[Any]], Mapping[str, Any]], tracker: Tracker
    ) -> None:
        self._path, self._reports, self._tracker = workdir / METRICS, reports, tracker
        self._last: dict[str, Any] = {}
        self._last_start = self._end = 0  # in the file
        self._evaluations: dict[int, Any] = {}
        if not hosts.is_first():
            return
        with self._path.open("a+b") as file:
            file.seek(0)
            for line in itertools.takewhile(lambda line: _step_of(line) <= step, file):
                self._note(json.loads(line), self._end, len(line))
            file.truncate(self._end)
        self._events = Events(workdir / TENSORBOARD, step)

    def write(self, step: int, figures: Mapping[str, float]) -> None:
        """Further figures of the last step join its entry."""
        if not hosts.is_first():
            return
        entry, start = (self._last, self._last_start) if self._last.get("step") == step else ({"step": step}, self._end)
        line = (json.dumps(entry := entry | as_json(figures)) + "\n").encode()
        with self._path.open("r+b") as file:
            file.seek(start)
            try:
                file.write(line)
                file.truncate()
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(self._path)) from error
        self._note(entry, start, len(line))
        for name, report in self._reports([*self._evaluations.values()]).items() if step in self._evaluations else ():
            files.write_json(self._path.with_name(name), report)
        self._events.add(step, figures)
        self._tracker.add(step, figures)

    def _note(self, entry: dict[str, Any], start: int, size: int) -> None:
        self._last, self._last_start, self._end = entry, start, start + size
        if "best_score" in entry:
            self._evaluations[entry["step"]] = entry


class Events:
    """A file for TensorBoard, written at once. tensorboardX's writer has a thread, which a full disk would stall."""

    def __init__(self, folder: Path, done: int) -> None:
        from tensorboardX.proto.event_pb2 import SessionLog

        folder.mkdir(exist_ok=True)
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.vlp_jax"
        self._write(file_version="brain.Event:2")
        self._write(step=done + 1, session_log=SessionLog(status=SessionLog.START))  # Hides what a killed run left.

    def add(self, step: int, figures: Mapping[str, float]) -> None:
        self._write(step=step, summary={"value": [{"tag": name, "simple_value": v} for name, v in figures.items()]})

    def _write(self, **fields: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import masked_crc32c

        data = Event(wall_time=time.time(), **fields).SerializeToString()
        parts = (struct.pack("<Q", len(data)), data)
        with self._path.open("ab") as file:
            file.write(b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts))


def as_json(figures: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in figures.items()}


def _step_of(line: bytes) -> float:
    """Infinite for a line that a kill cut short."""
    try:
        return json.loads(line)["step"] if line.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf
