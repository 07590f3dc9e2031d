"""Opens what `data.path` names for a recipe that reads idioms."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from vlp_jax.data.cached import digest
from vlp_jax.data.held_out import HeldOut
from vlp_jax.data.idioms.idiom import Idiom, IdiomSet, PreparedIdioms, Uses
from vlp_jax.data.idioms.kind import KIND
from vlp_jax.data.idioms.original import StoredIdioms, find_stores
from vlp_jax.data.splits import needs_validation, renumber_captions
from vlp_jax.data.store import MANIFEST, Dataset
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.errors import UserError

_FORMS = f"Give a folder made by `vlp-jax prepare LEXICON --out DIR`, one of the original's stores, or {KIND.demo}."
_BY_USE = ("start", "left", "width", "right", "key")  # The arrays of `Uses` that a part of a split only selects from.


def open_idioms(path: str, annotations: str = "", project: str | None = None, held_out: float = 0.0) -> IdiomSet:
    """Open a data set of idioms. If it has no validation split, the share `held_out` of train serves as one."""
    if not path:
        raise UserError(f"config.data.path is not set. {_FORMS}")
    root = KIND.locate(path)
    data: IdiomSet
    if (root / MANIFEST).is_file():
        dataset = Dataset(root)
        if not KIND.holds(dataset):
            raise UserError(f"{root} is not a data set of idioms. Make one with `vlp-jax prepare LEXICON`.")
        data = PreparedIdioms(dataset)
    elif stores := find_stores(root, project):
        data = StoredIdioms(root, stores, annotations)
    else:
        raise UserError(f"{root} {'is not a data set of idioms' if root.exists() else 'does not exist'}. {_FORMS}")
    if project not in (None, data.project):
        raise UserError(f"{root} is of the project {data.project}, not {project}. Unset config.project.")
    return HeldOutIdioms(data, held_out) if needs_validation(data.splits, held_out) else data


class HeldOutIdioms(HeldOut, IdiomSet):
    """Idioms with a validation split that is drawn from train. Only labelled ones move, each with all its passages."""

    noun = "labelled idioms"

    def __init__(self, whole: IdiomSet, share: float) -> None:
        super().__init__(whole.root, whole.splits, share)
        self._whole = whole
        self.project = whole.project

    def members(self, split: str) -> Sequence[Idiom]:
        members = self._whole.members(self._stored_split(split))
        if not self._is_drawn(split):
            return members
        members = [members[place] for place in self._positions[split]]
        return members if split == "train" else [dataclasses.replace(idiom, split=split) for idiom in members]

    def uses(self, split: str, tokenizer: TextTokenizer) -> Uses:
        uses = self._whole.uses(self._stored_split(split), tokenizer)
        if not self._is_drawn(split):
            return uses
        places = self._positions[split]
        rows, idioms = renumber_captions(uses["idiom"], places)
        arrays = {name: uses[name][rows] for name in _BY_USE}
        return arrays | {"pieces": uses["pieces"], "idiom": idioms, "digest": digest([uses["digest"], places])}

    def texts(self, split: str) -> Iterator[str]:
        return self._whole.texts(self._stored_split(split))

    @functools.cached_property
    def _positions(self) -> dict[str, np.ndarray]:
        """The places that the idioms of train and of val have in the whole training split."""
        members = self._whole.members("train")
        labelled = np.array([place for place, idiom in enumerate(members) if idiom.labels], np.int32)
        texts = [members[place].text for place in labelled.tolist()]
        drawn = self._draw(repr(texts), lambda: (texts, [[text.casefold()] for text in texts]))
        val = labelled[drawn["val"]]
        return {"train": np.setdiff1d(np.arange(len(members)), val), "val": val}
