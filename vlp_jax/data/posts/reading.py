"""Reads the files in which people keep posts, and finds their pictures. docs/posts.md lists the formats."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from vlp_jax.console import log
from vlp_jax.data.annotations.document import glance, headers_in, read_document
from vlp_jax.data.annotations.entries import SPLITS, split_name
from vlp_jax.data.annotations.fields import Columns, FormatError
from vlp_jax.data.annotations.folder import ImageFolder, default_folder
from vlp_jax.data.annotations.json_text import is_json, json_records
from vlp_jax.data.annotations.table_text import table_records
from vlp_jax.data.posts.post import Post
from vlp_jax.data.posts.records import Record, check_split, find_keys, names_posts, read_record
from vlp_jax.errors import UserError

_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".xlsx")
_USUAL = Columns()


def read_posts(
    path: Path, images: Path | None = None, *, encoding: str | None = None, unread: Collection[str] = ()
) -> list[Post]:
    """The posts of one file, in order, without the `LABELS` in `unread`.

    `images` matters only where pictures are named after the posts' ids.
    """
    return [record.post for record in _read_file(path, images, _USUAL, encoding, unread)]


def read_splits(
    path: Path, images: Path | None = None, columns: Columns = _USUAL, encoding: str | None = None
) -> dict[str | None, list[Post]]:
    """Of a file, or of a folder with a file for each split. The only key is None if the source has no splits."""
    if path.is_dir():
        if not (found := split_files(path)):
            raise UserError(f"{path} has no train.json, dev.json or test.json. Give their folder, or a file of posts.")
        return {name: [r.post for r in _read_file(file, images, columns, encoding)] for name, file in found.items()}
    records = _read_file(path, images, columns, encoding)
    has_splits = any(record.split for record in records)
    splits: dict[str | None, list[Post]] = {}
    for record in records:
        if has_splits:
            check_split(record)
        splits.setdefault(record.split, []).append(record.post)
    return splits


def split_files(folder: Path) -> dict[str, Path]:
    """train.json, dev.json and their like, by split. Of several for one split, JSON is preferred."""
    found: dict[str, Path] = {}
    for suffix in _SUFFIXES:
        for file in sorted(file for file in folder.iterdir() if file.suffix.lower() == suffix and file.is_file()):
            if (name := split_name(file.stem)) in SPLITS and (first := found.setdefault(name, file)) != file:
                log.warning("%s is not read, because %s is the %s split.", file, first.name, name)
    return {name: found[name] for name in SPLITS if name in found}


def holds_posts(path: Path, columns: Columns = _USUAL, encoding: str | None = None) -> bool:
    """Tells posts from captions by the names of the fields."""
    if path.is_dir():
        return any(holds_posts(file, columns, encoding) for file in _candidates(path))
    return any(names_posts(header, columns) for head in glance(path, encoding) for header in headers_in(head))


def picture_folder(path: Path, names: Sequence[str], images: Path | None = None) -> ImageFolder:
    """`images`, or else the place beside the posts' file or in their folder that has most of `names`."""
    return ImageFolder(images) if images else default_folder(path / "any" if path.is_dir() else path, names)


def picture_files(posts: Sequence[Post], path: Path, images: Path | None = None) -> list[Path | None]:
    """For each post that was read from `path`, its picture's file; None if it names none or that is not there."""
    folder = picture_folder(path, [post.image for post in posts if post.image], images)
    return [folder.file(post.image) if post.image and folder.has(post.image) else None for post in posts]


def _candidates(folder: Path) -> Iterator[Path]:
    return (file for file in folder.iterdir() if file.suffix.lower() in _SUFFIXES and split_name(file.stem) in SPLITS)


def _read_file(
    path: Path, images: Path | None, columns: Columns, encoding: str | None, unread: Collection[str] = ()
) -> list[Record]:
    if path.is_dir() or not path.exists():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise UserError(f"{path} {problem}. Give a JSON, JSON Lines, CSV, TSV or Excel file of posts.")

    def merit(header: list[str]) -> int:
        roles = find_keys(tuple(header), columns)
        return len(roles) if roles.keys() & {"words", "text"} else 0

    document = read_document(path, encoding, merit)
    with document.blamed():
        found = list(json_records(document.text) if is_json(document.text) else table_records(document.text, merit))
    try:
        records = [read_record(value, n, document.at(at), columns, unread) for n, (at, value) in enumerate(found, 1)]
    except FormatError as error:
        raise UserError(str(error)) from error
    if not any(record.post.words for record in records):
        raise UserError(
            f"{path} holds no posts. Give JSON with a text or words for each, "
            f"or a table whose header has the column {columns.caption or 'text'}."
        )
    for role, name in (("image", columns.image), ("split", columns.split)):
        if name and not any(role in find_keys(tuple(value), columns) for _, value in found):
            raise UserError(f"{path} has no field {name!r}. Correct --{role}-column.")
    if blank := [record.place for record in records if not record.post.words]:
        log.warning("Posts without words are left out: %d, the first at %s.", len(blank), blank[0])
    return _with_implied_images([record for record in records if record.post.words], path, images)


def _with_implied_images(records: list[Record], path: Path, images: Path | None) -> list[Record]:
    """A file without an image field, such as MVSA-Single's less its labels, may have pictures named after its ids."""
    ids = [record.implied_image for record in records if record.implied_image and not record.post.image]
    if not ids or not any(map(picture_folder(path, ids, images).has, ids)):
        return records
    return [
        dataclasses.replace(r, post=dataclasses.replace(r.post, image=r.post.image or r.implied_image)) for r in records
    ]
