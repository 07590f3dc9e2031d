"""What `vlp-jax prepare` and `vlp_jax.prepare` share: read a source, plan its data set, and write that."""

import dataclasses
import os
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from vlp_jax.console import log
from vlp_jax.data.captions.reading import read_captions
from vlp_jax.data.clips.reading import mentions_in
from vlp_jax.data.formats.entries import Annotations
from vlp_jax.data.formats.opening import kind_of, open_source
from vlp_jax.data.formats.reading import read_rows
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.data.formats.tfds import is_tfds, read_tfds
from vlp_jax.data.idioms.inventory import holds_idioms, open_lexicon
from vlp_jax.data.splits import validation_split
from vlp_jax.data.store import Dataset
from vlp_jax.errors import UserError
from vlp_jax.prepare.build import refuse_early
from vlp_jax.prepare.clips import plan_clips, video_folder
from vlp_jax.prepare.idioms import plan_idioms
from vlp_jax.prepare.options import Options, Part
from vlp_jax.prepare.own_features import plan_features
from vlp_jax.prepare.photos import plan_photos
from vlp_jax.prepare.plan import DatasetPlan, plan_bare_posts
from vlp_jax.prepare.posts import read_post_annotations

Given = str | os.PathLike[str] | Iterable[Mapping[str, Any]]


@dataclasses.dataclass(frozen=True)
class Preparation:
    """A source that has been read, and the plan of its data set."""

    source: RecordSource
    plan: DatasetPlan
    detects: bool = False  # whether writing it runs the detector

    def preview(self) -> dict[str, Any]:
        """Returns what `--dry-run --json` prints. A split's size is its number of images, posts, clips or idioms."""
        sizes = {name: sum(len(one.posts) or 1 for one in entries) for name, entries in self.plan.splits.items()}
        return {
            "kind": self.plan.kind,
            "format": self.source.format,
            "fields": {role: names for role, names in self.source.used.items() if role not in ("rate", "unused")},
            "splits": sizes,
            "skipped": [{"name": name, "reason": reason} for name, reason in self.plan.skipped.items()],
            "rows": list(self.plan.rows()),
        }

    def write(self, out: Path, part: Part) -> Dataset | None:
        """Writes the data set, and says how to train on it. A part that is not the last to end returns None."""
        if dataset := self.plan.write(out, part):
            _report(dataset, self.plan)
        return dataset


def read_job(given: Given, options: Options, out: Path | None) -> Preparation:
    """Reads the source and finds its files. `out` is only checked, so that a taken folder is refused at once."""
    part = Part.parse(options.part)
    if out:
        refuse_early(out, part)
    try:
        job = _planned(given, options)
    except MemoryError:
        raise UserError("The source does not fit the memory. Keep fewer rows in it, or use a larger machine.") from None
    return dataclasses.replace(job, plan=job.plan.leaving_out(job.source.skipped.items()))


def _planned(given: Given, options: Options) -> Preparation:
    kind, columns, splitting = options.stated_kind(), options.columns(), options.splitting()
    if not isinstance(given, str | os.PathLike):
        source = read_rows(given, columns)
    elif kind in (None, "captions") and not options.images and is_tfds(os.fspath(given)):
        options.check("captions")
        return _with_regions(*read_tfds(os.fspath(given), columns), "captions", options)
    else:
        path = Path(given).expanduser()
        if kind == "idioms" or (not kind and path.is_dir() and holds_idioms(path, options.encoding)):
            source = open_lexicon(path, columns, options.encoding)
        else:
            source = open_source(path, columns, options.encoding, options.videos or options.images)
    kind = kind or kind_of(source)
    options.check(kind)
    if kind == "idioms":
        return Preparation(source, plan_idioms(source, options.contexts, splitting, options.encoding))
    if kind == "clips":
        videos = options.videos or options.images
        mentions = mentions_in(source, videos)
        folder = video_folder(source.path, videos, mentions)
        return Preparation(source, plan_clips(mentions, folder, options.cutting(), splitting))
    read = read_post_annotations if kind == "posts" else read_captions
    return _with_regions(source, read(source, options.images), kind, options)


def _with_regions(source: RecordSource, annotations: Annotations, kind: str, options: Options) -> Preparation:
    settings, splitting = options.regions(kind), options.splitting()
    if options.no_images or not any(entry.has_image for entry in annotations.entries):
        if options.images or options.features:
            raise UserError(
                f"No post in {source} names an image. "
                "Name their field with --image-column, or omit --images and --features."
            )
        return Preparation(source, plan_bare_posts(annotations, splitting))
    if options.features:
        return Preparation(
            source, plan_features(annotations, options.features, options.features_name, settings, splitting)
        )
    return Preparation(source, plan_photos(annotations, options.detector, settings, splitting), detects=True)


def _report(dataset: Dataset, plan: DatasetPlan) -> None:
    log.info("Wrote %s", dataset.root)
    for name, split in dataset.splits.items():
        if plan.kind == "posts":
            log.info("  %-5s %7d posts, %d without an image", name, split.caption_count, split.posts_without_regions)
        elif plan.kind == "idioms":
            log.info("  %-5s %7d idioms %8d passages", name, len(split), split.caption_count)
        else:
            noun = "clips" if plan.kind == "clips" else "images"
            log.info("  %-5s %7d %s %8d captions", name, len(split), noun, split.caption_count)
    if "train" in dataset.splits:
        log.info("Next: %s", _training_command(dataset, plan))
    else:
        log.warning("There is no train split, so this data set serves for evaluation only.")


def _training_command(dataset: Dataset, plan: DatasetPlan) -> str:
    recipe = {"captions": "pretrain", "posts": "mabsa_pretrain", "clips": "clip4mc", "idioms": "affection"}[plan.kind]
    if plan.kind == "posts" and any(span["polarity"] for row in plan.rows() for span in row.get("aspects", ())):
        recipe = "mabsa_finetune"
    config = f"configs/{recipe}.py" if Path(f"configs/{recipe}.py").is_file() else recipe
    command = f"python -m vlp_jax.main --config={config}:small --config.data.path={shlex.quote(str(dataset.root))}"
    if (validation := validation_split(dataset.splits)) not in (None, "val"):
        command += f" --config.eval_split={validation}"
    if recipe == "pretrain" and not dataset.features.classes:
        command += " --config.tasks.mrckl=0"
    if recipe == "affection" and all(split.caption_count for split in dataset.splits.values()):
        command += " --config.model.variant=max-pooling-masked"
    return command
