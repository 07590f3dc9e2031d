"""Drafts of outputs: where they lie, how they take the output's place, and how those of killed writers are cleared.

A draft lies beside its output and is renamed. An output folder that exists already may be a mount point, or the only
place that we may write. It is never replaced: the draft lies inside it, and the draft's contents move up.
"""

import contextlib
import errno
import fcntl
import functools
import os
import platform
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

_LOCK = ".vlp-lock"  # the suffix of a draft's lock file, which names the writer's machine
_UNFINISHED, _FINISHED = "vlp-unfinished", ".vlp-finished"
_NOT_CONTENT = re.compile(rf"lost\+found|\.DS_Store|\.?{_UNFINISHED}[.@].*|\..+\.[0-9a-f]{{8}}(\.tmp|{_LOCK})")
_SURELY_DEAD_SECONDS = 24 * 3600


def work_stem(out: Path) -> Path:
    """Returns the path that, with a suffix added, holds unfinished work on the folder `out`."""
    out = out.resolve()
    return out / _UNFINISHED if out.is_dir() else out


def work_folder(out: Path, suffix: str) -> Path:
    """Returns the folder for work on `out` that outlasts a failure. Work that was begun stays where it is."""
    beside = Path(f"{out.resolve()}{suffix}")
    return beside if beside.exists() else Path(f"{work_stem(out)}{suffix}")


def is_vacant(folder: Path) -> bool:
    """Tells whether `folder` is absent, or holds nothing but unfinished work and the file system's own entries."""
    if not folder.is_dir():
        return not folder.exists()
    _move_up(folder)  # in case a writer was killed while it did that
    return all(_NOT_CONTENT.fullmatch(path.name) for path in folder.iterdir())


@contextlib.contextmanager
def new_draft(target: Path) -> Iterator[Path]:
    """Yields an unused path for a draft of `target`, and removes whatever is still there afterwards."""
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
    """Moves a finished file or folder to `target`. A folder never replaces anything, and stays put if it cannot go."""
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


def clear_dead(folder: Path) -> None:
    """Removes the drafts in `folder` whose writers have died."""
    for lock in folder.glob(f".*{_LOCK}"):
        with contextlib.suppress(OSError):  # It has just ended, or it is another user's.
            if _is_dead(lock):
                _remove(lock)


def _is_dead(lock: Path) -> bool:
    """A free lock proves it on the writer's own machine. Locks need not reach others, which go by the draft's age."""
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
    """Names the kernel that keeps the locks. Containers share it, though each has a host name of its own."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return boot.read_bytes() if os.access(boot, os.R_OK) else f"{platform.node()}\n".encode()


def _remove(lock: Path) -> None:
    """Removes a draft, and then its lock file, without which the draft would not be found again."""
    draft = lock.with_suffix(".tmp")
    if draft.is_dir():
        shutil.rmtree(draft)
    draft.unlink(missing_ok=True)
    lock.unlink(missing_ok=True)


def _move_up(folder: Path) -> None:
    """Moves finished contents into `folder`. JSON files go last, since a manifest says that the rest is there."""
    finished = folder / _FINISHED
    for path in sorted(finished.glob("*"), key=lambda path: path.suffix == ".json"):
        with contextlib.suppress(FileNotFoundError):  # Another process may be moving them too.
            path.rename(folder / path.name)
    with contextlib.suppress(FileNotFoundError):
        if finished.exists():
            finished.rmdir()
