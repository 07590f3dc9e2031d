"""What the models of videos share: vectors of clips, scores over time, rewards, and an index of clips.

A model provides a feature for each frame, and a way to pool a clip's features. So a frame is encoded once, however many
windows it is in.
"""

import abc
import functools
import hashlib
import os
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np
import tokenizers

from vlp_jax import outputs
from vlp_jax.backbones.clip.inputs import text_lengths
from vlp_jax.console import log
from vlp_jax.data.clips.clip_set import Clips, ClipSet
from vlp_jax.data.clips.frames import ClipSpan, spread_frames
from vlp_jax.data.clips.opening import names_clip_set, open_clips
from vlp_jax.data.formats.paths import IMAGE_FILE, VIDEO_FILE, files_below
from vlp_jax.data.packing import pad, round_up
from vlp_jax.data.store import is_prepared
from vlp_jax.errors import UserError
from vlp_jax.inference.clips import Clip, ClipReader, UnreadableClipError, opened_clip
from vlp_jax.inference.indexing import DualEncoder
from vlp_jax.inference.photos import Photo, checked_photos, decoded, unreadable
from vlp_jax.inference.predictor import TEXT_FLAGS, Flag, Request, ResultRow, checked_list, checked_texts
from vlp_jax.inference.reward import Pooling, Reward
from vlp_jax.inference.sources import (
    CaptionRecord,
    Encoded,
    Encoding,
    FolderSource,
    IndexRequest,
    Part,
    Source,
    find_media,
    location_of,
)
from vlp_jax.inference.storage import Medium, SourceInfo
from vlp_jax.inference.timeline import Timeline, check_plot, write_plot
from vlp_jax.iterators import batched, load_ahead, map_arrays
from vlp_jax.nn.replicas import warm_up_counts
from vlp_jax.prepare.input_files import file_stamp
from vlp_jax.prepare.videos import UnreadableVideoError, Video
from vlp_jax.weights.folder import ClipTokenizer

TEXTS_AT_ONCE = 32
_MOST_WINDOWS = 1_000_000
_WINDOWS_AT_ONCE = 32
_OPEN_VIDEOS = 8

WINDOW = Flag("--window", "seconds of a video scored at a time (default: the model's)", float, "S")
PLOT = Flag("--plot", "also draw the videos' scores, as PNG, SVG or PDF", Path, "FILE")


class VideoModel(DualEncoder):
    """A model that scores clips against texts: CLIP4MC, MineCLIP, or a CLIP or SigLIP, which averages the frames.

    A score is `scale` times the inner product of a clip's vector and a text's, plus `bias`.
    """

    flags: ClassVar[Sequence[Flag]] = (*TEXT_FLAGS, WINDOW, PLOT)
    media: ClassVar[Sequence[Medium]] = ("videos",)  # what it indexes of a folder

    frames: int  # how many it reads of a clip
    frame_size: tuple[int, int]  # their height and width
    seconds: float  # the length of a typical clip
    _texts_at_once: int  # in one device's batch
    _pooling: Pooling

    @abc.abstractmethod
    def _frame_features(self, frames_BTHWC: np.ndarray) -> jax.Array | np.ndarray:
        """Return a feature for each uint8 frame, in the shape [B, T, D]."""

    @abc.abstractmethod
    def _stream_frames(self, frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield the feature of each uint8 frame, using all devices."""

    @abc.abstractmethod
    def _stream_clips(self, clips: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield the vector of each clip's uint8 frames, using all devices."""

    @abc.abstractmethod
    def _text_vectors(self, texts: Sequence[str]) -> np.ndarray:
        """Return a float32 unit vector for each of up to `TEXTS_AT_ONCE` checked texts."""

    # Vectors and scores.

    def embed_texts(self, texts: Iterable[str]) -> np.ndarray:
        """Return a float32 unit vector for each text. What the model has no positions for is cut off."""
        return self._stacked(self.stream_texts(checked_texts(texts)))

    def stream_texts(self, texts: Sequence[str]) -> Iterator[np.ndarray]:
        positions = self.config.positions
        if texts:
            self._tokenizer().require_readable(texts, self.name)
        was_warned = False
        for batch in batched(map(_encodable, texts), TEXTS_AT_ONCE):
            if not was_warned and any(len(ids) > positions for ids in self._tokenizer().encode(batch, positions + 1)):
                log.warning(f"{self.name} reads the first {positions} tokens of a text, and longer ones are cut.")
                was_warned = True
            yield from self._text_vectors(batch)

    def embed_clips(self, clips: Iterable[Clip]) -> np.ndarray:
        """Return a float32 vector for each video file or array of frames."""
        if isinstance(clips, np.ndarray) and clips.ndim == 5:
            clips = list(clips)
        numbered = enumerate(checked_list(clips, Clip, "clip", "a path or a uint8 array"), 1)
        frames = load_ahead(lambda item: self._reader.read(item[1], f"Clip {item[0]}"), numbered)
        return self._stacked(self._stream_clips(frames))

    def embed_images(self, images: Iterable[Photo]) -> np.ndarray:
        """Return a float32 vector for each photo, as that of a clip in which nothing moves."""

        def still_clip(photo: Photo) -> np.ndarray:
            image = decoded(photo)
            if isinstance(image, str):
                raise unreadable(photo, image)
            return self._reader.resize(np.asarray(image)[None], "An image").repeat(self.frames, 0)

        return self._stacked(self._stream_clips(load_ahead(still_clip, checked_photos(images))))

    def embed_media(self, media: Iterable[Any], /) -> np.ndarray:
        return self.embed_clips(media)

    def score_all(self, texts: Iterable[str], clips: Iterable[Any]) -> np.ndarray:
        """Return a row of scores for each clip, or picture if the model reads those, with a column for each text."""
        text_ND = self.embed_texts(texts)
        return self._scores(self.embed_media(clips), text_ND)

    def timeline(self, video: str | os.PathLike[str], texts: Iterable[str], *, window: float | None = None) -> Timeline:
        """Score the texts in a window of so many seconds, which moves on by one of its frames at a time."""
        _check_window(window)
        return self._timeline(video, self.embed_texts(texts), window)

    def reward(self, tasks: str | Sequence[str], negatives: Sequence[str]) -> Reward:
        """Return the reward for environments that all have one task, or each its own."""
        tasks = checked_texts([tasks] if isinstance(tasks, str) else tasks, "task")
        negatives = checked_texts(negatives, "negative")
        rivals = dict(zip(self._token_ids(negatives), negatives, strict=True))  # Equal tokens make one prompt.
        rival_EN = np.array([[task != rival for rival in rivals] for task in self._token_ids(tasks)], bool)
        if not tasks or not rival_EN.any(1).all():
            raise UserError("A reward needs a task, and another prompt to compare it with. Give both.")
        task_ED, negative_ND = self.embed_texts(tasks), self.embed_texts(rivals.values())
        return Reward(self._reader, self._frame_features, self._pooling, self.scale, task_ED, negative_ND, rival_EN)

    def standalone_tokenizer(self) -> tokenizers.Tokenizer:
        return self._tokenizer().standalone(self.config.positions)

    # Warming up.

    def _warm_up_texts(self) -> None:
        for length in text_lengths(self.config):
            text = "a " * (length - 2)  # Each word is a token, and two marks fill the rest.
            for count in warm_up_counts(self._texts_at_once):
                self._text_vectors([text] * min(count, TEXTS_AT_ONCE))

    def _warm_up_images(self) -> None:
        clip_THWC = np.zeros((self.frames, *self.frame_size, 3), np.uint8)
        for count in warm_up_counts(1):
            self.embed_clips([clip_THWC] * count)

    # Indexing.

    def open_source(self, request: IndexRequest) -> Source:
        self._tokenizer()  # An index is of no use without one.
        if names_clip_set(request.source) and not _has_media_beside_log(request):
            return _ClipSetSource(self, request)
        return FolderSource(lambda: self, request, self.media, clip_seconds=self.seconds)

    def encode_files(self, folder: FolderSource, parts: Sequence[Part]) -> Iterator[Encoded]:
        open_video = functools.lru_cache(_OPEN_VIDEOS)(Video.open)
        opening = threading.Lock()  # Opening reads the whole file, which one thread should do for all its clips.

        def read(part: Part) -> np.ndarray | str:
            span = ClipSpan.of(f"video{part.fragment}")
            try:
                with opening:
                    video = open_video(folder.video(part.number))
                return video.clip(span.start, span.end, self.frames, self.frame_size)
            except UnreadableVideoError as error:
                return str(error)

        for part, vector_D in map_arrays(self._stream_clips, zip(parts, load_ahead(read, parts), strict=True)):
            yield part, vector_D if isinstance(vector_D, str) else Encoding(vector_D)

    def _check_clip_set(self, data: ClipSet, splits: Sequence[Clips]) -> None:
        """Refuse a data set whose frames or captions the model cannot read."""
        if not data.has_texts and not self.model.card.clip_pairs:
            raise UserError(
                f"The captions of {data.root} are CLIP's tokens, and {self.name} has another tokeniser. "
                "Index it with a CLIP4MC or a CLIP."
            )

    # The command.

    def predict_rows(self, request: Request) -> Iterator[ResultRow]:
        """Yield the scores of each window of each video, and then draw the chart that --plot asks for."""
        texts = request.sentences()
        if not request.inputs or not texts:
            raise UserError(f'{self.name} scores videos against sentences. Give a video, and --text "milk a cow".')
        videos: dict[str, bool] = {}
        for source in request.inputs:
            if Path(source).expanduser().is_dir():
                folder, names, _ = find_media(source, self.media)
                videos |= {str(folder / name): True for name in names}
            else:
                videos[source] = False
        self._check_video_flags(request, len(videos), len(texts))
        done = request.progress.begin(video_keys(videos))
        readable = yield from self._video_rows(request, videos, texts, self.embed_texts(texts), first=0, done=done)
        if not readable and not done:
            raise UserError(f"None of the {len(videos)} videos can be read. Give files such as MP4s.")

    def format_row(self, row: ResultRow) -> list[list[str]]:
        window = [row["video"], f"{row['start']:.2f}", f"{row['end']:.2f}"]
        return [[*window, f"{scored['score']:.4f}", scored["text"]] for scored in row["scores"]]

    def table_rows(self, row: ResultRow) -> list[ResultRow]:
        window = {name: row[name] for name in ("video", "start", "end")}
        return [window | scored for scored in row["scores"]]

    def _check_video_flags(self, request: Request, videos: int, texts: int) -> None:
        """Refuse a --window or a --plot that cannot be, before anything is scored."""
        _check_window(request[WINDOW])
        if request[PLOT]:
            check_plot(request[PLOT], videos, texts)
            outputs.require_replaceable(request[PLOT].expanduser(), "predict", "--plot")

    def _video_rows(
        self,
        request: Request,
        videos: Mapping[str, bool],
        texts: Sequence[str],
        text_ND: np.ndarray,
        *,
        first: int,
        done: int,
    ) -> Generator[ResultRow, None, int]:
        """Yield the videos' windows, and return how many were read. `videos` says if each was found in a folder.

        They are the command's inputs from the number `first` on, and those before the number `done` are skipped.
        """
        timelines = {}
        readable = 0
        for number, (video, is_in_folder) in enumerate(videos.items(), first):
            if number < done:
                continue
            try:
                timeline = self._timeline(video, text_ND, request[WINDOW])
            except UnreadableClipError as error:
                if not is_in_folder:  # One bad file does not stop a folder.
                    raise
                log.warning(f"{video} is left out: {error.__cause__}.")
                continue
            readable += 1
            yield from _window_rows(video, timeline, texts)
            if request[PLOT]:  # The chart needs them all, so none counts as done.
                timelines[video] = timeline
            else:
                request.progress.reach(number + 1)
        if timelines:
            plot = request[PLOT].expanduser()
            with outputs.writing(plot, "predict", "--plot"):
                write_plot(plot, timelines, texts)
            log.info(f"Wrote {request[PLOT]}")
        return readable

    # Helpers.

    @property
    def _reader(self) -> ClipReader:
        return ClipReader(self.frames, self.frame_size)

    def _tokenizer(self) -> ClipTokenizer:
        """Return the tokeniser. A model without one still loads, because it can embed clips."""
        if not self.model.card.clip_tokenizer:
            raise UserError(
                f"{self.name} has no tokeniser. Put CLIP's vocab.json and merges.txt, or SigLIP's tokenizer.json, "
                "in its folder."
            )
        return self.model.card.clip_tokenizer

    def _token_ids(self, texts: Sequence[str]) -> list[tuple[int, ...]]:
        return list(map(tuple, self._tokenizer().encode(list(map(_encodable, texts)), self.config.positions)))

    def _stacked(self, vectors: Iterable[np.ndarray]) -> np.ndarray:
        return np.array(list(vectors), np.float32).reshape(-1, self.width)

    def _scores(self, vectors_ID: np.ndarray, text_ND: np.ndarray) -> np.ndarray:
        return self.scale * vectors_ID @ text_ND.T + self.bias

    def _clip_vectors(self, features_BTD: jax.Array | np.ndarray) -> np.ndarray:
        return np.asarray(_pooled(self._pooling, features_BTD))

    def _timeline(self, video: str | os.PathLike[str], text_ND: np.ndarray, window: float | None) -> Timeline:
        edges, features_LD = self._sampled_features(video, window or self.seconds)
        count = len(edges) - 1  # A window ends with each frame.
        firsts = (np.arange(1, count + 1) - self.frames).clip(0).tolist()
        # Until a whole window has passed, the frames so far are repeated, as those of a short clip are.
        picks_WT = np.stack([first + spread_frames(last + 1 - first, self.frames) for last, first in enumerate(firsts)])
        batches = pad(picks_WT, round_up(count, _WINDOWS_AT_ONCE), int).reshape(-1, _WINDOWS_AT_ONCE, self.frames)
        scores = [self._scores(self._clip_vectors(features_LD[picks_BT]), text_ND) for picks_BT in batches]
        return Timeline(edges[firsts], edges[1:], np.concatenate(scores)[:count])

    def _sampled_features(self, clip: str | os.PathLike[str], window: float) -> tuple[np.ndarray, np.ndarray]:
        """Cut a video into `frames` steps a window, and return their edges and the features of each one's middle."""
        with opened_clip(clip) as (video, start, end):
            window = window or end - start or 1
            count = round(self.frames * max(1, (end - start) / window))
            if count > _MOST_WINDOWS:
                raise UserError(f"{clip} would have {count:,} windows, over {_MOST_WINDOWS:,}. Give a longer --window.")
            edges = np.linspace(start, end, count + 1)
            frames = video.frames((edges[:-1] + edges[1:]) / 2, self.frame_size)
            return edges, np.stack(list(self._stream_frames(frames)))


class _ClipSetSource(Source):
    """The clips of a data set, with their captions. A clip or a caption that is in several splits comes once."""

    def __init__(self, model: VideoModel, request: IndexRequest) -> None:
        super().__init__(lambda: model)
        data = open_clips(request.source, request.channels, "--channels=")
        self._model = model
        self._splits = [data.split(name) for name in request.splits or data.splits]
        model._check_clip_set(data, self._splits)
        places = {name: (split, number) for split in self._splits for number, name in enumerate(split.names())}
        self._places = list(places.values())
        self.names = list(places)
        self.info = SourceInfo(
            location_of(request.source),
            is_data_set=True,
            media=["videos"],
            pictures=str(data.videos.resolve()) if data.videos else None,
            chosen_splits=list(request.splits),
            channels=request.channels,
        )

    def stamp(self, number: int) -> str:
        split, clip = self._places[number]
        return f"{split.fingerprint} {clip}"

    def digest(self, number: int) -> str:
        return hashlib.sha256(self._frames(number).tobytes()).hexdigest()

    def encode(self, parts: Sequence[Part]) -> Iterator[Encoded]:
        def read(part: Part) -> np.ndarray:
            return self._model._reader.resize(self._frames(part.number), self.names[part.number])

        return zip(parts, map(Encoding, self._model._stream_clips(load_ahead(read, parts))), strict=True)

    def captions(self) -> Iterable[CaptionRecord]:
        captions: dict[CaptionRecord, None] = {}
        for split in self._splits:
            names = list(split.names())
            for text, clip in zip(split.texts(self._model.model.card.clip_pairs), split.caption_clips, strict=True):
                captions[text, names[clip]] = None
        return captions

    def _frames(self, number: int) -> np.ndarray:
        split, clip = self._places[number]
        return split.frames(clip, self._model.frames)


def video_keys(videos: Iterable[str]) -> list[str]:
    """Return something for each video that differs once it has been touched."""
    return [f"{name} {file_stamp(Path(ClipSpan.of(name).video).expanduser())}" for name in videos]


@jax.jit
def _pooled(pooling: Pooling, features_BTD: jax.Array) -> jax.Array:
    return pooling(features_BTD)


def _has_media_beside_log(request: IndexRequest) -> bool:
    """Tell a folder of photos or videos that happens to hold a log.json from CLIP4MC's pickles, which need channels."""
    folder = Path(request.source).expanduser()
    if request.channels or not folder.is_dir() or is_prepared(folder):
        return False
    return any(IMAGE_FILE.search(name) or VIDEO_FILE.search(name) for name in files_below(folder))


def _encodable(text: str) -> str:
    """Replace the bytes of a command line that are not Unicode, which a tokeniser would refuse."""
    return text.encode(errors="replace").decode()


def _check_window(window: float | None) -> None:
    if window is not None and not 0.01 <= window <= 3600:
        raise UserError(f"--window is {window}. Give 0.01 to 3600 seconds.")


def _window_rows(video: str, timeline: Timeline, texts: Sequence[str]) -> Iterator[ResultRow]:
    windows = zip(timeline.starts.tolist(), timeline.ends.tolist(), timeline.scores.tolist(), strict=True)
    for start, end, scores in windows:
        scored = [{"text": text, "score": score} for text, score in zip(texts, scores, strict=True)]
        yield {"video": video, "start": round(start, 3), "end": round(end, 3), "scores": scored}
