"""CLIP4MC, MineCLIP or CLIP in use: vectors, scores over time, rewards, and an index of clips."""

import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from vlp_jax import outputs
from vlp_jax.backbones.clip.model import TowerState
from vlp_jax.console import log
from vlp_jax.data.clips.clip_set import Clips
from vlp_jax.data.clips.frames import frame_info, spread_frames
from vlp_jax.data.clips.opening import names_clip_set, open_clips
from vlp_jax.data.packing import pad, round_up
from vlp_jax.data.tokenizers.clip_pairs import ClipPairs
from vlp_jax.errors import UserError
from vlp_jax.inference.batching import Buckets, batched
from vlp_jax.inference.clips import Clip, ClipReader, UnreadableClipError, find_videos, opened_clip
from vlp_jax.inference.indexing import DualEncoder, IndexContents, IndexRequest, TableContents
from vlp_jax.inference.predictor import TEXT_FLAGS, Flag, Request, ResultRow, checked_list, checked_texts
from vlp_jax.nn.parameters import variables
from vlp_jax.recipes.clip4mc.model import Clip4mc, Clip4mcConfig
from vlp_jax.recipes.clip4mc.recipe import FAMILIES, checked_tokens
from vlp_jax.recipes.clip4mc.reward import Reward
from vlp_jax.recipes.clip4mc.timeline import Timeline, check_plot, write_plot
from vlp_jax.recipes.clip4mc.weights import video_config
from vlp_jax.train.recipe import activation_dtype
from vlp_jax.weights.folder import Model

_MOST_WINDOWS = 1_000_000
_TEXTS_AT_ONCE = _WINDOWS_AT_ONCE = 32
_CAPTIONS_IN_MEMORY = 8192  # vectors, while indexing
_CaptionRecord = tuple[str, str | None]  # a text, and the name of its clip

_WINDOW = Flag("--window", "seconds scored at a time (default: as trained)", float, "S")
_PLOT = Flag("--plot", "also draw the scores, as PNG, SVG or PDF", Path, "FILE")


class VideoModel(DualEncoder):
    """CLIP4MC, MineCLIP, or a plain CLIP, which averages the frames.

    A score is `scale` times the inner product of a clip's vector and a text's.
    """

    families = FAMILIES
    title = "a video model"
    flags = (*TEXT_FLAGS, _WINDOW, _PLOT)
    reads_clips = True

    def __init__(self, name: str, model: Model) -> None:
        super().__init__(name, model)
        self.width = self.config.embed_width
        self.frames = self.config.frames
        self.frame_size = self.config.image_size
        self.seconds = self.config.seconds
        self.scale = float(np.exp(model.weights["logit_scale"]))
        self._reader = ClipReader(self.frames, self.frame_size, self.seconds)
        self._module = Clip4mc(self.config, activation_dtype("auto"))
        self._variables = jax.device_put(variables(model.weights))
        self._apply = functools.partial(jax.jit(self._module.apply, static_argnames="method"), self._variables)

    @functools.cached_property
    def config(self) -> Clip4mcConfig:
        return video_config(self.model.card)

    def embed_texts(self, texts: Iterable[str]) -> np.ndarray:
        """Return a float32 unit vector for each text. What the model has no positions for is cut off."""
        lengths = Buckets.doubling(16, largest=self.config.positions)
        counts = Buckets.doubling(8, largest=_TEXTS_AT_ONCE)
        vectors = [np.zeros((0, self.width), np.float32)]
        for rows in batched(self._token_ids(checked_texts(texts)), _TEXTS_AT_ONCE):
            length = lengths.fit(max(map(len, rows)))
            ids_BL = pad([pad(ids, length, np.int32) for ids in rows], counts.fit(len(rows)), np.int32)
            vectors_BD = self._apply(TowerState.of_texts(jax.device_put(ids_BL)), method="text_vectors")
            vectors.append(np.asarray(vectors_BD)[: len(rows)])
        return np.concatenate(vectors)

    def embed_clips(self, clips: Iterable[Clip]) -> np.ndarray:
        """Return a float32 vector for each video file or array of frames."""
        if isinstance(clips, np.ndarray) and clips.ndim == 5:
            clips = list(clips)
        vectors = [np.zeros((0, self.width), np.float32)]
        for number, clip in enumerate(checked_list(clips, Clip, "clip", "a path or a uint8 array"), 1):
            features_TD = self._frame_features(self._reader.read(clip, f"Clip {number}"))
            vectors.append(self._clip_vectors(features_TD[None]))
        return np.concatenate(vectors)

    embed_media = embed_clips

    def score_all(self, texts: Iterable[str], clips: Iterable[Clip]) -> np.ndarray:
        """Return a row of scores for each clip, with a column for each text."""
        return (self.scale * self.embed_texts(texts) @ self.embed_clips(clips).T).T

    def timeline(self, video: str | os.PathLike[str], texts: Iterable[str], *, window: float | None = None) -> Timeline:
        """Score the texts in a window of so many seconds, which moves on by one of its frames at a time."""
        if window is not None and not 0.01 <= window <= 3600:
            raise UserError(f"--window is {window}. Give 0.01 to 3600 seconds.")
        text_ND = self.embed_texts(texts)
        edges, features_LD = self._sampled_features(video, window or self.seconds)
        count = len(edges) - 1  # A window ends with each frame.
        firsts = (np.arange(1, count + 1) - self.frames).clip(0).tolist()
        # Until a whole window has passed, the frames so far are repeated, as those of a short clip are.
        picks_WT = np.stack([first + spread_frames(last + 1 - first, self.frames) for last, first in enumerate(firsts)])
        batches = pad(picks_WT, round_up(count, _WINDOWS_AT_ONCE), int).reshape(-1, _WINDOWS_AT_ONCE, self.frames)
        scores = [self.scale * self._clip_vectors(features_LD[picks_BT]) @ text_ND.T for picks_BT in batches]
        return Timeline(edges[firsts], edges[1:], np.concatenate(scores)[:count])

    def reward(self, tasks: str | Sequence[str], negatives: Sequence[str]) -> Reward:
        """Return the reward for environments that all have one task, or each its own."""
        tasks = checked_texts([tasks] if isinstance(tasks, str) else tasks, "task")
        negatives = checked_texts(negatives, "negative")
        rivals = dict(zip(self._token_ids(negatives), negatives, strict=True))  # Equal tokens make one prompt.
        rival_EN = np.array([[task != rival for rival in rivals] for task in self._token_ids(tasks)], bool)
        if not tasks or not rival_EN.any(1).all():
            raise UserError("A reward needs a task, and another prompt to compare it with. Give both.")
        task_ED, negative_ND = self.embed_texts(tasks), self.embed_texts(rivals.values())
        return Reward(self._module, self._variables, self._reader, task_ED, negative_ND, rival_EN)

    def index_contents(self, request: IndexRequest) -> IndexContents:
        tokenizer = self._tokenizer()  # An index is of no use without one.
        captions = []
        if names_clip_set(request.source):
            data = open_clips(request.source, request.channels, "--channels=")
            data.require_size(self.frame_size, self.name)
            splits = [data.split(name) for name in request.splits or data.splits]
            captions = [caption for split in splits for caption in self._stored_captions(split, tokenizer)]
            clips = self._reader.stored_clips(splits)
            folder = data.videos
        elif request.splits or request.channels:
            raise UserError(f"{request.source} is not a data set. Leave out --split and --channels.")
        else:
            folder, names = find_videos(request.source)
            clips = self._reader.cut_videos(folder, names)
        captions += [(sentence, None) for sentence in request.sentences]
        return IndexContents(
            images=TableContents.streamed((name, self.embed_clips([frames])[0]) for name, frames in clips),
            captions=TableContents.streamed(self._caption_vectors(dict.fromkeys(captions))),
            features=frame_info(self.frames, self.frame_size),
            pictures=folder.resolve() if folder else None,
        )

    def predict_rows(self, request: Request) -> Iterator[ResultRow]:
        """Yield the scores of each window of each video, and then draw the chart that --plot asks for."""
        texts = request.sentences()
        if not request.inputs or not texts:
            raise UserError(f'{self.name} scores videos against sentences. Give a video, and --text "milk a cow".')
        videos = _named_videos(request.inputs)
        plot = request[_PLOT]
        if plot:
            check_plot(plot, len(videos), len(texts))
            outputs.require_replaceable(plot.expanduser(), "predict", "--plot")
        timelines = {}
        for video, is_in_folder in videos.items():
            try:
                timelines[video] = self.timeline(video, texts, window=request[_WINDOW])
            except UnreadableClipError as error:
                if not is_in_folder:  # One bad file does not stop a folder.
                    raise
                log.warning(f"{video} is left out: {error.__cause__}.")
            else:
                yield from _window_rows(video, timelines[video], texts)
        if not timelines:
            raise UserError(f"None of the {len(videos)} videos can be read. Give files such as MP4s.")
        if plot:
            with outputs.writing(plot.expanduser(), "predict", "--plot"):
                write_plot(plot.expanduser(), timelines, texts)
            log.info(f"Wrote {plot}")

    def format_row(self, row: ResultRow) -> list[list[str]]:
        window = [row["video"], f"{row['start']:.2f}", f"{row['end']:.2f}"]
        return [[*window, f"{scored['score']:.4f}", scored["text"]] for scored in row["scores"]]

    def _tokenizer(self) -> ClipPairs:
        """Return the tokeniser. A model without one still loads, because it can embed clips."""
        if not self.model.card.clip_pairs:
            raise UserError(f"{self.name} has no tokeniser. Put CLIP's vocab.json and merges.txt in its folder.")
        return self.model.card.clip_pairs

    def _token_ids(self, texts: Sequence[str]) -> list[tuple[int, ...]]:
        tokenizer = self._tokenizer()
        positions = self.config.positions
        if any(len(ids) > positions for ids in tokenizer.encode(texts, positions + 1)):
            log.warning(f"{self.name} reads the first {positions - 2} pieces of a text, and longer ones are cut.")
        return list(map(tuple, tokenizer.encode(texts, positions)))

    def _frame_features(self, frames_THWC: np.ndarray) -> jax.Array:
        return self._apply(frames_THWC[None], method="frame_features")[0]

    def _clip_vectors(self, features_BTD: Any) -> np.ndarray:
        return np.asarray(self._apply(features_BTD, method="video_vectors"))

    def _sampled_features(self, clip: str | os.PathLike[str], window: float) -> tuple[np.ndarray, np.ndarray]:
        """Cut a video into `frames` steps a window, and return their edges and the features of each one's middle."""
        with opened_clip(clip) as (video, start, end):
            window = window or end - start or 1
            count = round(self.frames * max(1, (end - start) / window))
            if count > _MOST_WINDOWS:
                raise UserError(f"{clip} would have {count:,} windows, over {_MOST_WINDOWS:,}. Give a longer --window.")
            edges = np.linspace(start, end, count + 1)
            features = []
            for frames in batched(video.frames((edges[:-1] + edges[1:]) / 2, self.frame_size), self.frames):
                features_TD = self._frame_features(pad(frames, self.frames, np.uint8))
                features.append(np.asarray(features_TD)[: len(frames)])
        return edges, np.concatenate(features)

    def _stored_captions(self, split: Clips, tokenizer: ClipPairs) -> list[_CaptionRecord]:
        checked_tokens(split, self.config, tokenizer)
        names = list(split.names())
        return [(text, names[clip]) for text, clip in zip(split.texts(tokenizer), split.caption_clips, strict=True)]

    def _caption_vectors(self, captions: Iterable[_CaptionRecord]) -> Iterator[tuple[_CaptionRecord, np.ndarray]]:
        for batch in batched(captions, _CAPTIONS_IN_MEMORY):
            yield from zip(batch, self.embed_texts(text for text, _ in batch), strict=True)


def _named_videos(inputs: Sequence[str]) -> dict[str, bool]:
    """Return the videos that a command names, each with whether it was found in a folder."""
    videos: dict[str, bool] = {}
    for source in inputs:
        if Path(source).expanduser().is_dir():
            folder, names = find_videos(source)
            videos |= {str(folder / name): True for name in names}
        else:
            videos[source] = False
    return videos


def _window_rows(video: str, timeline: Timeline, texts: Sequence[str]) -> Iterator[ResultRow]:
    windows = zip(timeline.starts.tolist(), timeline.ends.tolist(), timeline.scores.tolist(), strict=True)
    for start, end, scores in windows:
        scored = [{"text": text, "score": score} for text, score in zip(texts, scores, strict=True)]
        yield {"video": video, "start": round(start, 3), "end": round(end, 3), "scores": scored}
