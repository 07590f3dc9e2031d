"""Turn images with captions into a data set of region features."""

import argparse
import shlex
from pathlib import Path

from vlp_jax.console import log
from vlp_jax.errors import UserError
from vlp_jax.prepare.settings import DEFAULT_DETECTOR, RegionSettings, SplitSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "annotations",
        metavar="ANNOTATIONS",
        help="a Karpathy or COCO JSON, CSV, TSV or JSON Lines file, or a TensorFlow Datasets name",
    )
    parser.add_argument(
        "--images",
        metavar="DIR",
        type=Path,
        help="the folder that image names start from (default: that of ANNOTATIONS, or images/ in it)",
    )
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="the data set folder to create")

    reading = parser.add_argument_group("reading ANNOTATIONS")
    for role in ("image", "caption", "split"):
        reading.add_argument(f"--{role}-column", metavar="NAME", help="if it has none of the usual names")
    reading.add_argument("--encoding", metavar="NAME", help="such as gbk (default: Unicode, else Windows-1252)")

    splits = parser.add_argument_group("splits, if the source has none")
    _number(splits, "--seed", SplitSettings.seed, "seed of the draw")
    _number(splits, "--val-fraction", SplitSettings.val_fraction, "share of the images for validation")
    _number(splits, "--test-fraction", SplitSettings.test_fraction, "share of the images for testing")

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
    _number(regions, "--min-bb", RegionSettings.min_bb, "fewest boxes, besides DETR's whole image")
    _number(regions, "--max-bb", RegionSettings.max_bb, "most boxes, besides DETR's whole image")


def _number(group: argparse._ArgumentGroup, flag: str, default: float, meaning: str) -> None:
    group.add_argument(flag, metavar="N", type=type(default), default=default, help=f"{meaning} (default: {default})")


def run(args: argparse.Namespace) -> None:
    from vlp_jax.data.annotations import read_annotations
    from vlp_jax.data.annotations.fields import Columns

    if args.features and (args.detector, args.size) != (DEFAULT_DETECTOR, RegionSettings.size):
        raise UserError("--detector and --size have no effect with --features, which runs no detector. Omit them.")
    if args.features_name and not args.features:
        raise UserError("--features-name labels the files of --features. Give that folder too, or omit the name.")
    settings = RegionSettings(args.size, args.conf_th, args.min_bb, args.max_bb)
    splitting = SplitSettings(args.seed, args.val_fraction, args.test_fraction)
    columns = Columns(args.image_column, args.caption_column, args.split_column)
    annotations = read_annotations(args.annotations, args.images and args.images.expanduser(), columns, args.encoding)
    out = args.out.expanduser()
    if args.features:
        from vlp_jax.prepare.own_features import prepare_features

        folder = args.features.expanduser()
        dataset = prepare_features(annotations, folder, out, args.features_name, settings, splitting)
    else:
        from vlp_jax.prepare.photos import prepare_captioned_photos

        dataset = prepare_captioned_photos(annotations, out, args.detector, settings, splitting)

    splits = dataset.splits
    log.info("Wrote %s", out)
    for name, split in splits.items():
        log.info("  %-5s %7d images %8d captions", name, len(split), split.caption_count)
    if "train" not in splits:
        log.warning("There is no train split, so this data set serves for evaluation only.")
        return
    config = "configs/pretrain.py" if Path("configs/pretrain.py").is_file() else "pretrain"
    command = f"python -m vlp_jax.main --config={config}:small --config.data.path={shlex.quote(str(out))}"
    if "val" not in splits:
        command += f" --config.eval_split={list(splits)[-1]}"
    if not dataset.features.classes:
        command += " --config.tasks.mrckl=0"
    log.info("Next: %s", command)
