"""The part of `vlp-jax predict` that scores videos against sentences, moment by moment."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vlp_jax import outputs
from vlp_jax.console import log
from vlp_jax.errors import UserError
from vlp_jax.search import plot
from vlp_jax.search.video import Timeline, UnreadableClipError
from vlp_jax.search.video_index import VideoModel, videos_at


def rows(model: VideoModel, args: argparse.Namespace, texts: Sequence[str]) -> Iterator[dict[str, Any]]:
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
