"""Timed transcripts: WebVTT and SRT, and how their cues become the texts and times of clips."""

import dataclasses
import html
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from vlp_jax.data.annotations.fields import FormatError

_CLOCK = re.compile(r"(?:(?:(\d{1,4}):)?(\d{1,5}):)?(\d{1,7}(?:[.,]\d*)?|\.\d+)\s*s?", re.ASCII)
_EXPONENT = re.compile(r"\d\.\d+e[-+]\d\d", re.ASCII | re.IGNORECASE)  # as NumPy saves a table
_STAMP = r"\d{1,5}:\d\d[\d:.,]{0,12}"
_TIMING = re.compile(rf"\s*({_STAMP})\s*(?:[-\u2010-\u2015]{{1,3}} ?>|\u2192)\s*(\S*).*")
_BROKEN_TIMING = re.compile(rf"\W*\S{{0,24}}[.,]\d{{3}}\W+{_STAMP}[.,]\d{{3}}\b.*|.{{0,24}}-->\s*{_STAMP}.*")
_MARKUP = re.compile(
    r"</?(?:[biucv]|font|ruby|rt|lang)(?:[ .][^<>]{0,200})?>|<[\d:.]+>|\{\\[^{}]{0,200}\}", re.IGNORECASE
)
_LONGEST_PAUSE = 5.0  # seconds between cues that may still be joined


@dataclasses.dataclass(frozen=True)
class Cue:
    place: str
    start: float
    end: float
    text: str


def seconds(value: Any, place: str) -> float:
    """Of a number, or of [[hours:]minutes:]seconds."""
    if isinstance(value, str) and _EXPONENT.fullmatch(value.strip()):
        value = float(value)
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e7:
        return float(value)
    if not isinstance(value, str) or not (found := _CLOCK.fullmatch(value.strip())):
        raise FormatError(f"{place}: {str(value)[:40]!r} is not a time. Write seconds, such as 75.5, or 00:01:15.5.")
    return 3600 * int(found[1] or 0) + 60 * int(found[2] or 0) + float(found[3].replace(",", "."))


def is_subtitles(text: str) -> bool:
    """A table may have a caption that looks like a cue's times, but not before its first delimited line."""
    opening = itertools.takewhile(
        lambda line: _TIMING.match(line) or not re.search("[\t,;|]", line), text.split("\n", 20)
    )
    return text.lstrip().upper().startswith("WEBVTT") or any(map(_TIMING.match, opening))


def subtitle_cues(text: str) -> Iterator[Cue]:
    """Without markup, and without the line that automatic captions carry over from the cue before."""
    lines, last_line, last_end = text.split("\n"), "", -math.inf
    timings = {at: found for at, line in enumerate(lines) if (found := _TIMING.match(line))}
    if broken := [at for at, line in enumerate(lines) if at not in timings and _BROKEN_TIMING.match(line)]:
        raise FormatError(f"line {broken[0] + 1}: these times cannot be read. Write 00:00:01.000 --> 00:00:04.000.")
    for at, following in itertools.pairwise([*timings, len(lines)]):
        place = f"line {at + 1}"
        start, end = (seconds(stamp, place) for stamp in timings[at].groups())
        body = _body(lines[at + 1 : following], last=following == len(lines))
        said = [line for raw in body if (line := " ".join(html.unescape(_MARKUP.sub("", raw)).split()))]
        rolls = said[:1] == [last_line] and start <= last_end and (len(said) > 1 or end - start < 0.1)
        last_line, last_end = said[-1] if said else last_line, end
        if new := " ".join(said[rolls:]):
            yield Cue(place, start, end, new)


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


def _body(lines: list[str], last: bool) -> list[str]:
    """A cue's text among the lines up to the next cue's times, which may include notes and that cue's name."""
    if (
        not last
        and lines
        and (lines[-1].strip().isdecimal() or (lines[-1] and len(lines) > 1 and not lines[-2].strip()))
    ):
        lines = lines[:-1]
    text = "\n".join(lines)
    return [] if text.startswith("\nNOTE") else text.strip("\n").partition("\n\n")[0].split("\n")
