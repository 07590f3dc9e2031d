"""A video model that can also index a collection of clips."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from vlp_jax import console, files
from vlp_jax.console import log
from vlp_jax.data.annotations.folder import VIDEO_FILE, files_below
from vlp_jax.data.annotations.texts import read_sentences
from vlp_jax.data.clips.clip_set import Clips
from vlp_jax.data.clips.opening import names_clip_set, open_clips
from vlp_jax.data.clips.pickled import Channels
from vlp_jax.data.frames import Span, frame_info
from vlp_jax.errors import UserError
from vlp_jax.prepare.build import load_ahead
from vlp_jax.prepare.listing import pick_files, storable
from vlp_jax.prepare.videos import UnreadableVideoError, Video
from vlp_jax.recipes.clip4mc.recipe import checked_tokens
from vlp_jax.search import storage
from vlp_jax.search.approximate import require_faiss, write_graph
from vlp_jax.search.index import Index
from vlp_jax.search.video import VideoEmbedder
from vlp_jax.weights.folder import save_model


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
        spans = [str(Span(name, *ends)) for ends in itertools.pairwise(edges)] if count > 1 else [name]

        def read(clip: str) -> np.ndarray | str:
            span = Span.of(clip) if count > 1 else Span(clip)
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
