"""From a split of captions and regions to the arrays of a pack. Data workers import this, so it uses no JAX.

A `Selection` is a split as one model reads it. A `View` says what one objective reads of it, and builds each
`Example`. `lay_out` then writes examples end to end into *streams*, each the input of one encoder: `text` and
`regions` for two towers, `joint` for a cross-encoder, and `generated` for a captioning model's captions.

A pack has room for N examples, T slots in a stream, and M scored slots. It holds, as far as its view needs them:

    real [N]                      whether an example is there, or padding
    image, described [N]          the image that is shown, and the one that the caption is of
    has_tokens, has_regions       [N, longest]: which places an example would fill in a padded row
    scored: real, example [M]     whether a scored slot is there, and whose it is
    labels, class_probs [M]       the targets: true word pieces, or the detector's class distributions
    STREAM: first [N]             each example's first slot
            segments              [rows, T / rows]: each slot's example, counted from 1; 0 is padding
            ids, positions, parts [T]             the text
            features, geometry, is_region [T]     the regions, which follow their example's text
            scored [M], hidden [T]                the slots that a head reads, and the regions to hide
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vlp_jax.data import packing, texts
from vlp_jax.data.captions.pairs import Pairs
from vlp_jax.data.packing import Pack, PackShape, Rows
from vlp_jax.data.regions import Regions
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.metrics.relevance import Relevance

BOTH = ("text", "regions")


@dataclasses.dataclass(frozen=True)
class Selection:
    """One split of one data set, with the tokeniser and the caption length that a model reads it with."""

    pairs: Pairs
    tokenizer: TextTokenizer
    longest_caption: int  # in pieces
    cut_captions: bool  # A longer caption is cut to that length, or else left out.
    split: str = ""
    prefix: str = ""  # of the names of its predictions, in a data set other than the main one

    @property
    def relevance(self) -> Relevance:
        """Which captions are right for which images. A caption that reads like one of an image's own is right."""
        return self.pairs.relevance(self.tokenizer, self.longest_caption)

    def pieces(self, caption: int) -> np.ndarray:
        return self.pairs.pieces(caption)[: self.longest_caption]

    def piece_counts(self, caption: np.ndarray) -> np.ndarray:
        return np.minimum(self.pairs.caption_lengths[caption], self.longest_caption)


@dataclasses.dataclass(frozen=True)
class Example:
    """One caption with one image, or either alone, after all random choices are made."""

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


@dataclasses.dataclass(frozen=True)
class View:
    """What an objective reads of an example: the text, the regions or both, in which streams, and what is masked.

    Packs are planned from `tokens` alone, so it must agree with `complete`. An `item` is the number of a caption,
    or with `per_image` that of an image.
    """

    towers: tuple[str, ...] = ()  # the streams that are encoded apart
    joint: tuple[str, ...] = ()  # what a cross-encoder reads together
    masked: str | None = None  # "text" or "regions"
    per_image: bool = False  # an example is an image, not a caption
    class_probs: bool = False  # the targets are the detector's classes
    padded: bool = False  # the loss also gathers examples into padded rows

    @property
    def streams(self) -> tuple[str, ...]:
        return (*self.towers, "joint") if self.joint else self.towers

    def reads(self, part: str) -> bool:
        return part in self.towers or part in self.joint

    def tokens(self, data: Selection, item: np.ndarray, image: np.ndarray) -> np.ndarray:
        """Return how many ids `complete` gives each example."""
        if not self.reads("text"):
            return np.zeros_like(item)
        return 2 + data.piece_counts(item)

    def complete(self, data: Selection, example: Example, item: int, count: int, rng: np.random.Generator) -> Example:
        """Add the text to an example that has its image and regions, and mask `count` words or regions."""
        ids = scored = labels = described = None
        if self.reads("text"):
            described = int(data.pairs.caption_images[item])
            seen = data.pieces(item)
            if self.masked == "text":
                corrupted, positions = texts.mask_words(seen, count, data.tokenizer, rng)
                scored = positions + 1  # after [CLS]
                labels = seen[positions]
                seen = corrupted
            ids = np.concatenate([[data.tokenizer.cls_id], seen, [data.tokenizer.sep_id]])
        if self.masked == "regions":
            scored = mask_regions(example.region_count, count, rng)
        return Example(example.image, ids, example.regions, scored, labels, described)


def masked_view(objective: str) -> View:
    """Return a cross-encoder's view. A variant such as mlm_blind or mrfr_only_i reads only the masked kind of token."""
    task, _, variant = objective.partition("_")
    masked = "text" if task == "mlm" else "regions"
    joint = (masked,) if variant else BOTH
    return View(joint=joint, masked=masked, per_image=variant == "only_i", class_probs=task in ("mrc", "mrckl"))


def lay_out(
    examples: Sequence[Example], starts: Mapping[str, np.ndarray], shape: PackShape, class_probs: bool = False
) -> Pack:
    """Return the pack whose examples begin at the slots `starts` of each stream.

    If `starts` has a row for each group of pairs, `examples` lists the groups' members in that order.
    """
    group = next(iter(starts.values()))[0].size
    capacity = shape.examples * group
    described = [example.image if example.described is None else example.described for example in examples]
    pack: Pack = {
        "real": np.arange(capacity) < len(examples),
        "image": packing.pad(_column(examples, "image"), capacity, np.int32),
        "described": packing.pad(described, capacity, np.int32),
    }
    for key, name in (("has_tokens", "tokens"), ("has_regions", "region_count")):
        if name in shape.longest:
            length_N = packing.pad(_column(examples, name), capacity, np.int32)
            pack[key] = np.arange(shape.longest[name]) < length_N[:, None]
    for name in shape.streams:
        first_N = starts[name].ravel()
        pack[name] = {"first": packing.pad(first_N, capacity, np.int32)} | _stream(name, examples, first_N, shape)
    if "scored" in shape.lists:
        pack |= _targets(examples, shape.lists["scored"], class_probs)
    return pack


def _stream(name: str, examples: Sequence[Example], first_N: np.ndarray, shape: PackShape) -> Pack:
    rows = shape.streams[name]
    # In its tower, an image's first slot is left for the image token.
    first_region_N = first_N + (1 if name == "regions" else np.array(_column(examples, "tokens")))
    stream: Pack = {}
    end_N = first_region_N
    if name != "regions" and examples[0].ids is not None:
        ids = _column(examples, "generated" if name == "generated" else "ids")
        length_N = np.array(list(map(len, ids)))
        stream["ids"] = packing.place_tokens(ids, first_N, rows, np.int32)
        stream["positions"] = packing.scatter(
            packing.joined_ranges(length_N), packing.sequence_slots(first_N, length_N), rows
        )
        for key in ("positions", "parts"):
            if getattr(examples[0], key) is not None:
                stream[key] = packing.place_tokens(_column(examples, key), first_N, rows, np.int32)
        end_N = first_N + length_N
    if name in ("regions", "joint") and examples[0].regions is not None:
        stream |= _regions(_column(examples, "regions"), first_region_N, rows)
        end_N = first_region_N + _column(examples, "region_count")
    stream["segments"] = packing.segments(end_N - first_N, first_N, rows)

    masks_words = examples[0].labels is not None
    if examples[0].scored is not None and ("ids" if masks_words else "features") in stream:
        offsets = zip(first_N if masks_words else first_region_N, _column(examples, "scored"), strict=True)
        slot_M = np.concatenate([first + scored for first, scored in offsets])
        stream["scored"] = packing.pad(slot_M, shape.lists["scored"], np.int32)
        if not masks_words:
            stream["hidden"] = np.isin(np.arange(len(stream["features"])), slot_M)
    return stream


def _regions(images: Sequence[Regions], first_N: np.ndarray, rows: Rows) -> Pack:
    slot_T = packing.sequence_slots(first_N, np.array([len(regions) for regions in images]))
    return {
        "features": packing.place_tokens([regions.features_RD for regions in images], first_N, rows),
        "geometry": packing.place_tokens([regions.geometry_R7 for regions in images], first_N, rows),
        "is_region": packing.scatter(np.ones(len(slot_T), bool), slot_T, rows),
    }


def _targets(examples: Sequence[Any], capacity: int, class_probs: bool) -> Pack:
    example_M = np.repeat(np.arange(len(examples)), [len(example.scored) for example in examples])
    scored = {"example": packing.pad(example_M, capacity, np.int32), "real": np.arange(capacity) < len(example_M)}
    targets: Pack = {"scored": scored}
    if examples[0].labels is not None:
        targets["labels"] = packing.pad(np.concatenate([example.labels for example in examples]), capacity, np.int32)
    elif class_probs:
        probs = np.concatenate([example.regions.class_probs_RC[example.scored] for example in examples])
        targets["class_probs"] = packing.pad(probs, capacity, probs.dtype)
    return targets


def _column(examples: Sequence[Example], field: str) -> list[Any]:
    return [getattr(example, field) for example in examples]


def mask_regions(regions: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` random regions to hide and predict, and at least one."""
    return np.sort(rng.permutation(regions)[: max(1, count)])
