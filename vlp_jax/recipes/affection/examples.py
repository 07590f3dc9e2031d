"""Which uses of a split a run reads, and the views and targets that it makes of each."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vlp_jax.data.idioms.idiom import UNLABELLED, Idiom, Uses
from vlp_jax.data.idioms.labels import CLASSES
from vlp_jax.data.layout import places_in_groups
from vlp_jax.data.tokenizer import WordPiece
from vlp_jax.recipes.affection.model import LATENT, LITERAL, AffectionConfig

UNKNOWN = -1  # in place of a label


class Example(NamedTuple):
    ids: dict[str, np.ndarray]  # by view
    starts: dict[str, int]  # of the idiom in each view
    width: int
    targets: dict[str, int]


@dataclasses.dataclass(frozen=True)
class Selection:
    idioms: Sequence[Idiom]
    uses: Uses
    items: np.ndarray  # the use that each example is

    @classmethod
    def of(
        cls, idioms: Sequence[Idiom], uses: Uses, masked: bool, unlabelled: bool, most: int | None, drawn: bool
    ) -> "Selection":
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

    def __init__(self, selection: Selection, config: AffectionConfig, tokenizer: WordPiece) -> None:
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

    def example(self, number: int) -> Example:
        at, width, ids, starts = self._span_start(number), int(self.width_N[number]), {}, {}
        for view in self.config.views:
            left, right = (int(side[number]) * self._in_context(view) for side in (self._left_N, self._right_N))
            ids[view] = np.concatenate(
                [[self._first], self._uses["pieces"][at - left : at + width + right], [self._last]]
            )
            starts[view] = 1 + left
            if view != LITERAL:
                ids[view][1 + left : 1 + left + width] = self._mask
        return Example(ids, starts, width, {name: int(labels[number]) for name, labels in self.targets.items()})

    def _in_context(self, view: str) -> bool:
        return view != LITERAL or self.config.use_context

    def _span_start(self, number: int) -> int:
        return int(self._uses["start"][self._items[number]] + self._uses["left"][self._items[number]])
