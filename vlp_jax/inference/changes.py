"""What has changed between an index and its source, and the guard against losing an index by mistake."""

import collections
import dataclasses
from collections.abc import Sequence

from vlp_jax.errors import UserError
from vlp_jax.inference.sources import IndexRequest
from vlp_jax.inference.storage import Item

_FEW_ITEMS = 20  # Fewer are soon encoded again.


@dataclasses.dataclass(frozen=True)
class Changes:
    """The numbers of files or examples that an update treats in each way."""

    added: int
    updated: int
    removed: int
    renamed: int
    unchanged: int

    @classmethod
    def between(cls, old_items: Sequence[Item], new_items: Sequence[Item]) -> "Changes":
        """Compare the items that have rows. A name that goes and one that comes with its bytes are one renaming."""
        old = {item.name: item.digest for item in old_items if item.fragments}
        new = {item.name: item.digest for item in new_items if item.fragments}
        gone = collections.Counter(digest for name, digest in old.items() if name not in new)
        come = collections.Counter(digest for name, digest in new.items() if name not in old)
        renamed = (gone & come).total()
        unchanged = sum(old.get(name) == digest for name, digest in new.items())
        updated = len(new) - come.total() - unchanged
        return cls(come.total() - renamed, updated, gone.total() - renamed, renamed, unchanged)

    def __str__(self) -> str:
        return ", ".join(f"{count:,} {way}" for way, count in dataclasses.asdict(self).items())


def require_no_great_loss(
    request: IndexRequest, old_items: Sequence[Item], new_items: Sequence[Item], moved_from: str | None
) -> None:
    """Refuse an update that looks like a mistake, unless the request says to prune.

    In the same place, that is the loss of all items, or of over half and more than a few. Another place, which the
    index has `moved_from`, must have the bytes of nine in ten: two cameras give their photos the same names.
    """
    indexed = [item for item in old_items if item.fragments]
    if request.prune or not indexed:
        return
    readable = [item for item in new_items if item.fragments]
    digests = {item.digest for item in readable}
    names = set() if moved_from else {item.name for item in readable}
    lost = [item.name for item in indexed if item.digest not in digests and item.name not in names]
    loss = f"lacks {len(lost):,} of its {len(indexed):,} files or examples"
    if moved_from and 10 * len(lost) > len(indexed):
        raise UserError(
            f"{request.out} is the index of {moved_from}, and {request.source} {loss}, such as {lost[0]}. "
            "Choose another --out for this source, or give --prune to remove those from the index."
        )
    if len(lost) == len(indexed) or len(lost) >= max(_FEW_ITEMS, len(indexed) // 2 + 1):
        remedy = "Check --split" if request.splits else "Check that its disks are mounted and its files whole"
        raise UserError(
            f"{request.out} is left as it is, because {request.source} {loss}, such as {lost[0]}. "
            f"{remedy}, or give --prune to remove those from the index."
        )
