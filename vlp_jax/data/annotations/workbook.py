"""An Excel workbook's first sheet, as a table that the readers of text can take."""

import csv
import io
import warnings
import zipfile
from pathlib import Path

from vlp_jax.errors import UserError

_LARGEST = 256 * 2**20  # bytes, unpacked


def is_workbook(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def sheet_text(path: Path, rows: int | None = None) -> str:
    """A line for each row, with tabs between the cells."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > _LARGEST:
            raise UserError(f"{path} unpacks to {size >> 20:,} MB, and the limit is {_LARGEST >> 20}. Save it as CSV.")
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # As a file, its suffix may be any.
            sheet = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets[0]
            sheet.reset_dimensions()  # Some programs state them wrongly.
            table = [list(map(_text, row)) for row in sheet.iter_rows(max_row=rows, values_only=True)]
    except UserError:
        raise
    except Exception as error:  # A damaged workbook raises whatever the zip or XML parser does.
        raise UserError(f"{path} is not a whole Excel workbook ({error}). Save it again, as xlsx or CSV.") from error
    text, width = io.StringIO(), max(map(len, table), default=0)
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(row + [""] * (width - len(row)) for row in table)
    return text.getvalue()


def _text(value: object) -> str:
    whole = isinstance(value, float) and value.is_integer()
    return "" if value is None else " ".join((f"{value:.0f}" if whole else str(value)).split())
