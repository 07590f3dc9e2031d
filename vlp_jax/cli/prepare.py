"""Turn images with captions, questions or labels, posts, videos with texts, or a lexicon of idioms into a data set."""

import argparse
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlp_jax import console
from vlp_jax.backbones.clip.config import DEFAULT_MODEL
from vlp_jax.data.kinds import KINDS, kind_named
from vlp_jax.errors import UserError
from vlp_jax.prepare.options import DETR, SPLIT_BY, ClipSettings, GridSettings, Options, RegionSettings, SplitSettings

_SHOWN = 5  # rows of each sort in a dry run's summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "annotations",
        metavar="ANNOTATIONS",
        nargs="+",
        help="a CSV, TSV, Excel, JSON or JSON Lines file, such as Karpathy's, COCO's or VQA's, "
        "Parquet or WebDataset files by path, folder or glob, img2dataset's output, a Hugging Face image folder, "
        "a TensorFlow Datasets name, a folder with train.json, dev.json and test.json, a WebVTT or SRT file, "
        "a folder of pictures or videos with their texts beside them, or a lexicon of idioms",
    )
    parser.add_argument(
        "--images",
        metavar="DIR",
        type=Path,
        help="the folder that image names start from (default: that of ANNOTATIONS, or images/ in it)",
    )
    parser.add_argument("--out", metavar="DIR", type=Path, help="the data set folder to create")
    parser.add_argument("--dry-run", action="store_true", help="show what would be read, and write nothing")
    parser.add_argument("--json", action="store_true", help="with --dry-run, print every row as one JSON object")
    parser.add_argument(
        "--part", metavar="I/N", default="0/1", help="write only share I (from 0) of N; the last to end finishes --out"
    )
    _add_reading_arguments(parser)
    _add_question_arguments(parser)
    _add_split_arguments(parser)
    _add_region_arguments(parser)
    _add_clip_arguments(parser)
    parser.add_argument_group("idioms").add_argument(
        "--contexts", metavar="FILE", type=Path, action="append", default=[], help="passages; may be repeated"
    )


def run(args: argparse.Namespace) -> None:
    from vlp_jax.data.formats.paths import pattern_of
    from vlp_jax.prepare.job import read_job

    annotations = pattern_of(args.annotations)
    options = Options(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Options)})

    def preview_lines() -> Iterator[str]:
        preview = read_job(annotations, options, out=None).preview()
        if args.json:
            yield json.dumps(preview)
        else:
            yield from map(console.printable, _summary(preview))

    if args.dry_run:
        console.print_results(preview_lines)
        return
    if args.json:
        raise UserError("--json goes with --dry-run. Give both, or neither.")
    if not args.out:
        raise UserError("Give the data set's folder with --out, or --dry-run to see what would be read.")
    out = args.out.expanduser()
    job = read_job(annotations, options, out)
    if job.plan.runs_network:
        from vlp_jax.train.distributed.mesh import tune_process

        tune_process()
    job.write(out)


def _summary(preview: dict[str, Any]) -> Iterator[str]:
    """Yield the lines of a dry run."""
    kind = kind_named(preview["kind"]).as_read(preview["fields"])
    rows, skipped = preview["rows"], preview["skipped"]
    yield f"Kind:     {kind.name}"
    yield f"Format:   {preview['format']}"
    yield "Fields:   " + "; ".join(f"{role} from {', '.join(names)}" for role, names in preview["fields"].items())
    yield "Splits:   " + ", ".join(f"{count:,} {kind.noun}s in {split}" for split, count in preview["splits"].items())
    yield f"Texts:    {len(rows):,}, such as"
    for row in rows[:: max(1, len(rows) // _SHOWN)][:_SHOWN]:
        yield f"  {row['split']:<5} {kind.row_line(row)}"
    yield f"Left out: {len(skipped):,}"
    yield from (f"  {row['name']}: {row['reason']}" for row in skipped[:_SHOWN])
    yield "Nothing was written. --json shows every row, and --out DIR in place of --dry-run makes the data set."


def _add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    reading = parser.add_argument_group("reading ANNOTATIONS")
    reading.add_argument("--kind", choices=KINDS, help="what it holds (default: told from its fields)")
    reading.add_argument("--no-images", action="store_true", help="take only the words and labels of posts")
    for role in ("image", "caption", "split"):
        reading.add_argument(f"--{role}-column", metavar="NAME", help="if it has none of the usual names")
    reading.add_argument(
        "--ignore-column", metavar="NAME", action="append", default=[], help="a field not to read; may be repeated"
    )
    reading.add_argument("--encoding", metavar="NAME", help="such as gbk (default: told from the file)")


def _add_question_arguments(parser: argparse.ArgumentParser) -> None:
    questions = parser.add_argument_group("questions and labels, whose text --caption-column names")
    questions.add_argument("--answer-column", metavar="NAME", help="the answers to questions")
    questions.add_argument("--label-column", metavar="NAME", help="the classes of texts, or of pictures alone")
    questions.add_argument("--second-image-column", metavar="NAME", help="if each text is about two pictures")


def _add_split_arguments(parser: argparse.ArgumentParser) -> None:
    splits = parser.add_argument_group("splits, if the source has none")
    _add_number(splits, "--seed", SplitSettings.seed, "seed of the draw")
    _add_number(splits, "--val-fraction", SplitSettings.val_fraction, "share of the images or idioms for validation")
    _add_number(splits, "--test-fraction", SplitSettings.test_fraction, "share of the images or idioms for testing")


def _add_region_arguments(parser: argparse.ArgumentParser) -> None:
    regions = parser.add_argument_group("regions")
    regions.add_argument(
        "--detector",
        metavar="NAME",
        help="a SigLIP, CLIP or DETR, or none for pictures and captions alone "
        f"(default: {DEFAULT_MODEL}; with --size or an option for boxes, {DETR})",
    )
    regions.add_argument(
        "--grid", metavar="N", type=int, help=f"cells a side, for a SigLIP or CLIP (default: {GridSettings.grid})"
    )
    regions.add_argument(
        "--like", metavar="DIR", help="make the regions and tags as for this data set, or this trained model"
    )
    regions.add_argument(
        "--features", metavar="DIR", type=Path, help="your own detector's npz files, one per image, in place of ours"
    )
    regions.add_argument(
        "--features-name", metavar="NAME", help="what made those files, so that a model can refuse other features"
    )
    _add_number(regions, "--size", RegionSettings.size, "pixels on an image's longer side, for a DETR")
    _add_number(regions, "--conf-th", RegionSettings.conf_th, "keep the boxes whose confidence is above this")
    for flag, bound, usual in (
        ("--min-bb", "fewest", RegionSettings.min_bb),
        ("--max-bb", "most", RegionSettings.max_bb),
    ):
        meaning = f"{bound} boxes, besides DETR's whole image (default: {usual}; for posts, 36 regions in all)"
        regions.add_argument(flag, metavar="N", type=int, help=meaning)


def _add_clip_arguments(parser: argparse.ArgumentParser) -> None:
    clips = parser.add_argument_group("clips")
    clips.add_argument(
        "--videos", metavar="DIR", type=Path, help="as --images (default: beside ANNOTATIONS, or in videos/ or clips/)"
    )
    clips.add_argument("--video-column", metavar="NAME", help="if it has none of the usual names")
    _add_number(clips, "--frames", ClipSettings.frames, "frames kept of each clip")
    clips.add_argument("--frame-size", metavar="HxW", default=ClipSettings.frame_size, help="(default: %(default)s)")
    clips.add_argument(
        "--clip-seconds", metavar="S", type=float, help="cut so much around a timed text's middle (default: its span)"
    )
    _add_number(clips, "--min-words", ClipSettings.min_words, "join a transcript's cues until they have so many words")
    clips.add_argument(
        "--split-by",
        choices=SPLIT_BY,
        default=ClipSettings.split_by,
        help="what is held out, if the source has no splits (default: %(default)s)",
    )


def _add_number(group: argparse._ArgumentGroup, flag: str, default: float, meaning: str) -> None:
    group.add_argument(flag, metavar="N", type=type(default), default=default, help=f"{meaning} (default: {default})")
