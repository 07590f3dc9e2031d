"""The detector's labels of an image, which become its tags."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from vlp_jax.data.oscar_files import tsv
from vlp_jax.data.oscar_files.keys import read_by_image
from vlp_jax.errors import UserError

_FORM = 'a list such as [{"class": "dog"}]'


def read_label_rows(path: Path, wanted: Callable[[str], bool] = lambda key: True) -> Iterator[tuple[str, str]]:
    """The key and the tags of each row that is `wanted`."""
    for row, line in enumerate(tsv.lines(path), start=1):
        try:
            key, start = tsv.split_key(line.data)
            if wanted(key) or not line.data.endswith(b"\n"):
                yield key, _row_tags(line.data[start:])
        except tsv.RowError as error:
            raise error.at(path, row, line) from error


def check_label_end(path: Path) -> None:
    if line := tsv.unended_line(path):
        with contextlib.suppress(tsv.RowError):
            _row_tags(line.data[tsv.split_key(line.data)[1] :])
            return
        list(read_label_rows(path, lambda key: False))  # It raises the error, with the row's number.


def read_saved_labels(path: Path) -> dict[str, str]:
    """The release of 2020 has the labels in a `torch.save` file, some as ready tags."""
    tags = {}
    for key, labels in read_by_image(path, "labels").items():
        if (text := labels if isinstance(labels, str) else _tags(labels)) is None:
            raise UserError(f"{path}: the labels of image {key} are neither a string nor {_FORM}. Correct them.")
        tags[key] = text
    return tags


def _row_tags(column: bytes) -> str:
    try:
        labels = json.loads(column.decode())
    except UnicodeDecodeError as error:
        raise tsv.RowError("the labels are not UTF-8 text. Save the file as UTF-8.") from error
    except ValueError as error:
        raise tsv.RowError(f"the labels are not valid JSON ({error}). {tsv.AGAIN}") from error
    if (text := _tags(labels.get("objects") if isinstance(labels, dict) else labels)) is None:
        raise tsv.RowError(f"the labels are not {_FORM}. Check that this is the file of labels.")
    return text


def _tags(labels: Any) -> str | None:
    if not isinstance(labels, list | tuple):
        return None
    classes: list[Any] = [label.get("class") if isinstance(label, dict) else None for label in labels]
    return " ".join(classes) if all(isinstance(name, str) for name in classes) else None
