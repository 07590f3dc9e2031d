"""Turns parsed values into flat records, however their fields are arranged.

`Flattener` has the general rules for nested JSON. Some public data sets need more, and each of those has a named
layout. A new layout is a function, and a row in `LAYOUTS` at the end of this file. The function gets a record whose
names have gone through `name_key`. It yields dicts with the usual names, which may be nested, or flat records with a
place of their own.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from vlp_jax.data.formats.entries import SPLITS, id_key, split_name
from vlp_jax.data.formats.fields import (
    ROLES,
    Columns,
    FormatError,
    Record,
    as_list,
    as_text,
    find_roles,
    matching_names,
    name_key,
    parse_literal,
)
from vlp_jax.data.formats.paths import IMAGE_FILE, VIDEO_FILE

ONE_ASPECT = "one row of several"  # A field of this name marks a record that gives only one of a post's aspects.

# The names under which a record has records inside it. Some are for the parts of one picture's or video's text.
_CHILD_NAMES = "segments chunks clips images annotations sentences? captions? data database videos"
_PART_NAMES = "segments chunks clips sentences? captions?"
_TIME_ROLES = ("start", "end", "duration", "span")
_TWITTER_POLARITIES = {0.0: "NEG", 1.0: "NEU", 2.0: "POS"}

Values = dict[str, Any]


class RecordLayout(NamedTuple):
    """The way in which a public data set arranges a record."""

    name: str
    keys: tuple[str, ...]  # A record has this layout if it has all of these,
    expand: Callable[[Values], Iterator[Values | Record]]
    last_type: type = object  # and under the last of them a value of this type.


class Flattener:
    """A maker of flat records from nested values. A record inside another inherits its fields, such as its split."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self.layouts_seen: set[str] = set()

    def flatten(self, place: str, value: Any, inherited: Values, *, is_document: bool = False) -> Iterator[Record]:
        """Yield the records in a value, each with the `inherited` fields.

        A document is all the data of a file or of a split. Only its keys may be splits, or the names of pictures.
        """
        if isinstance(value, list):
            for number, item in enumerate(value, 1):
                yield from self.flatten(_join_places(place, f"record {number}"), item, inherited)
        elif not isinstance(value, dict):
            yield Record(place, inherited | {"text": value})
        elif layout := find_layout(value):
            self.layouts_seen.add(layout.name)
            for part in _expand(layout, value):
                if isinstance(part, Record):
                    yield Record(_join_places(place, part.place), inherited | dict(part.values), part.fault)
                else:
                    yield from self.flatten(place, part, inherited, is_document=is_document)
        else:
            yield from self._flatten_object(place, value, inherited, is_document=is_document)

    def _flatten_object(self, place: str, value: Values, inherited: Values, *, is_document: bool) -> Iterator[Record]:
        """Yield the records of an object that has no named layout."""
        nested = {key: field for key, field in value.items() if _holds_objects(field)}
        text_lists = [key for key, field in nested.items() if isinstance(field, list) and self._has_text(field)]

        if is_document and (splits := _split_keys(value)):  # {"train": [...], "test": [...]}
            for key in dict.fromkeys(splits + text_lists):
                yield from self.flatten(key, value[key], inherited | {"split": key}, is_document=True)
        elif is_document and self._is_map(value, nested, text_lists):  # {"dog.jpg": ..., "cat.jpg": ...}
            for key, field in value.items():
                fields = field if key in nested else {"text": field}
                yield from self.flatten(_join_places(place, f"key {key}"), fields, inherited | {"map key": key})
        elif nested and (inner := self._child_key(value, nested, text_lists)):  # {"video": ..., "segments": [...]}
            is_wrapper = is_document and not matching_names([inner], _PART_NAMES)  # {"version": 1, "data": [...]}
            others = [key for key in text_lists if key != inner]
            if is_wrapper and others:
                raise FormatError(f"{others[0]}: texts are here and under {inner}. Call the lists train, val and test.")
            parent = inherited | value
            yield from self._flatten_children(place, parent, inner, is_document=is_document, is_wrapper=is_wrapper)
        else:
            yield Record(place or "line 1", inherited | value)

    def _flatten_children(
        self, place: str, parent: Values, key: str, *, is_document: bool, is_wrapper: bool
    ) -> Iterator[Record]:
        """Yield the records under one key of `parent`, which holds a list of them or a single object."""
        is_list = isinstance(parent[key], list)
        children = parent[key] if is_list else [parent[key]]
        for number, child in enumerate(children, 1):
            if is_wrapper:
                inherited = self._wrapper_fields(parent, key)
            else:
                child, inherited = self._inherit(parent, key, child)
            child_place = _join_places(place, f"{key} entry {number}" if is_list else key)
            yield from self.flatten(child_place, child, inherited, is_document=is_document and not is_list)

    def _wrapper_fields(self, wrapper: Values, key: str) -> Values:
        """Return the split and the file that a wrapper gives its records. Its name and text are the data set's."""
        roles = self._roles(wrapper, "clips")
        names = [*roles.get("split", ()), *matching_names(roles.get("image", ()), "(video|image|file).*")]
        return {name: wrapper[name] for name in names if name != key}

    def _inherit(self, parent: Values, key: str, child: Any) -> tuple[Any, Values]:
        """Return the child, and its parent's fields but for the texts and, if the child has its own, the times."""
        roles = self._roles(parent, "clips")
        withheld = {key, *roles.get("text", ())}
        if self._roles(child, "clips").keys() & {"start", "span"}:
            withheld.update(name for role in _TIME_ROLES for name in roles.get(role, ()))
        if "image" in roles and isinstance(child, dict):  # The child's id or name would hide that of the file.
            child = {"caption id" if name == "id" else name: field for name, field in child.items() if name != "name"}
        return child, {name: field for name, field in parent.items() if name not in withheld}

    def _is_map(self, value: Values, nested: Values, text_lists: list[str]) -> bool:
        """Return whether an object's keys are the names of pictures, videos or idioms, and not those of fields."""
        if all(IMAGE_FILE.search(key) or VIDEO_FILE.search(key) for key in value):
            return True
        if not nested:
            return not self._has_text(value)
        if matching_names(nested, _CHILD_NAMES) or len(text_lists) == 1:
            return False
        return all(isinstance(field, list | dict) for field in value.values())

    def _child_key(self, value: Values, nested: Values, text_lists: list[str]) -> str | None:
        """Return the key of the records inside a record, if it has any. A post's spans and a cue's words are none."""
        is_post = matching_names(value.keys() - nested.keys(), ROLES["posts"]["text"] + " words")
        candidates = [key for key in nested if not (is_post and name_key(key) == "annotations")]
        usual = matching_names(candidates, _CHILD_NAMES)
        if usual and self._has_text(nested[usual[0]]):
            return usual[0]
        if self._has_text(value):
            return None
        if usual:
            return usual[0]
        return text_lists[0] if len(text_lists) == 1 else None

    def _has_text(self, value: Values | list[Any]) -> bool:
        """Return whether an object, or the first of a list, has a field of text for any kind of data."""
        first = value[0] if isinstance(value, list) else value
        return any(self._roles(first, kind).keys() & {"text", "words", "idiom"} for kind in ROLES)

    def _roles(self, value: Any, kind: str) -> dict[str, list[str]]:
        return find_roles(tuple(value), kind, self._columns) if isinstance(value, dict) else {}


def _holds_objects(value: Any) -> bool:
    if isinstance(value, list) and value:
        return isinstance(value[0], dict)
    return isinstance(value, dict)


def _split_keys(document: Values) -> list[str]:
    return [key for key, field in document.items() if isinstance(field, list | dict) and split_name(key) in SPLITS]


def _join_places(outer: str, inner: str) -> str:
    return f"{outer}, {inner}" if outer and inner else outer or inner


def find_layout(record: Values) -> RecordLayout | None:
    """Return the named layout that a record has, if any."""
    for layout, last_name in _layouts_with_keys(tuple(record)):
        if isinstance(record[last_name], layout.last_type):
            return layout
    return None


@functools.lru_cache(256)
def _layouts_with_keys(header: tuple[str, ...]) -> list[tuple[RecordLayout, str]]:
    """Return the layouts whose keys are all in `header`, each with its last key as the header spells it."""
    names = {name_key(name): name for name in header}
    return [(layout, names[layout.keys[-1]]) for layout in LAYOUTS if names.keys() >= set(layout.keys)]


def _expand(layout: RecordLayout, record: Values) -> list[Values | Record]:
    """Return what a layout makes of a record. A record that it cannot read becomes one with a fault."""
    try:
        return list(layout.expand({name_key(name): field for name, field in record.items()}))
    except FormatError as error:
        return [Record("", {}, error)]
    except (TypeError, ValueError, LookupError, OverflowError):
        return [Record("", {}, FormatError(f"it has the keys of {layout.name}, but not its values. Fix it."))]


# The named layouts.


def _coco(document: Values) -> Iterator[Record]:
    """Join COCO's captions to their pictures."""
    return _join_by_id(document, media="images", media_id="id", texts="annotations", reference="image_id")


def _msr_vtt(document: Values) -> Iterator[Record]:
    """Join MSR-VTT's sentences to their videos, whose times are dropped: they refer to a longer video."""
    for record in _join_by_id(document, media="videos", media_id="video_id", texts="sentences", reference="video_id"):
        values = {key: value for key, value in record.values.items() if not name_key(key).startswith(("start", "end"))}
        yield record._replace(values=values)


def _join_by_id(document: Values, *, media: str, media_id: str, texts: str, reference: str) -> Iterator[Record]:
    """Yield each text together with the picture or video that it refers to, and then the ones without a text.

    `media` and `texts` are the keys of the two lists. A text's field `reference` has a picture's `media_id`.
    """
    noun = media.removesuffix("s")
    media_by_id: dict[str, Values] = {}
    for number, entry in enumerate(as_list(document[media]), 1):
        entry_id = _id_in(entry, media_id)
        if not entry_id or media_by_id.setdefault(entry_id, entry) != entry:
            fault = FormatError(f'its "{media_id}" is missing or not its own. Fix it.')
            yield Record(f"{media} entry {number}", {}, fault)

    split = {"split": document["split"]} if "split" in document else {}
    without_text = dict(media_by_id)
    for number, text in enumerate(as_list(document[texts]), 1):
        place = f"{texts} entry {number}"
        entry_id = _id_in(text, reference)
        if entry_id in media_by_id:
            without_text.pop(entry_id, None)
            yield Record(place, split | media_by_id[entry_id] | text | {"id": entry_id, "caption id": text.get("id")})
        else:
            fault = FormatError(f"no {noun} has the id {entry_id or None}. Add it, or delete this entry.")
            yield Record(place, {}, fault)

    for entry_id, entry in without_text.items():
        yield Record(f"the {noun} with id {entry_id}", entry)


def _id_in(entry: Any, field: str) -> str:
    """Return the id in a field of `entry`, or "" if there is none."""
    if isinstance(entry, dict):
        for name, value in entry.items():
            if name_key(name) == name_key(field):
                return "" if value is None else id_key(value)
    return ""


def _llava(record: Values) -> Iterator[Values]:
    """Take a conversation's answer for the caption. Refuse several: not every turn describes the picture."""
    turns = _parsed_list(record.pop("conversations"))
    answers = [turn["value"] for turn in turns if turn["from"] in ("gpt", "assistant")]
    if len(answers) > 1:
        raise FormatError(f"the conversation has {len(answers)} answers. Keep only the one that is a caption.")
    yield record | {"caption": answers}


def _chinese_clip(record: Values) -> Iterator[Values]:
    """Yield a text once for each of its pictures."""
    images = as_list(_parsed_list(record.pop("imageids")))
    for image in images or [None]:
        yield record | {"image id": image}


def _twitter_2015(record: Values) -> Iterator[Values]:
    """Yield a post with one aspect. The record has two strings: the text with $T$ in it, and the words for $T$."""
    strings = [as_text(value) for key, value in record.items() if "string" in key]
    text, aspect = sorted(strings, key=lambda string: "$T$" not in string)
    before, mark, after = text.partition("$T$")
    polarity = _TWITTER_POLARITIES.get(float(record.pop("1label"))) if mark else None
    if polarity is None:
        raise FormatError("the text must have $T$ for its aspect, and the label must be 0, 1 or 2. Correct the row.")
    words = [*before.split(), *aspect.split(), *after.replace("$T$", aspect).split()]
    start = len(before.split())
    span = {"from": start, "to": start + len(aspect.split()), "polarity": polarity}
    yield record | {"words": words, "image": record["2imageid"], "aspects": [span], ONE_ASPECT: True}


def _qvhighlights(record: Values) -> Iterator[Values]:
    """Yield a query once for each stretch of the video that answers it."""
    for start, end in _parsed_list(record.pop("relevantwindows")):
        yield record | {"start_s": start, "end_s": end}


def _gqa(record: Values) -> Iterator[Record]:
    """Yield a question without its program and its boxes. GQA scores open questions apart from binary ones."""
    values = {"imageId": record["imageid"], "question": record["question"], "answer": record.get("answer")}
    if isinstance(types := record.get("types"), dict):
        values["answer_type"] = "open" if types["structural"] == "query" else "binary"
    yield Record("", values | {name: record[name] for name in ("questionid", "id", "split") if name in record})


def _nlvr2(record: Values) -> Iterator[Record]:
    """Yield a sentence with its pictures. Those of the sentence dev-850-0-1 are dev-850-0-img0.png and -img1.png."""
    pair = as_text(record["identifier"]).rpartition("-")[0]
    values = {name: record[name] for name in ("identifier", "sentence", "split") if name in record}
    yield Record(
        "", values | {"image1": f"{pair}-img0.png", "image2": f"{pair}-img1.png", "label": record.get("label")}
    )


def _parsed_list(value: Any) -> Any:
    """Parse a list that a table has as text in a cell. Return any other value as it is."""
    return parse_literal(value) if isinstance(value, str) and value.startswith("[") else value


LAYOUTS = (
    RecordLayout("COCO", ("images", "annotations"), _coco, last_type=list),
    RecordLayout("MSR-VTT", ("videos", "sentences"), _msr_vtt, last_type=list),
    RecordLayout("LLaVA", ("conversations",), _llava),
    RecordLayout("Chinese-CLIP", ("imageids",), _chinese_clip),
    RecordLayout("Twitter-2015", ("index", "1label", "2imageid"), _twitter_2015),
    RecordLayout("QVHighlights", ("relevantwindows",), _qvhighlights),
    RecordLayout("GQA", ("isbalanced", "imageid", "question"), _gqa),
    RecordLayout("NLVR2", ("lefturl", "sentence", "identifier"), _nlvr2),
)
