"""Parses JSON and JSON Lines, and unfolds nested values into flat records."""

import json
import re
from collections.abc import Iterator
from typing import Any

from vlp_jax import files
from vlp_jax.data.formats.entries import SPLITS, split_name
from vlp_jax.data.formats.fields import ROLES, Columns, FormatError, Record, find_keys, named, plain, spelt_value
from vlp_jax.data.formats.folder import IMAGE_FILE, VIDEO_FILE
from vlp_jax.data.formats.layouts import layout_of

_GAP = re.compile(r"(?:[\s,]|(?://|#).*)*+")  # between values, and comment lines too
JSON_START = re.compile(_GAP.pattern + r'(\{|\[\s*[\[\]{"])')
_LINES = re.compile(r"\s*\{.*\n\s*\{")  # No indented object starts so.
_DECODER = json.JSONDecoder(object_pairs_hook=files.unrepeated, strict=False)  # A string may hold a line break.
_LISTS = "segments chunks clips images annotations sentences? captions? data database videos"  # of inner records
_TIMES = ("start", "end", "duration", "span")


def json_values(text: str) -> Iterator[Record]:
    """Yields each JSON value of the text. In JSON Lines, a line that is not valid spoils only itself."""
    for first_line, part in enumerate(text.split("\n") if _LINES.match(text) else [text], 1):
        line, counted, end = first_line, 0, 0
        while (gap := _GAP.match(part, end)) and (start := gap.end()) < len(part):
            line, counted, end, fault = line + part.count("\n", counted, start), start, len(part), ""
            try:
                value, end = _DECODER.raw_decode(part, start)
            except json.JSONDecodeError as error:
                value = spelt_value(part[start : start + 2**20].strip())  # ChID has lines of Python literals.
                if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
                    line = first_line + error.lineno - 1
                    fault = f"not valid JSON at column {error.colno} ({error.msg}). Repair it, or copy the file again."
            except files.RepeatedKeyError as error:
                fault = str(error)
            except (RecursionError, ValueError):
                fault = "the JSON is nested too deeply, or has a huge number. Repair it."
            yield Record(f"line {line}", {}, FormatError(fault)) if fault else Record(f"line {line}", value)


class Unfolder:
    """Makes flat records of nested values. A record inside another takes that one's fields, such as its split."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self.layouts: set[str] = set()  # the names of those that it has met

    def records(self, place: str, value: Any, outer: dict[str, Any], whole: bool = False) -> Iterator[Record]:
        """`outer` has the fields that `value` inherits. A `whole` value is all of a file, and may be a map."""
        if isinstance(value, list):
            for number, item in enumerate(value, 1):
                yield from self.records(_within(place, f"record {number}"), item, outer)
        elif not isinstance(value, dict):
            yield Record(place, outer | {"text": value})
        elif layout := layout_of(value):
            self.layouts.add(layout.name)
            try:
                parts = list(layout.expand({plain(key): field for key, field in value.items()}))
            except FormatError as error:
                parts = [Record("", {}, error)]
            except (TypeError, ValueError, LookupError, OverflowError):
                parts = [Record("", {}, FormatError(f"it has the keys of {layout.name}, but not its values. Fix it."))]
            for part in parts:
                if isinstance(part, Record):
                    yield Record(_within(place, part.place), outer | dict(part.values), part.fault)
                else:
                    yield from self.records(place, part, outer, whole)
        else:
            yield from self._of_object(place, value, outer, whole)

    def _of_object(self, place: str, value: dict[str, Any], outer: dict[str, Any], whole: bool) -> Iterator[Record]:
        nested = {key: field for key, field in value.items() if _holds_objects(field)}
        lists = [key for key, field in nested.items() if isinstance(field, list) and self._has_text(field)]
        splits = [key for key in value if whole and isinstance(value[key], list | dict) and split_name(key) in SPLITS]
        if splits:
            for key in dict.fromkeys(splits + lists):
                yield from self.records(key, value[key], outer | {"split": key}, whole=True)
        elif whole and self._is_map(value, nested, lists):
            for key, field in value.items():
                fields = field if key in nested else {"text": field}
                yield from self.records(_within(place, f"key {key}"), fields, outer | {"map key": key})
        elif nested and (inner := self._inner(value, nested, lists)):
            is_list = isinstance(value[inner], list)
            is_wrapper = whole and not named([inner], "segments chunks clips sentences? captions?")
            if is_wrapper and (others := [key for key in lists if key != inner]):
                raise FormatError(f"{others[0]}: texts are here and under {inner}. Call the lists train, val and test.")
            for number, item in enumerate(value[inner] if is_list else [value[inner]], 1):
                inherited, item = self._inherit(outer | value, inner, item, is_wrapper)
                at = _within(place, f"{inner} entry {number}" if is_list else inner)
                yield from self.records(at, item, inherited, whole and not is_list)
        else:
            yield Record(place or "line 1", outer | value)

    def _keys(self, value: Any, kind: str) -> dict[str, list[str]]:
        return find_keys(tuple(value), kind, self._columns) if isinstance(value, dict) else {}

    def _has_text(self, value: Any) -> bool:
        first = value[0] if isinstance(value, list) else value
        return any(self._keys(first, kind).keys() & {"text", "words", "idiom"} for kind in ROLES)

    def _is_map(self, value: dict[str, Any], nested: dict[str, Any], lists: list[str]) -> bool:
        """Whether the keys are the names of pictures, videos or idioms, and not those of fields."""
        if all(IMAGE_FILE.search(key) or VIDEO_FILE.search(key) for key in value):
            return True
        if not nested:
            return not self._has_text(value)
        return not named(nested, _LISTS) and len(lists) != 1 and all(isinstance(v, list | dict) for v in value.values())

    def _inner(self, value: dict[str, Any], nested: dict[str, Any], lists: list[str]) -> str | None:
        """Returns the key of the records inside a record. A post's spans and a cue's words are not such."""
        own_texts = named(value.keys() - nested.keys(), ROLES["posts"]["text"] + " words")
        usual = named([key for key in nested if not (own_texts and plain(key) == "annotations")], _LISTS)
        if usual and (self._has_text(nested[usual[0]]) or not self._has_text(value)):
            return usual[0]
        return lists[0] if len(lists) == 1 and not self._has_text(value) else None

    def _inherit(self, parent: dict[str, Any], inner: str, item: Any, is_wrapper: bool) -> tuple[dict[str, Any], Any]:
        """Returns the fields that `item` takes from its parent, and `item` without an id that would hide its file's."""
        keys = self._keys(parent, "clips")
        if is_wrapper:  # Its name and description are the data set's.
            kept = [*keys.get("split", ()), *named(keys.get("image", ()), "(video|image|file).*")]
            return {key: parent[key] for key in kept if key != inner}, item
        dropped = {inner, *keys.get("text", ())}
        if self._keys(item, "clips").keys() & {"start", "span"}:
            dropped.update(key for role in _TIMES for key in keys.get(role, ()))
        if "image" in keys and isinstance(item, dict):
            item = {"caption id" if key == "id" else key: field for key, field in item.items() if key != "name"}
        return {key: field for key, field in parent.items() if key not in dropped}, item


def _holds_objects(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and bool(value) and isinstance(value[0], dict))


def _within(outer: str, inner: str) -> str:
    return ", ".join(filter(None, (outer, inner)))
