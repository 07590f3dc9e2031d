"""Plans a data set of a lexicon's idioms and any passages that use them. It is split by idiom."""

import collections
import dataclasses
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from vlp_jax.console import log
from vlp_jax.data.data_kind import DataKind
from vlp_jax.data.formats.entries import ImageEntry
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.data.idioms.idiom import (
    CLASSES,
    SENTIMENT,
    UNLABELLED,
    Context,
    Idiom,
    IdiomInContexts,
    passages_by_key,
    write_idioms,
)
from vlp_jax.data.idioms.inventory import Inventory, build_inventory
from vlp_jax.data.idioms.reading import idiom_key, read_passages
from vlp_jax.data.store import Dataset
from vlp_jax.errors import UserError
from vlp_jax.prepare.build import report_skipped, write_skipped
from vlp_jax.prepare.options import Options, Part, SplitSettings
from vlp_jax.prepare.plan import DatasetPlan, divide, has_splits


def plan_idioms(kind: DataKind, lexicon: RecordSource, options: Options) -> DatasetPlan:
    """Read a lexicon and its passages, and plan their data set."""
    inventory = build_inventory(lexicon, options.encoding)
    passages = [*inventory.passages, *options.contexts]
    uses, skipped = read_passages(passages, options.encoding, lexicon.columns)
    idioms = _with_contexts(inventory, uses)
    if passages and not any(idiom.labels and contexts for idiom, contexts in idioms):
        raise UserError(f"No passage of {passages[0]} uses an idiom of the lexicon. Check that they belong together.")
    if inventory.listed:
        idioms = [(idiom, contexts) for idiom, contexts in idioms if idiom.split]
    labelled, unlabelled = _by_labels(idioms)
    if not labelled:
        raise UserError(f"None of the idioms that {lexicon} lists has a label. Check that its files belong together.")
    _log_counts(inventory.project, labelled, unlabelled)

    splits = _divide_idioms(kind, labelled, options.split_settings())
    if "train" in splits:
        splits["train"] += unlabelled

    def write(plan: DatasetPlan, out: Path, part: Part) -> Dataset:
        dataset = write_idioms(inventory.project, splits, out)
        write_skipped(out, plan.skipped, "row")
        report_skipped(out, plan.skipped)
        return dataset

    entries = {
        split: [ImageEntry(idiom.text, split, passages_by_key(contexts)) for idiom, contexts in members]
        for split, members in splits.items()
    }
    return DatasetPlan(kind, entries, skipped, write)


def _with_contexts(inventory: Inventory, uses: Sequence[tuple[str, Context]]) -> list[IdiomInContexts]:
    """Return the idioms with their passages. An idiom that only passages have joins without labels."""
    by_form = {idiom_key(idiom.text): (idiom, list[Context]()) for idiom in inventory.idioms}
    for written, context in uses:
        name = inventory.spellings.get(context.span) or inventory.spellings.get(written, written)
        _, contexts = by_form.setdefault(idiom_key(name), (Idiom(name, len(by_form), {}), []))
        contexts.append(context)
    return list(by_form.values())


def _by_labels(idioms: Sequence[IdiomInContexts]) -> tuple[list[IdiomInContexts], list[IdiomInContexts]]:
    """Return the idioms whose labels count, and those of the others that have passages, without their labels."""
    labelled: list[IdiomInContexts] = []
    unlabelled: list[IdiomInContexts] = []
    for idiom, contexts in idioms:
        if idiom.labels and idiom.split != UNLABELLED:
            labelled.append((idiom, contexts))
        elif contexts:
            unlabelled.append((dataclasses.replace(idiom, labels={}), contexts))
    return labelled, unlabelled


def _divide_idioms(
    kind: DataKind, idioms: Sequence[IdiomInContexts], settings: SplitSettings
) -> dict[str, list[IdiomInContexts]]:
    """Return the splits, each in the lexicon's order. Spellings of one idiom stay together."""

    def spelling(entry: ImageEntry) -> list[str]:
        return [idiom_key(unicodedata.normalize("NFKC", entry.name))]

    entries = [ImageEntry(idiom.text, idiom.split, {}) for idiom, _ in idioms]
    divided = divide(kind, entries, settings, spelling, source_has_splits=has_splits(entries))
    split_of = {entry.name: split for split, members in divided.items() for entry in members}
    splits: dict[str, list[IdiomInContexts]] = {split: [] for split in divided}
    for idiom, contexts in idioms:
        splits[split_of[idiom.text]].append((idiom, contexts))
    return splits


def _log_counts(project: str, labelled: Sequence[IdiomInContexts], unlabelled: Sequence[IdiomInContexts]) -> None:
    counts = collections.Counter(idiom.labels.get(SENTIMENT) for idiom, _ in labelled)
    sentiments = ", ".join(f"{counts[n]:,} {label.english}" for n, label in enumerate(CLASSES[project][SENTIMENT]))
    log.info(f"Read {len(labelled):,} labelled idioms for the project {project}: {sentiments}")
    with_passages = sum(bool(contexts) for _, contexts in labelled)
    if with_passages:
        log.info(f"{with_passages:,} of them have passages, and so have {len(unlabelled):,} unlabelled idioms.")
