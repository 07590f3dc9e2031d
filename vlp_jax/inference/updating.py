"""Makes an index with any dual encoder, or brings one up to date.

This file settles which model and which source are meant, and keeps writers apart. `IndexWriter` does the work.
"""

import contextlib
import dataclasses
import functools
import shlex
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import vlp_jax  # Models open through `vlp_jax.opening`, which knows the systems, and is imported on first use.
from vlp_jax import files, outputs
from vlp_jax.backbones.clip.config import DEFAULT_MODEL
from vlp_jax.console import log
from vlp_jax.data.formats.paths import is_pattern
from vlp_jax.errors import UserError
from vlp_jax.gpus import require_given_gpus
from vlp_jax.inference import storage
from vlp_jax.inference.journal import Journal, journal_folder, unfinished_model
from vlp_jax.inference.parts import PartJournals
from vlp_jax.inference.sources import (
    FolderSource,
    IndexRequest,
    Source,
    location_of,
)
from vlp_jax.inference.storage import IndexManifest, Snapshot
from vlp_jax.inference.writer import IndexWriter
from vlp_jax.prepare.options import WHOLE, Part
from vlp_jax.weights.folder import save_model

if TYPE_CHECKING:
    from vlp_jax.inference.indexing import DualEncoder

_WORTH_KEEPING_SECONDS = 30  # of work on a data set


def update_index(request: IndexRequest, model: "DualEncoder | str | None", part: Part = WHOLE) -> bool:
    """Make the index that `request` describes, or update it. Without a model, it has its own or else the default.

    Return whether the index is up to date now, which it is not while other parts are still to be done.
    """
    require_given_gpus()
    if request.approximate:
        storage.require_faiss()
    if outputs.is_vacant(request.out):
        return _create(request, model or _unfinished_model(request) or DEFAULT_MODEL, part)
    if (request.out / storage.MANIFEST).is_file():
        return _update(request, model, part)
    raise UserError(f"{request.out} already exists, and is not an index. Choose another --out.")


def _unfinished_model(request: IndexRequest) -> str | None:
    work = journal_folder(request.out)
    if not work.is_dir():
        return None
    with _locked(work, request):  # A journal has one reader at a time.
        return unfinished_model(request.out)


def _create(request: IndexRequest, model: "DualEncoder | str", part: Part) -> bool:
    """Build an index in a draft, so that it appears whole or not at all."""
    may_exist = ":" in request.source or is_pattern(request.source) or Path(request.source).expanduser().exists()
    if not may_exist:  # A download would be in vain.
        raise UserError(f"{request.source} does not exist. Give a folder of photos or videos, or a data set.")
    encoder = _loaded(model)
    source = encoder.open_source(request)
    _require_suitable_options(request, source)
    kind = encoder.model.card.kind
    empty = IndexManifest(encoder.width, encoder.hub_model, encoder.identity, source.info, model_kind=kind)
    if part != WHOLE and not _encode_part(request, part, source, Snapshot.of(request.out, empty), encoder.name):
        return False
    work = journal_folder(request.out)
    work.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as locks:
        locks.enter_context(_locked(work, request))
        with _journal(request.out, work, empty, encoder.name, source) as journal:
            outputs.require_vacant(request.out)  # Another writer may have ended just now.
            with outputs.staged(request.out) as draft:
                draft.mkdir()
                locks.enter_context(_locked(draft, request))  # An update must wait until the journal is gone.
                if not encoder.hub_model:  # First, to learn early whether it can be written.
                    save_model(encoder.model, draft / storage.MODEL)
                summary = IndexWriter(request, source, draft, Snapshot.of(draft, empty), journal).run()
    log.info(summary)
    return True


def _update(request: IndexRequest, model: "DualEncoder | str | None", part: Part) -> bool:
    folder = request.out
    _require_updatable(request, storage.read_manifest(folder))  # before a lock file is put there
    if part != WHOLE:
        old = storage.open_snapshot(folder)
        source = _reopen_source(request, old.manifest, _own_encoder(folder, old.manifest, model))
        if not _encode_part(request, part, source, old, old.manifest.model_name(folder)):
            return False
    with _locked(folder, request):
        old = storage.open_snapshot(folder)
        source = _reopen_source(request, old.manifest, _own_encoder(folder, old.manifest, model))
        _require_suitable_options(request, source)
        storage.remove_unused_files(folder)  # What a killed writer has left may take the room that this one needs.
        outputs.clear_dead(folder.resolve().parent)
        try:
            model_name = old.manifest.model_name(folder)
            with _journal(folder, journal_folder(folder), old.manifest, model_name, source) as journal:
                summary = IndexWriter(request, source, folder, old, journal).run()
        finally:
            storage.remove_unused_files(folder)
    log.info(summary)
    return True


def _encode_part(request: IndexRequest, part: Part, source: Source, old: Snapshot, model_name: str) -> bool:
    """Encode one machine's share without touching the index, and tell whether all parts are done now."""
    parts = PartJournals(request.out)
    with parts.writing(part, old.manifest.model_id, model_name) as journal:
        IndexWriter(request, source, request.out, old, journal).encode_share(part.number, part.count)
    return parts.finish(part)


def _loaded(model: "DualEncoder | str") -> "DualEncoder":
    return vlp_jax.opening.load_dual_encoder(model) if isinstance(model, str) else model


def _locked(folder: Path, request: IndexRequest) -> contextlib.AbstractContextManager[bool]:
    return files.locked(folder / storage.LOCK, f"Another command is writing {request.out}. Wait for it to end.")


@contextlib.contextmanager
def _journal(index: Path, folder: Path, manifest: IndexManifest, model_name: str, source: Source) -> Iterator[Journal]:
    """Yield the journal, and delete it once its work is in the index. A failure leaves it if it is worth its room."""
    began = time.monotonic()
    with contextlib.closing(Journal(folder, manifest.model_id, model_name)) as journal:
        PartJournals(index).move_into(journal, manifest.model_id, model_name)
        if journal.resumed:
            log.info(f"Resuming: {journal.resumed:,} vectors are done.")
        try:
            yield journal
        except Exception:
            was_quick = source.info.is_data_set and time.monotonic() - began < _WORTH_KEEPING_SECONDS
            if not journal.resumed and (was_quick or not journal.added):
                journal.delete()
            raise
        journal.delete()


def _require_updatable(request: IndexRequest, manifest: IndexManifest) -> None:
    if manifest.version == 1:
        model, source = shlex.quote(manifest.model_name(request.out)), shlex.quote(request.source)
        raise UserError(
            f"{request.out} is an index of version 1. It can be searched, but not updated, because it does not record "
            f"its files. Make a new one with its model: vlp-jax index {model} {source} --out NEW"
        )


def _require_suitable_options(request: IndexRequest, source: Source) -> None:
    if request.channels and not source.info.channels:
        raise UserError(f"--channels is for clips in a data set, and {request.source} has none. Remove it.")


def _own_encoder(
    folder: Path, manifest: IndexManifest, model: "DualEncoder | str | None"
) -> Callable[[], "DualEncoder"]:
    """Return a function that loads the index's model, and refuse a `model` that is another one."""
    load_own = functools.cache(functools.partial(_loaded, manifest.model_name(folder)))
    if model is None:
        return load_own
    if manifest.hub_model and isinstance(model, str) and not Path(model).exists():
        hub_name = manifest.hub_model.partition("@")[0]
        if model in (hub_name, manifest.hub_model):  # The index keeps its commit, whichever is the hub's newest.
            return load_own
    encoder = _loaded(model)
    # A checksum covers the config, to which a later release may add fields. The copy's own then has them too.
    if encoder.identity == manifest.model_id or (not manifest.hub_model and encoder.identity == load_own().identity):
        return lambda: encoder
    raise UserError(
        f"{folder} was made with another model, or other weights, than {encoder.name}, and their vectors do not mix. "
        f"Leave out the model to update it with its own ({manifest.model_name(folder)}), or choose another --out."
    )


def _reopen_source(request: IndexRequest, manifest: IndexManifest, encoder: Callable[[], "DualEncoder"]) -> Source:
    """Open the source of an update with the index's options. Its own folder can be listed without the model."""
    known = manifest.source
    splits, channels = request.splits or known.chosen_splits, request.channels or known.channels
    request = dataclasses.replace(request, splits=splits, channels=channels)
    if not known.is_data_set and location_of(request.source) == known.location:
        return FolderSource(encoder, request, known.media, known.features, known.clip_seconds)
    return encoder().open_source(request)
