"""A data set of idioms with a validation split that is drawn from train."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from vlp_jax.data import held_out
from vlp_jax.data.idioms.idiom import Idiom, IdiomSet, Uses
from vlp_jax.data.index import digest
from vlp_jax.data.tokenizer import WordPiece

_BY_USE = ("start", "left", "width", "right", "key")


class HeldOutIdioms(IdiomSet):
    """Only labelled idioms are held out, each with all its passages."""

    def __init__(self, whole: IdiomSet, share: float) -> None:
        self._whole = whole
        self.root, self.project, self.splits = whole.root, whole.project, held_out.with_validation(whole.splits)
        self._share = share

    @functools.cached_property
    def _places(self) -> dict[str, np.ndarray]:
        """The places that the idioms of train and of val have in the whole training split."""
        members, share = self._whole.members("train"), self._share
        labelled = np.array([place for place, idiom in enumerate(members) if idiom.labels], np.int32)
        texts = [members[place].text for place in labelled.tolist()]
        drawn = held_out.draw_validation(
            self.root, "labelled idioms", repr(texts), share, lambda: (texts, [[text.casefold()] for text in texts])
        )
        val = labelled[drawn["val"]]
        return {"train": np.setdiff1d(np.arange(len(members)), val), "val": val}

    def members(self, split: str) -> Sequence[Idiom]:
        if split not in held_out.PARTS:
            return self._whole.members(split)
        whole = self._whole.members("train")
        members = [whole[place] for place in self._places[split]]
        return members if split == "train" else [dataclasses.replace(idiom, split=split) for idiom in members]

    def uses(self, split: str, tokenizer: WordPiece) -> Uses:
        if split not in held_out.PARTS:
            return self._whole.uses(split, tokenizer)
        whole, places = self._whole.uses("train", tokenizer), self._places[split]
        kept, idioms = held_out.renumbered(whole["idiom"], places)
        arrays = {name: whole[name][kept] for name in _BY_USE}
        return arrays | {"pieces": whole["pieces"], "idiom": idioms, "digest": digest([whole["digest"], places])}

    def texts(self, split: str) -> Iterator[str]:
        return self._whole.texts("train" if split in held_out.PARTS else split)
