"""CLIP4MC's log file and folders of pickles, read in place. docs/clips.md describes them."""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.data.cached import CachedArrays, digest, spread, stamp
from vlp_jax.data.clips.clip_set import Clips, ClipSet
from vlp_jax.data.formats.entries import split_name
from vlp_jax.data.frames import USUAL_FRAMES, USUAL_SECONDS, spread_frames
from vlp_jax.data.pickles import read_pickled_arrays
from vlp_jax.data.tokenizers.clip_pairs import ClipPairs
from vlp_jax.errors import UserError

TEXT, VIDEO, SIZE = "text_input.pkl", "video_input.pkl", "size.json"
Channels = Literal["bgr", "rgb"]
_LAYOUT = 'It should be {"train": [FOLDER, ...], "test": [FOLDER, ...]}. Captions go through `vlp-jax prepare`.'


class PickledClipSet(ClipSet):
    has_texts, frames = False, USUAL_FRAMES

    def __init__(self, path: Path, channels: Channels | None, option: str) -> None:
        """`option` is how the user would state `channels`."""
        try:
            stated = {name: names for name, names in files.read_json_object(path).items() if names}
        except UserError as error:
            raise UserError(f"{error} If it holds captions, make a data set of it with `vlp-jax prepare`.") from error
        listed: dict[str, list[str]] = {}
        for name, names in stated.items():
            if not isinstance(names, list) or not all(isinstance(one, str) for one in names):
                raise UserError(f"{path} is not CLIP4MC's log file: {name} is not a list of folders. {_LAYOUT}")
            listed.setdefault(split_name(name), []).extend(names)  # Karpathy's restval joins train.
        if not listed:
            raise UserError(f"{path} lists no clips. {_LAYOUT}")
        self.root, self.splits, self._listed = path, list(listed), listed
        first = next(iter(listed.values()))[0]
        self.size = _read_frames(_base(path, first) / _posix(first) / VIDEO).shape[1:3]
        if channels is None:
            raise UserError(
                f"The pickles of {path} do not say in which order their colours are. Give {option}bgr if they were "
                f"made for CLIP4MC's code of 2024, or {option}rgb for that of 2023."
            )
        self._channels = channels
        self._opened = functools.cache(self._open)

    def _split(self, name: str) -> Clips:
        return self._opened(name)

    def _open(self, name: str) -> Clips:
        names = self._listed[name]
        return _PickledClips(_base(self.root, names[0]), names, self.size, self._channels)


class _PickledClips(Clips):
    seconds = USUAL_SECONDS

    def __init__(self, base: Path, names: Sequence[str], size: tuple[int, int], channels: Channels) -> None:
        self._base, self._names, self._size, self._reversed = base, list(map(_posix, names)), size, channels == "bgr"
        self._index = CachedArrays("pickled-clips", self._stamps(), self._listed)
        self.fingerprint = f"{self._index['digest'].item()}-{channels}"
        for clip in spread(len(self), 4):
            self.frames(clip, 1)

    def tokens(self, tokenizer: ClipPairs | None, positions: int) -> CachedArrays:
        return self._index

    def frames(self, clip: int, count: int) -> np.ndarray:
        """Every kth from the first, as in the original, which would go on past `count`."""
        pixels_LHWC = _read_frames(path := self._base / self._names[clip] / VIDEO)
        if pixels_LHWC.shape[1:3] != self._size:
            raise UserError(
                f"{path} has frames of {list(pixels_LHWC.shape[1:3])}, and the first clip {list(self._size)}. "
                "Resize them, or take this clip out of the log file."
            )
        stride = len(pixels_LHWC) // count
        pixels_THWC = pixels_LHWC[::stride][:count] if stride else pixels_LHWC[spread_frames(len(pixels_LHWC), count)]
        return pixels_THWC[..., ::-1] if self._reversed else pixels_THWC

    def names(self) -> Iterator[str]:
        return iter(self._names)

    def texts(self, tokenizer: ClipPairs | None) -> Iterator[str]:
        assert tokenizer
        return (tokenizer.decode(ids.tolist()) for ids in self._index["ids"])

    def _stamps(self) -> str:
        summary = hashlib.sha256()
        for folder in (self._base / name for name in self._names):
            if absent := [file for file in (TEXT, VIDEO) if not (folder / file).is_file()]:
                raise UserError(f"{folder / absent[0]} is missing. Restore it, or take this clip out of the log file.")
            stamps = [stamp(folder / file) for file in (TEXT, VIDEO, SIZE) if (folder / file).exists()]
            summary.update(repr(stamps).encode(errors="replace"))
        return summary.hexdigest()

    def _listed(self) -> dict[str, np.ndarray]:
        log.info(f"Indexing the texts and sizes of {len(self._names):,} clips.")
        folders = [self._base / name for name in self._names]
        texts = [_read_tokens(folder / TEXT) for folder in folders]
        ids_NL = np.zeros((len(texts), max(map(len, texts))), np.int32)
        for row, ids in zip(ids_NL, texts, strict=True):
            row[: len(ids)] = ids
        sizes = np.array([_read_size(folder / SIZE) for folder in folders], np.float32)
        lengths = np.array([(folder / VIDEO).stat().st_size for folder in folders])
        arrays = {"ids": ids_NL, "entity_sizes": sizes, "caption_clips": np.arange(len(texts), dtype=np.int32)}
        return arrays | {"digest": digest([ids_NL, sizes, lengths])}


def _posix(name: str) -> str:
    return name.strip().replace("\\", "/")


def _base(log_file: Path, first: str) -> Path:
    """The log file's folder, or else the working folder, from which the original opens them."""
    for base in (log_file.resolve().parent, Path.cwd()):
        if (base / _posix(first)).is_dir():
            return base
    raise UserError(f"{log_file} lists {first}, which is a folder neither from there nor from here. Correct its paths.")


def _read_frames(path: Path) -> Any:
    content = read_pickled_arrays(path)
    frames = list(content) if isinstance(content, list | tuple) or getattr(content, "ndim", 0) == 4 else []
    kinds = {(getattr(frame, "shape", ()), getattr(frame, "dtype", None)) for frame in frames}
    shape, dtype = kinds.pop() if len(kinds) == 1 else ((), None)
    if shape[2:] != (3,) or 0 in shape or dtype != np.uint8:
        raise UserError(f"{path} does not hold uint8 frames as [count, height, width, 3]. Write it again in that form.")
    return np.asarray(content)


def _read_tokens(path: Path) -> np.ndarray:
    """Up to the end token. In the layout of 2023 they are bare, or the first of a tuple."""
    content = read_pickled_arrays(path)
    tokens = content.get("tokens") if isinstance(content, dict) else content
    if isinstance(tokens, list | tuple) and tokens:
        tokens = np.array(tokens) if all(isinstance(one, int) for one in tokens) else tokens[0]
    if not isinstance(tokens, np.ndarray) or tokens.dtype.kind not in "iu" or tokens.squeeze().ndim != 1:
        raise UserError(f'{path} holds no row of token ids. Write it again, as {{"tokens": ids}}.')
    tokens = tokens.ravel()
    if not tokens.size or tokens.min() < 0 or tokens.max() >= 2**31:
        raise UserError(f"{path} holds impossible token ids. Tokenise its text again with CLIP's tokeniser.")
    return tokens[: tokens.argmax() + 1].astype(np.int32)


def _read_size(path: Path) -> float:
    if not path.exists():
        return np.nan
    try:
        sizes = np.array(files.read_json(path), np.float32)
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON list of numbers ({error}). Repair it, or delete it.") from error
    return float(sizes.max()) if sizes.size else np.nan
