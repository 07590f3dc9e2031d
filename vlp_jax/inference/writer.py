"""One update of an index's tables. A new index is an empty one that is updated.

1. The source's items are compared with the index's, by their stamps and then by their bytes.
2. What the index lacks is encoded into the journal, which outlasts a failure.
3. New tables are written from the old ones and the journal, and the manifest is replaced.

Memory holds names, stamps and captions, but no vectors or pictures.
"""

import dataclasses
import errno
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vlp_jax import console, files
from vlp_jax.console import log
from vlp_jax.errors import UserError
from vlp_jax.inference import storage
from vlp_jax.inference.changes import Changes, require_no_great_loss
from vlp_jax.inference.journal import Journal
from vlp_jax.inference.sources import (
    CaptionRecord,
    Encoding,
    IndexRequest,
    Part,
    Source,
    UnavailableError,
    examples_of,
    is_video_name,
)
from vlp_jax.inference.storage import IndexManifest, Item, Snapshot, TableFiles, TableInfo, VectorTable
from vlp_jax.iterators import load_ahead
from vlp_jax.prepare.build import SKIPPED, report_skipped

# A decoder's reason that has one of these blames the disk or the network, and not the file's bytes.
_PASSING_FAULTS = [os.strerror(code) for code in (errno.EIO, errno.EACCES, errno.ENOENT, errno.ESTALE, errno.ENOTCONN)]


class IndexWriter:
    """The writer of one update to the index `old`, whose files are in `folder`.

    A row's vector is known by a key, which follows from the bytes or the text that it stands for. So what is renamed,
    copied or repeated is encoded once.
    """

    def __init__(self, request: IndexRequest, source: Source, folder: Path, old: Snapshot, journal: Journal) -> None:
        self._request = request
        self._source = source
        self._folder = folder
        self._old = old
        self._journal = journal
        self._approximate = old.manifest.approximate if request.approximate is None else request.approximate
        self._old_items = old.images.items()
        self._old_captions: list[CaptionRecord] = [(text, name) for text, name in old.captions.all_records()]
        self._image_rows = {key: row for row, key in enumerate(_image_keys(self._old_items))}
        self._caption_rows = {_text_key(text): row for row, (text, _) in enumerate(self._old_captions)}
        self._has_moved = source.info.location != old.manifest.source.location
        self._items: dict[int, Item] = {}  # by their numbers in the source
        self._unavailable: dict[str, str] = {}  # the reason for each name

    def run(self) -> str:
        """Bring the index up to date, and return a sentence that says what has changed."""
        self._examine_items(range(len(self._source.names)))
        moved_from = self._old.manifest.source.location if self._has_moved else None
        require_no_great_loss(self._request, self._old_items, self._listed_items(), moved_from)
        sentences = self._sentences()
        stored_captions = list(self._source.captions())
        # The sentences come first, so that one which the model refuses wastes no work.
        self._encode_texts(sentences, lambda texts: self._source.encoder().stream_texts(texts))
        self._encode_images()
        items = self._listed_items()
        skipped = self._skipped(items)
        self._require_rows(items, skipped)
        require_no_great_loss(self._request, self._old_items, items, moved_from)  # Decoding may have lost more.
        self._encode_texts([text for text, _ in stored_captions], self._source.encode_captions)
        manifest = self._write(items, [*stored_captions, *((text, None) for text in sentences)], skipped)
        report_skipped(self._request.out, skipped)
        return self._summary(manifest, items)

    def encode_share(self, share: int, shares: int) -> None:
        """Only fill the journal, with one of so many equal runs of the items. So a shard is mostly in one share."""
        count = len(self._source.names)
        self._examine_items(range(share * count // shares, (share + 1) * count // shares))
        self._encode_images()

    # Comparing.

    def _examine_items(self, numbers: range) -> None:
        """Find the digest and the fragments of each item. Only those that have been touched are read."""
        source = self._source
        untouched = {(item.name, item.stamp): item for item in self._old_items}
        by_digest = {item.digest: item for item in self._old_items if item.fragments}
        stamps = {}
        for number in numbers:
            name, stamp = source.names[number], source.stamp(number)
            known = untouched.get((name, stamp)) or self._journal.item(name, stamp)
            if known:
                self._items[number] = known
            else:
                stamps[number] = stamp

        def examine(number: int) -> Item | str:
            name, stamp = source.names[number], stamps[number]
            try:
                digest = source.digest(number)
            except UnavailableError as error:
                return str(error)
            if digest in by_digest:
                return by_digest[digest]._replace(name=name, stamp=stamp)
            fragments = source.fragments(number)
            if isinstance(fragments, str):
                return fragments if _may_pass(fragments) else Item(name, stamp, digest, (), fault=fragments)
            return Item(name, stamp, digest, tuple(fragments))

        with console.counting("Checking", len(stamps), "files") as count:
            for number, item in zip(stamps, load_ahead(examine, list(stamps)), strict=True):
                if isinstance(item, str):
                    self._unavailable[source.names[number]] = item
                else:
                    self._items[number] = item
                    self._journal.add_item(item)
                count(1)

    def _listed_items(self) -> list[Item]:
        """Return the new index's items. One that cannot be read just now stays as the index has it."""
        names = self._source.names
        keepable = {} if self._has_moved else {item.name: item for item in self._old_items}
        listed = (self._items.get(number) or keepable.get(name) for number, name in enumerate(names))
        items = [item for item in listed if item]
        unseen = [name for name in keepable.keys() - set(names) if self._source.is_out_of_reach(name)]
        if not unseen:
            return items
        self._unavailable |= dict.fromkeys(sorted(unseen), "its folder cannot be opened")
        return sorted([*items, *(keepable[name] for name in unseen)])

    def _sentences(self) -> Sequence[str]:
        if self._request.sentences is not None:
            return self._request.sentences
        return [text for text, name in self._old_captions if name is None]

    # Encoding.

    def _encode_images(self) -> None:
        """Put the parts that the index lacks into the journal, and take those that cannot be read off their items."""
        parts: dict[str, Part] = {}
        for number, item in self._items.items():
            for fragment in item.fragments:
                key = item.digest + fragment
                if key not in self._image_rows and key not in parts and not self._journal.has(key):
                    parts[key] = Part(number, fragment)
        if not parts:
            return
        log.info(f"Encoding {len(parts):,} {self._noun()}.")
        faults: dict[str, str] = {}
        postponed: dict[str, str] = {}  # the reason for each digest
        with console.counting("Encoding", len(parts), self._noun()) as count:
            for part, encoding in self._source.encode(sorted(parts.values(), key=lambda part: part.number)):
                digest = self._items[part.number].digest
                if digest in postponed or not self._is_unchanged(part.number):
                    postponed.setdefault(digest, "it changed while it was read")
                elif isinstance(encoding, str) and _may_pass(encoding):
                    postponed[digest] = encoding
                elif isinstance(encoding, str):
                    faults[digest + part.fragment] = encoding
                else:
                    self._record(digest + part.fragment, encoding, "images")
                count(1)
        for number, item in list(self._items.items()):
            if item.digest in postponed:
                self._unavailable[item.name] = postponed[item.digest]
                del self._items[number]
            else:
                self._items[number] = _without_faulty_parts(item, faults)

    def _is_unchanged(self, number: int) -> bool:
        """Tell whether an item that has just been encoded still has the bytes that its digest stands for."""
        item, stamp = self._items[number], self._source.stamp(number)
        if stamp == item.stamp:
            return True
        try:
            if self._source.digest(number) != item.digest:
                return False
        except UnavailableError:
            return False
        self._items[number] = item._replace(stamp=stamp)
        return True

    def _encode_texts(self, texts: Iterable[str], encode: Callable[[Sequence[str]], Iterator[np.ndarray]]) -> None:
        """Put the texts that the index lacks into the journal."""
        by_key = {_text_key(text): text for text in texts}
        missing = {key: text for key, text in by_key.items() if key not in self._caption_rows}
        missing = {key: text for key, text in missing.items() if not self._journal.has(key)}
        if not missing:
            return
        log.info(f"Encoding {len(missing):,} captions.")
        with console.counting("Encoding", len(missing), "captions") as count:
            for key, vector_D in zip(missing, encode(list(missing.values())), strict=True):
                self._record(key, Encoding(vector_D), "captions")
                count(1)

    def _record(self, key: str, encoding: Encoding, noun: str) -> None:
        if not np.isfinite(encoding.vector_D).all():
            raise UserError(f"{self._source.encoder().name} gives NaN for some {noun}. Check its weights and the data.")
        self._journal.add(key, encoding)

    def _skipped(self, items: Sequence[Item]) -> dict[str, str]:
        """Return the reason for each name that could not be read, wholly or in part."""
        skipped = self._source.unnamable | {item.name: item.fault for item in items if item.fault}
        kept = {item.name for item in items if item.fragments}
        for name, reason in self._unavailable.items():
            skipped[name] = f"{reason}, so it stays as it was indexed" if name in kept else reason
        return skipped

    def _require_rows(self, items: Sequence[Item], skipped: dict[str, str]) -> None:
        if any(item.fragments for item in items):
            return
        media = self._source.info.media
        first = "".join(f"; the first is {name} ({reason})" for name, reason in sorted(skipped.items())[:1])
        raise UserError(
            f"None of the {' or '.join(media)} in {self._request.source} can be read{first}. "
            f"Give files such as {examples_of(media)}."
        )

    # Writing.

    def _write(self, items: list[Item], captions: list[CaptionRecord], skipped: dict[str, str]) -> IndexManifest:
        """Write what differs from the old index, and last the manifest."""
        old = self._old.manifest
        updates = old.updates + 1
        images = self._write_images(items, f"{storage.IMAGES}-{updates}")
        caption_table = old.captions
        if captions != self._old_captions:
            keys = [_text_key(text) for text, _ in captions]
            caption_table = TableInfo(f"{storage.CAPTIONS}-{updates}", len(captions))
            self._write_table(caption_table, captions, keys, self._old.captions, self._caption_rows)
        for table in (images, caption_table):
            table_files = self._files(table)
            if self._approximate and table.count and not table_files.file("faiss").exists():
                table_files.write_graph()
        _write_skipped(self._folder / SKIPPED, skipped)
        manifest = dataclasses.replace(
            old,
            source=self._source.info,
            images=images,
            captions=caption_table,
            has_regions=self._source.keeps_regions,
            approximate=self._approximate,
        )
        if manifest == old:
            return old
        manifest = dataclasses.replace(manifest, updates=updates)
        manifest.save(self._folder)
        return manifest

    def _write_images(self, items: list[Item], new_name: str) -> TableInfo:
        """Return the table that has the rows of `items`: the old one if it does, or else a new one."""
        table = self._old.manifest.images
        if _rows(items) != _rows(self._old_items):
            keys = list(_image_keys(items))
            names = (item.name + fragment for item in items for fragment in item.fragments)
            table = TableInfo(new_name, len(keys))
            self._write_table(table, names, keys, self._old.images, self._image_rows)
            if self._source.keeps_regions:
                self._files(table).write_regions(map(self._regions, keys))
        if items != self._old_items:
            self._files(table).write_items(items)
        return table

    def _write_table(
        self, table: TableInfo, records: Iterable[Any], keys: Sequence[str], old: VectorTable, old_rows: dict[str, int]
    ) -> None:
        if not table.count:
            return
        with old.row_reader() as old_vector:
            vectors = (old_vector(old_rows[key]) if key in old_rows else self._journal.vector(key) for key in keys)
            self._files(table).write_vectors(vectors)
        self._files(table).write_records(records)

    def _regions(self, key: str) -> bytes:
        if key in self._image_rows:
            return self._old.images.encoded_regions(self._image_rows[key])
        return self._journal.regions(key)

    def _files(self, table: TableInfo) -> TableFiles:
        return TableFiles(self._folder, table.name, self._old.manifest.width)

    def _noun(self) -> str:
        media = self._source.info.media
        videos = [is_video_name(name, media) for name in self._source.names]
        if all(videos):
            return "clips"
        return "images and clips" if any(videos) else "images"

    def _summary(self, manifest: IndexManifest, items: Sequence[Item]) -> str:
        out = self._request.out
        if manifest == self._old.manifest:
            outcome = f"{out} is up to date"
        else:
            outcome = f"Updated {out}" if self._old_items else f"Wrote {out}"
        contents = f"{manifest.images.count:,} {self._noun()} and {manifest.captions.count:,} captions"
        return f"{outcome}: {Changes.between(self._old_items, items)}. It has {contents}."


def _may_pass(reason: str) -> bool:
    return any(fault in reason for fault in _PASSING_FAULTS)


def _image_keys(items: Iterable[Item]) -> Iterator[str]:
    return (item.digest + fragment for item in items for fragment in item.fragments)


def _text_key(text: str) -> str:
    return "text " + hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def _rows(items: Iterable[Item]) -> list[tuple[str, str, Sequence[str]]]:
    """Return all that decides the rows of a table of images."""
    return [(item.name, item.digest, item.fragments) for item in items if item.fragments]


def _without_faulty_parts(item: Item, faults: dict[str, str]) -> Item:
    """Return an item without the parts whose keys are among the `faults`."""
    faulty = [fragment for fragment in item.fragments if item.digest + fragment in faults]
    if not faulty:
        return item
    sound = tuple(fragment for fragment in item.fragments if item.digest + fragment not in faults)
    fault = faults[item.digest + faulty[0]]
    if sound:
        fault = f"{len(faulty)} of its {len(item.fragments)} clips: {fault}"
    return item._replace(fragments=sound, fault=fault)


def _write_skipped(path: Path, skipped: dict[str, str]) -> None:
    """List what could not be read, unless the file says so already."""
    if not skipped:
        path.unlink(missing_ok=True)
        return
    text = files.csv_text([("name", "reason"), *sorted(skipped.items())])
    if not path.is_file() or path.read_bytes() != text.encode(errors="backslashreplace"):
        files.write_text(path, text)
