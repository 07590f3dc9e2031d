"""What the data kinds share when a data set without a validation split gives up some of train for one."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from vlp_jax.data.cached import CachedArrays, digest
from vlp_jax.data.splits import DRAWN_SPLITS, Contents, draw_validation, renumber_captions, with_validation


class HeldOut:
    """The base of a data set whose `train` and `val` are both parts of another one's `train`."""

    noun: str  # What is held out, in messages.

    def __init__(self, root: Path, splits: Sequence[str], share: float) -> None:
        self.root = root
        self.splits = with_validation(splits)
        self._share = share

    def _is_drawn(self, split: str) -> bool:
        return split in DRAWN_SPLITS

    def _stored_split(self, split: str) -> str:
        """Return the split of the whole data set that holds `split`."""
        return "train" if self._is_drawn(split) else split

    def _draw(self, fingerprint: str, items: Callable[[], tuple[Sequence[str], Contents]]) -> CachedArrays:
        """Return the positions of "train" and "val" among the `items` of the training split with this fingerprint."""
        return draw_validation(self.root, self.noun, fingerprint, self._share, items)


class Subset:
    """Some images or clips of a split, with their captions, numbered afresh. A pickled copy carries no arrays."""

    def __init__(self, fingerprint: str, caption_owners: np.ndarray, members: np.ndarray) -> None:
        """Take the ascending `members` of the whole split, which has the `fingerprint` and `caption_owners`."""

        def build() -> dict[str, np.ndarray]:
            captions, owners = renumber_captions(caption_owners, members)
            return {"members": members, "captions": captions, "caption_owners": owners}

        self.fingerprint = f"{fingerprint}-{digest([members]).item()[:16]}"
        self._index = CachedArrays("subset", self.fingerprint, build)

    @property
    def members(self) -> np.ndarray:
        """Each image's or clip's number in the whole split."""
        return self._index["members"]

    @property
    def captions(self) -> np.ndarray:
        """Each caption's number in the whole split."""
        return self._index["captions"]

    @property
    def caption_owners(self) -> np.ndarray:
        """The number of each caption's image or clip in this subset."""
        return self._index["caption_owners"]
