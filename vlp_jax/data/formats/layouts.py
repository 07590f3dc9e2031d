"""Named layouts: the ways in which public data sets arrange a record, each turned into plain records.

A new layout is a function and a row in `_LAYOUTS`. The function gets the record with its keys as `plain` gives them,
and yields records with the usual names. Those may be nested, and may have a place of their own.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from vlp_jax.data.formats.entries import id_key
from vlp_jax.data.formats.fields import FormatError, Record, listed, plain, scalar, spelt_value

ONE_ASPECT = "one row of several"  # marks a record that gives one of a post's aspects
Values = dict[str, Any]
Expanded = Iterator[Values | Record]


class RecordLayout(NamedTuple):
    name: str
    keys: str  # A record that has all of these has this layout.
    expand: Callable[[Values], Expanded]
    holds: type = object  # and under the last of them a value of this type


def _msr_vtt(document: Values) -> Expanded:
    """A video's start and end time tell where it was cut from a longer one, so they are dropped."""
    for record in _joined(document, "videos", "video_id", "sentences", "video_id"):
        values = {key: value for key, value in record.values.items() if not plain(key).startswith(("start", "end"))}
        yield record._replace(values=values)


def _joined(document: Values, owners: str, key: str, texts: str, reference: str) -> Iterator[Record]:
    """Joins each text to the image or video that it refers to. One without texts is yielded alone."""
    by_id: dict[str, Values] = {}
    for number, owner in enumerate(listed(document[owners]), 1):
        if not (own := _id(owner, key)) or by_id.setdefault(own, owner) != owner:
            yield Record(f"{owners} entry {number}", {}, FormatError(f'its "{key}" is missing or not its own. Fix it.'))
    unused = dict(by_id)
    for number, text in enumerate(listed(document[texts]), 1):
        place, own = f"{texts} entry {number}", _id(text, reference)
        if own in by_id:
            unused.pop(own, None)
            shared = {name: document[name] for name in ("split",) if name in document}
            yield Record(place, shared | by_id[own] | text | {"id": own, "caption id": text.get("id")})
        else:
            fault = FormatError(f"no {owners[:-1]} has the id {own or None}. Add it, or delete this entry.")
            yield Record(place, {}, fault)
    yield from (Record(f"the {owners[:-1]} with id {own}", owner) for own, owner in unused.items())


def _id(record: Any, key: str) -> str:
    values = [value for name, value in record.items() if plain(name) == plain(key)] if isinstance(record, dict) else []
    return id_key(values[0]) if values and values[0] is not None else ""


def _llava(record: Values) -> Expanded:
    """The answer is the caption. Several answers make a dialogue, whose turns do not each describe the picture."""
    turns = _spelt(record.pop("conversations"))
    answers = [turn["value"] for turn in turns if turn["from"] in ("gpt", "assistant")]
    if len(answers) > 1:
        raise FormatError(f"the conversation has {len(answers)} answers. Keep only the one that is a caption.")
    yield record | {"caption": answers}


def _chinese_clip(record: Values) -> Expanded:
    images = _spelt(record.pop("imageids"))
    yield from (record | {"image id": image} for image in listed(images) or [None])


def _twitter_2015(record: Values) -> Expanded:
    """A row for each aspect, which stands at $T$ in the text."""
    texts = [scalar(value) for key, value in record.items() if "string" in key]
    text, aspect = sorted(texts, key=lambda one: "$T$" not in one)
    before, mark, after = text.partition("$T$")
    if not mark or not (polarity := {0.0: "NEG", 1.0: "NEU", 2.0: "POS"}.get(float(record.pop("1label")))):
        raise FormatError("the text must have $T$ for its aspect, and the label must be 0, 1 or 2. Correct the row.")
    start, term = len(before.split()), aspect.split()
    span = {"from": start, "to": start + len(term), "polarity": polarity}
    words = [*before.split(), *term, *after.replace("$T$", aspect).split()]
    yield record | {"words": words, "image": record["2imageid"], "aspects": [span], ONE_ASPECT: True}


def _qvhighlights(record: Values) -> Expanded:
    yield from (record | {"start_s": start, "end_s": end} for start, end in _spelt(record.pop("relevantwindows")))


def _spelt(value: Any) -> Any:
    return spelt_value(value) if isinstance(value, str) and value.startswith("[") else value


_LAYOUTS = (
    RecordLayout(
        "COCO", "images annotations", lambda coco: _joined(coco, "images", "id", "annotations", "image_id"), list
    ),
    RecordLayout("MSR-VTT", "videos sentences", _msr_vtt, list),
    RecordLayout("LLaVA", "conversations", _llava),
    RecordLayout("Chinese-CLIP", "imageids", _chinese_clip),
    RecordLayout("Twitter-2015", "index 1label 2imageid", _twitter_2015),
    RecordLayout("QVHighlights", "relevantwindows", _qvhighlights),
)


def layout_of(record: Values) -> RecordLayout | None:
    for layout, key in _candidates(tuple(record)):
        if isinstance(record[key], layout.holds):
            return layout
    return None


@functools.lru_cache(256)
def _candidates(header: tuple[str, ...]) -> list[tuple[RecordLayout, str]]:
    names = {plain(name): name for name in header}
    return [(one, names[one.keys.split()[-1]]) for one in _LAYOUTS if names.keys() >= {*one.keys.split()}]
