"""Reads tables: delimited text with `csv`, and workbooks with openpyxl.

Either is first cut into a grid of cells. `grid_records` then finds the header, which may stand below a title or be
missing, and makes a record of each row under it.
"""

import csv
import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vlp_jax.data.formats.entries import SPLITS, split_name
from vlp_jax.data.formats.fields import (
    DEFAULT_COLUMNS,
    ROLES,
    Columns,
    FormatError,
    Record,
    UnusableRowError,
    find_roles,
    matching_names,
    name_key,
)
from vlp_jax.data.formats.layouts import find_layout
from vlp_jax.data.formats.paths import IMAGE_FILE, VIDEO_FILE
from vlp_jax.errors import UserError, some

_DELIMITERS = "\t,;|"
_HEAD_ROWS = 50  # The header may come after a title and notes, and is looked for in so many rows.
_WEAK_HEADER_ROWS = 5  # Further down, a row with a single known name is a coincidence.
_MAX_WORKBOOK_BYTES = 256 * 2**20  # unpacked
_MAX_SHEET_COLUMNS = 1024
_WHITESPACE = re.compile(r"\s|_x000[9AD]_")  # Excel spells a carriage return so.

# For each row, the number of the line on which it starts, and its cells or the reason why it has none.
Grid = list[tuple[int, list[str] | FormatError]]


# From text to a grid.


def delimited_grid(text: str, columns: Columns) -> Grid:
    """Cut a text into cells, at the delimiter that suits its first lines best."""
    lines = [f"{line}\n" for line in text.split("\n")]
    delimiter = max(_DELIMITERS, key=lambda candidate: _delimiter_score(candidate, lines[:_HEAD_ROWS], columns))
    return list(_cut_lines(lines, delimiter))


def _delimiter_score(delimiter: str, lines: list[str], columns: Columns) -> tuple[int, ...]:
    """Score a delimiter by the header that it gives, or without one by the rows that then name a file."""
    rows = []
    for line in lines:  # Each is read alone, so that an unclosed quotation mark spoils no other.
        reader = csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)
        rows.append(_trimmed(next(reader, [])))
    known_names, header_index = _find_header(rows, columns)
    if known_names:
        return known_names, len(rows[header_index])
    return 0, sum(map(_names_a_file, rows)), sum(len(cells) > 1 for cells in rows)


def _cut_lines(lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str] | FormatError]]:
    """Yield the rows of a grid. A quoted cell may span lines; after a bad one, reading goes on at the next line."""
    # Spaces after a closing quotation mark are harmless, and the strict reader would refuse them.
    quote_and_spaces = re.compile(rf'(?<!")" +(?={re.escape(delimiter)}|$)')
    index = 0
    while index < len(lines):
        remaining = (quote_and_spaces.sub('"', lines[later]) for later in range(index, len(lines)))
        reader = csv.reader(remaining, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            cells = next(reader)
            if reader.line_num > 1 and _swallowed_a_row(cells, lines[index : index + reader.line_num], delimiter):
                raise csv.Error("it runs on into the next rows")
        except csv.Error as error:
            if delimiter in "\t|":  # Such files are often written unquoted, and a quotation mark is part of the text.
                yield index + 1, lines[index].split(delimiter)
            else:
                remedy = 'Close its quotation marks, and write "" for each one inside it.'
                yield index + 1, FormatError(f"a quoted cell does not end properly ({error}). {remedy}")
            index += 1
        else:
            yield index + 1, cells
            index += reader.line_num


def _swallowed_a_row(cells: list[str], lines: list[str], delimiter: str) -> bool:
    """Return whether the `cells` that were read from several `lines` were meant as several rows.

    They were if a later line names a file or, in a table that names no files, if each line has a whole row's tabs.
    """
    tab_counts = {line.count("\t") for line in lines if line.strip()}
    if delimiter == "\t" and len(cells) > 1 and tab_counts == {len(cells) - 1} and not _names_a_file(cells):
        return True
    later_lines = [line for cell in cells for line in cell.split("\n")[1:]]
    return any(_names_a_file(line.split(delimiter)) for line in later_lines)


def is_table(grid: Grid, suffix: str, role: str) -> bool:
    """Tell a table from a plain list of values for `role`, in which a line such as "word, to the wise" is one value."""
    head = [cells for cells in _head(grid) if cells]
    if not head:
        return False
    known_names, index = _find_header(head, DEFAULT_COLUMNS)
    if not known_names:  # Then its first line must name a file, and not begin as a sentence does.
        return index == 0 and " " not in head[0][0]
    if suffix.lower() in (".csv", ".tsv"):
        return index == 0 or len(head[index]) > 1
    begins_with_role = index == 0 and [cell.lower() for cell in head[0]] == [role]
    return known_names > 1 or begins_with_role


# From a grid to records.


def grid_records(grid: Grid, columns: Columns, unit: str) -> Iterator[Record]:
    """Yield a record for each row of data. `unit` is what a place calls it: "line" in a text, "row" in a workbook."""
    head = _head(grid)
    known_names, start = _find_header(head, columns)
    has_header = known_names > 0
    if has_header:
        header = head[start]
        rows = grid[start + 1 :]
    else:
        start = _first_data_row(head, start, columns, unit)
        header = _infer_header(_split_at_space(head[start]), f"{unit} {grid[start][0]}")
        rows = grid[start:]
        for (number, _), title in zip(grid[:start], head, strict=False):
            if title:
                yield Record(f"{unit} {number}", {}, UnusableRowError("taken for a title"))
    names = _unique_names(header, rows, columns, f"{unit} {grid[start][0]}")

    # A spreadsheet gives all rows one length, and a cell under no name is a note.
    # In a typed file, such a cell may be the rest of a text.
    lengths = {len(cells) for _, cells in grid[start:] if isinstance(cells, list) and any(cells)}
    may_have_notes = unit == "row" or (has_header and len(lengths) == 1)
    header_key = name_key("".join(header))

    for number, cells in rows:
        place = f"{unit} {number}"
        if isinstance(cells, FormatError):
            yield Record(place, {}, cells)
            continue
        cells = _trimmed(cells) if has_header else _split_at_space(_trimmed(cells))
        repeats_header = has_header and name_key("".join(cells)[:999]) == header_key  # as in files that were joined
        if len(cells) > len(names) and not may_have_notes:
            problem = f"{len(cells)} cells, where the table has {len(names)} columns"
            yield Record(place, {}, FormatError(f"{problem}. Put quotation marks around the text."))
        elif cells and not repeats_header:
            padded = cells + [""] * len(names)
            yield Record(place, dict(zip(names, padded, strict=False)))


def _head(grid: Grid) -> list[list[str]]:
    """Return the trimmed cells of the rows in which the header may be."""
    return [_trimmed(cells) if isinstance(cells, list) else [] for _, cells in grid[:_HEAD_ROWS]]


def _find_header(head: Sequence[list[str]], columns: Columns) -> tuple[int, int]:
    """Return how many known names the header has, and its index.

    The header is the row with the most such names above the first row that names a file. For a table without one,
    the result is 0 and the index of that first row, which is `len(head)` if no row names a file.
    """
    first_with_file = next((index for index, cells in enumerate(head) if _names_a_file(cells)), len(head))
    most_known = 0
    header_index = first_with_file
    for index, cells in enumerate(head[:first_with_file]):
        known = _count_known_names(cells, columns)
        if known > most_known and (known > 1 or index < _WEAK_HEADER_ROWS):
            most_known = known
            header_index = index
    return most_known, header_index


def _count_known_names(cells: list[str], columns: Columns) -> int:
    """Count the cells that name a role of any kind of data. The header of a public data set counts two more."""
    known = {names[0] for kind in ROLES for names in find_roles(tuple(cells), kind, columns).values()}
    return len(known) + 2 if find_layout(dict.fromkeys(cells, "")) else len(known)


def _first_data_row(head: list[list[str]], first_with_file: int, columns: Columns, unit: str) -> int:
    """Return the index at which the data of a table without a header starts. Refuse a header of unknown names."""
    widths = [len(_split_at_space(cells)) for cells in head[: first_with_file + 1]]
    if max(widths, default=0) < 2:
        raise FormatError(
            f"{unit} 1: found no table. Write a header such as image,caption and separate the cells with commas, "
            "semicolons, tabs or |."
        )
    widest = widths.index(max(widths))  # The rows above it are titles.
    cells = _split_at_space(head[widest])
    is_id_and_text = first_with_file == len(head) and len(cells) == 2 and " " not in cells[0]
    is_data = widest == first_with_file or is_id_and_text
    if columns.by_role() or not is_data:
        raise FormatError(
            f"{unit} {widest + 1}: none of {str(cells)[:200]} is a known column. Begin with a header such as "
            "image,caption, or name the columns with --image-column and --caption-column."
        )
    return widest


def _infer_header(cells: list[str], place: str) -> list[str]:
    """Return names for the columns of a table without a header, from the cells of its first row."""
    file_column = next((column for column, cell in enumerate(cells) if _is_file_name(cell)), 0)
    names_a_video = VIDEO_FILE.search(cells[file_column])
    header = []
    for column, cell in enumerate(cells):
        is_counter = cell.isdecimal() and not names_a_video  # Beside a video, a number may be a time.
        if column == file_column:
            header.append("file")
        elif split_name(cell) in SPLITS:
            header.append("split")
        elif not cell or is_counter:
            header.append("")
        else:
            header.append("caption")
    if header.count("caption") != 1:
        example = "video,start,end,caption" if names_a_video else "image,caption"
        raise FormatError(f"{place}: cannot tell which cell is the caption. Add a header such as {example}.")
    return header


def _unique_names(header: list[str], rows: Grid, columns: Columns, place: str) -> list[str]:
    """Return the header with its repeated names numbered, as in "caption (2)".

    All columns of texts are read. Of two columns with another role only the first is, as CALO needs, so the table is
    refused if the second is the fuller one.
    """
    keys = [name_key(name) for name in header]
    names = []
    for column, name in enumerate(header):
        first = keys.index(keys[column])
        if first == column:
            names.append(name)
            continue
        occurrence = keys[: column + 1].count(keys[column])
        names.append(f"{name} ({occurrence})")
        roles = {role for kind in ROLES for role in find_roles((name,), kind, columns)}
        if roles and "text" not in roles and _count_filled(rows, column) > _count_filled(rows, first):
            raise FormatError(
                f"{place}: columns {first + 1} and {column + 1} are both called {name}. Rename one of them."
            )
    return names


def _count_filled(rows: Grid, column: int) -> int:
    return sum(1 for _, cells in rows if isinstance(cells, list) and column < len(cells) and cells[column])


def _trimmed(cells: list[str]) -> list[str]:
    """Strip each cell, and drop the empty ones at the end."""
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _split_at_space(cells: list[str]) -> list[str]:
    """Cut a lone cell such as "dog.jpg A dog" in two. Some lines of Flickr's files have a space for their tab."""
    parts = cells[0].split(maxsplit=1) if len(cells) == 1 else []
    return parts if parts and _is_file_name(parts[0]) else cells


def _names_a_file(cells: list[str]) -> bool:
    """Return whether a row has a file's name and something more, which marks it as data."""
    cells = _split_at_space(cells)
    return len(cells) > 1 and any(map(_is_file_name, cells))


def _is_file_name(cell: str) -> bool:
    """Return whether a cell names a picture or a video, or has an id with a caption's number, as 1000268201#0 does."""
    if re.search(r"[\t;|]", cell):  # Then it is several cells, which were cut at the wrong delimiter.
        return False
    return bool(IMAGE_FILE.search(cell) or VIDEO_FILE.search(cell) or re.fullmatch(r"\w[\w./-]*#\d+", cell))


# Workbooks, which have a grid for each sheet.


class _SheetRank(NamedTuple):
    """How much a sheet looks like the one that is meant. Ranks compare as tuples, and the highest is the best."""

    has_wanted_idioms: bool  # whether it has idioms, and beside them the role that the reader asked for
    known_names: int  # in its header
    has_table: bool  # whether it has a header, or a row that names a file


def workbook_records(path: Path, columns: Columns, sheet_role: str, line_role: str) -> Iterator[Record]:
    """Yield the records of a workbook's sheets that hold data. `read_file` explains the two roles."""
    grids = _read_sheets(path)
    if not grids:
        return
    ranks = {name: _rank_sheet(grid, columns, sheet_role) for name, grid in grids.items()}
    sheets = _choose_sheets(path, grids, ranks, columns)
    for name in sheets:
        grid = grids[name]
        is_plain_list = not ranks[name].known_names and all(len(cells) == 1 for cells in _head(grid))
        if line_role and is_plain_list:
            grid = [(0, [line_role]), *grid]
        prefix = f"sheet {name!r}, " if len(grids) > 1 else ""
        split = {"split": name} if len(sheets) > 1 else {}
        for place, values, fault in grid_records(grid, columns, unit="row"):
            yield Record(prefix + place, {**split, **values}, fault)


def _choose_sheets(path: Path, grids: dict[str, Grid], ranks: dict[str, _SheetRank], columns: Columns) -> list[str]:
    """Return the sheets that are named after splits, or else the best one. Refuse to pass over others with data."""
    best = max(ranks.values())
    best_sheets = [name for name in grids if ranks[name] == best]
    # A lexicon and its passages may share a workbook, and are no rivals of each other.
    alike = [name for name in grids if ranks[name].has_wanted_idioms == best.has_wanted_idioms]
    rivals = [name for name in alike if _holds_data(grids[name], ranks[name], columns)]

    chosen = [name for name in grids if split_name(name) in SPLITS]
    if len(chosen) < 2:
        chosen = best_sheets[:1]
        if best.has_table:
            rivals += best_sheets

    with_data = dict.fromkeys(chosen + rivals)
    if len(with_data) > len(chosen):
        sheets = some([repr(name) for name in with_data], most=12)
        raise UserError(f"{path} has rows on the sheets {sheets}. Join them in one, or in sheets train, val and test.")
    return chosen


def _rank_sheet(grid: Grid, columns: Columns, sheet_role: str) -> _SheetRank:
    head = _head(grid)
    known_names, index = _find_header(head, columns)
    idiom_roles = find_roles(tuple(head[index]), "idioms", columns) if known_names else {}
    has_wanted_idioms = "idiom" in idiom_roles and sheet_role in idiom_roles
    return _SheetRank(has_wanted_idioms, known_names, has_table=index < len(head))


def _holds_data(grid: Grid, rank: _SheetRank, columns: Columns) -> bool:
    """Return whether a sheet has rows of texts, idioms or files, and not only notes."""
    if not rank.known_names:
        return rank.has_table
    head = _head(grid)
    _, index = _find_header(head, columns)
    header = tuple(head[index])
    has_rows = index + 1 < len(head)
    has_texts = rank.known_names > 1 and any("text" in find_roles(header, kind, columns) for kind in ROLES)
    has_words = bool(matching_names(header, ROLES["posts"]["words"]))
    return has_rows and (rank.has_wanted_idioms or has_texts or has_words)


def _read_sheets(path: Path) -> dict[str, Grid]:
    """Return the grid of each sheet that is not empty, with the hidden sheets last."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > _MAX_WORKBOOK_BYTES:
            raise UserError(f"{path} unpacks to {size >> 20:,} MB, and the limit is 256. Save it as CSV.")
        # openpyxl gets an open file, because it would judge a path by its suffix.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            visible_first = sorted(sheets, key=lambda sheet: sheet.sheet_state != "visible")
            grids = {sheet.title: _sheet_grid(sheet) for sheet in visible_first}
    except (UserError, MemoryError):
        raise
    except Exception as error:  # A damaged workbook raises whatever the zip or XML parser does.
        raise UserError(
            f"{path} is not a whole Excel workbook ({error}). Save it as CSV or xlsx; if it is an archive, unpack it."
        ) from error
    return {name: grid for name, grid in grids.items() if grid}


def _sheet_grid(sheet: Any) -> Grid:
    sheet.reset_dimensions()  # Then a row ends at its own last cell, and one far-away cell widens no other.
    grid: Grid = []
    for number, row in enumerate(sheet.iter_rows(), 1):
        if cells := _trimmed([_cell_text(cell) for cell in row[:_MAX_SHEET_COLUMNS]]):
            grid.append((number, cells))
    return grid


def _cell_text(cell: Any) -> str:
    """Return a cell as it was typed. Each tab or line break becomes one space, so that offsets in the text hold."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, datetime.time) and "s" not in cell.number_format.lower():
        return f"{value.hour}:{value.minute:02}"  # Excel takes a typed 1:15 for hours and minutes.
    if isinstance(value, float) and value.is_integer():
        return f"{value:.0f}"
    return _WHITESPACE.sub(" ", str(value))
