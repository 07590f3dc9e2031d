"""Finds the npz file that goes with an image's name."""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vlp_jax.data.annotations.folder import IMAGE_FILE, loose_name

_NUMBERED = re.compile(r".+_(\d{12})")  # as UNITER names its files: flickr30k_000000007765


class _Name(NamedTuple):
    folders: tuple[str, ...]
    stem: str

    @property
    def number(self) -> str | None:
        return loose_name(match[1]) if (match := _NUMBERED.fullmatch(self.stem)) else None


def match_files(images: Iterable[str], files: Iterable[str]) -> dict[str, list[str]]:
    """For each image, those of the files that fit it best. Both are named from their own folder."""
    by_stem, by_number = collections.defaultdict(list), collections.defaultdict(list)
    for file in files:
        name = _parse(file[: -len(".npz")])
        by_stem[name.stem].append((file, name))
        if name.number is not None:
            by_number[name.number].append((file, name))

    matches, closeness = {}, {}
    for image in images:
        name = _parse(image)
        numbered = by_number.get(name.stem, []) if name.number is None else by_stem.get(name.number, [])
        closeness[image], matches[image] = _closest(image, name, by_stem.get(name.stem) or numbered)
    # A file serves one image: dogs/1.jpg must not get the features of cats/1.jpg from a lone 1.npz.
    claims = collections.defaultdict(list)
    for image, fitting in matches.items():
        if len(fitting) == 1:
            claims[fitting[0]].append(image)
    for rivals in claims.values():
        best = max(closeness[image] for image in rivals)
        winners = [image for image in rivals if closeness[image] == best]
        matches |= {image: [] for image in rivals if [image] != winners}
    return matches


def _closest(image: str, name: _Name, candidates: Sequence[tuple[str, _Name]]) -> tuple[int, list[str]]:
    scores = {file: 3 if file[: -len(".npz")] == image else _fit(name, other) for file, other in candidates}
    best = max(scores.values(), default=0)
    return best, [file for file, score in scores.items() if score == best > 0]


def _fit(image: _Name, file: _Name) -> int:
    """2 in the same folders, 1 if either leaves out the outer ones, and 0 in others, unless the name is unique."""
    if image.folders == file.folders:
        return 2
    inner = zip(reversed(image.folders), reversed(file.folders), strict=False)
    return int(file.number is not None or all(ours == theirs for ours, theirs in inner))


def _parse(name: str) -> _Name:
    *folders, stem = map(loose_name, IMAGE_FILE.sub("", name).split("/"))
    return _Name(tuple(folders), stem)
