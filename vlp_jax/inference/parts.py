"""The folder in which machines that share the work on an index, with `--part I/N`, leave their journals.

Each part encodes its share into a journal of its own. The part that ends last then runs as a command without `--part`
does, and takes those journals into its own. So it also encodes whatever the parts have missed.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from vlp_jax import files, outputs
from vlp_jax.console import log
from vlp_jax.errors import some
from vlp_jax.inference.journal import Journal
from vlp_jax.inference.storage import LOCK
from vlp_jax.prepare.options import Part

_DONE = "done"  # an empty file in the folder of a part that has ended


class PartJournals:
    """The journals of the parts of one index: in INDEX.parts, or inside the index's folder if that exists."""

    def __init__(self, index: Path) -> None:
        self._index = index
        self._folder = outputs.work_folder(index, ".parts")

    @contextlib.contextmanager
    def writing(self, part: Part, model_id: str, model_name: str) -> Iterator[Journal]:
        """Yield a part's journal, which keeps what an interrupted run of that part has done."""
        folder = self._folder_of(part)
        folder.mkdir(parents=True, exist_ok=True)
        with files.locked(folder / LOCK, f"Another command is writing this part of {self._index}. Wait for it to end."):
            (folder / _DONE).unlink(missing_ok=True)
            with contextlib.closing(Journal(folder, model_id, model_name)) as journal:
                yield journal

    def finish(self, part: Part) -> bool:
        """Mark a part as done, and tell whether it was the last."""
        with files.locked(self._folder / LOCK):
            (self._folder_of(part) / _DONE).touch()
            others = (Part(number, part.count) for number in range(part.count))
            waiting = [f"{other.number}/{other.count}" for other in others if not self._is_done(other)]
        if waiting:
            log.info(f"This part is done. {self._index} is written once these are too: {some(waiting)}.")
        return not waiting

    def move_into(self, journal: Journal, model_id: str, model_name: str) -> None:
        """Give a journal the work of every part, whatever their number was, and remove theirs."""
        refusal = f"A part of {self._index} is still being written. Wait for it to end."
        for folder in sorted(self._folder.glob("[0-9]*-of-[0-9]*")):
            with (
                files.locked(folder / LOCK, refusal),
                contextlib.closing(Journal(folder, model_id, model_name)) as other,
            ):
                journal.add_all(other)
                (folder / _DONE).unlink(missing_ok=True)
                other.delete()
        (self._folder / LOCK).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # It need not be there, or something else may have been put into it.
            self._folder.rmdir()

    def _folder_of(self, part: Part) -> Path:
        return self._folder / f"{part.number}-of-{part.count}"

    def _is_done(self, part: Part) -> bool:
        return (self._folder_of(part) / _DONE).exists()
