"""CLIP4MC, MineCLIP or CLIP, applied to a caller's clips and texts."""

import argparse
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from vlp_jax import console, files, outputs
from vlp_jax.backbones.clip.model import Partway
from vlp_jax.console import log
from vlp_jax.data.clips.clip_set import Clips
from vlp_jax.data.clips.opening import names_clip_set, open_clips
from vlp_jax.data.clips.original import Channels
from vlp_jax.data.formats.folder import VIDEO_FILE, files_below
from vlp_jax.data.formats.reading import read_sentences
from vlp_jax.data.frames import ClipSpan, frame_info, spread_frames
from vlp_jax.data.layout import pad
from vlp_jax.data.planning import round_up
from vlp_jax.errors import UserError
from vlp_jax.inference import storage
from vlp_jax.inference.index import Index
from vlp_jax.inference.predictor import check_lengths, listed
from vlp_jax.inference.storage import require_faiss, write_graph
from vlp_jax.nn.parameters import variables
from vlp_jax.prepare.build import load_ahead
from vlp_jax.prepare.input_files import pick_files, storable
from vlp_jax.prepare.videos import UnreadableVideoError, Video
from vlp_jax.recipes.clip4mc import plot
from vlp_jax.recipes.clip4mc.model import Clip4mc
from vlp_jax.recipes.clip4mc.plot import Timeline
from vlp_jax.recipes.clip4mc.recipe import FAMILIES, checked_tokens
from vlp_jax.recipes.clip4mc.reward import Reward
from vlp_jax.recipes.clip4mc.weights import video_config
from vlp_jax.train.precision import activation_dtype
from vlp_jax.weights.convert import warn_of_assumed_heads
from vlp_jax.weights.folder import Model, ModelCard, save_model

Clip = str | os.PathLike | np.ndarray  # A path may end in #t=START,END.
MOST_MOMENTS = 1_000_000
_TEXTS_AT_ONCE = _WINDOWS_AT_ONCE = 32


class UnreadableClipError(UserError):
    pass


class VideoEmbedder:
    """A score is `scale` times the inner product of a clip's vector and a text's."""

    def __init__(self, name: str, model: Model) -> None:
        warn_of_assumed_heads(name, model.card)
        self._name, self._model, self._config = name, model, video_config(model.card)
        self._module = Clip4mc(self._config, activation_dtype("auto"))
        self._variables = jax.device_put(variables(model.weights))
        self._apply = jax.jit(self._module.apply, static_argnames="method")
        self.width, self.frames, self.seconds = self._config.embed_width, self._config.frames, self._config.seconds
        self.frame_size, self.scale = self._config.image_size, float(np.exp(model.weights["logit_scale"]))

    @classmethod
    def suits(cls, card: ModelCard) -> bool:
        return card.kind in [kind.name for kind in FAMILIES]

    def embed_texts(self, texts: Iterable[str]) -> np.ndarray:
        """A float32 unit vector for each text. What the model has no positions for is cut off."""
        encoded = self._ids(listed(texts, str, "text", "a string"))
        vectors = [np.zeros((0, self.width), np.float32)]
        for start in range(0, len(encoded), _TEXTS_AT_ONCE):
            rows = encoded[start : start + _TEXTS_AT_ONCE]
            length = min(round_up(max(map(len, rows)), 16), self._config.positions)
            ids_BL = pad([pad(ids, length, np.int32) for ids in rows], round_up(len(rows)), np.int32)
            vectors.append(np.asarray(self._run("text_vectors", Partway.of_texts(jax.device_put(ids_BL))))[: len(rows)])
        return np.concatenate(vectors)

    def embed_clips(self, clips: Iterable[Clip]) -> np.ndarray:
        """A float32 vector for each video file or array of frames."""
        if isinstance(clips, np.ndarray) and clips.ndim == 5:
            clips = list(clips)
        clips = listed(clips, Clip, "clip", "a path or a uint8 array")
        vectors = [self._vectors(self._features(self._frames_of(one, n))[None]) for n, one in enumerate(clips, 1)]
        return np.concatenate(vectors) if vectors else np.zeros((0, self.width), np.float32)

    def score_all(self, texts: Iterable[str], clips: Iterable[Clip]) -> np.ndarray:
        """A row for each clip, and a column for each text."""
        return (self.scale * self.embed_texts(texts) @ self.embed_clips(clips).T).T

    def timeline(self, video: str | os.PathLike[str], texts: Iterable[str], *, window: float | None = None) -> Timeline:
        """The scores of a window of so many seconds, which moves on by one of its frames at a time."""
        if window is not None and not 0.01 <= window <= 3600:
            raise UserError(f"--window is {window}. Give 0.01 to 3600 seconds.")
        text_ND = self.embed_texts(texts)
        try:
            opened, start, end = _open(video)
            count = round(self.frames * max(1, (end - start) / (window or self.seconds or end - start or 1)))
            if count > MOST_MOMENTS:
                raise UserError(f"{video} would have {count:,} windows, over {MOST_MOMENTS:,}. Give a longer --window.")
            edges = np.linspace(start, end, count + 1)
            frames, features = opened.frames((edges[:-1] + edges[1:]) / 2, self.frame_size), []
            while batch := list(itertools.islice(frames, self.frames)):
                features.append(np.asarray(self._features(pad(batch, self.frames, np.uint8)))[: len(batch)])
        except UnreadableVideoError as error:
            raise _unreadable(video, error) from error
        features_LD, firsts = np.concatenate(features), (np.arange(1, count + 1) - self.frames).clip(0).tolist()
        # Until a whole window has passed, the frames so far are repeated, as those of a short clip are.
        picks_WT = np.stack([first + spread_frames(last + 1 - first, self.frames) for last, first in enumerate(firsts)])
        parts = np.split(pad(picks_WT, round_up(count, _WINDOWS_AT_ONCE), int), -(-count // _WINDOWS_AT_ONCE))
        scores = np.concatenate([self.scale * self._vectors(features_LD[part]) @ text_ND.T for part in parts])
        return Timeline(edges[firsts], edges[1:], scores[:count])

    def reward(self, tasks: str | Sequence[str], negatives: Sequence[str]) -> Reward:
        """For environments that all have one task, or each its own."""
        tasks = [tasks] if isinstance(tasks, str) else listed(tasks, str, "task", "a string")
        negatives = listed(negatives, str, "negative", "a string")
        rivals = dict(zip(self._ids(negatives), negatives, strict=True))  # Texts with the same tokens are one prompt.
        rival_EN = np.array([[own != other for other in rivals] for own in self._ids(tasks)], bool)
        if not tasks or not rival_EN.any(1).all():
            raise UserError("A reward needs a task, and another prompt to compare it with. Give both.")
        prompts = (self.embed_texts(tasks), self.embed_texts(rivals.values()), rival_EN)
        return Reward(self._module, self._variables, *prompts, self._fitted)

    def _ids(self, texts: Sequence[str]) -> list[tuple[int, ...]]:
        check_lengths(texts)
        if not (tokenizer := self._model.card.clip_pairs):
            raise UserError(f"{self._name} has no tokeniser. Put CLIP's vocab.json and merges.txt in its folder.")
        positions = self._config.positions
        if any(len(ids) > positions for ids in tokenizer.encode(texts, positions + 1)):
            log.warning(f"{self._name} reads the first {positions - 2} pieces of a text, and longer ones are cut.")
        return list(map(tuple, tokenizer.encode(texts, positions)))

    def _run(self, method: str, given: Any) -> Any:
        return self._apply(self._variables, given, method=method)

    def _features(self, frames_THWC: np.ndarray) -> jax.Array:
        return self._run("frame_features", frames_THWC[None])[0]

    def _vectors(self, features_BTD: Any) -> np.ndarray:
        return np.asarray(self._run("video_vectors", features_BTD))

    def _frames_of(self, clip: Clip, number: int) -> np.ndarray:
        if isinstance(clip, np.ndarray):
            return self._fitted(
                clip[spread_frames(len(clip), self.frames)] if clip.size > 1 else clip, f"Clip {number}"
            )
        try:
            opened, start, end = _open(clip)
            return opened.clip(start, end, self.frames, self.frame_size)
        except UnreadableVideoError as error:
            raise _unreadable(clip, error) from error

    def _fitted(self, frames: Any, name: str) -> np.ndarray:
        """As [count, height, width, 3], at the model's size."""
        try:
            frames = np.asarray(frames)
        except ValueError as error:
            raise UserError(f"{name} has frames of several sizes. Give them one size.") from error
        if frames.dtype != np.uint8 or frames.ndim != 4 or not frames.size or 3 not in frames.shape[1::2]:
            raise UserError(
                f"{name} is {frames.dtype} {list(frames.shape)}. Give RGB values from 0 to 255 as uint8, in the shape "
                "[count, height, width, 3] or [count, 3, height, width]."
            )
        frames = frames if frames.shape[3] == 3 else frames.transpose(0, 2, 3, 1)
        if frames.shape[1:3] == self.frame_size:
            return frames
        pictures = (Image.fromarray(one).resize(self.frame_size[::-1], Image.Resampling.BICUBIC) for one in frames)
        return np.stack([np.asarray(picture) for picture in pictures])


def _open(clip: str | os.PathLike[str]) -> tuple[Video, float, float]:
    name = str(Path(clip).expanduser())
    span = ClipSpan(name) if os.path.isfile(name) else ClipSpan.of(name)  # noqa: PTH113 - False for an impossible name
    if span.start is not None and span.end is not None and span.end < span.start:
        raise UserError(f"{name} ends before it starts. Write VIDEO#t=START,END.")
    video = Video.open(Path(span.video))
    return video, *video.bounds(span.start, span.end)


def _unreadable(clip: object, error: UnreadableVideoError) -> UnreadableClipError:
    return UnreadableClipError(f"{clip} cannot be read: {error}. Give a whole video file, such as an MP4.")


class VideoModel(VideoEmbedder):
    """CLIP4MC, MineCLIP, or a plain CLIP, which averages the frames."""

    def index(
        self,
        source: str | os.PathLike[str],
        out: str | os.PathLike[str],
        *,
        splits: Sequence[str] = (),
        captions: str | os.PathLike[str] | Sequence[str] = (),
        approximate: bool = False,
        channels: Channels | None = None,
    ) -> Index:
        """Indexes a video, a folder of them, or a data set with its captions. `captions` adds sentences, or a file."""
        name, folder = os.fspath(source), Path(out).expanduser()
        files.require_vacant(folder)
        if approximate:
            require_faiss()
        self.embed_texts([])  # An index is of no use without a tokeniser.
        sentences = read_sentences(Path(captions)) if isinstance(captions, str | os.PathLike) else list(captions)
        texts: dict[tuple[str, str | None], None] = {}
        if names_clip_set(name):
            data = open_clips(name, channels, "--channels=")
            data.require_size(self.frame_size, self._name)
            parts = [data.split(split) for split in ([splits] if isinstance(splits, str) else splits or data.splits)]
            texts, clips, videos = self._captions(parts), self._stored(parts), data.videos
        elif splits or channels:
            raise UserError(f"{name} is not a data set. Leave out --split and --channels.")
        else:
            videos, names = videos_at(name)
            clips = self._cut(videos, names)
        texts |= {(sentence, None): None for sentence in sentences}
        with files.staged(folder) as draft:
            save_model(self._model, draft / storage.MODEL)  # First, to learn early whether it can be written.
            text_ND = self.embed_texts(text for text, _ in texts)
            vectors = {clip: self.embed_clips([frames])[0] for clip, frames in clips}
            if not vectors:
                raise UserError(f"No video in {name} can be read. Give files such as MP4s.")
            if not all(np.isfinite(rows).all() for rows in (text_ND, *vectors.values())):
                raise UserError(f"{self._name} gives NaN for some clips or captions. Check its weights.")

            made, place = frame_info(self.frames, self.frame_size), str(videos.resolve()) if videos else None
            manifest = storage.Manifest(self.width, len(vectors), len(texts), None, [], made, place)
            clip_side, text_side = storage.sides(draft, manifest)
            _write_side(clip_side, vectors, np.stack(list(vectors.values())), approximate)
            _write_side(text_side, texts, text_ND, approximate)
            manifest.save(draft)
        log.info(f"Wrote {folder}: {manifest.images:,} clips and {manifest.captions:,} captions.")
        return Index(folder)

    def _captions(self, parts: Sequence[Clips]) -> dict[tuple[str, str | None], None]:
        found: dict[tuple[str, str | None], None] = {}
        for part in parts:
            tokenizer, names = self._model.card.clip_pairs, list(part.names())
            checked_tokens(part, self._config, tokenizer)
            found |= {(text, names[n]): None for text, n in zip(part.texts(tokenizer), part.caption_clips, strict=True)}
        return found

    def _stored(self, parts: Sequence[Clips]) -> Iterator[tuple[str, np.ndarray]]:
        """A clip that is in several splits comes once."""
        places = {name: (part, number) for part in parts for number, name in enumerate(part.names())}
        with console.progress("Encoding", len(places)) as show:
            for done, (name, (part, number)) in enumerate(places.items(), 1):
                yield name, part.frames(number, self.frames)
                show(done, "clips")

    def _cut(self, folder: Path, names: Sequence[str]) -> Iterator[tuple[str, np.ndarray]]:
        """Each video in equal clips, of about the length that the model was trained on."""
        names, skipped = storable(names)
        for name, reason in skipped.items():
            log.warning(f"{folder / name} is left out: {reason}.")
        with console.progress("Encoding", len(names)) as show:
            for done, name in enumerate(names, 1):
                try:
                    yield from self._clips_of(Video.open(folder / name), name)
                except UnreadableVideoError as error:
                    log.warning(f"{folder / name} is left out: {error}.")
                show(done, "videos")

    def _clips_of(self, video: Video, name: str) -> Iterator[tuple[str, np.ndarray]]:
        count = max(1, round(video.seconds / max(self.seconds, 0.5)))
        edges = np.linspace(0, video.seconds, count + 1).tolist()
        spans = [str(ClipSpan(name, *ends)) for ends in itertools.pairwise(edges)] if count > 1 else [name]

        def read(clip: str) -> np.ndarray | str:
            span = ClipSpan.of(clip) if count > 1 else ClipSpan(clip)
            try:
                return video.clip(span.start, span.end, self.frames, self.frame_size)
            except UnreadableVideoError as error:
                return str(error)

        for clip, frames in zip(spans, load_ahead(read, spans), strict=True):
            if isinstance(frames, str):
                log.warning(f"{clip} is left out: {frames}.")
            else:
                yield clip, frames


def _write_side(side: storage.Side, records: Iterable[object], vectors_ND: np.ndarray, approximate: bool) -> None:
    side.write_records(records)
    if side.count:
        side.write_vectors([(range(side.count), vectors_ND)])
        if approximate:
            write_graph(side)


def videos_at(source: str) -> tuple[Path, list[str]]:
    """A folder, and the names in it of the video `source`, or of all videos below `source`."""
    path = Path(source).expanduser()
    if not path.is_dir():
        if not path.exists():
            raise UserError(f"{source} does not exist. Give a video, or a folder of videos.")
        return path.parent, [path.name]
    if not (names := pick_files(path, files_below(path), VIDEO_FILE, "videos")):
        raise UserError(f"{source} holds no videos. Give a folder with files such as MP4s.")
    return path, names


def video_rows(model: VideoModel, args: argparse.Namespace, texts: Sequence[str]) -> Iterator[dict[str, Any]]:
    if not args.sources or not texts:
        raise UserError(f'{args.model} scores videos against sentences. Give a video, and --text "milk a cow".')
    videos: dict[str, bool] = {}  # Whether each was found in a folder: one bad file does not stop that.
    for source in args.sources:
        folder, names = videos_at(source) if Path(source).expanduser().is_dir() else (None, [source])
        videos |= {str(folder / name) if folder else name: bool(folder) for name in names}
    if args.plot:
        plot.check(args.plot, len(videos), len(texts))
        outputs.require_replaceable(args.plot.expanduser(), "predict", "--plot")
    timelines: dict[str, Timeline] = {}
    for video, found in videos.items():
        try:
            own = timelines[video] = model.timeline(video, texts, window=args.window)
        except UnreadableClipError as error:
            if not found:
                raise
            log.warning(f"{video} is left out: {error.__cause__}.")
            continue
        for start, end, scores in zip(own.starts.tolist(), own.ends.tolist(), own.scores.tolist(), strict=True):
            scored = [{"text": text, "score": score} for text, score in zip(texts, scores, strict=True)]
            yield {"video": video, "start": round(start, 3), "end": round(end, 3), "scores": scored}
    if not timelines:
        raise UserError(f"None of the {len(videos)} videos can be read. Give files such as MP4s.")
    if args.plot:
        with outputs.writing(args.plot.expanduser(), "predict", "--plot"):
            plot.write_plot(args.plot.expanduser(), timelines, texts)
        log.info(f"Wrote {args.plot}")
