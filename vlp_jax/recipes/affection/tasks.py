"""From idioms to packs: which uses of a split a run reads, the example that each makes, and their layout."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vlp_jax.data.idioms.idiom import CLASSES, UNLABELLED, Idiom, Uses
from vlp_jax.data.packing import (
    Pack,
    PackShape,
    ample_capacity,
    choose_rows,
    even_sample,
    joined_ranges,
    pad,
    places_in_groups,
    token_stream,
)
from vlp_jax.data.streams import PackPlan
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.recipes.affection.model import LATENT, MASKED, AffectionConfig

UNKNOWN = -1  # in place of a label
_SAMPLE = 20_000  # examples whose lengths decide a pack's shape


class IdiomExample(NamedTuple):
    """One use of an idiom as the model reads it, with its label for each head."""

    ids: dict[str, np.ndarray]  # by view
    starts: dict[str, int]  # of the idiom in each view
    width: int
    targets: dict[str, int]


@dataclasses.dataclass(frozen=True)
class SelectedUses:
    """The uses of idioms that a run reads in one split."""

    idioms: Sequence[Idiom]
    uses: Uses
    items: np.ndarray  # the use that each example is

    @classmethod
    def of(
        cls, idioms: Sequence[Idiom], uses: Uses, masked: bool, unlabelled: bool, most: int | None, drawn: bool
    ) -> "SelectedUses":
        """Select the uses that the model can read: for a `masked` view, only those with a passage.

        An idiom keeps `most` of its uses: the first, or if `drawn` those of a draw that is the same in every run.
        """
        included_I = np.array([unlabelled or idiom.split != UNLABELLED for idiom in idioms], bool)
        has_passage = uses["key"] != b""
        items = np.flatnonzero(included_I[uses["idiom"]] & (has_passage | (not masked)))
        if most:
            items = items[np.random.default_rng(0).permutation(len(items))] if drawn else items
            items = np.sort(items[places_in_groups(uses["idiom"][items]) < most])
        return cls(idioms, uses, items)

    def __len__(self) -> int:
        return len(self.items)

    @property
    def idiom_N(self) -> np.ndarray:
        return self.uses["idiom"][self.items]

    def labels(self, head: str) -> np.ndarray:
        return np.array([idiom.labels.get(head, UNKNOWN) for idiom in self.idioms], np.int32)[self.idiom_N]

    def class_counts(self, project: str, head: str) -> np.ndarray:
        labels_N = self.labels(head)
        return np.bincount(labels_N[labels_N != UNKNOWN], minlength=len(CLASSES[project][head]))

    def candidates(self, unlabelled: bool) -> list[Idiom]:
        """Return the idioms that the latent idiom mixes: the listed ones, or if `unlabelled` all with an example."""
        if unlabelled:
            idioms = [self.idioms[place] for place in np.unique(self.idiom_N)]
        else:
            idioms = [idiom for idiom in self.idioms if idiom.split != UNLABELLED]
        return sorted(idioms, key=lambda idiom: idiom.number)


def context_window(left_N: np.ndarray, right_N: np.ndarray, max_txt_len: int) -> tuple[np.ndarray, np.ndarray]:
    """Return how many pieces are kept on either side of an idiom that has so many to its left and right."""
    half, room = max_txt_len // 2, max_txt_len - 3
    early_N, late_N = left_N < half, right_N + 1 < half
    kept_left_N = np.where(early_N, left_N, np.where(late_N, np.minimum(left_N, room - right_N), half - 2))
    return kept_left_N, np.minimum(right_N, np.where(early_N, room - left_N, half - 1))


class IdiomExamples:
    """The examples of selected uses, each cut to a window. It holds no texts, so it is cheap to send to a worker."""

    def __init__(self, selection: SelectedUses, config: AffectionConfig, tokenizer: TextTokenizer) -> None:
        self.config = config
        self._uses, self._items = selection.uses, selection.items
        self._first, self._last, self._mask = tokenizer.cls_id, tokenizer.sep_id, tokenizer.mask_id
        self.width_N, left_N, right_N = (self._uses[name][self._items] for name in ("width", "left", "right"))
        # A long idiom in a full window may pass the model's positions.
        limit_N = np.minimum(config.max_txt_len, config.trunk.positions + 1 - self.width_N)
        self._left_N, self._right_N = (side.clip(min=0) for side in context_window(left_N, right_N, limit_N))
        self.cut_passages = int((self._left_N + self._right_N < left_N + right_N).sum())
        self.targets = {head.name: selection.labels(head.name) for head in config.heads}
        if config.variant.latent:
            places = {name: place for place, name in enumerate(config.candidate_texts or config.candidates)}
            names = (idiom.text if config.candidate_texts else idiom.number for idiom in selection.idioms)
            self.targets[LATENT] = np.array([places.get(name, UNKNOWN) for name in names], np.int32)[selection.idiom_N]

    def __len__(self) -> int:
        return len(self._items)

    @property
    def fingerprint(self) -> str:
        parts = (self._uses["digest"], self._items, *self.targets.values())
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()

    def lengths(self, numbers: np.ndarray) -> dict[str, np.ndarray]:
        """Return the lengths of these examples, by view."""
        context_N = self._left_N[numbers] + self._right_N[numbers]
        return {view: 2 + self.width_N[numbers] + context_N * self._in_context(view) for view in self.config.views}

    def span(self, number: int) -> np.ndarray:
        """Return the pieces of the idiom itself."""
        at = self._span_start(number)
        return self._uses["pieces"][at : at + self.width_N[number]]

    def example(self, number: int) -> IdiomExample:
        at, width = self._span_start(number), int(self.width_N[number])
        ids, starts = {}, {}
        for view in self.config.views:
            left, right = (int(self._left_N[number]), int(self._right_N[number])) if self._in_context(view) else (0, 0)
            pieces = self._uses["pieces"][at - left : at + width + right]
            ids[view] = np.concatenate([[self._first], pieces, [self._last]])
            starts[view] = 1 + left
            if view == MASKED:
                ids[view][1 + left : 1 + left + width] = self._mask
        return IdiomExample(ids, starts, width, {name: int(labels[number]) for name, labels in self.targets.items()})

    def _in_context(self, view: str) -> bool:
        return view == MASKED or self.config.use_context

    def _span_start(self, number: int) -> int:
        return int(self._uses["start"][self._items[number]] + self._uses["left"][self._items[number]])


@dataclasses.dataclass
class AffectionTask:
    """The `Task` that packs some of a split's examples."""

    examples: IdiomExamples
    items: np.ndarray  # the numbers of those examples
    per_pack: int

    @functools.cached_property
    def shape(self) -> PackShape:
        """The shape of a pack that holds `per_pack` examples on average, and any one."""
        count = min(self.per_pack, len(self))
        sample = even_sample(len(self), min(_SAMPLE, 64 * len(self)))
        lengths = self.examples.lengths(self.items)
        longest = {view: int(length_N.max()) for view, length_N in lengths.items()}
        streams = {view: choose_rows(length_N[sample], longest[view], count) for view, length_N in lengths.items()}
        width_N = self.examples.width_N[self.items]
        places = max(2, int(width_N.max()))
        lists = {
            name: int(max(1, need_N.max(), np.ceil(ample_capacity(need_N[sample], count))))
            for name, need_N in node_needs(self.examples.config, width_N, places).items()
        }
        return PackShape(count + max(1, count // 8), streams, lists, longest | {"idiom": places})

    @property
    def fingerprint(self) -> str:
        return self.examples.fingerprint

    def __len__(self) -> int:
        return len(self.items)

    def draw(self, examples: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        numbers = self.items[examples]
        nodes = node_needs(self.examples.config, self.examples.width_N[numbers], self.shape.longest["idiom"])
        return {"example": numbers} | self.examples.lengths(numbers) | nodes

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        examples = [self.examples.example(number) for number in plan.drawn["example"].tolist()]
        return pack_examples(self.examples.config, examples, plan.starts, self.shape)


def node_needs(config: AffectionConfig, width_N: np.ndarray, places: int) -> dict[str, np.ndarray]:
    """Return the number of each idiom's pieces, and for a tree, of the nodes that are left after each merge."""
    levels = places if config.variant.reader == "compose" else 1
    return {f"nodes{level:02d}" if level else "pieces": np.maximum(width_N - level, 0) for level in range(levels)}


def pack_examples(
    config: AffectionConfig, examples: Sequence[IdiomExample], starts: Mapping[str, np.ndarray], shape: PackShape
) -> Pack:
    """Return the pack of these examples, which begin at `starts` in the stream of each view."""
    width_N = np.array([example.width for example in examples])
    places = shape.longest["idiom"]
    pack: Pack = {"width": pad(width_N, shape.examples, np.int32), "places": np.zeros(places, bool), "targets": {}}
    levels = {name: _nodes(count_N, shape.lists[name]) for name, count_N in node_needs(config, width_N, places).items()}
    for view in config.views:
        ids = [example.ids[view] for example in examples]
        pack[view] = token_stream(ids, [np.arange(len(row)) for row in ids], starts[view], shape.streams[view])
        if view == MASKED and config.variant.reader == "coattention-full":
            start_N = pad(starts[view], shape.examples, np.int32)
            count_N = pad([len(row) for row in ids], shape.examples, np.int32)
            pack["context"] = {"start": start_N, "count": count_N, "places": np.zeros(shape.longest[view], bool)}
        else:  # Only the idiom's own states are read.
            first_N = pad(starts[view] + [example.starts[view] for example in examples], shape.examples, np.int32)
            pack[view]["read"] = first_N[levels["pieces"]["example"]] + levels["pieces"]["place"]
    if config.variant.reader == "compose":
        pack["levels"] = {f"{level:02d}": nodes for level, nodes in enumerate(levels.values())}
    for name in examples[0].targets:
        labels_N = np.array([example.targets[name] for example in examples])
        known_N = pad(labels_N != UNKNOWN, shape.examples, bool)
        pack["targets"][name] = {"label": pad(labels_N.clip(min=0), shape.examples, np.int32), "known": known_N}
    return pack


def _nodes(count_N: np.ndarray, capacity: int) -> dict[str, np.ndarray]:
    example_P = np.repeat(np.arange(len(count_N)), count_N)
    return {"example": pad(example_P, capacity, np.int32), "place": pad(joined_ranges(count_N), capacity, np.int32)}
