"""A checkpoint's record, which lists the size and checksum of each of its files. Orbax does not check its arrays."""

import json
import zlib
from pathlib import Path
from typing import Any

from vlp_jax import files
from vlp_jax.errors import UserError

FORMAT_VERSION = 2
RECORD = "progress.json"
_BLOCK = 2**24  # bytes


class DamagedError(UserError):
    """The finding that a checkpoint's files are not those that were saved."""

    def __init__(self, folder: Path, reason: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged ({reason}). Restore it from a copy, or name another.")
        self.finding = f"The checkpoint {folder} is damaged ({reason})"


def write_record(folder: Path, fields: dict[str, Any]) -> None:
    """Write `fields`, and the checksums of the folder's files. If it has a record, those are not computed again."""
    if (folder / RECORD).exists():
        listed = read_record(folder)["files"]
    else:
        paths = [path for path in folder.rglob("*") if path.is_file()]
        listed = {path.relative_to(folder).as_posix(): size_and_checksum(path) for path in paths}
    record = files.format_stamp("checkpoint", FORMAT_VERSION) | fields | {"files": listed}
    record = json.loads(json.dumps(record))  # Its checksum must be that of what is read back.
    record["crc32"] = _record_checksum(record)
    files.write_text(folder / RECORD, json.dumps(record, indent=1) + "\n", durable=True)


def amend(folder: Path, fields: dict[str, Any]) -> None:
    """Change some fields of a finished checkpoint's record."""
    write_record(folder, read_record(folder) | fields)


def read_record(folder: Path) -> dict[str, Any]:
    """Read and check a checkpoint's record.

    Only what is missing or altered counts as damage. A failure to read is the file system's, and is passed on.
    """
    try:
        record = dict(json.loads((folder / RECORD).read_bytes()))
    except FileNotFoundError as error:
        raise DamagedError(folder, f"{RECORD} is missing") from error
    except (TypeError, ValueError) as error:
        raise DamagedError(folder, f"{RECORD} is cut short or overwritten") from error
    if isinstance(record.get("version"), int) and record["version"] > FORMAT_VERSION:
        files.check_format(record, "checkpoint", FORMAT_VERSION, folder)
    if record.pop("crc32", None) != _record_checksum(record):
        raise DamagedError(folder, f"{RECORD} has changed")
    return record


def verify(folder: Path, item: str = "") -> None:
    """Check the files of one item, such as "params", or by default all files, against the record."""
    for name, expected in read_record(folder)["files"].items():
        if name.startswith(item) and (damage := damage_of(folder / name, expected)):
            raise DamagedError(folder, f"{name} {damage}")


def damage_of(path: Path, expected: list[int]) -> str:
    """Return how a file differs from its recorded `size_and_checksum`, such as "is missing", or "" if it is whole."""
    if not path.is_file():
        return "is missing"
    actual = size_and_checksum(path)
    if actual[0] < expected[0]:
        return "is cut short"
    return "" if actual == expected else "has changed"


def size_and_checksum(path: Path) -> list[int]:
    """Return a file's size and CRC-32. Only a block of it is in memory at a time."""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            checksum = zlib.crc32(block, checksum)
        return [file.tell(), checksum]


def _record_checksum(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())
