"""CLIP4MC's own data, read in place.

Its "log file" is `{"train": [FOLDER, ...], "test": [FOLDER, ...]}`, and may have other splits. Paths start from its
folder, or else from the working folder. Each folder is one clip, and is read in place:

- `video_input.pkl`: uint8 frames, `[L, height, width, 3]`, as an array or a list. All clips have one size.
- `text_input.pkl`: CLIP's token ids, as an array or tensor: under the key `tokens`, bare, or first in a tuple.
- `size.json`, optional: The entity's share of each frame.
"""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.data.cached import CachedArrays, digest, evenly_spaced, stamp
from vlp_jax.data.clips.clip_set import Clips, ClipSet
from vlp_jax.data.clips.frames import USUAL_FRAMES, USUAL_SECONDS, spread_frames
from vlp_jax.data.formats.entries import split_name
from vlp_jax.data.pickles import read_pickled_arrays
from vlp_jax.data.tokenizers.clip_pairs import ClipPairs
from vlp_jax.errors import UserError

Channels = Literal["bgr", "rgb"]  # the order of the colours in the pickles

_TEXT_FILE = "text_input.pkl"
_VIDEO_FILE = "video_input.pkl"
_SIZE_FILE = "size.json"
_LOG_FORM = 'It should be {"train": [FOLDER, ...], "test": [FOLDER, ...]}. Captions go through `vlp-jax prepare`.'


class PickledClipSet(ClipSet):
    """The clips that a log file lists. `option` is how the user would state `channels`, for the message that asks."""

    has_texts = False
    frames = USUAL_FRAMES

    def __init__(self, path: Path, channels: Channels | None, option: str) -> None:
        self.root = path
        self._folders = _read_log_file(path)
        self.splits = list(self._folders)
        first = self._folders[self.splits[0]][0]
        self.size = _read_frames(_find_base(path, first) / _posix(first) / _VIDEO_FILE).shape[1:3]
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
        folders = self._folders[name]
        return _PickledClips(_find_base(self.root, folders[0]), folders, self.size, self._channels)


class _PickledClips(Clips):
    """One split. Its tokens and sizes are indexed once, and a clip's frames are read when they are asked for."""

    seconds = USUAL_SECONDS

    def __init__(self, base: Path, names: Sequence[str], size: tuple[int, int], channels: Channels) -> None:
        self._base = base
        self._names = [_posix(name) for name in names]
        self._size = size
        self._channels = channels
        self._index = CachedArrays("pickled-clips", self._digest_of_stamps(), self._build_index)
        self.fingerprint = f"{self._index['digest'].item()}-{channels}"
        for clip in evenly_spaced(len(self), 4):  # A few are read now, so that bad frames show before training starts.
            self.frames(clip, 1)

    def tokens(self, tokenizer: ClipPairs | None, positions: int) -> CachedArrays:
        return self._index

    def frames(self, clip: int, count: int) -> np.ndarray:
        """Return every kth frame from the first, as the original does, although that would go on past `count`."""
        path = self._base / self._names[clip] / _VIDEO_FILE
        pixels_LHWC = _read_frames(path)
        if pixels_LHWC.shape[1:3] != self._size:
            raise UserError(
                f"{path} has frames of {list(pixels_LHWC.shape[1:3])}, and the first clip {list(self._size)}. "
                "Resize them, or take this clip out of the log file."
            )
        stride = len(pixels_LHWC) // count
        pixels_THWC = pixels_LHWC[::stride][:count] if stride else pixels_LHWC[spread_frames(len(pixels_LHWC), count)]
        return pixels_THWC[..., ::-1] if self._channels == "bgr" else pixels_THWC

    def names(self) -> Iterator[str]:
        return iter(self._names)

    def texts(self, tokenizer: ClipPairs | None) -> Iterator[str]:
        assert tokenizer
        return (tokenizer.decode(ids.tolist()) for ids in self._index["ids"])

    def _digest_of_stamps(self) -> str:
        """Return a digest that changes when any clip's file does. Refuse a clip that lacks a pickle."""
        summary = hashlib.sha256()
        for name in self._names:
            text, video, size = (self._base / name / file for file in (_TEXT_FILE, _VIDEO_FILE, _SIZE_FILE))
            for path in (text, video):
                if not path.is_file():
                    raise UserError(f"{path} is missing. Restore it, or take this clip out of the log file.")
            stamps = [stamp(path) for path in (text, video, size) if path.exists()]
            summary.update(repr(stamps).encode(errors="replace"))
        return summary.hexdigest()

    def _build_index(self) -> dict[str, np.ndarray]:
        log.info(f"Indexing the texts and sizes of {len(self._names):,} clips.")
        folders = [self._base / name for name in self._names]
        texts = [_read_tokens(folder / _TEXT_FILE) for folder in folders]
        ids_NL = np.zeros((len(texts), max(map(len, texts))), np.int32)
        for row, ids in zip(ids_NL, texts, strict=True):
            row[: len(ids)] = ids
        entity_sizes = np.array([_read_entity_size(folder / _SIZE_FILE) for folder in folders], np.float32)
        video_bytes = np.array([(folder / _VIDEO_FILE).stat().st_size for folder in folders])
        return {
            "ids": ids_NL,
            "entity_sizes": entity_sizes,
            "caption_clips": np.arange(len(texts), dtype=np.int32),
            "digest": digest([ids_NL, entity_sizes, video_bytes]),
        }


def _read_log_file(path: Path) -> dict[str, list[str]]:
    """Return the clips' folders of each split that has any."""
    try:
        document = files.read_json_object(path)
    except UserError as error:
        raise UserError(f"{error} If it holds captions, make a data set of it with `vlp-jax prepare`.") from error
    folders_by_split: dict[str, list[str]] = {}
    for split, folders in document.items():
        if not folders:
            continue
        if not isinstance(folders, list) or not all(isinstance(folder, str) for folder in folders):
            raise UserError(f"{path} is not CLIP4MC's log file: {split} is not a list of folders. {_LOG_FORM}")
        folders_by_split.setdefault(split_name(split), []).extend(folders)  # Karpathy's restval joins train.
    if not folders_by_split:
        raise UserError(f"{path} lists no clips. {_LOG_FORM}")
    return folders_by_split


def _find_base(log_file: Path, first: str) -> Path:
    """Return the folder from which the `first` clip is found: the log file's, or as in the original the working one."""
    for base in (log_file.resolve().parent, Path.cwd()):
        if (base / _posix(first)).is_dir():
            return base
    raise UserError(f"{log_file} lists {first}, which is a folder neither from there nor from here. Correct its paths.")


def _posix(name: str) -> str:
    return name.strip().replace("\\", "/")


def _read_frames(path: Path) -> np.ndarray:
    """Return the frames in a pickle, which holds one array or a list of them, as uint8 [count, height, width, 3]."""
    content = read_pickled_arrays(path)
    frames = list(content) if isinstance(content, list | tuple) or getattr(content, "ndim", 0) == 4 else []
    shapes_and_types = {(getattr(frame, "shape", ()), getattr(frame, "dtype", None)) for frame in frames}
    if len(shapes_and_types) == 1:
        shape, dtype = shapes_and_types.pop()
        if shape[2:] == (3,) and 0 not in shape and dtype == np.uint8:
            return np.asarray(content)
    raise UserError(f"{path} does not hold uint8 frames as [count, height, width, 3]. Write it again in that form.")


def _read_tokens(path: Path) -> np.ndarray:
    """Return the token ids in a pickle, up to the end token, which has the largest id.

    They are under "tokens". In the layout of 2023 they are bare, or the first of a tuple.
    """
    content = read_pickled_arrays(path)
    tokens = content.get("tokens") if isinstance(content, dict) else content
    if isinstance(tokens, list | tuple) and tokens:
        tokens = np.array(tokens) if all(isinstance(token, int) for token in tokens) else tokens[0]
    if not isinstance(tokens, np.ndarray) or tokens.dtype.kind not in "iu" or tokens.squeeze().ndim != 1:
        raise UserError(f'{path} holds no row of token ids. Write it again, as {{"tokens": ids}}.')
    tokens = tokens.ravel()
    if not tokens.size or tokens.min() < 0 or tokens.max() >= 2**31:
        raise UserError(f"{path} holds impossible token ids. Tokenise its text again with CLIP's tokeniser.")
    return tokens[: tokens.argmax() + 1].astype(np.int32)


def _read_entity_size(path: Path) -> float:
    """Return the largest of a clip's entity sizes, or NaN if it has none."""
    if not path.exists():
        return np.nan
    try:
        sizes = np.array(files.read_json(path), np.float32)
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON list of numbers ({error}). Repair it, or delete it.") from error
    return float(sizes.max()) if sizes.size else np.nan
