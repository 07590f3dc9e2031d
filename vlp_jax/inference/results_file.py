"""The file that `vlp-jax predict --out` writes, and the unfinished work from which the same command goes on.

Until the last input is done, the results lie in `FILE.partial/rows.jsonl`. `state.json` beside it says how many inputs
are done, and how many bytes their rows take. Whatever follows those bytes is written again.
"""

import contextlib
import csv
import dataclasses
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from vlp_jax import console, files, outputs
from vlp_jax.console import log
from vlp_jax.errors import UserError
from vlp_jax.inference.predictor import TEXT_FILE, Predictor, Progress, Request, ResultRow
from vlp_jax.prepare.input_files import file_digest

_SUFFIXES = (".csv", ".jsonl")
_ROWS, _STATE, _LOCK = "rows.jsonl", "state.json", ".lock"
_SAVE_EVERY_SECONDS = 1.0


def require_writable(path: Path) -> None:
    """Refuse an --out that has another format, or that would replace a file of the user's."""
    if path.suffix.lower() not in _SUFFIXES:
        raise UserError(f"--out is {path}. Give a file name that ends in {' or '.join(_SUFFIXES)}.")
    outputs.require_replaceable(path, "predict", "--out")


def write_results(model: Predictor, request: Request, path: Path) -> None:
    """Write the results of a command to `path`, which appears once they are all there."""
    work = Path(f"{path}.partial")
    if work.exists() and not (work.is_dir() and {file.name for file in work.glob("[!.]*")} <= {_ROWS, _STATE}):
        raise UserError(f"{work} is in the way, since unfinished results lie there. Move it, or choose another --out.")
    work.mkdir(parents=True, exist_ok=True)
    with files.locked(work / _LOCK, f"Another command is writing {path}. Wait for it to end."):
        try:
            _write_rows(model, request, work)
        except UserError:
            if not (work / _STATE).exists():
                shutil.rmtree(work)
            raise
        with outputs.writing(path, "predict", "--out"), outputs.staged(path) as draft:
            if path.suffix.lower() == ".csv":
                _write_csv(lambda: (cells for row in _read_rows(work) for cells in model.table_rows(row)), draft)
            else:
                shutil.copyfile(work / _ROWS, draft)
            files.flush(draft)
        shutil.rmtree(work)
    log.info(f"Wrote {path}")


@dataclasses.dataclass(frozen=True)
class _State:
    """The contents of state.json."""

    job: str  # a digest of the model and the command
    done: int = 0  # inputs
    keys: str = hashlib.sha256().hexdigest()  # a digest of those inputs
    size: int = 0  # of their rows


class _SavedProgress(Progress):
    """Progress that is shown on a bar, and saved beside the rows."""

    def __init__(self, work: Path, job: str, rows: IO[bytes], bars: contextlib.ExitStack) -> None:
        self._work = work
        self._rows = rows
        self._bars = bars
        self._state = _State(**files.read_json_object(work / _STATE)) if (work / _STATE).exists() else _State(job)
        if self._state.job != job:
            raise self._refusal("another model or command")
        if rows.seek(0, os.SEEK_END) < self._state.size:
            raise UserError(f"{work / _ROWS} has lost some of its rows. Delete {work}, and the command starts afresh.")
        rows.truncate(self._state.size)
        rows.seek(self._state.size)
        self._checksum = hashlib.sha256()
        self._saved_at = 0.0

    def begin(self, keys: Sequence[str]) -> int:
        self._keys = keys
        done = self._state.done
        if self._checksum_with(keys[:done]) != self._state.keys:
            raise self._refusal("inputs that have changed since")
        if done:
            log.info(f"Resuming: {done:,} of {len(keys):,} inputs are done.")
        self._count = self._bars.enter_context(console.counting("Predicting", len(keys), "inputs", done))
        return done

    def reach(self, done: int) -> None:
        earlier = self._state.done
        self._state = _State(self._state.job, done, self._checksum_with(self._keys[earlier:done]), self._rows.tell())
        self._count(done - earlier)
        if time.monotonic() - self._saved_at >= _SAVE_EVERY_SECONDS:
            self.save()

    def save(self) -> None:
        """Record the last input that was reached. The rows are on the disk before the state that counts them."""
        if self._state.done:
            self._rows.flush()
            files.flush(self._work / _ROWS)
            files.write_text(self._work / _STATE, json.dumps(dataclasses.asdict(self._state)), durable=True)
            self._saved_at = time.monotonic()

    def _checksum_with(self, keys: Iterable[str]) -> str:
        for key in keys:
            self._checksum.update(ascii(key).encode())
        return self._checksum.hexdigest()

    def _refusal(self, origin: str) -> UserError:
        return UserError(
            f"{self._work} holds unfinished results of {origin}. "
            "Repeat the earlier command on the same inputs, or delete that folder."
        )


def _write_rows(model: Predictor, request: Request, work: Path) -> None:
    texts = file_digest(request[TEXT_FILE].expanduser()) if request[TEXT_FILE] else None
    job = hashlib.sha256(ascii([model.checksum, request.inputs, request.values, texts]).encode()).hexdigest()
    with (work / _ROWS).open("ab") as file, contextlib.ExitStack() as bars:
        progress = _SavedProgress(work, job, file, bars)
        try:
            for row in model.predict_rows(dataclasses.replace(request, progress=progress)):
                file.write(json.dumps(row).encode() + b"\n")
        finally:
            progress.save()


def _read_rows(work: Path) -> Iterator[ResultRow]:
    with (work / _ROWS).open("rb") as file:
        yield from map(json.loads, file)


def _write_csv(rows: Callable[[], Iterable[ResultRow]], path: Path) -> None:
    """Write a table that is safe in a spreadsheet, as `files.csv_text` does, without holding it in memory."""
    header: dict[str, None] = {}
    is_ascii = True
    for row in rows():
        header |= dict.fromkeys(row)
        is_ascii = is_ascii and all(str(value).isascii() for value in row.values())
    with path.open("w", encoding="utf-8" if is_ascii else "utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.DictWriter(file, list(header))
        writer.writeheader()
        writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows())


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False)
    return files.cell_text(value) if isinstance(value, str) else value
