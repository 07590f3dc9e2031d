"""A checkpoint's record, which also has the size and checksum of each of its files. Orbax does not check its arrays."""

import json
import zlib
from pathlib import Path
from typing import Any

from vlp_jax import files
from vlp_jax.errors import UserError

FORMAT_VERSION = 1
RECORD = "progress.json"
_BLOCK = 2**24


class DamagedError(UserError):
    def __init__(self, folder: Path, reason: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged ({reason}). Restore it from a copy, or name another.")
        self.finding = f"The checkpoint {folder} is damaged ({reason})"


def write_record(folder: Path, fields: dict[str, Any]) -> None:
    """Of a folder that has a record already, the files are not read again."""
    if (folder / RECORD).exists():
        listed = read_record(folder)["files"]
    else:
        listed = {path.relative_to(folder).as_posix(): _summed(path) for path in folder.rglob("*") if path.is_file()}
    record = json.loads(json.dumps(files.format_stamp("checkpoint", FORMAT_VERSION) | fields | {"files": listed}))
    files.write_text(folder / RECORD, json.dumps(record | {"crc32": _own_sum(record)}, indent=1) + "\n", durable=True)


def amend(folder: Path, fields: dict[str, Any]) -> None:
    """Change some fields of a sealed checkpoint's record."""
    write_record(folder, read_record(folder) | fields)


def read_record(folder: Path) -> dict[str, Any]:
    """Only what is missing or altered counts as damage. A failure to read is the file system's, and is passed on."""
    try:
        record = dict(json.loads((folder / RECORD).read_bytes()))
    except FileNotFoundError as error:
        raise DamagedError(folder, f"{RECORD} is missing") from error
    except (TypeError, ValueError) as error:
        raise DamagedError(folder, f"{RECORD} is cut short or overwritten") from error
    if isinstance(record.get("version"), int) and record["version"] > FORMAT_VERSION:
        files.check_format(record, "checkpoint", FORMAT_VERSION, folder)
    if record.pop("crc32", None) != _own_sum(record):
        raise DamagedError(folder, f"{RECORD} has changed")
    return record


def verify(folder: Path, item: str = "") -> None:
    """The files of one item, such as "params", or of all."""
    for name, expected in read_record(folder)["files"].items():
        if name.startswith(item) and not (folder / name).is_file():
            raise DamagedError(folder, f"{name} is missing")
        if name.startswith(item) and (found := _summed(folder / name)) != expected:
            raise DamagedError(folder, f"{name} {'is cut short' if found[0] < expected[0] else 'has changed'}")


def _summed(path: Path) -> list[int]:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            checksum = zlib.crc32(block, checksum)
        return [file.tell(), checksum]


def _own_sum(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())
