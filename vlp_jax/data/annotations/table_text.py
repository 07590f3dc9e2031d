"""Reads CSV, TSV and their relatives, with a header or, like Flickr's caption files, without one."""

import csv
import dataclasses
import io
import re
from collections.abc import Callable, Iterator

from vlp_jax.data.annotations.entries import SPLITS, Row, split_name
from vlp_jax.data.annotations.fields import Columns, FormatError, Layout, find_layout, lacking, plain
from vlp_jax.data.annotations.folder import IMAGE_FILE

_DELIMITERS = "\t,;|"
HEAD_LINES = 50  # The header may come after a title and notes.
_CAPTION_NUMBER = re.compile(r"(?<=\w)#\d+$")  # dog.jpg#0

Cells = tuple[int, list[str]]  # the line on which a row starts, and its cells
Merit = Callable[[list[str]], int]  # how well a row would do as the header: 0 if not at all


@dataclasses.dataclass(frozen=True)
class _Shape:
    delimiter: str
    first_line: int  # of the data, counted from 0
    layout: Layout
    header: list[str] | None
    width: int
    unnamed: int = 0  # columns after the last name


def table_rows(text: str, columns: Columns) -> Iterator[Row]:
    lines = io.StringIO(text).readlines()
    shape = _find_shape(lines[:HEAD_LINES], columns)
    for place, cells in _full_rows(lines, shape):
        for row in shape.layout.rows(cells, place):
            yield dataclasses.replace(row, image=_CAPTION_NUMBER.sub("", row.image))


def caption_merit(columns: Columns) -> Merit:
    """A header is better than an image's name with a caption."""

    def merit(cells: list[str]) -> int:
        layout = find_layout(cells, columns)
        return 2 if layout.image is not None and layout.captions else len(cells) > 1 and any(map(_is_image_name, cells))

    return merit


def possible_headers(text: str) -> Iterator[tuple[int, str, list[str]]]:
    """Each of the first lines, counted from 0, with each delimiter and the cells that it gives."""
    for at, line in enumerate(text.split("\n", HEAD_LINES)[:HEAD_LINES]):
        yield from ((at, delimiter, _split(line, delimiter)) for delimiter in _DELIMITERS)


def table_records(text: str, merit: Merit) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's place and its cells by column. The header is the first line of most merit."""
    at, delimiter, header = max(possible_headers(text), key=lambda found: (merit(found[2]), -found[0], len(found[2])))
    if not merit(header):
        return
    lines = io.StringIO(text).readlines()
    rows = list(_full_rows(lines, _headed_shape(lines[at], at, delimiter, Layout(None, ()))))
    _check_namesakes(header, [cells for _, cells in rows], merit, f"line {at + 1}")
    for place, cells in rows:
        yield place, dict(reversed(list(zip(header, cells, strict=True))))


def _check_namesakes(header: list[str], rows: list[list[str]], merit: Merit, place: str) -> None:
    """Of two columns of one name the first counts, as CALO needs. If the other is fuller, they may have been moved."""
    names = [plain(name) for name in header]
    for later, name in enumerate(names):
        first = names.index(name)
        if name and first < later and sum(bool(row[later]) - bool(row[first]) for row in rows) > 0:
            others = [other for other in header if plain(other) != name]
            if merit(others) < merit(header):
                raise FormatError(
                    f"{place}: columns {first + 1} and {later + 1} are both called {header[first]}. "
                    "Rename the one that is not meant."
                )


def _full_rows(lines: list[str], shape: _Shape) -> Iterator[tuple[str, list[str]]]:
    try:
        table = list(_quoted_cells(lines, shape))
    except FormatError:
        if shape.delimiter not in "\t|":
            raise
        # Such files are often written with no quoting at all, and then a quotation mark is part of the caption.
        table = [(at + 1, lines[at].split(shape.delimiter)) for at in range(shape.first_line, len(lines))]
    # A spreadsheet gives all rows one length. In a typed file, a cell under no name may be the rest of a text.
    lengths = {len(cells) for _, cells in table if _trimmed(cells)}
    room = shape.width + shape.unnamed * (shape.delimiter == "\t" or len(lengths) == 1)
    for line, untrimmed in table:
        cells = _trimmed(untrimmed)
        if not cells or [plain(cell) for cell in cells] == shape.header:  # Joined files repeat their header.
            continue
        if len(cells) > shape.width and len(untrimmed) > room:
            raise FormatError(
                f"line {line}: {len(cells)} cells, where the table has {shape.width} columns. "
                f"Put quotation marks around a text that contains {shape.delimiter!r}."
            )
        yield f"line {line}", (cells + [""] * shape.width)[: shape.width]


def _trimmed(cells: list[str]) -> list[str]:
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _split(line: str, delimiter: str) -> list[str]:
    return _trimmed(next(csv.reader([line[:10_000].rstrip("\n")], delimiter=delimiter, skipinitialspace=True), []))


def _is_image_name(cell: str) -> bool:
    return bool(IMAGE_FILE.search(cell)) and not re.search(r"[\t;|]", cell)


def _find_shape(head: list[str], columns: Columns) -> _Shape:
    """From the first line that is a header or, failing that, an image's name with a caption."""
    widest: Cells = (1, [])
    for at, line in enumerate(head):
        readings = {delimiter: _split(line, delimiter) for delimiter in _DELIMITERS}
        for delimiter, cells in readings.items():
            if len(cells) > 1 and any(map(_is_image_name, cells)):
                if columns != Columns() or (widest[0] == at and len(widest[1]) >= len(cells)):
                    raise _unknown_header(widest, columns)
                return _headless_shape(cells, delimiter, at)
            layout = find_layout(cells, columns)
            if layout.image is not None and layout.captions:
                if columns.split and layout.split is None:
                    raise lacking("split", cells, f"line {at + 1}")
                return _headed_shape(line, at, delimiter, layout)
        cells = max(readings.values(), key=len)
        if len(cells) > len(widest[1]):
            widest = at + 1, cells
    raise _unknown_header(widest, columns)


def _unknown_header(header: Cells, columns: Columns) -> FormatError:
    line, cells = header
    if len(cells) < 2:
        return FormatError(
            f"line {line}: found no table. Write a header such as image,caption and separate the cells with commas, "
            "semicolons, tabs or |."
        )
    return lacking("image" if find_layout(cells, columns).image is None else "caption", cells, f"line {line}")


def _headed_shape(line: str, at: int, delimiter: str, layout: Layout) -> _Shape:
    header = [plain(cell) for cell in _split(line, delimiter)]
    unnamed = line[len(line.rstrip(f'\n" {delimiter}')) :].count(delimiter)
    return _Shape(delimiter, at + 1, layout, header, len(header), unnamed)


def _headless_shape(cells: list[str], delimiter: str, at: int) -> _Shape:
    image = next(n for n, cell in enumerate(cells) if _is_image_name(cell))
    others = [n for n, cell in enumerate(cells) if n != image and cell and not cell.isdecimal()]
    split = next((n for n in others if split_name(cells[n]) in SPLITS), None)
    captions = tuple(n for n in others if n != split)
    if len(captions) != 1:
        raise FormatError(f"line {at + 1}: cannot tell which cell is the caption. Add a header such as image,caption.")
    return _Shape(delimiter, at, Layout(image, captions, split), None, len(cells))


def _quoted_cells(lines: list[str], shape: _Shape) -> Iterator[Cells]:
    # Spaces after a closing quotation mark are harmless, and the strict reader would refuse them.
    gap = re.compile(rf'(?<!")" +(?={re.escape(shape.delimiter)}|$)')
    data = (gap.sub('"', line) for line in lines[shape.first_line :])
    reader = csv.reader(data, delimiter=shape.delimiter, skipinitialspace=True, strict=True)
    line = shape.first_line + 1
    try:
        for cells in reader:
            spanned = lines[line - 1 : shape.first_line + reader.line_num]
            if len(spanned) > 1 and _swallowed_a_row(cells, spanned, shape):
                raise csv.Error("it runs on into the next rows")
            yield line, cells
            line = shape.first_line + reader.line_num + 1
    except csv.Error as error:
        raise FormatError(
            f"line {line}: a quoted cell does not end properly ({error}). "
            'Close its quotation marks, and write "" for each one inside it.'
        ) from error


def _swallowed_a_row(cells: list[str], lines: list[str], shape: _Shape) -> bool:
    """Whether one of the lines of these cells names an image or, where rows name none, each has a row's tabs."""
    delimiter, tabs = shape.delimiter, {line.count("\t") for line in lines if line.strip()}
    if delimiter == "\t" and shape.layout.image is None and shape.width > 1 and tabs == {len(cells) - 1}:
        return True
    later_lines = (line for cell in cells for line in cell.split("\n")[1:] if delimiter in line)
    return any(IMAGE_FILE.search(part) for line in later_lines for part in line.split(delimiter))
