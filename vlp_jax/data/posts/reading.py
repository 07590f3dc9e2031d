"""Reads posts from a source, and finds their pictures. docs/posts.md lists the fields."""

import collections
import dataclasses
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vlp_jax.data.formats.entries import SPLITS, image_name, is_blank, split_name, strip_decimal_point
from vlp_jax.data.formats.fields import (
    ROLES,
    Columns,
    Fields,
    FormatError,
    UnusableRowError,
    as_list,
    as_text,
    checked_text,
    matching_names,
)
from vlp_jax.data.formats.layouts import ONE_ASPECT
from vlp_jax.data.formats.paths import IMAGE_FILE, picture_folder
from vlp_jax.data.formats.reading import read_file
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.data.posts import labels
from vlp_jax.data.posts.post import SENTIMENTS, Post, word_spans
from vlp_jax.errors import UserError

_LABEL_ROLES = ("aspects", "opinions", "sentiment", "code", "pair")
_MVSA_SINGLE_CODES = SENTIMENTS[::-1]  # what emotion_label 0, 1 and 2 mean: the reverse of the original's MVSA files
_HALF_EMOJI = re.compile(r"[\ud800-\udfff]")  # JSON can spell it, and UTF-8 cannot.


class _PostRow(NamedTuple):
    """A post, with the record that it was read from."""

    post: Post
    fields: Fields
    split: str  # or "" if the record has none


def read_posts(
    path: Path, images: Path | None = None, *, encoding: str | None = None, labelled: Collection[str] = _LABEL_ROLES
) -> list[Post]:
    """Return the posts of one file in order, whatever their splits. Of their labels, the roles `labelled` are read."""
    source = read_file(path, encoding=encoding)
    patterns = " ".join(ROLES["posts"][role] for role in ("words", "text", "id", "image", *labelled))
    source.columns = Columns(ignored=tuple(name for name in source.names() if not matching_names([name], patterns)))
    posts = [row.post for row in _read_post_rows(source, images)]
    source.warn_of_skipped()
    return posts


def posts_by_split(source: RecordSource, images: Path | None = None) -> dict[str | None, list[Post]]:
    """Return the posts of each split. If the source has no splits, the only key is None."""
    rows = _read_post_rows(source, images)
    unsplit = source.reject_unsplit({row.fields.place: row.split for row in rows})
    splits: dict[str | None, list[Post]] = {}
    for row in rows:
        if row.fields.place not in unsplit:
            splits.setdefault(row.split or None, []).append(row.post)
    return splits


def picture_files(posts: Sequence[Post], path: Path, images: Path | None = None) -> list[Path | None]:
    """Return the picture of each post that was read from `path`, or None if it names none or that is not there."""
    folder = picture_folder(path, [post.image for post in posts if post.image], images)
    return [folder.file(post.image) if post.image and folder.has(post.image) else None for post in posts]


def _read_post_rows(source: RecordSource, images: Path | None) -> list[_PostRow]:
    _refuse_unnamed_first_column(source)
    counts = collections.Counter[str]()  # of the posts so far in each file. A folder has a file for each split.

    def convert(fields: Fields) -> list[_PostRow]:
        split = split_name(fields.text("split"))
        file = split if source.path.is_dir() else ""
        counts[file] += 1
        if split and split not in SPLITS:
            raise FormatError(f"the split is {split[:40]!r}. Give every post one of train, val and test, or give none.")
        post, conflicts = _read_post(fields, counts[file])
        for term in conflicts:
            source.skipped[f"{fields.place}, aspect {term!r}"] = "its polarity is conflict; the post is kept without it"
        return [_PostRow(post, fields, split)]

    has_words = matching_names(source.names(), ROLES["posts"]["words"])
    rows = source.read("posts", convert, needed=() if has_words else ("text",))
    if not rows:
        raise UserError(f"{source} holds no posts. Give each a text or words, or give --caption-column.")
    return _with_implied_images(_with_aspects_together(rows), source.path, images)


def _refuse_unnamed_first_column(source: RecordSource) -> None:
    """Refuse a table without a header whose first column names no pictures, since it may be ids or labels."""
    if source.names() != ("file", "caption"):  # These are the names that such a table is given.
        return
    if not any(IMAGE_FILE.search(str(record.values.get("file"))) for record in source.records):
        raise UserError(f"{source}: the first column may hold labels. Begin with a header: sentiment,text or id,text.")


def _read_post(fields: Fields, number: int) -> tuple[Post, list[str]]:
    """Return a record's post, and the terms that were left out because their polarity is "conflict".

    `number` names a post that has neither an id nor an image.
    """
    post_id = _name(fields.value("id"))
    image = image_name(_name(fields.value("image")))
    name = post_id or image or str(number)
    with labels.naming_faults(f"post {name}"):
        words, text = _words_and_text(fields)
        aspects, aspect_conflicts = labels.read_spans(fields.value("aspects"), words, text, field="aspects")
        opinions, opinion_conflicts = labels.read_spans(fields.value("opinions"), words, text, field="opinions")
        sentiment = _sentiment(fields)
        pair = labels.pair_words(_encodable(labels.label_text(fields.value("pair"))))
    if "code" in fields.roles and "image" not in fields.roles:  # MVSA-Single's pictures are named after the ids.
        image = post_id
    post = Post(name, words, image or None, aspects, opinions, sentiment, pair, text)
    return post, aspect_conflicts + opinion_conflicts


def _words_and_text(fields: Fields) -> tuple[tuple[str, ...], str | None]:
    """Return the words that a record gives and None, or else the words of its text and that text."""
    if words := _given_words(fields):
        if "" in words:
            raise FormatError(f"word {words.index('')} is blank. Delete it, and renumber the spans after it.")
        labels.check_size(characters=sum(map(len, words)), words=len(words))
        return words, None

    text = checked_text(_encodable(fields.value("text")), fields.name("text"))
    labels.check_size(characters=len(text))  # A huge text is not worth cutting.
    words = tuple(text[start:end] for start, end in word_spans(text))
    labels.check_size(words=len(words))
    if not words or is_blank(text):
        raise UnusableRowError("no words")
    return words, text


def _given_words(fields: Fields) -> tuple[str, ...]:
    """Return the words in the field for those, which has a list, a list in a cell, or words between spaces."""
    value = fields.value("words")
    if "text" in fields.roles and str(value).isdecimal():  # Exports often count the words under that name.
        return ()
    if isinstance(value, str):
        items = as_list(value)
        value = value.split() if items == [value] else items
    if not isinstance(value, list):
        return ()
    return tuple(_encodable(word).strip() for word in value)


def _sentiment(fields: Fields) -> int | None:
    code = labels.label_text(fields.value("code"))
    if code and not code.isalpha():
        return labels.coded_sentiment(code, _MVSA_SINGLE_CODES)
    return labels.named_sentiment(code or fields.value("sentiment"))


def _encodable(value: Any) -> str:
    """Return a value as text that UTF-8 can hold. It is as long as in the file, so that character offsets hold."""
    return _HALF_EMOJI.sub("\ufffd", value if isinstance(value, str) else as_text(value))


def _name(value: Any) -> str:
    return strip_decimal_point(_encodable(value).strip())


def _with_aspects_together(rows: list[_PostRow]) -> list[_PostRow]:
    """Join the rows that each give one aspect of the same post."""
    rows_by_post: dict[object, _PostRow] = {}
    for number, row in enumerate(rows):
        key = (row.post.image, row.post.words, row.split) if ONE_ASPECT in row.fields.values else number
        if first := rows_by_post.get(key):
            aspects = (first.post.aspects or ()) + (row.post.aspects or ())
            row = first._replace(post=dataclasses.replace(first.post, aspects=tuple(dict.fromkeys(aspects))))
        rows_by_post[key] = row
    return list(rows_by_post.values())


def _with_implied_images(rows: list[_PostRow], path: Path, images: Path | None) -> list[_PostRow]:
    """Take the ids of records without an image field for their pictures' names, if any such picture exists.

    MVSA-Single is so when its labels are not read.
    """
    ids = ["" if "image" in row.fields.roles else _name(row.fields.value("id")) for row in rows]
    names = [post_id for post_id in ids if post_id]
    if not names or not any(map(picture_folder(path, names, images).has, names)):
        return rows
    return [
        row._replace(post=dataclasses.replace(row.post, image=post_id)) if post_id else row
        for row, post_id in zip(rows, ids, strict=True)
    ]
