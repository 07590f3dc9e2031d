"""A TSV file of region features, which may have a hundred gigabytes."""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np

from vlp_jax.console import log, progress
from vlp_jax.data.index import byte_strings
from vlp_jax.data.oscar_files import feature_rows, tsv
from vlp_jax.data.oscar_files.feature_rows import Row, base64_size
from vlp_jax.data.oscar_files.features import FeatureFile
from vlp_jax.errors import UserError


class FeatureTsv(FeatureFile):
    @functools.cached_property
    def stored_width(self) -> int:
        """That of the first row with boxes. The file's end is checked too, so a partial copy is known at once."""
        for number, line in enumerate(tsv.lines(self.path), start=1):
            row, stored_RF = self._parse(line, number)
            if row.boxes:
                self._check_end(stored_RF.shape[1])
                return stored_RF.shape[1]
        raise UserError(f"{self.path} has no row with features. {tsv.AGAIN}")

    def _check_end(self, width: int) -> None:
        if line := tsv.unended_line(self.path):
            with contextlib.suppress(tsv.RowError):
                if feature_rows.parse(line)[1].shape[1] in (0, width):
                    return
            list(self._rows(width))  # It raises the error, with the row's number.

    def _build_index(self) -> dict[str, np.ndarray]:
        log.info("Indexing %s. This is done once.", self.path)
        keys, counts, starts, sizes, _ = zip(*self._rows(self.stored_width), strict=True)
        return {
            "keys": byte_strings(keys),
            "counts": np.array(counts, np.int32),
            "spans": np.array([starts, sizes], np.int64).T,
        }

    def _rows(self, width: int) -> Iterator[Row]:
        listed_ends, start, number = tsv.listed_ends(self.path), 0, 1
        with self.path.open("rb", buffering=0) as file, progress("Megabytes", self.path.stat().st_size >> 20) as update:
            while row := feature_rows.skim(file.fileno(), start, width, listed_ends) or self._row(start, number, width):
                yield row
                start, number = row.end, number + 1
                update(start >> 20, self.path.name)

    def _row(self, start: int, number: int, width: int) -> Row | None:
        """Reads all of the row. None at the end of the file."""
        if not (line := next(tsv.lines(self.path, start), None)):
            return None
        row, stored_RF = self._parse(line, number)
        if row.boxes and stored_RF.shape[1] != width:
            raise tsv.RowError(
                f"a box has {stored_RF.shape[1]} values, and those of earlier rows have {width}. "
                "Restore the file from a copy, or make it again with one detector."
            ).at(self.path, number, line)
        return row

    def _parse(self, line: tsv.Line, number: int) -> tuple[Row, np.ndarray]:
        try:
            return feature_rows.parse(line)
        except tsv.RowError as error:
            raise error.at(self.path, number, line) from error

    def _read(self, image: int, count: int) -> np.ndarray:
        (start, size), values = self.index["spans"][image].tolist(), count * self.stored_width
        if size == base64_size(int(self.index["counts"][image]) * self.stored_width):
            size = base64_size(values)  # Without escapes in the text, the boxes that are not kept need not be read.
        try:
            data = feature_rows.decode(self._bytes(start, size))
            if len(data) < 4 * values:
                raise tsv.RowError(f"there are too few features for its boxes. {tsv.AGAIN}")
        except tsv.RowError as error:
            raise error.at(self.path, image + 1) from error
        return np.frombuffer(data, "<f4", values).reshape(count, self.stored_width)

    def _place(self, image: int) -> str:
        return f"{self.path}, row {image + 1}"
