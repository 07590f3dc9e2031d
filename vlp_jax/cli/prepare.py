"""Turn images with captions, posts, videos with captions or transcripts, or a lexicon of idioms into a data set."""

import argparse
import dataclasses
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from vlp_jax.console import log
from vlp_jax.errors import UserError
from vlp_jax.prepare.settings import DEFAULT_DETECTOR, WHOLE, ClipSettings, Part, RegionSettings, SplitSettings

if TYPE_CHECKING:
    from vlp_jax.data.annotations.entries import Annotations
    from vlp_jax.data.annotations.fields import Columns
    from vlp_jax.data.store import Dataset


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "annotations",
        metavar="ANNOTATIONS",
        help="a CSV, TSV, Excel, JSON or JSON Lines file, such as Karpathy's or COCO's, a TensorFlow Datasets name, "
        "a folder of posts with train.json, dev.json and test.json, a WebVTT or SRT file, "
        "a folder of videos with their transcripts, or a lexicon of idioms",
    )
    parser.add_argument(
        "--images",
        metavar="DIR",
        type=Path,
        help="the folder that image names start from (default: that of ANNOTATIONS, or images/ in it)",
    )
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="the data set folder to create")
    parser.add_argument(
        "--part", metavar="I/N", default="0/1", help="write only share I (from 0) of N; the last to end finishes --out"
    )

    reading = parser.add_argument_group("reading ANNOTATIONS")
    reading.add_argument(
        "--kind", choices=("captions", "posts", "clips", "idioms"), help="what it holds (default: told from its fields)"
    )
    reading.add_argument("--no-images", action="store_true", help="take only the words and labels of posts")
    for role in ("image", "caption", "split"):
        reading.add_argument(f"--{role}-column", metavar="NAME", help="if it has none of the usual names")
    reading.add_argument("--encoding", metavar="NAME", help="such as gbk (default: Unicode, else Windows-1252)")

    splits = parser.add_argument_group("splits, if the source has none")
    _number(splits, "--seed", SplitSettings.seed, "seed of the draw")
    _number(splits, "--val-fraction", SplitSettings.val_fraction, "share of the images or idioms for validation")
    _number(splits, "--test-fraction", SplitSettings.test_fraction, "share of the images or idioms for testing")

    regions = parser.add_argument_group("regions")
    regions.add_argument(
        "--detector", metavar="NAME", default=DEFAULT_DETECTOR, help="a DETR folder or hub name (default: %(default)s)"
    )
    regions.add_argument(
        "--features", metavar="DIR", type=Path, help="your own detector's npz files, one per image, in place of DETR"
    )
    regions.add_argument(
        "--features-name", metavar="NAME", help="what made those files, so that a model can warn of other features"
    )
    _number(regions, "--size", RegionSettings.size, "pixels on an image's longer side, for detection")
    _number(regions, "--conf-th", RegionSettings.conf_th, "keep the boxes whose confidence is above this")
    for flag, bound, usual in (
        ("--min-bb", "fewest", RegionSettings.min_bb),
        ("--max-bb", "most", RegionSettings.max_bb),
    ):
        meaning = f"{bound} boxes, besides DETR's whole image (default: {usual}; for posts, 36 regions in all)"
        regions.add_argument(flag, metavar="N", type=int, help=meaning)

    clips = parser.add_argument_group("clips")
    clips.add_argument(
        "--videos", metavar="DIR", type=Path, help="as --images (default: beside ANNOTATIONS, or in videos/ or clips/)"
    )
    clips.add_argument("--video-column", metavar="NAME", help="if it has none of the usual names")
    _number(clips, "--frames", ClipSettings.frames, "frames kept of each clip")
    clips.add_argument("--frame-size", metavar="HxW", default=ClipSettings.frame_size, help="(default: %(default)s)")
    clips.add_argument(
        "--clip-seconds", metavar="S", type=float, help="cut so much around a timed text's middle (default: its span)"
    )
    _number(clips, "--min-words", ClipSettings.min_words, "join a transcript's cues until they have so many words")
    clips.add_argument(
        "--split-by",
        choices=("videos", "clips", "captions"),
        default=ClipSettings.split_by,
        help="what is held out, if the source has no splits (default: %(default)s)",
    )

    parser.add_argument_group("idioms").add_argument(
        "--contexts", metavar="FILE", type=Path, action="append", default=[], help="passages; may be repeated"
    )


def _number(group: argparse._ArgumentGroup, flag: str, default: float, meaning: str) -> None:
    group.add_argument(flag, metavar="N", type=type(default), default=default, help=f"{meaning} (default: {default})")


def run(args: argparse.Namespace) -> None:
    from vlp_jax.data.annotations import read_annotations
    from vlp_jax.data.annotations.fields import Columns
    from vlp_jax.data.clips.reading import holds_clips
    from vlp_jax.data.idioms.inventory import holds_idioms
    from vlp_jax.data.posts.reading import holds_posts
    from vlp_jax.prepare.posts import has_polarities, read_post_annotations

    path, images = Path(args.annotations).expanduser(), args.images and args.images.expanduser()
    columns = Columns(args.video_column or args.image_column, args.caption_column, args.split_column)
    cutting = ClipSettings(*(getattr(args, field.name) for field in dataclasses.fields(ClipSettings)))
    splitting = SplitSettings(args.seed, args.val_fraction, args.test_fraction)
    args.part = Part.parse(args.part)
    told = args.videos or args.video_column
    visual = told or images or args.features or args.no_images or columns != Columns()
    if args.kind == "idioms" or (
        not args.kind and (args.contexts or (not visual and holds_idioms(path, args.encoding)))
    ):
        from vlp_jax.prepare.idioms import prepare_idioms

        if visual or cutting != ClipSettings() or _detects(args):
            raise UserError("A lexicon of idioms has no images, clips or columns to name. Omit the options for those.")
        if args.part != WHOLE:
            raise UserError("A lexicon of idioms is prepared in one piece. Omit --part.")
        passages = [file.expanduser() for file in args.contexts]
        _report(prepare_idioms(path, passages, args.out.expanduser(), splitting, args.encoding), "affection")
        return
    if args.contexts:
        raise UserError(f"--contexts goes with a lexicon of idioms. Omit it, or --kind {args.kind}.")
    if args.kind == "clips" or (
        not args.kind and (told or (not args.no_images and holds_clips(path, columns, args.encoding)))
    ):
        _report(_build_clips(args, columns, cutting, splitting), "clip4mc")
        return
    if told or cutting != ClipSettings():
        raise UserError(f"{path} does not seem to be about videos. Omit the options for clips, or give --kind clips.")
    posts = args.kind == "posts" if args.kind else args.no_images or holds_posts(path, columns, args.encoding)
    _check_options(args, posts)
    settings = _region_settings(args, posts)
    if posts:
        annotations = read_post_annotations(path, images, columns, args.encoding)
        recipe = "mabsa_finetune" if has_polarities(annotations) else "mabsa_pretrain"
    else:
        annotations, recipe = read_annotations(args.annotations, images, columns, args.encoding), "pretrain"
    _report(_build(args, annotations, settings, splitting), recipe)


def _check_options(args: argparse.Namespace, posts: bool) -> None:
    if args.features and (args.detector, args.size) != (DEFAULT_DETECTOR, RegionSettings.size):
        raise UserError("--detector and --size have no effect with --features, which runs no detector. Omit them.")
    if args.features_name and not args.features:
        raise UserError("--features-name labels the files of --features. Give that folder too, or omit the name.")
    if args.no_images and (args.images or args.features or not posts):
        raise UserError("--no-images does not go with --images, --features or --kind captions. Omit one of them.")


def _region_settings(args: argparse.Namespace, posts: bool) -> RegionSettings:
    from vlp_jax.data.posts.post import REGIONS

    fewest, most = RegionSettings.min_bb, RegionSettings.max_bb
    if posts:
        most = REGIONS if args.features else REGIONS - 1  # Our detector adds the whole image.
        fewest = most if args.max_bb is None else min(most, args.max_bb)
    min_bb, max_bb = fewest if args.min_bb is None else args.min_bb, most if args.max_bb is None else args.max_bb
    return RegionSettings(args.size, args.conf_th, min_bb, max_bb)


def _detects(args: argparse.Namespace) -> bool:
    changed = (args.detector, _region_settings(args, False)) != (DEFAULT_DETECTOR, RegionSettings())
    return bool(changed or args.features or args.features_name)


def _build(
    args: argparse.Namespace, annotations: "Annotations", settings: RegionSettings, splitting: SplitSettings
) -> "Dataset | None":
    out = args.out.expanduser()
    if args.no_images or not any(entry.has_image for entry in annotations.entries):
        from vlp_jax.prepare.posts import prepare_bare_posts

        if args.images or args.features:
            raise UserError(
                f"No post in {args.annotations} names an image. "
                "Name their field with --image-column, or omit --images and --features."
            )
        return prepare_bare_posts(annotations, out, splitting, args.part)
    if args.features:
        from vlp_jax.prepare.own_features import prepare_features

        folder = args.features.expanduser()
        return prepare_features(annotations, folder, out, args.features_name, settings, splitting, args.part)
    from vlp_jax.prepare.photos import prepare_captioned_photos
    from vlp_jax.train.mesh import tune_process

    tune_process()
    return prepare_captioned_photos(annotations, out, args.detector, settings, splitting, args.part)


def _build_clips(
    args: argparse.Namespace, columns: "Columns", cutting: ClipSettings, splitting: SplitSettings
) -> "Dataset | None":
    from vlp_jax.data.clips.reading import read_mentions
    from vlp_jax.prepare.clips import prepare_clips, video_folder

    if _detects(args) or args.no_images:
        raise UserError("Clips are kept as frames, so omit the options for regions. Their size is --frame-size.")
    given = args.videos or args.images
    path, videos = Path(args.annotations).expanduser(), given and given.expanduser()
    mentions = read_mentions(path, videos, columns, args.encoding)
    folder = video_folder(path, videos, mentions)
    return prepare_clips(mentions, folder, args.out.expanduser(), cutting, splitting, args.part)


def _report(dataset: "Dataset | None", recipe: str) -> None:
    if dataset is None:
        return
    splits = dataset.splits
    log.info("Wrote %s", dataset.root)
    for name, split in splits.items():
        if split.holds_posts:
            log.info("  %-5s %7d posts, %d without an image", name, split.caption_count, split.posts_without_regions)
        elif recipe == "affection":
            log.info("  %-5s %7d idioms %8d passages", name, len(split), split.caption_count)
        else:
            noun = "clips" if dataset.holds_clips else "images"
            log.info("  %-5s %7d %s %8d captions", name, len(split), noun, split.caption_count)
    if "train" not in splits:
        log.warning("There is no train split, so this data set serves for evaluation only.")
        return
    config = f"configs/{recipe}.py" if Path(f"configs/{recipe}.py").is_file() else recipe
    command = f"python -m vlp_jax.main --config={config}:small --config.data.path={shlex.quote(str(dataset.root))}"
    if "val" not in splits:
        command += f" --config.eval_split={list(splits)[-1]}"
    if recipe == "pretrain" and not dataset.features.classes:
        command += " --config.tasks.mrckl=0"
    if recipe == "affection" and all(split.caption_count for split in splits.values()):
        command += " --config.model.variant=max-pooling-masked"
    log.info("Next: %s", command)
