"""Reads Karpathy's layout, COCO captions, JSON Lines, a list of records, and a map of image names to captions."""

import functools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from vlp_jax import files
from vlp_jax.data.annotations.entries import Row, id_key
from vlp_jax.data.annotations.fields import Columns, FormatError, Layout, find_layout, lacking, plain, scalar
from vlp_jax.data.annotations.folder import IMAGE_FILE

_GAP = re.compile(r"(?:[\s,]|(?://|#).*)*+")  # between values, and comment lines too
_START = re.compile(_GAP.pattern + r'(\{|\[\s*[\[\]{"])')
_DECODER = json.JSONDecoder(object_pairs_hook=files.unrepeated, strict=False)  # A string may hold a line break.
_layout = functools.lru_cache(256)(find_layout)


def is_json(text: str) -> bool:
    return bool(_START.match(text))


def json_keys(head: str) -> list[str]:
    """Those at any depth, in a text that may be cut off."""
    return re.findall(r'"([^"\n]{1,40})"\s*:', head)


def json_rows(text: str, columns: Columns) -> Iterator[Row]:
    documents = list(json_documents(text))
    if len(documents) != 1:
        return _record_rows(documents, columns)
    ((place, document),) = documents
    if isinstance(document, list):
        return _record_rows(_numbered(document, "record"), columns)
    if not isinstance(document, dict):
        return _record_rows(documents, columns)
    if document and all(IMAGE_FILE.search(key) for key in document):
        return (row for key, value in document.items() for row in Layout(0, (1,)).rows([key, value], f"key {key}"))
    lists = {plain(key): value for key, value in document.items() if isinstance(value, list)}
    if "images" in lists and "annotations" in lists:
        return _coco_rows(lists["images"], lists["annotations"], columns)
    layout = _layout(tuple(document), columns)
    if not lists or (layout.image is not None and layout.captions and "images" not in lists):
        return _record_rows([(place, document)], columns)  # JSON Lines with one line
    usual: list[str] = [key for key in ("images", "annotations", "data") if key in lists]
    if not usual and len(lists) > 1:
        raise FormatError(f'{place}: cannot tell which list to read. Put the records under "images".')
    key = (usual or list(lists))[0]
    return _record_rows(_numbered(lists[key], f"{key} entry"), columns)


def json_records(text: str) -> Iterator[tuple[str, Any]]:
    """With their places, the values of JSON Lines, or those of a list, which may be all that an object holds."""
    documents = list(json_documents(text))
    if len(documents) == 1:
        document = documents[0][1]
        if isinstance(document, dict) and len(document) == 1:
            (inner,) = document.values()
            document = inner if isinstance(inner, list) and inner and isinstance(inner[0], dict) else document
        if isinstance(document, list):
            return _numbered(document, "record")
    return iter(documents)


def json_documents(text: str) -> Iterator[tuple[str, Any]]:
    """Each JSON value of the text, with its place."""
    line, counted, end = 1, 0, 0
    while (gap := _GAP.match(text, end)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise FormatError(
                f"line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). "
                "Repair it there, or copy the file again if it is cut off."
            ) from error
        except files.RepeatedKeyError as error:
            raise FormatError(f"line {line} or later: {error}") from error
        except (RecursionError, ValueError) as error:
            raise FormatError(
                f"line {line}: the JSON is nested too deeply, or has a huge number. Repair it."
            ) from error
        yield f"line {line}", value


def _numbered(records: list[Any], label: str) -> Iterator[tuple[str, Any]]:
    return ((f"{label} {number}", record) for number, record in enumerate(records, start=1))


def _object(record: Any, place: str) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise FormatError(f'{place}: not an object. Write it as {{"image": "dog.jpg", "caption": "A dog."}}.')
    return record


def _record_rows(records: Iterable[tuple[str, Any]], columns: Columns) -> Iterator[Row]:
    """A record may lack its caption or its split, as long as some record has one."""
    first, has_captions, has_split = None, False, columns.split is None
    for place, record in records:
        header = tuple(_object(record, place))
        layout = _layout(header, columns)
        if layout.image is None:
            raise lacking("image", header, place)
        first = first or (header, place)
        has_captions, has_split = has_captions or bool(layout.captions), has_split or layout.split is not None
        yield from layout.rows(list(record.values()), place)
    if first and not (has_captions and has_split):
        raise lacking("split" if has_captions else "caption", *first)


def _coco_rows(images: list[Any], annotations: list[Any], columns: Columns) -> Iterator[Row]:
    """Joins each annotation to its image, which makes records like any others."""
    by_id: dict[str, dict[str, Any]] = {}
    for place, image in _numbered(images, "images entry"):
        image_id = _id(image, "id", place)
        if by_id.setdefault(image_id, image) != image:
            raise FormatError(f"{place}: another image has the id {image_id} too. Give each image its own id.")

    def records() -> Iterator[tuple[str, Any]]:
        uncaptioned = dict(by_id)
        for place, annotation in _numbered(annotations, "annotations entry"):
            image_id = _id(annotation, "image_id", place)
            if image_id not in by_id:
                raise FormatError(f"{place}: no image has the id {image_id}. Add the image, or delete this entry.")
            uncaptioned.pop(image_id, None)
            header, values = tuple(annotation), list(annotation.values())
            positions = _layout(header, columns).captions
            if not positions:
                raise lacking("caption", header, place)
            captions = {header[at]: {"raw": values[at], "id": annotation.get("id")} for at in positions}
            yield place, annotation | by_id[image_id] | captions
        yield from ((f"the image with id {image_id}", image) for image_id, image in uncaptioned.items())

    return _record_rows(records(), columns)


def _id(record: Any, key: str, place: str) -> str:
    value = next((value for name, value in _object(record, place).items() if plain(name) == plain(key)), None)
    if not (text := scalar(value, place)):
        raise FormatError(f'{place}: "{key}" is missing. Add it, or delete this entry.')
    return id_key(text)
