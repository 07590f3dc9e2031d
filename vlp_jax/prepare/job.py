"""The pipeline of `vlp-jax prepare` and `vlp_jax.prepare`: read, split, extract, write.

A planner reads the source, finds its files and splits it, and a dry run stops there. `build.py` then extracts the
regions or frames and writes them, a shard at a time.
"""

import dataclasses
import itertools
import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vlp_jax import outputs
from vlp_jax.console import log
from vlp_jax.data.captions.kind import KIND as CAPTION_KIND
from vlp_jax.data.data_kind import DataKind
from vlp_jax.data.formats.fields import find_roles
from vlp_jax.data.formats.opening import detect_kind, open_source
from vlp_jax.data.formats.rows import Rows, read_rows
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.data.formats.tfds import is_tfds, read_tfds
from vlp_jax.data.kinds import data_kinds, kind_named
from vlp_jax.data.splits import validation_split
from vlp_jax.data.store import Dataset
from vlp_jax.prepare.clips import plan_clips
from vlp_jax.prepare.idioms import plan_idioms
from vlp_jax.prepare.options import Options, Part
from vlp_jax.prepare.plan import DatasetPlan
from vlp_jax.prepare.questions import plan_questions
from vlp_jax.prepare.regions import plan_annotations, plan_regions

# The data kinds that have a planner of their own. Any other is made of pictures, and `plan_regions` plans it.
_PLANNERS: dict[str, Callable[[DataKind, RecordSource, Options], DatasetPlan]] = {
    "clips": plan_clips,
    "idioms": plan_idioms,
    "questions": plan_questions,
}

PathOrRows = str | os.PathLike[str] | Rows


@dataclasses.dataclass(frozen=True)
class Preparation:
    """A source that has been read, and the plan of its data set."""

    source: RecordSource
    plan: DatasetPlan
    part: Part

    def preview(self) -> dict[str, Any]:
        """Return what `--dry-run --json` prints."""
        kind = self.plan.kind
        return {
            "kind": kind.name,
            "format": self.source.format,
            "fields": {role: names for role, names in self.source.used.items() if role not in ("rate", "unused")},
            "splits": {name: kind.count(entries) for name, entries in self.plan.splits.items()},
            "skipped": [{"name": name, "reason": reason} for name, reason in self.plan.skipped.items()],
            "rows": list(self.plan.rows()),
        }

    def write(self, out: Path) -> None:
        """Write this part of the data set. The part that ends last finishes it, and says how to train on it."""
        dataset = self.plan.write(out, self.part)
        if dataset is None:
            return
        log.info("Wrote %s", dataset.root)
        for name, split in dataset.splits.items():
            log.info("  %-5s %s", name, self.plan.kind.split_line(split))
        _warn_of_absent_pictures(dataset)
        if "train" in dataset.splits:
            log.info("Next: %s", _training_command(dataset, self.plan))
        else:
            log.warning("There is no train split, so this data set serves for evaluation only.")


def read_job(annotations: PathOrRows, options: Options, out: Path | None) -> Preparation:
    """Read the source and find its files. `out` is only checked, so that a taken folder is refused at once."""
    part = Part.parse(options.part)
    if out and part.number == 0:  # A later part cannot yet know whether it has anything to write.
        outputs.require_vacant(out)
    source, plan = _read_and_plan(annotations, options)
    return Preparation(source, plan.leaving_out(source.skipped.items()), part)


def _read_and_plan(annotations: PathOrRows, options: Options) -> tuple[RecordSource, DatasetPlan]:
    kind = options.stated_kind()
    options.split_settings()  # A setting out of range is refused before the source is read.
    if not isinstance(annotations, str | os.PathLike):
        source = read_rows(annotations, options.columns(), with_pictures=not options.images)
    elif kind in (None, CAPTION_KIND) and not options.images and is_tfds(os.fspath(annotations)):
        options.check(CAPTION_KIND)
        source, pictures = read_tfds(os.fspath(annotations), options.columns())  # It holds its pictures itself.
        return source, plan_annotations(CAPTION_KIND, pictures, options)
    else:
        source = _open_path(Path(annotations).expanduser(), kind, options)
    kind = kind or kind_named(detect_kind(source))
    options.check(kind)
    plan = _PLANNERS.get(kind.name, plan_regions)(kind, source, options)
    if kind is CAPTION_KIND and not options.kind:
        _warn_of_unread_labels(source)
    return source, plan


def _warn_of_unread_labels(source: RecordSource) -> None:
    """Name the option that reads a field of labels or answers, which may or may not matter beside captions."""
    roles = find_roles(source.names(), "questions", source.columns)
    for role in ("label", "answer"):
        name = roles.get(role, [""])[0]
        if name and not any(name in names for names in source.used.values()):
            log.warning(
                f"{source} is read as captions, without its field {name!r}. "
                f"To train a model that gives those {role}s, add --{role}-column {shlex.quote(name)}. "
                "Otherwise --kind captions says that this is meant."
            )


def _open_path(path: Path, kind: DataKind | None, options: Options) -> RecordSource:
    """Return the records of a file or folder, as `kind` opens them, or else as a kind that recognises it does."""
    if kind is None:
        kind = next((kind for kind in data_kinds() if kind.recognises(path, options.encoding)), None)
    open_records = kind.open_source if kind else open_source
    return open_records(path, options.columns(), options.encoding, options.videos or options.images)


def _warn_of_absent_pictures(dataset: Dataset) -> None:
    """Count the examples that have the user's own features, but whose pictures could not be kept."""
    absent = sum(len(split) - split.picture_count for split in dataset.splits.values())
    if dataset.keeps_pictures and absent:
        log.warning(
            f"The pictures of {absent:,} images are missing from {dataset.origin}, or cannot be read. "
            "Their regions are kept, and the clip config leaves them out."
        )


def _training_command(dataset: Dataset, plan: DatasetPlan) -> str:
    config = plan.kind.config_for(dataset, itertools.chain.from_iterable(plan.splits.values()))
    if Path(f"configs/{config}.py").is_file():
        config = f"configs/{config}.py"
    flags = [f"--config={config}:small", f"--config.data.path={shlex.quote(str(dataset.root))}"]
    validation = validation_split(dataset.splits)
    if validation not in (None, "val"):
        flags.append(f"--config.eval_split={validation}")
    return " ".join(["python -m vlp_jax.main", *flags, *plan.kind.training_flags(dataset)])
