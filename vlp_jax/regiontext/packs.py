"""The arrays of a pack, from examples whose random choices are already made.

A pack has up to four streams: `text` and `regions` for two towers, `joint` for a cross-encoder, and `generated`.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vlp_jax.data import layout, masking
from vlp_jax.data.captions.pairs import Pairs
from vlp_jax.data.layout import Pack
from vlp_jax.data.planning import PackShape, Rows
from vlp_jax.data.regions import Regions
from vlp_jax.data.tokenizers.wordpiece import WordPiece


@dataclasses.dataclass(frozen=True)
class Example:
    image: int
    ids: np.ndarray | None = None  # with [CLS] and [SEP], as the model sees them
    regions: Regions | None = None  # as stored: hiding happens on the device, where the features are the targets too
    scored: np.ndarray | None = None  # positions in `ids` if there are labels, and otherwise in `regions`
    labels: np.ndarray | None = None  # the true ids at `scored`
    described: int | None = None  # the image that the caption is of, if that is not `image`
    generated: np.ndarray | None = None  # the ids of a captioning model's captions for `image`
    positions: np.ndarray | None = None  # of `ids`, if they are not 0, 1, 2, ...
    parts: np.ndarray | None = None  # what each of `ids` is, for a model that reads several kinds of text

    @property
    def tokens(self) -> int:
        return 0 if self.ids is None else len(self.ids)

    @property
    def region_count(self) -> int:
        return 0 if self.regions is None else len(self.regions)


def lay_out(
    examples: Sequence[Example], starts: Mapping[str, np.ndarray], shape: PackShape, class_probs: bool = False
) -> Pack:
    """If `starts` has a row for each group, `examples` lists the groups' members in that order."""

    def column(name: str) -> list[Any]:
        return [getattr(example, name) for example in examples]

    capacity = shape.examples * next(iter(starts.values()))[0].size
    pack: Pack = {
        "real": np.arange(capacity) < len(examples),
        "image": layout.pad(column("image"), capacity, np.int32),
        "described": layout.pad(
            [e.image if e.described is None else e.described for e in examples], capacity, np.int32
        ),
    }
    for key, name in (("has_tokens", "tokens"), ("has_regions", "region_count")):
        if name in shape.longest:
            pack[key] = np.arange(shape.longest[name]) < layout.pad(column(name), capacity, np.int32)[:, None]

    for name, rows in shape.streams.items():
        first = starts[name].ravel()
        # In its tower, an image's first slot is left for the image token.
        regions_at = first + (1 if name == "regions" else np.array(column("tokens")))
        stream = pack[name] = {"first": layout.pad(first, capacity, np.int32)}
        ends = regions_at
        if name != "regions" and examples[0].ids is not None:
            ids = column("generated" if name == "generated" else "ids")
            stream |= _text(ids, first, rows)
            for key in ("positions", "parts"):
                if getattr(examples[0], key) is not None:
                    stream[key] = layout.lay(column(key), first, rows, np.int32)
            ends = first + [len(one) for one in ids]
        if name in ("regions", "joint") and examples[0].regions is not None:
            stream |= _regions(column("regions"), regions_at, rows)
            ends = regions_at + column("region_count")
        stream["segments"] = layout.segments(ends - first, first, rows)
        if examples[0].scored is not None:
            _mark_scored(stream, examples, first if examples[0].labels is not None else regions_at, shape)
    return pack | _targets(examples, shape.lists["scored"], class_probs) if "scored" in shape.lists else pack


def _text(ids: Sequence[np.ndarray], starts: np.ndarray, rows: Rows) -> Pack:
    lengths = np.array([len(one) for one in ids])
    return {
        "ids": layout.lay(ids, starts, rows, np.int32),
        "positions": layout.spread(layout.counting(lengths), layout.slots(starts, lengths), rows),
    }


def _regions(regions: Sequence[Regions], starts: np.ndarray, rows: Rows) -> Pack:
    slot_T = layout.slots(starts, np.array([len(one) for one in regions]))
    return {
        "features": layout.lay([one.features_RD for one in regions], starts, rows),
        "geometry": layout.lay([one.geometry_R7 for one in regions], starts, rows),
        "is_region": layout.spread(np.ones(len(slot_T), bool), slot_T, rows),
    }


def _mark_scored(stream: Pack, examples: Sequence[Any], starts: np.ndarray, shape: PackShape) -> None:
    """Lists the scored slots, and hides the scored regions, in a stream that holds the masked kind of token."""
    words = examples[0].labels is not None
    if ("ids" if words else "features") in stream:
        slots = np.concatenate([start + example.scored for start, example in zip(starts, examples, strict=True)])
        stream["scored"] = layout.pad(slots, shape.lists["scored"], np.int32)
        if not words:
            stream["hidden"] = np.isin(np.arange(len(stream["features"])), slots)


def _targets(examples: Sequence[Any], capacity: int, class_probs: bool) -> Pack:
    example_M = np.repeat(np.arange(len(examples)), [len(example.scored) for example in examples])
    scored = {"example": layout.pad(example_M, capacity, np.int32), "real": np.arange(capacity) < len(example_M)}
    targets: Pack = {"scored": scored}
    if examples[0].labels is not None:
        targets["labels"] = layout.pad(np.concatenate([example.labels for example in examples]), capacity, np.int32)
    elif class_probs:
        probs = np.concatenate([example.regions.class_probs_RC[example.scored] for example in examples])
        targets["class_probs"] = layout.pad(probs, capacity, probs.dtype)
    return targets


BOTH = ("text", "regions")


@dataclasses.dataclass(frozen=True)
class Selection:
    """A split, as a model can read it."""

    pairs: Pairs
    tokenizer: WordPiece
    longest_caption: int  # in pieces
    cut_captions: bool  # A longer caption is cut to that length, or else left out.
    split: str = ""
    prefix: str = ""  # of the names of its predictions, in a data set other than the main one

    def pieces(self, caption: int) -> np.ndarray:
        return self.pairs.pieces(caption)[: self.longest_caption]


@dataclasses.dataclass(frozen=True)
class View:
    """What an objective needs of the data."""

    towers: tuple[str, ...] = ()  # the streams that are encoded apart
    joint: tuple[str, ...] = ()  # what a cross-encoder reads together
    masked: str | None = None  # "text" or "regions"
    per_image: bool = False  # an example is an image, not a caption
    class_probs: bool = False
    padded: bool = False  # the loss also gathers examples into padded rows

    @property
    def streams(self) -> tuple[str, ...]:
        return (*self.towers, "joint") if self.joint else self.towers

    def reads(self, part: str) -> bool:
        return part in self.towers or part in self.joint

    def tokens(self, data: Selection, item: np.ndarray, image: np.ndarray) -> np.ndarray:
        """How many ids `completed` gives each example."""
        if not self.reads("text"):
            return np.zeros_like(item)
        return 2 + np.minimum(data.pairs.caption_lengths[item], data.longest_caption)

    def completed(self, data: Selection, example: Example, item: int, count: int, rng: np.random.Generator) -> Example:
        """From one that has its image and regions. `count` words or regions are to be masked."""
        ids = scored = labels = described = None
        if self.reads("text"):
            described, seen = int(data.pairs.caption_images[item]), data.pieces(item)
            if self.masked == "text":
                corrupted, positions = masking.mask_words(seen, count, data.tokenizer, rng)
                seen, scored, labels = corrupted, positions + 1, seen[positions]
            ids = np.concatenate([[data.tokenizer.ids["[CLS]"]], seen, [data.tokenizer.ids["[SEP]"]]])
        if self.masked == "regions":
            scored = masking.mask_regions(example.region_count, count, rng)
        return Example(example.image, ids, example.regions, scored, labels, described)


def masked_view(objective: str) -> View:
    """Of a cross-encoder. A variant such as mlm_blind or mrfr_only_i reads the masked kind of token alone."""
    task, _, variant = objective.partition("_")
    masked = "text" if task == "mlm" else "regions"
    return View((), (masked,) if variant else BOTH, masked, variant == "only_i", task in ("mrc", "mrckl"))
