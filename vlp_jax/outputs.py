"""Outputs that appear whole or not at all, and that never replace a user's own files.

An output is built as a draft beside its place, and is then renamed. An output folder that exists already may be a
mount point, or the only place that we may write. It is never replaced: the draft lies inside it, and the draft's
contents move up. The next writer clears the drafts of writers that were killed.

A command replaces a file that the user named only if it wrote that file itself, and nobody has edited it since. The
proof is a hidden receipt beside the file, with the command and the file's checksum.
"""

import contextlib
import errno
import fcntl
import functools
import hashlib
import os
import platform
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from vlp_jax.errors import UserError

_LOCK = ".vlp-lock"  # the suffix of a draft's lock file, which names the writer's machine
_UNFINISHED, _FINISHED = "vlp-unfinished", ".vlp-finished"
_NOT_CONTENT = re.compile(rf"lost\+found|\.DS_Store|\.?{_UNFINISHED}[.@].*|\..+\.[0-9a-f]{{8}}(\.tmp|{_LOCK})")
_SURELY_DEAD_SECONDS = 24 * 3600
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a path at which to build a file or folder, and move it to `target` if the block succeeds."""
    target = target.resolve()
    with new_draft(target) as draft:
        try:
            yield draft
            publish(draft, target)
        except OSError as error:
            if error.errno in _NO_ROOM and not error.filename:  # A failed write does not name its file.
                error.filename = str(target)
            elif isinstance(error.filename, str):  # The draft is about to vanish.
                error.filename = error.filename.replace(str(draft), str(target))
            raise


@contextlib.contextmanager
def new_draft(target: Path) -> Iterator[Path]:
    """Yield an unused path for a draft of `target`, and remove whatever is still there afterwards."""
    home = target if target.is_dir() else target.parent
    home.mkdir(parents=True, exist_ok=True)
    clear_dead(home)
    draft = home / f".{target.name}.{uuid.uuid4().hex[:8]}.tmp"
    lock = draft.with_suffix(_LOCK)
    try:
        with lock.open("xb", buffering=0) as file:
            with contextlib.suppress(OSError):  # Without locks, only its age tells that a draft is dead.
                fcntl.flock(file, fcntl.LOCK_EX)
                file.write(_machine())
            yield draft
    finally:
        _remove(lock)


def publish(draft: Path, target: Path) -> None:
    """Move a finished file or folder to `target`. A folder never replaces anything, and stays put if it cannot go."""
    if not (draft.is_dir() and target.is_dir()):
        draft.replace(target)
        return
    if not is_vacant(target):
        raise OSError(errno.ENOTEMPTY, "Something else has been put into this folder meanwhile", str(target))
    try:
        draft.replace(target / _FINISHED)
    except OSError as error:
        if error.errno != errno.EXDEV:  # A volume was mounted there after the work had begun.
            raise
        with new_draft(target) as copy:
            shutil.copytree(draft, copy)
            copy.replace(target / _FINISHED)
        shutil.rmtree(draft)
    _move_up(target)


def require_vacant(folder: Path) -> None:
    """Refuse an output folder that would replace something."""
    if not is_vacant(folder):
        raise UserError(f"{folder} already exists. Choose another output folder, or delete this one first.")


def is_vacant(folder: Path) -> bool:
    """Return whether `folder` is absent, or holds nothing but unfinished work and the file system's own entries."""
    if not folder.is_dir():
        return not folder.exists()
    _move_up(folder)  # in case a writer was killed while it did that
    return all(_NOT_CONTENT.fullmatch(path.name) for path in folder.iterdir())


def work_stem(out: Path) -> Path:
    """Return the path that, with a suffix added, holds unfinished work on the folder `out`."""
    out = out.resolve()
    return out / _UNFINISHED if out.is_dir() else out


def work_folder(out: Path, suffix: str) -> Path:
    """Return the folder for work on `out` that outlasts a failure. Work that was begun stays where it is."""
    beside = Path(f"{out.resolve()}{suffix}")
    return beside if beside.exists() else Path(f"{work_stem(out)}{suffix}")


@contextlib.contextmanager
def writing(path: Path, command: str, flag: str) -> Iterator[None]:
    """Check that `path` may be replaced, let the block write it, and then leave a receipt."""
    require_replaceable(path, command, flag)
    yield
    with staged(_receipt(path.resolve())) as draft:
        draft.write_text(f"{_digest(command)} {_checksum(path)}\n")


def require_replaceable(path: Path, command: str, flag: str) -> None:
    """Refuse a `path` that `command` cannot or may not write. `flag` is the option that named it."""
    path = path.resolve()
    home = next(folder for folder in path.parents if folder.exists())
    if not home.is_dir() or not os.access(home, os.W_OK | os.X_OK):
        raise UserError(f"{path} cannot be written: {home} is not a folder that you may write. Choose another {flag}.")
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    receipt = _receipt(path)
    recorded = receipt.read_text(errors="replace").split() if receipt.is_file() and path.is_file() else []
    if recorded[:1] != [_digest(command)]:
        cause = "this command did not write it"
    elif recorded[1:] != [_checksum(path)]:
        cause = "it has been changed since this command wrote it"
    else:
        return
    raise UserError(f"{path} already exists, and {cause}. Choose another {flag}, or move or delete that file.")


def clear_dead(folder: Path) -> None:
    """Remove the drafts in `folder` whose writers have died."""
    for lock in folder.glob(f".*{_LOCK}"):
        with contextlib.suppress(OSError):  # It has just ended, or it is another user's.
            if _is_dead(lock):
                _remove(lock)


def _is_dead(lock: Path) -> bool:
    """Return whether a draft's writer has died.

    A free lock proves it on the writer's own machine. Locks need not reach others, which go by the draft's age.
    """
    with lock.open("r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if file.read() == _machine():
                return True
        except BlockingIOError:
            return False
        except OSError:
            pass  # This file system has no locks.
    draft = lock.with_suffix(".tmp")
    written = [path.lstat().st_mtime for path in (lock, draft, *draft.glob("**/*")) if path.exists()]
    return time.time() - max(written, default=0) > _SURELY_DEAD_SECONDS


@functools.cache
def _machine() -> bytes:
    """Return a name for the kernel that keeps the locks. Containers share it, though each has its own host name."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return boot.read_bytes() if os.access(boot, os.R_OK) else f"{platform.node()}\n".encode()


def _remove(lock: Path) -> None:
    """Remove a draft, and then its lock file, without which the draft would not be found again."""
    draft = lock.with_suffix(".tmp")
    if draft.is_dir():
        shutil.rmtree(draft)
    draft.unlink(missing_ok=True)
    lock.unlink(missing_ok=True)


def _move_up(folder: Path) -> None:
    """Move finished contents into `folder`. JSON files go last, since a manifest says that the rest is there."""
    finished = folder / _FINISHED
    for path in sorted(finished.glob("*"), key=lambda path: path.suffix == ".json"):
        with contextlib.suppress(FileNotFoundError):  # Another process may be moving them too.
            path.rename(folder / path.name)
    with contextlib.suppress(FileNotFoundError):
        if finished.exists():
            finished.rmdir()


def _receipt(path: Path) -> Path:
    return path.with_name(f".{path.name}.vlp-jax")


def _digest(command: str) -> str:
    return hashlib.sha256(command.encode(errors="backslashreplace")).hexdigest()


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
