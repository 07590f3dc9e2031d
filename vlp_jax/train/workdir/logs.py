"""A run's training curves: each entry goes to metrics.jsonl, to TensorBoard, and if asked to Weights & Biases."""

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

from vlp_jax import extras, files
from vlp_jax.console import log
from vlp_jax.data.streams import StepInfo
from vlp_jax.errors import UserError, first_line
from vlp_jax.train.distributed import hosts
from vlp_jax.train.pack_runner import add_outcomes, means
from vlp_jax.train.recipe import Outcome
from vlp_jax.train.settings import Settings
from vlp_jax.train.step import StepReport
from vlp_jax.train.workdir.contents import METRICS, TENSORBOARD, WANDB
from vlp_jax.train.workdir.scores import as_json


class LogInterval:
    """The sums over the steps since the last entry in the logs."""

    def __init__(self) -> None:
        self.last: tuple[StepInfo, StepReport] | None = None
        self.data_wait_seconds = 0.0
        self._began = time.perf_counter()
        self._sums: dict[str, float] = collections.defaultdict(float)
        self._by_source: dict[str, Outcome] = {}
        self._loss_scales: dict[str, float] = {}

    def add(self, info: StepInfo, report: StepReport, seconds_at_peak: float) -> None:
        """Count one step. A skipped step counts towards the speed, but not towards the losses."""
        self.last = info, report
        self._sums["examples"] += info.examples
        self._sums["tokens"] += info.tokens
        self._sums["slots"] += info.slots
        self._sums["seconds_at_peak"] += seconds_at_peak
        if not report.skipped_in_a_row:
            self._sums["applied"] += 1
            self._sums["loss"] += means(report.outcome)["loss"]
            self._sums["grad_norm"] += float(report.grad_norm)
            earlier = self._by_source.get(info.source)
            self._by_source[info.source] = add_outcomes(earlier, report.outcome) if earlier else report.outcome
        if report.loss_scale != 1:
            self._loss_scales[f"{info.objective}/loss_scale"] = float(report.loss_scale)

    def figures(self) -> dict[str, float]:
        """Return the interval's entry. It has no loss if every step was skipped."""
        assert self.last
        info, report = self.last
        seconds = time.perf_counter() - self._began
        sums = self._sums
        figures = {name: sums[name] / sums["applied"] for name in ("loss", "grad_norm") if sums["applied"]}
        for source, outcome in sorted(self._by_source.items()):
            figures |= {f"{source}/{name}": value for name, value in means(outcome).items()}
        if sums["seconds_at_peak"]:
            figures["utilisation"] = sums["seconds_at_peak"] / seconds
        return figures | {
            **self._loss_scales,
            "epoch": info.after.epoch,
            "learning_rate": float(report.rate),
            "loss_scale": float(report.loss_scale),
            "skipped_steps": int(report.skipped),
            "fill": sums["tokens"] / sums["slots"],
            "examples_per_second": sums["examples"] / seconds,
            "tokens_per_second": sums["tokens"] / seconds,
            "data_wait_seconds": self.data_wait_seconds,
        }


class MetricsLog:
    """The writer of metrics.jsonl, which has at most one entry for a step, and of its copies.

    Opening it drops the entries after `step`, which a resumed run will write again, and all those of a run that
    starts at step 0. `reports` is `Recipe.reports`.
    """

    def __init__(
        self, workdir: Path, step: int, reports: Callable[[Sequence[Any]], Mapping[str, Any]], wandb: "WandbWriter"
    ) -> None:
        self._path = workdir / METRICS
        self._reports = reports
        self._wandb = wandb
        self._last: dict[str, Any] = {}
        self._last_start = self._end = 0  # offsets in the file
        self._evaluations: dict[int, Any] = {}  # the entries that have an evaluation, by step
        if not hosts.is_first():
            return
        first_new = step + 1 if step else 0
        with self._path.open("a+b") as file:
            file.seek(0)
            for line in itertools.takewhile(lambda line: _step_of(line) < first_new, file):
                self._remember(json.loads(line), self._end, len(line))
            file.truncate(self._end)
        self._tensorboard = _TensorBoardWriter(workdir / TENSORBOARD, first_new)

    def write(self, step: int, figures: Mapping[str, float]) -> None:
        """Add an entry. Further figures of the last step join the entry that it has."""
        if not hosts.is_first():
            return
        if self._last.get("step") == step:
            entry, start = self._last | as_json(figures), self._last_start
        else:
            entry, start = {"step": step, **as_json(figures)}, self._end
        line = (json.dumps(entry) + "\n").encode()
        with self._path.open("r+b") as file:
            file.seek(start)
            try:
                file.write(line)
                file.truncate()
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(self._path)) from error
        self._remember(entry, start, len(line))
        if step in self._evaluations:
            for name, report in self._reports([*self._evaluations.values()]).items():
                files.write_json(self._path.with_name(name), report)
        self._tensorboard.add(step, figures)
        self._wandb.add(step, figures)

    def _remember(self, entry: dict[str, Any], start: int, size: int) -> None:
        self._last = entry
        self._last_start, self._end = start, start + size
        if "best_score" in entry:
            self._evaluations[entry["step"]] = entry


def _step_of(line: bytes) -> float:
    """Return the step of a line of metrics.jsonl, or infinity for a line that a kill cut short."""
    try:
        return json.loads(line)["step"] if line.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf


class _TensorBoardWriter:
    """A file of events, each written at once. tensorboardX's writer has a thread, which a full disk would stall."""

    def __init__(self, folder: Path, first_new: int) -> None:
        from tensorboardX.proto.event_pb2 import SessionLog

        folder.mkdir(exist_ok=True)
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.vlp_jax"
        self._write(file_version="brain.Event:2")
        self._write(step=first_new, session_log=SessionLog(status=SessionLog.START))  # Hides what a killed run left.

    def add(self, step: int, figures: Mapping[str, float]) -> None:
        self._write(step=step, summary={"value": [{"tag": name, "simple_value": v} for name, v in figures.items()]})

    def _write(self, **fields: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import masked_crc32c

        data = Event(wall_time=time.time(), **fields).SerializeToString()
        parts = (struct.pack("<Q", len(data)), data)
        with self._path.open("ab") as file:
            file.write(b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts))


class WandbWriter:
    """A run on Weights & Biases. It does nothing until it is started, and then no fault of it stops the training."""

    def __init__(self) -> None:
        self._run: Any = None
        self._failed = False

    def start(self, settings: Settings, folder: Path) -> None:
        """Continue the W&B run that the workdir names, or begin one."""
        import wandb

        path = folder / WANDB
        saved_id = files.read_json_object(path).get("id") if path.exists() else None
        run_id = saved_id or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        try:
            self._run = wandb.init(
                project=settings.wandb_project,
                id=run_id,
                name=os.environ.get("WANDB_NAME") or folder.resolve().name,
                dir=str(folder),
                resume="allow",
                # It would wrap the streams that the progress bar swaps, and bury our final scores under its own.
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
        files.write_json(path, {"id": run_id})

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
                log.warning(f"Weights & Biases failed ({first_line(error)}), and gets no more. {METRICS} has all.")
            self._failed = True


@contextlib.contextmanager
def open_wandb(settings: Settings, folder: Path) -> Iterator[WandbWriter]:
    """Yield a writer, which the first process starts if `config.wandb_project` is set."""
    writer = WandbWriter()
    status = 1
    try:
        if settings.wandb_project:
            hosts.once(lambda: writer.start(settings, folder))
        yield writer
        status = 0
    finally:
        writer.finish(status)


def require_wandb_extra(settings: Settings) -> None:
    """Refuse `config.wandb_project` if the first process, which alone needs it, lacks the wandb package."""
    # A folder of W&B's logs can be imported too, but has no origin.
    if settings.wandb_project and not hosts.once(lambda: getattr(find_spec("wandb"), "origin", None)):
        raise UserError(f"config.wandb_project needs the wandb extra. Run {extras.install_command('wandb')}")
