"""Which uses of a split a run reads, and the views and targets that it makes of each."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vlp_jax.data.idioms.idiom import CLASSES, UNLABELLED, Idiom, Uses
from vlp_jax.data.layout import Pack, counting, pad, places_in_groups, token_stream
from vlp_jax.data.planning import PackShape, choose_rows, even_sample, roomy
from vlp_jax.data.streams import PackPlan
from vlp_jax.data.tokenizers.wordpiece import WordPiece
from vlp_jax.recipes.affection.model import LATENT, LITERAL, MASKED, AffectionConfig

UNKNOWN = -1  # in place of a label


class IdiomExample(NamedTuple):
    ids: dict[str, np.ndarray]  # by view
    starts: dict[str, int]  # of the idiom in each view
    width: int
    targets: dict[str, int]


@dataclasses.dataclass(frozen=True)
class SelectedUses:
    idioms: Sequence[Idiom]
    uses: Uses
    items: np.ndarray  # the use that each example is

    @classmethod
    def of(
        cls, idioms: Sequence[Idiom], uses: Uses, masked: bool, unlabelled: bool, most: int | None, drawn: bool
    ) -> "SelectedUses":
        """An idiom keeps `most` of its uses: the first, or if `drawn` those of a draw that is the same in every run."""
        wanted_I = np.array([unlabelled or idiom.split != UNLABELLED for idiom in idioms], bool)
        items = np.flatnonzero(wanted_I[uses["idiom"]] & ((uses["key"] != b"") | (not masked)))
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
        """The training list, or with the unlabelled idioms, all that have an example."""
        listed = (idiom for idiom in self.idioms if idiom.split != UNLABELLED)
        chosen = (self.idioms[place] for place in np.unique(self.idiom_N)) if unlabelled else listed
        return sorted(chosen, key=lambda idiom: idiom.number)


def window(left_N: np.ndarray, right_N: np.ndarray, max_txt_len: int) -> tuple[np.ndarray, np.ndarray]:
    """How many pieces are kept on either side of the idiom."""
    half, room = max_txt_len // 2, max_txt_len - 3
    early_N, late_N = left_N < half, right_N + 1 < half
    kept_left_N = np.where(early_N, left_N, np.where(late_N, np.minimum(left_N, room - right_N), half - 2))
    return kept_left_N, np.minimum(right_N, np.where(early_N, room - left_N, half - 1))


class Examples:
    """It holds no texts, so it is cheap to send to a worker."""

    def __init__(self, selection: SelectedUses, config: AffectionConfig, tokenizer: WordPiece) -> None:
        self.config, self._uses, self._items = config, selection.uses, selection.items
        self._first, self._last, self._mask = (tokenizer.ids[name] for name in ("[CLS]", "[SEP]", "[MASK]"))
        self.width_N, left_N, right_N = (self._uses[name][self._items] for name in ("width", "left", "right"))
        # A long idiom in a full window may pass the model's positions.
        limit_N = np.minimum(config.max_txt_len, config.trunk.positions + 1 - self.width_N)
        self._left_N, self._right_N = (side.clip(min=0) for side in window(left_N, right_N, limit_N))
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
        """By view."""
        context_N = self._left_N[numbers] + self._right_N[numbers]
        return {view: 2 + self.width_N[numbers] + context_N * self._in_context(view) for view in self.config.views}

    def span(self, number: int) -> np.ndarray:
        at = self._span_start(number)
        return self._uses["pieces"][at : at + self.width_N[number]]

    def example(self, number: int) -> IdiomExample:
        at, width, ids, starts = self._span_start(number), int(self.width_N[number]), {}, {}
        for view in self.config.views:
            left, right = (int(side[number]) * self._in_context(view) for side in (self._left_N, self._right_N))
            ids[view] = np.concatenate(
                [[self._first], self._uses["pieces"][at - left : at + width + right], [self._last]]
            )
            starts[view] = 1 + left
            if view != LITERAL:
                ids[view][1 + left : 1 + left + width] = self._mask
        return IdiomExample(ids, starts, width, {name: int(labels[number]) for name, labels in self.targets.items()})

    def _in_context(self, view: str) -> bool:
        return view != LITERAL or self.config.use_context

    def _span_start(self, number: int) -> int:
        return int(self._uses["start"][self._items[number]] + self._uses["left"][self._items[number]])


_SAMPLE = 20_000  # examples whose lengths decide a pack's shape


def node_needs(config: AffectionConfig, width_N: np.ndarray, places: int) -> dict[str, np.ndarray]:
    """The idiom's pieces, and for a tree the nodes that are left after each merge."""
    levels = places if config.variant.reader == "compose" else 1
    return {_level(level): np.maximum(width_N - level, 0) for level in range(levels)}


def _level(level: int) -> str:
    return f"nodes{level:02d}" if level else "pieces"


def shape_for(config: AffectionConfig, lengths: Mapping[str, np.ndarray], width_N: np.ndarray, count: int) -> PackShape:
    """Of a pack that holds `count` such examples on average, and any one."""
    sample = even_sample(len(width_N), min(_SAMPLE, 64 * len(width_N)))
    places = max(2, int(width_N.max()))
    longest = {view: int(length_N.max()) for view, length_N in lengths.items()}
    streams = {view: choose_rows(length_N[sample], longest[view], count) for view, length_N in lengths.items()}
    lists = {
        name: int(max(1, need_N.max(), np.ceil(roomy(need_N[sample], count))))
        for name, need_N in node_needs(config, width_N, places).items()
    }
    return PackShape(count + max(1, count // 8), streams, lists, longest | {"idiom": places})


@dataclasses.dataclass
class AffectionTask:
    examples: Examples
    items: np.ndarray
    per_pack: int

    @functools.cached_property
    def shape(self) -> PackShape:
        lengths, width_N = self.examples.lengths(self.items), self.examples.width_N[self.items]
        return shape_for(self.examples.config, lengths, width_N, min(self.per_pack, len(self)))

    @property
    def fingerprint(self) -> str:
        return self.examples.fingerprint

    def __len__(self) -> int:
        return len(self.items)

    def draw(self, examples: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        numbers, places = self.items[examples], self.shape.longest["idiom"]
        nodes = node_needs(self.examples.config, self.examples.width_N[numbers], places)
        return {"example": numbers} | self.examples.lengths(numbers) | nodes

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        examples = [self.examples.example(number) for number in plan.drawn["example"].tolist()]
        return lay_out(self.examples.config, examples, plan.starts, self.shape)


def lay_out(
    config: AffectionConfig, examples: Sequence[IdiomExample], starts: Mapping[str, np.ndarray], shape: PackShape
) -> Pack:
    width_N, places = np.array([one.width for one in examples]), shape.longest["idiom"]
    pack: Pack = {"width": pad(width_N, shape.examples, np.int32), "places": np.zeros(places, bool), "targets": {}}
    levels = {name: _nodes(count_N, shape.lists[name]) for name, count_N in node_needs(config, width_N, places).items()}
    for view in config.views:
        ids = [one.ids[view] for one in examples]
        pack[view] = token_stream(ids, [np.arange(len(own)) for own in ids], starts[view], shape.streams[view])
        if view == MASKED and config.variant.reader == "coattention-full":
            start_N, count_N = (pad(each, shape.examples, np.int32) for each in (starts[view], list(map(len, ids))))
            pack["context"] = {"start": start_N, "count": count_N, "places": np.zeros(shape.longest[view], bool)}
        else:
            first_N = pad(starts[view] + [one.starts[view] for one in examples], shape.examples, np.int32)
            pack[view]["read"] = first_N[levels["pieces"]["example"]] + levels["pieces"]["place"]
    if config.variant.reader == "compose":
        pack["levels"] = {f"{level:02d}": nodes for level, nodes in enumerate(levels.values())}
    for name in examples[0].targets:
        labels_N = np.array([one.targets[name] for one in examples])
        known_N = pad(labels_N != UNKNOWN, shape.examples, bool)
        pack["targets"][name] = {"label": pad(labels_N.clip(min=0), shape.examples, np.int32), "known": known_N}
    return pack


def _nodes(count_N: np.ndarray, capacity: int) -> dict[str, np.ndarray]:
    example_P = np.repeat(np.arange(len(count_N)), count_N)
    return {"example": pad(example_P, capacity, np.int32), "place": pad(counting(count_N), capacity, np.int32)}
