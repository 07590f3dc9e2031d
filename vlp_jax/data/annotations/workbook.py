"""An Excel workbook's sheets, as tables that the readers of text can take."""

import csv
import datetime
import io
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

from vlp_jax.errors import UserError

_LARGEST = 256 * 2**20  # bytes, unpacked
_GAP = re.compile(r"\s|_x000[9AD]_")  # Excel spells a carriage return so.


def is_workbook(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def sheet_texts(path: Path, rows: int | None = None, only: str | None = None) -> dict[str, str]:
    """By name, the hidden ones last. A sheet has a line for each of its first `rows`, with tabs between the cells."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > _LARGEST:
            raise UserError(f"{path} unpacks to {size >> 20:,} MB, and the limit is {_LARGEST >> 20}. Save it as CSV.")
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # As a file, its suffix may be any.
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            sheets = sorted(sheets, key=lambda sheet: sheet.sheet_state != "visible")
            return {sheet.title: _table(sheet, rows) for sheet in sheets if only in (None, sheet.title)}
    except UserError:
        raise
    except Exception as error:  # A damaged workbook raises whatever the zip or XML parser does.
        raise UserError(
            f"{path} is not a whole Excel workbook ({error}). Save it as CSV or xlsx; if it is an archive, unpack it."
        ) from error


def _table(sheet: Any, rows: int | None) -> str:
    sheet.reset_dimensions()  # Some programs state them wrongly.
    table = [list(map(_text, row)) for row in sheet.iter_rows(max_row=rows)]
    text, width = io.StringIO(), max(map(len, table), default=0)
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(row + [""] * (width - len(row)) for row in table)
    return text.getvalue()


def _text(cell: Any) -> str:
    """Each tab or line break becomes one space, so that offsets in the text hold."""
    value = cell.value
    if isinstance(value, datetime.time) and "s" not in cell.number_format.lower():
        return f"{value.hour}:{value.minute:02}"  # As it was typed: Excel takes 1:15 for hours and minutes.
    if isinstance(value, float) and value.is_integer():
        return f"{value:.0f}"
    return "" if value is None else _GAP.sub(" ", str(value))
