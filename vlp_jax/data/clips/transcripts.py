"""Joins the short cues of a transcript into longer texts."""

import dataclasses
from collections.abc import Iterable, Iterator

_LONGEST_PAUSE = 5.0  # seconds between cues that may still be joined


@dataclasses.dataclass(frozen=True)
class Cue:
    place: str
    start: float
    end: float
    text: str


def joined(cues: Iterable[Cue], words: int) -> Iterator[Cue]:
    """Neighbours are joined until they have so many words, but not over a long pause."""
    held: Cue | None = None
    for cue in sorted(cues, key=lambda cue: cue.start):
        if held and len(held.text.split()) < words and cue.start - held.end <= _LONGEST_PAUSE:
            held = Cue(held.place, held.start, max(held.end, cue.end), f"{held.text} {cue.text}")
            continue
        if held:
            yield held
        held = cue
    if held:
        yield held
