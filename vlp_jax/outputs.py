"""Files that a user asks a command to write. A command replaces only what it wrote itself, and only if unedited.

The proof is a hidden receipt beside the file, with the command and the file's checksum.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from vlp_jax import files
from vlp_jax.errors import UserError


def require_replaceable(path: Path, command: str, flag: str) -> None:
    """Refuses a `path` that `command` cannot or may not write. `flag` is the option that named it."""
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


@contextlib.contextmanager
def writing(path: Path, command: str, flag: str) -> Iterator[None]:
    """Checks that `path` may be replaced, lets the block write it, and then leaves a receipt."""
    require_replaceable(path, command, flag)
    yield
    files.write_text(_receipt(path.resolve()), f"{_digest(command)} {_checksum(path)}\n")


def _receipt(path: Path) -> Path:
    return path.with_name(f".{path.name}.vlp-jax")


def _digest(command: str) -> str:
    return hashlib.sha256(command.encode(errors="backslashreplace")).hexdigest()


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
