"""What the readers of tables and JSON start from: the text of a file, or of the sheet of a workbook that suits them."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from vlp_jax.console import log
from vlp_jax.data.annotations.decoding import read_start, read_text
from vlp_jax.data.annotations.fields import FormatError
from vlp_jax.data.annotations.json_text import is_json, json_keys
from vlp_jax.data.annotations.table_text import HEAD_LINES, Merit, possible_headers
from vlp_jax.data.annotations.workbook import is_workbook, sheet_texts
from vlp_jax.errors import UserError, some


@dataclasses.dataclass(frozen=True)
class Document:
    text: str
    origin: str  # the file, and the sheet if there are several
    is_sheet: bool = False

    def place(self, place: str) -> str:
        return place.replace("line", "row", 1) if self.is_sheet and place.startswith("line") else place

    def at(self, place: str) -> str:
        return f"{self.origin}, {self.place(place)}"

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Tells a `FormatError` as this document's fault."""
        try:
            yield
        except FormatError as error:
            raise UserError(self.at(str(error))) from error


def read_document(path: Path, encoding: str | None, merit: Merit, eastern: str | None = None) -> Document:
    """Of a workbook, it is the first sheet with a header of most merit, or else the first that is not empty."""
    if not is_workbook(path):
        return Document(read_text(path, encoding, eastern), str(path))
    heads = {name: head for name, head in sheet_texts(path, HEAD_LINES).items() if head.strip('"\t\n ')}
    if not heads:
        return Document("", str(path), is_sheet=True)
    merits = {name: max(merit(cells) for _, _, cells in possible_headers(head)) for name, head in heads.items()}
    chosen = max(merits, key=merits.__getitem__)
    if others := [repr(name) for name, own in merits.items() if own and name != chosen]:
        log.warning(f"Of {path}, the sheet {chosen!r} is read, and not {some(others)}. Put all rows on one sheet.")
    origin = f"{path}, sheet {chosen!r}" if len(heads) > 1 else str(path)
    return Document(sheet_texts(path, only=chosen)[chosen], origin, is_sheet=True)


def glance(path: Path, *encodings: str | None) -> list[str]:
    """Enough of a file's start in each encoding, or of each sheet's, to tell what it holds."""
    with contextlib.suppress(OSError, UserError):
        if path.is_file() and is_workbook(path):
            return list(sheet_texts(path, HEAD_LINES).values())
    return [read_start(path, encoding) for encoding in encodings]


def headers_in(head: str) -> list[list[str]]:
    """The keys of JSON, or else every row that could be a table's header."""
    return [json_keys(head)] if is_json(head) else [cells for _, _, cells in possible_headers(head)]
