"""A lexicon, and any passages that use its idioms, as a data set that is split by idiom."""

import collections
import dataclasses
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.data.annotations.entries import Entry
from vlp_jax.data.idioms.idiom import UNLABELLED, Context, Idiom
from vlp_jax.data.idioms.inventory import Inventory, read_inventory
from vlp_jax.data.idioms.labels import CLASSES, SENTIMENT
from vlp_jax.data.idioms.lexicon import form
from vlp_jax.data.idioms.passages import AbsentIdiomError, read_passages
from vlp_jax.data.idioms.prepared import Used, write_idioms
from vlp_jax.data.store import Dataset
from vlp_jax.errors import UserError
from vlp_jax.prepare.build import report_skipped, write_skipped
from vlp_jax.prepare.plan import Plan
from vlp_jax.prepare.settings import WHOLE, Part, SplitSettings
from vlp_jax.prepare.splits import divide, has_splits


def prepare_idioms(
    lexicon: Path, passages: Sequence[Path], out: Path, splitting: SplitSettings, encoding: str | None
) -> Dataset:
    files.require_vacant(out)
    plan_idioms(lexicon, passages, splitting, encoding).write(out)
    return Dataset(out)


def plan_idioms(lexicon: Path, passages: Sequence[Path], splitting: SplitSettings, encoding: str | None) -> Plan:
    """Plans a data set of a lexicon's idioms, with the passages that use them."""
    inventory = read_inventory(lexicon, encoding)
    used, absent = _with_contexts(inventory, [*inventory.passages, *passages], encoding)
    if inventory.listed:
        used = [(idiom, contexts) for idiom, contexts in used if idiom.split]
    labelled = {idiom.text: (idiom, contexts) for idiom, contexts in used if idiom.labels and idiom.split != UNLABELLED}
    if not labelled:
        raise UserError(f"None of the idioms that {lexicon} lists has a label. Check that its files belong together.")
    unlabelled: list[Used] = [(dataclasses.replace(i, labels={}), c) for i, c in used if c and i.text not in labelled]
    _describe(inventory.project, list(labelled.values()), len(unlabelled))

    entries = [Entry(text, idiom.split, {}) for text, (idiom, _) in labelled.items()]
    divided = divide(entries, splitting, _spelling, given=has_splits(entries), noun="idiom")
    split_of = {entry.name: split for split, members in divided.items() for entry in members}
    splits = {split: [one for text, one in labelled.items() if split_of[text] == split] for split in divided}
    if "train" in splits:
        splits["train"] += unlabelled

    def write(plan: Plan, out: Path, part: Part) -> Dataset:
        if part != WHOLE:
            raise UserError("A lexicon of idioms is prepared in one piece. Omit --part.")
        dataset = write_idioms(inventory.project, splits, out)
        write_skipped(out, plan.skipped, "row")
        report_skipped(out, plan.skipped)
        return dataset

    planned = {split: [_entry(split, *one) for one in members] for split, members in splits.items()}
    return Plan("idioms", planned, absent, write)


def _spelling(entry: Entry) -> list[str]:
    return [form(unicodedata.normalize("NFKC", entry.name))]


def _entry(split: str, idiom: Idiom, contexts: Sequence[Context]) -> Entry:
    return Entry(idiom.text, split, {one.key: one.left + one.span + one.right for one in contexts}, has_image=False)


def _with_contexts(
    inventory: Inventory, passages: Sequence[Path], encoding: str | None
) -> tuple[list[Used], dict[str, str]]:
    """Returns the idioms with their passages, and the passages that lack their idiom.

    An idiom that only passages have joins without labels.
    """
    found = {form(idiom.text): (idiom, list[Context]()) for idiom in inventory.idioms}
    absent, read = [], 0
    for use in read_passages(passages, encoding):
        if isinstance(use, AbsentIdiomError):
            absent.append(use)
            continue
        name, context = use
        name = inventory.spellings.get(context.span) or inventory.spellings.get(name, name)
        found.setdefault(form(name), (Idiom(name, len(found), {}), []))[1].append(context)
        read += 1
    if absent and not read:
        raise absent[0]
    if passages and not any(idiom.labels and contexts for idiom, contexts in found.values()):
        raise UserError(f"No passage of {passages[0]} uses an idiom of the lexicon. Check that they belong together.")
    return list(found.values()), {str(error): "the idiom was not found" for error in absent}


def _describe(project: str, labelled: Sequence[Used], unlabelled: int) -> None:
    counts = collections.Counter(idiom.labels.get(SENTIMENT) for idiom, _ in labelled)
    sentiments = ", ".join(f"{counts[n]:,} {label.english}" for n, label in enumerate(CLASSES[project][SENTIMENT]))
    log.info(f"Read {len(labelled):,} labelled idioms for the project {project}: {sentiments}")
    if with_passages := sum(bool(contexts) for _, contexts in labelled):
        log.info(f"{with_passages:,} of them have passages, and so have {unlabelled:,} unlabelled idioms.")
