"""Outputs that appear whole or not at all, versioned JSON, and the cache folder."""

import contextlib
import csv
import errno
import fcntl
import io
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from vlp_jax.errors import UserError

_UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP)


def cache_dir(topic: str) -> Path:
    """A folder for files that can be made again: under $VLP_JAX_CACHE, else the user's cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vlp_jax"
    folder = Path(os.environ.get("VLP_JAX_CACHE") or default) / topic
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot create the cache folder {folder}: {error.strerror}. Set VLP_JAX_CACHE to a writable folder."
        ) from error
    return folder


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yields a path at which to build a file or folder, and moves it to `target` if the block succeeds."""
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield draft
        draft.replace(target)
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(path: Path, refusal: str = "") -> Iterator[bool]:
    """Waits for a lock, or with `refusal` raises that. Yields False on a file system that has no locks.

    The system releases the lock when its process ends in any way, so a stale one never blocks a new start.
    """
    with path.open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (fcntl.LOCK_NB if refusal else 0))
            held = True
        except BlockingIOError as error:
            raise UserError(refusal) from error
        except OSError as error:
            if error.errno not in (errno.ENOLCK, *_UNSUPPORTED):
                raise
            held = False
        yield held


def require_vacant(folder: Path) -> None:
    """Refuses an output folder that would replace something."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists. Choose another output folder, or delete this one first.")


def write_text(path: Path, text: str, durable: bool = False) -> None:
    """A `durable` file is on the disk before it appears, and so is whole even after a power cut."""
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8")
        if durable:
            flush(draft)


def flush(path: Path) -> None:
    """Waits until a file, or the names in a folder, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EBADF, *_UNSUPPORTED):  # Not every file system can.
            raise
    finally:
        os.close(descriptor)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def csv_text(rows: Iterable[Iterable[str | float]]) -> str:
    """Safe in a spreadsheet: an apostrophe keeps text from being a formula, and a BOM tells that it is not ASCII."""
    text, signs = io.StringIO(), tuple("=+-@\t\r")
    csv.writer(text).writerows([f"'{c}" if isinstance(c, str) and c.startswith(signs) else c for c in r] for r in rows)
    return "\ufeff" * (not text.getvalue().isascii()) + text.getvalue()


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())  # Given bytes, json detects UTF-16 and skips a BOM.
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}. Repair it, or restore it from a copy.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object. Repair it, or restore it from a copy.")
    return value


def format_stamp(name: str, version: int) -> dict[str, Any]:
    return {"format": f"vlp_jax.{name}", "version": version}


def check_format(document: dict[str, Any], name: str, newest: int, origin: object) -> None:
    """Refuses a document that does not carry `format_stamp(name, ...)`, or that a later release wrote."""
    if document.get("format") != f"vlp_jax.{name}" or not isinstance(document.get("version"), int):
        raise UserError(f"{origin} is not a vlp_jax {name}. Check the path.")
    if document["version"] > newest:
        raise UserError(
            f"{origin} has {name} format {document['version']}, and this release reads up to {newest}. Upgrade vlp-jax."
        )
