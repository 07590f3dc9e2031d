"""Reading and writing text, JSON, YAML and CSV files; format stamps, locks, and the cache folder.

In JSON, a key with two different values is an error. Oscar's captions and an LMDB store's lists are not checked for
that.
"""

import contextlib
import csv
import errno
import fcntl
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from vlp_jax.errors import UserError
from vlp_jax.outputs import staged

_UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP)
# Where a cell could start and be a formula. In many countries a spreadsheet cuts every line at its semicolons.
_FORMULA = re.compile(r'(?:^|(?<=[;\t\r\n]))(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])')
_SIZE = re.compile(
    r"\w*(hidden|intermediate|vocab)_size|\w+_(hidden_layers|attention_heads)|(en|de)coder_layers|d_model"
)
_SPELT_VALUE = re.compile(r"true|false|null|-?(0|[1-9]\d{0,17})(\.\d+)?(e[-+]?\d{1,2})?", re.ASCII)


def read_unicode(path: Path) -> str:
    """Read a UTF-8, 16 or 32 file. Only its byte order mark and its line endings are changed."""
    try:
        data = path.read_bytes()
        return with_newlines(data.decode(json.detect_encoding(data)))  # It detects them in any text, not only JSON.
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        line = 1 + error.object.count(b"\n", 0, error.start)
        raise UserError(f"{path}, line {line}: this is not Unicode text. Save the file as UTF-8.") from error


def with_newlines(text: str) -> str:
    """Replace Windows and old Mac line endings with newlines."""
    return re.sub(r"\r{1,2}\n|\r", "\n", text) if "\r" in text else text


class RepeatedKeyError(ValueError):
    """The fault of a JSON or YAML object that gives one key two values."""


def unrepeated(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a dict, and refuse two values for one key, of which `json` and `yaml` would quietly keep the last."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if value is not fields[key] and value != fields[key]:
                raise RepeatedKeyError(f'"{key[:80]}" is given twice. Give it once; several values go in one list.')
    return fields


def read_json(path: Path, make_object: Callable[[list[tuple[str, Any]]], Any] | None = unrepeated) -> Any:
    """Read a JSON file. By default, a repeated key is refused."""
    try:
        return json.loads(read_unicode(path), object_pairs_hook=make_object)
    except RepeatedKeyError as error:
        raise UserError(f"{path}: {error}") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}. Repair it, or restore it from a copy.") from error


def read_json_object(path: Path, *, huge: bool = False) -> dict[str, Any]:
    """Read a JSON file that holds an object. A `huge` one, of millions of keys, is not searched for repeated ones."""
    value = read_json(path, None if huge else unrepeated)
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object. Repair it, or restore it from a copy.")
    return value


def read_yaml(path: Path) -> Any:
    """Read a YAML file safely, and refuse a repeated key."""
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            # Only text keys count, since what `<<` merges in may be overridden.
            pairs = [pair for pair in node.value if pair[0].tag == "tag:yaml.org,2002:str"]
            unrepeated([(key.value, self.construct_object(value, deep=True)) for key, value in pairs])
            return super().construct_mapping(node, deep)

    try:
        return yaml.load(read_unicode(path), Loader)
    except RepeatedKeyError as error:
        raise UserError(f"{path}: {error}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}. Repair it.") from error


def read_options(path: Path) -> dict[str, Any]:
    """Read the JSON config of a model or tokeniser, and mend the types of its values.

    "12" and 12.0 become 12, "False" becomes false, and a size that is null counts as unset.
    """

    def normalised(key: str, value: Any) -> Any:
        if isinstance(value, dict) and key.endswith(("config", "cfg")):
            section = {name: normalised(name, inner) for name, inner in value.items()}
            return {name: inner for name, inner in section.items() if inner is not None or not _SIZE.fullmatch(name)}
        if isinstance(value, str) and _SPELT_VALUE.fullmatch(spelt := value.strip().lower()):
            value = json.loads(spelt)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if _SIZE.fullmatch(key) and value is not None and type(value) is not int:
            raise UserError(f"{path}: {key} is {json.dumps(value)}. Make it a whole number, or remove it.")
        return value

    return normalised("config", read_json_object(path))


def write_text(path: Path, text: str, *, durable: bool = False) -> None:
    """Write a UTF-8 file that appears whole or not at all.

    A `durable` file is on the disk before it appears, and so is whole even after a power cut.
    """
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")  # A path may hold any bytes.
        if durable:
            flush(draft)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def csv_text(rows: Iterable[Iterable[str | float]]) -> str:
    """Return CSV that is safe in a spreadsheet: text stays text, and a byte order mark tells if it is not ASCII."""
    text = io.StringIO()
    writer = csv.writer(text)
    for row in rows:
        writer.writerow([cell_text(cell) if isinstance(cell, str) else cell for cell in row])
    table = text.getvalue()
    return table if table.isascii() else "\ufeff" + table


def cell_text(text: str) -> str:
    """Put an apostrophe before whatever a spreadsheet could take for a formula."""
    return _FORMULA.sub("'", text)


def flush(path: Path) -> None:
    """Wait until a file, or the names in a folder, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EBADF, *_UNSUPPORTED):  # Not every file system can.
            raise
    finally:
        os.close(descriptor)


def format_stamp(name: str, version: int) -> dict[str, Any]:
    """Return the fields by which `check_format` knows a document of ours."""
    return {"format": f"vlp_jax.{name}", "version": version}


def check_format(document: dict[str, Any], name: str, newest: int, origin: object) -> None:
    """Refuse a document that does not carry `format_stamp(name, ...)`, or that a later release wrote."""
    if document.get("format") != f"vlp_jax.{name}" or not isinstance(document.get("version"), int):
        raise UserError(f"{origin} is not a vlp_jax {name}. Check the path.")
    if document["version"] > newest:
        raise UserError(
            f"{origin} has {name} format {document['version']}, and this release reads up to {newest}. Upgrade vlp-jax."
        )


@contextlib.contextmanager
def locked(path: Path, refusal: str = "") -> Iterator[bool]:
    """Hold a lock on `path`, and yield False on a file system that has no locks.

    If another process has the lock, wait for it, or with a `refusal` raise that message. The system releases a lock
    when its process ends in any way, so a stale one never blocks a new start.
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


def cache_dir(topic: str) -> Path:
    """Return a folder for files that can be made again: under $VLP_JAX_CACHE, or else in the user's cache."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vlp_jax"
    folder = Path(os.environ.get("VLP_JAX_CACHE") or default) / topic
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot create the cache folder {folder}: {error.strerror}. Set VLP_JAX_CACHE to a writable folder."
        ) from error
    return folder


def absolute_path(text: str) -> Path:
    """Make a path absolute without following links, since a link's name may say which split or variant it holds."""
    return Path(os.path.abspath(os.path.expanduser(text)))  # noqa: PTH100, PTH111
