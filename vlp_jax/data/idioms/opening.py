"""What `data.path` names, for the recipe on idioms."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from vlp_jax.data import splits
from vlp_jax.data.cached import digest
from vlp_jax.data.idioms import demo
from vlp_jax.data.idioms.idiom import Idiom, IdiomSet, PreparedIdioms, Uses
from vlp_jax.data.idioms.original import StoredIdioms, find_stores
from vlp_jax.data.splits import needs_validation
from vlp_jax.data.store import MANIFEST, Dataset
from vlp_jax.data.tokenizers.wordpiece import WordPiece
from vlp_jax.errors import UserError

_FORMS = f"Give a folder made by `vlp-jax prepare LEXICON --out DIR`, one of the original's stores, or {demo.IDIOMS}."


def open_idioms(path: str, annotations: str = "", project: str | None = None, held_out: float = 0.0) -> IdiomSet:
    """Open a data set of idioms. If it has no validation split, the share `held_out` of train serves as one."""
    if not path:
        raise UserError(f"config.data.path is not set. {_FORMS}")
    root = demo.idioms_dataset() if path == demo.IDIOMS else Path(path).expanduser()
    data: IdiomSet
    if (root / MANIFEST).is_file():
        data = PreparedIdioms(Dataset(root))
    elif stores := find_stores(root, project):
        data = StoredIdioms(root, stores, annotations)
    else:
        raise UserError(f"{root} {'is not a data set of idioms' if root.exists() else 'does not exist'}. {_FORMS}")
    if project not in (None, data.project):
        raise UserError(f"{root} is of the project {data.project}, not {project}. Unset config.project.")
    return HeldOutIdioms(data, held_out) if needs_validation(data.splits, held_out) else data


_BY_USE = ("start", "left", "width", "right", "key")


class HeldOutIdioms(IdiomSet):
    """Only labelled idioms are held out, each with all its passages."""

    def __init__(self, whole: IdiomSet, share: float) -> None:
        self._whole = whole
        self.root, self.project, self.splits = whole.root, whole.project, splits.with_validation(whole.splits)
        self._share = share

    @functools.cached_property
    def _places(self) -> dict[str, np.ndarray]:
        """The places that the idioms of train and of val have in the whole training split."""
        members, share = self._whole.members("train"), self._share
        labelled = np.array([place for place, idiom in enumerate(members) if idiom.labels], np.int32)
        texts = [members[place].text for place in labelled.tolist()]
        drawn = splits.draw_validation(
            self.root, "labelled idioms", repr(texts), share, lambda: (texts, [[text.casefold()] for text in texts])
        )
        val = labelled[drawn["val"]]
        return {"train": np.setdiff1d(np.arange(len(members)), val), "val": val}

    def members(self, split: str) -> Sequence[Idiom]:
        if split not in splits.PARTS:
            return self._whole.members(split)
        whole = self._whole.members("train")
        members = [whole[place] for place in self._places[split]]
        return members if split == "train" else [dataclasses.replace(idiom, split=split) for idiom in members]

    def uses(self, split: str, tokenizer: WordPiece) -> Uses:
        if split not in splits.PARTS:
            return self._whole.uses(split, tokenizer)
        whole, places = self._whole.uses("train", tokenizer), self._places[split]
        kept, idioms = splits.renumbered(whole["idiom"], places)
        arrays = {name: whole[name][kept] for name in _BY_USE}
        return arrays | {"pieces": whole["pieces"], "idiom": idioms, "digest": digest([whole["digest"], places])}

    def texts(self, split: str) -> Iterator[str]:
        return self._whole.texts("train" if split in splits.PARTS else split)
