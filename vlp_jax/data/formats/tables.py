"""Reads tables: delimited text with `csv`, and workbooks with openpyxl."""

import csv
import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vlp_jax.data.formats.entries import SPLITS, split_name
from vlp_jax.data.formats.fields import ROLES, Columns, FormatError, LeftOut, Record, find_keys, plain
from vlp_jax.data.formats.folder import IMAGE_FILE, VIDEO_FILE
from vlp_jax.data.formats.layouts import layout_of
from vlp_jax.errors import UserError

_DELIMITERS = "\t,;|"
_HEAD_ROWS = 50  # The header may come after a title and notes.
_MAX_WORKBOOK_BYTES = 256 * 2**20  # unpacked
_MAX_SHEET_COLUMNS = 1024
_GAP = re.compile(r"\s|_x000[9AD]_")  # Excel spells a carriage return so.

Grid = list[tuple[int, list[str] | FormatError]]  # for each row, the line on which it starts and its cells


def find_header(rows: Sequence[list[str]], columns: Columns) -> tuple[int, int]:
    """Returns how many known names the best header has, and its place. It is above the first row that names a file.

    For a table without a header, these are 0 and the place of that row.
    """
    first_data = next((at for at, cells in enumerate(rows) if _names_a_file(cells)), len(rows))
    best = (0, first_data)
    for at, cells in enumerate(rows[:first_data]):
        known = len({names[0] for kind in ROLES for names in find_keys(tuple(cells), kind, columns).values()})
        known += 2 * bool(layout_of(dict.fromkeys(cells, "")))
        if known > best[0] and (known > 1 or at < 5):  # Further down, one known word is a coincidence.
            best = (known, at)
    return best


def delimited_grid(text: str, columns: Columns) -> Grid:
    """Cuts text into cells, at the delimiter that gives the best header or else the most rows that name a file."""
    lines = [f"{line}\n" for line in text.split("\n")]

    def fit(delimiter: str) -> tuple[int, ...]:
        readers = (csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True) for line in head)
        rows = [_trimmed(next(reader, [])) for reader in readers]
        known, at = find_header(rows, columns)
        if known:
            return known, len(rows[at])
        return 0, sum(map(_names_a_file, rows)), sum(len(cells) > 1 for cells in rows)

    head = lines[:_HEAD_ROWS]
    return list(_quoted_rows(lines, max(_DELIMITERS, key=fit)))


def head_of(grid: Grid) -> list[list[str]]:
    return [_trimmed(cells) if isinstance(cells, list) else [] for _, cells in grid[:_HEAD_ROWS]]


def grid_records(grid: Grid, columns: Columns, unit: str) -> Iterator[Record]:
    """Yields a record for each row of data. `unit` is what a row's place is called: line or row."""
    head = head_of(grid)
    known, at = find_header(head, columns)
    if known:
        header, rows = head[at], grid[at + 1 :]
    else:
        at = _first_row(head, at, columns, unit)
        header, rows = _header_for(_unglued(head[at]), f"{unit} {grid[at][0]}"), grid[at:]
        titles = [line for (line, _), cells in zip(grid[:at], head, strict=False) if cells]
        yield from (Record(f"{unit} {line}", {}, LeftOut("taken for a title")) for line in titles)
    keys = _distinct(header, rows, columns, f"{unit} {grid[at][0]}")
    # A spreadsheet gives all rows one length. In a typed file, a cell under no name may be the rest of a text.
    lengths = {len(cells) for _, cells in grid[at:] if isinstance(cells, list) and any(cells)}
    has_notes = unit == "row" or (known and len(lengths) == 1)
    for line, untrimmed in rows:
        if isinstance(untrimmed, FormatError):
            yield Record(f"{unit} {line}", {}, untrimmed)
            continue
        cells = _trimmed(untrimmed) if known else _unglued(_trimmed(untrimmed))
        if len(cells) > len(keys) and not has_notes:
            problem = f"{len(cells)} cells, where the table has {len(keys)} columns"
            yield Record(f"{unit} {line}", {}, FormatError(f"{problem}. Put quotation marks around the text."))
        elif cells and not (known and plain("".join(cells)[:999]) == plain("".join(header))):  # A header may recur.
            yield Record(f"{unit} {line}", dict(zip(keys, cells + [""] * len(keys), strict=False)))


def sheet_grids(path: Path) -> dict[str, Grid]:
    """Returns the rows of each sheet that has any, the hidden sheets last."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > _MAX_WORKBOOK_BYTES:
            raise UserError(f"{path} unpacks to {size >> 20:,} MB, and the limit is 256. Save it as CSV.")
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # As a file, its suffix may be any.
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            grids = {one.title: _sheet_grid(one) for one in sorted(sheets, key=lambda s: s.sheet_state != "visible")}
    except (UserError, MemoryError):
        raise
    except Exception as error:  # A damaged workbook raises whatever the zip or XML parser does.
        raise UserError(
            f"{path} is not a whole Excel workbook ({error}). Save it as CSV or xlsx; if it is an archive, unpack it."
        ) from error
    return {name: grid for name, grid in grids.items() if grid}


def _sheet_grid(sheet: Any) -> Grid:
    sheet.reset_dimensions()  # Then a row ends at its own last cell, and one far-away cell widens no other.
    rows = (_trimmed([_cell_text(cell) for cell in row[:_MAX_SHEET_COLUMNS]]) for row in sheet.iter_rows())
    return [(number, cells) for number, cells in enumerate(rows, 1) if cells]


def _cell_text(cell: Any) -> str:
    """Each tab or line break becomes one space, so that offsets in the text hold."""
    value = cell.value
    if isinstance(value, datetime.time) and "s" not in cell.number_format.lower():
        return f"{value.hour}:{value.minute:02}"  # As it was typed: Excel takes 1:15 for hours and minutes.
    if isinstance(value, float) and value.is_integer():
        return f"{value:.0f}"
    return "" if value is None else _GAP.sub(" ", str(value))


def _quoted_rows(lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str] | FormatError]]:
    # Spaces after a closing quotation mark are harmless, and the strict reader would refuse them.
    gap = re.compile(rf'(?<!")" +(?={re.escape(delimiter)}|$)')
    at = 0
    while at < len(lines):
        rest = (gap.sub('"', lines[number]) for number in range(at, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            cells = next(reader)
            if reader.line_num > 1 and _swallowed_a_row(cells, lines[at : at + reader.line_num], delimiter):
                raise csv.Error("it runs on into the next rows")
        except csv.Error as error:
            remedy = 'Close its quotation marks, and write "" for each one inside it.'
            fault = FormatError(f"a quoted cell does not end properly ({error}). {remedy}")
            # With tabs or bars, files are often written without quoting, and a quotation mark is then part of the text.
            yield at + 1, lines[at].split(delimiter) if delimiter in "\t|" else fault
            at += 1
        else:
            yield at + 1, cells
            at += reader.line_num


def _swallowed_a_row(cells: list[str], lines: list[str], delimiter: str) -> bool:
    """Whether a later line of these cells names a file or, where rows name none, each line has a row's tabs."""
    tabs = {line.count("\t") for line in lines if line.strip()}
    if delimiter == "\t" and len(cells) > 1 and tabs == {len(cells) - 1} and not _names_a_file(cells):
        return True
    return any(_names_a_file(line.split(delimiter)) for cell in cells for line in cell.split("\n")[1:])


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _unglued(cells: list[str]) -> list[str]:
    """Cuts a line of Flickr's that has a space for its tab."""
    parts = cells[0].split(maxsplit=1) if len(cells) == 1 else []
    return parts if parts and _is_file_name(parts[0]) else cells


def _is_file_name(cell: str) -> bool:
    fits = IMAGE_FILE.search(cell) or VIDEO_FILE.search(cell) or re.fullmatch(r"\w[\w./-]*#\d+", cell)
    return bool(fits) and not re.search(r"[\t;|]", cell)


def _names_a_file(cells: list[str]) -> bool:
    cells = _unglued(cells)
    return len(cells) > 1 and any(map(_is_file_name, cells))


def _first_row(head: list[list[str]], first_named: int, columns: Columns, unit: str) -> int:
    """Returns where the data of a table without a header starts. A row of unknown names is refused."""
    widest = max(range(len(head[: first_named + 1])), key=lambda at: len(_unglued(head[at])), default=0)
    cells = _unglued(head[widest]) if head else []
    if len(cells) < 2:
        raise FormatError(
            f"{unit} 1: found no table. Write a header such as image,caption and separate the cells with commas, "
            "semicolons, tabs or |."
        )
    has_bare_ids = first_named == len(head) and len(cells) == 2 and " " not in cells[0]
    if columns.by_role() or not (widest == first_named or has_bare_ids):
        raise FormatError(
            f"{unit} {widest + 1}: none of {str(cells)[:200]} is a known column. Begin with a header such as "
            "image,caption, or name the columns with --image-column and --caption-column."
        )
    return widest


def _header_for(cells: list[str], place: str) -> list[str]:
    """Returns names for the columns of a table without a header, from its first row."""
    file = next((at for at, cell in enumerate(cells) if _is_file_name(cell)), 0)
    header = [""] * len(cells)
    for at, cell in enumerate(cells):
        if at == file:
            header[at] = "file"
        elif split_name(cell) in SPLITS:
            header[at] = "split"
        elif cell and not (cell.isdecimal() and not VIDEO_FILE.search(cells[file])):  # A number may be a time.
            header[at] = "caption"
    if header.count("caption") != 1:
        example = "video,start,end,caption" if VIDEO_FILE.search(cells[file]) else "image,caption"
        raise FormatError(f"{place}: cannot tell which cell is the caption. Add a header such as {example}.")
    return header


def _distinct(header: list[str], rows: Grid, columns: Columns, place: str) -> list[str]:
    """Numbers repeated names. Of two columns for one label the first counts, as CALO needs, unless it is emptier."""
    keys, names = [], [plain(name) for name in header]
    for at, name in enumerate(header):
        first = names.index(names[at])
        keys.append(name if first == at else f"{name} ({names[: at + 1].count(names[at])})")
        roles = {role for kind in ROLES for role in find_keys((name,), kind, columns)} if first < at else ()
        surplus = (any(r[at : at + 1]) - any(r[first : first + 1]) for _, r in rows if isinstance(r, list))
        if roles and "text" not in roles and sum(surplus) > 0:
            raise FormatError(f"{place}: columns {first + 1} and {at + 1} are both called {name}. Rename one of them.")
    return keys
