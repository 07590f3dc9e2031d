"""A lexicon, and any passages that use its idioms, as a data set that is split by idiom."""

import collections
import dataclasses
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from vlp_jax.console import log
from vlp_jax.data.formats.entries import ImageEntry
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.data.idioms.idiom import CLASSES, SENTIMENT, UNLABELLED, Context, Idiom, Used, write_idioms
from vlp_jax.data.idioms.inventory import Inventory, inventory_of
from vlp_jax.data.idioms.reading import form, read_passages
from vlp_jax.data.store import Dataset
from vlp_jax.errors import UserError
from vlp_jax.prepare.build import report_skipped, write_skipped
from vlp_jax.prepare.options import WHOLE, Part, SplitSettings
from vlp_jax.prepare.plan import DatasetPlan, divide, has_splits


def plan_idioms(
    lexicon: RecordSource, passages: Sequence[Path], splitting: SplitSettings, encoding: str | None
) -> DatasetPlan:
    """Plans a data set of a lexicon's idioms, with the passages that use them."""
    inventory = inventory_of(lexicon, encoding)
    passages = [*inventory.passages, *passages]
    uses, absent = read_passages(passages, encoding, lexicon.columns)
    used = _with_contexts(inventory, uses)
    if passages and not any(idiom.labels and contexts for idiom, contexts in used):
        raise UserError(f"No passage of {passages[0]} uses an idiom of the lexicon. Check that they belong together.")
    if inventory.listed:
        used = [(idiom, contexts) for idiom, contexts in used if idiom.split]
    labelled = {idiom.text: (idiom, contexts) for idiom, contexts in used if idiom.labels and idiom.split != UNLABELLED}
    if not labelled:
        raise UserError(f"None of the idioms that {lexicon} lists has a label. Check that its files belong together.")
    unlabelled: list[Used] = [(dataclasses.replace(i, labels={}), c) for i, c in used if c and i.text not in labelled]
    _describe(inventory.project, list(labelled.values()), len(unlabelled))

    entries = [ImageEntry(text, idiom.split, {}) for text, (idiom, _) in labelled.items()]
    divided = divide(entries, splitting, _spelling, given=has_splits(entries), noun="idiom")
    split_of = {entry.name: split for split, members in divided.items() for entry in members}
    splits = {split: [one for text, one in labelled.items() if split_of[text] == split] for split in divided}
    if "train" in splits:
        splits["train"] += unlabelled

    def write(plan: DatasetPlan, out: Path, part: Part) -> Dataset:
        if part != WHOLE:
            raise UserError("A lexicon of idioms is prepared in one piece. Omit --part.")
        dataset = write_idioms(inventory.project, splits, out)
        write_skipped(out, plan.skipped, "row")
        report_skipped(out, plan.skipped)
        return dataset

    planned = {split: [_entry(split, *one) for one in members] for split, members in splits.items()}
    return DatasetPlan("idioms", planned, absent, write)


def _spelling(entry: ImageEntry) -> list[str]:
    return [form(unicodedata.normalize("NFKC", entry.name))]


def _entry(split: str, idiom: Idiom, contexts: Sequence[Context]) -> ImageEntry:
    return ImageEntry(
        idiom.text, split, {one.key: one.left + one.span + one.right for one in contexts}, has_image=False
    )


def _with_contexts(inventory: Inventory, uses: Sequence[tuple[str, Context]]) -> list[Used]:
    """Returns the idioms with their passages. An idiom that only passages have joins without labels."""
    found = {form(idiom.text): (idiom, list[Context]()) for idiom in inventory.idioms}
    for written, context in uses:
        name = inventory.spellings.get(context.span) or inventory.spellings.get(written, written)
        found.setdefault(form(name), (Idiom(name, len(found), {}), []))[1].append(context)
    return list(found.values())


def _describe(project: str, labelled: Sequence[Used], unlabelled: int) -> None:
    counts = collections.Counter(idiom.labels.get(SENTIMENT) for idiom, _ in labelled)
    sentiments = ", ".join(f"{counts[n]:,} {label.english}" for n, label in enumerate(CLASSES[project][SENTIMENT]))
    log.info(f"Read {len(labelled):,} labelled idioms for the project {project}: {sentiments}")
    if with_passages := sum(bool(contexts) for _, contexts in labelled):
        log.info(f"{with_passages:,} of them have passages, and so have {unlabelled:,} unlabelled idioms.")
