"""Writes ArrayRecord files."""

from collections.abc import Iterable
from pathlib import Path

from array_record.python.array_record_module import ArrayRecordWriter

from vlp_jax.errors import first_line


def write_records(path: Path, records: Iterable[bytes], group_size: int) -> None:
    """Writes `records` uncompressed. A failure, such as a full disk, is an OSError like that of any other file."""
    writer = ArrayRecordWriter(bytes(path), f"group_size:{group_size},uncompressed")  # As text, it must be UTF-8.
    try:
        for record in records:
            writer.write(record)
        writer.close()
    except (RuntimeError, UnicodeDecodeError) as error:  # The library's message quotes the path, whatever its bytes.
        reason = first_line(error).partition(";")[0]
        raise OSError(0, reason, str(path)) from error
