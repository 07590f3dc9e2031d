"""Reads posts from a source, and finds their pictures. docs/posts.md lists the fields."""

import collections
import dataclasses
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vlp_jax.data.formats.entries import SPLITS, image_name, is_text, split_name, without_point
from vlp_jax.data.formats.fields import ROLES, Columns, Fields, FormatError, LeftOut, listed, named, scalar, written
from vlp_jax.data.formats.folder import IMAGE_FILE, picture_folder
from vlp_jax.data.formats.layouts import ONE_ASPECT
from vlp_jax.data.formats.reading import read_file
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.data.posts import labels
from vlp_jax.data.posts.post import SENTIMENTS, Post, word_spans
from vlp_jax.errors import UserError

LABELS = frozenset({"aspects", "opinions", "sentiment", "code", "pair"})
_MVSA_SINGLE = SENTIMENTS[::-1]  # what emotion_label 0, 1 and 2 mean: the reverse of the original's MVSA files
_HALF_EMOJI = re.compile(r"[\ud800-\udfff]")  # JSON can spell it, and UTF-8 cannot.


class _Found(NamedTuple):
    post: Post
    fields: Fields
    split: str


def read_posts(
    path: Path, images: Path | None = None, *, encoding: str | None = None, labelled: Collection[str] = LABELS
) -> list[Post]:
    """Returns the posts of one file in order, with the `LABELS` that are in `labelled` and whatever their splits."""
    source = read_file(path, encoding=encoding)
    wanted = " ".join(ROLES["posts"][role] for role in ("words", "text", "id", "image", *labelled))
    source.columns = Columns(ignored=tuple(name for name in source.names() if not named([name], wanted)))
    posts = [found.post for found in _read(source, images)]
    source.warn_of_skipped()
    return posts


def posts_by_split(source: RecordSource, images: Path | None = None) -> dict[str | None, list[Post]]:
    """Returns the posts of each split. The only key is None if the source has no splits."""
    found = _read(source, images)
    loose = source.require_splits({one.fields.place: one.split for one in found})
    splits: dict[str | None, list[Post]] = {}
    for one in found:
        if one.fields.place not in loose:
            splits.setdefault(one.split or None, []).append(one.post)
    return splits


def picture_files(posts: Sequence[Post], path: Path, images: Path | None = None) -> list[Path | None]:
    """Returns the picture of each post that was read from `path`; None if it names none or that is not there."""
    folder = picture_folder(path, [post.image for post in posts if post.image], images)
    return [folder.file(post.image) if post.image and folder.has(post.image) else None for post in posts]


def _read(source: RecordSource, images: Path | None) -> list[_Found]:
    files = (str(record.values.get("file")) for record in source.records)
    if source.names() == ("file", "caption") and not any(map(IMAGE_FILE.search, files)):  # a table without a header
        raise UserError(f"{source}: the first column may hold labels. Begin with a header: sentiment,text or id,text.")
    numbers = collections.Counter[str]()  # of the posts so far in each file

    def convert(fields: Fields) -> Iterator[_Found]:
        split = split_name(fields.text("split"))
        numbers[file := split if source.path.is_dir() else ""] += 1
        if split and split not in SPLITS:
            raise FormatError(f"the split is {split[:40]!r}. Give every post one of train, val and test, or give none.")
        conflicts: list[str] = []
        yield _Found(_post(fields, numbers[file], conflicts), fields, split)
        for term in conflicts:
            source.skipped[f"{fields.place}, aspect {term!r}"] = "its polarity is conflict; the post is kept without it"

    found = source.read("posts", convert, needed=() if named(source.names(), ROLES["posts"]["words"]) else ("text",))
    if not found:
        raise UserError(f"{source} holds no posts. Give each a text or words, or give --caption-column.")
    return _with_implied_images(_with_aspects_together(found), source.path, images)


def _post(fields: Fields, number: int, conflicts: list[str]) -> Post:
    """`number` names a post that has neither an id nor an image."""
    post_id, image = _name(fields.value("id")), image_name(_name(fields.value("image")))
    with labels.blamed(f"post {post_id or image or number}"):
        words, text = _words(fields)
        if "code" in fields.keys and "image" not in fields.keys:  # MVSA-Single's pictures are named after the ids.
            image = post_id
        return Post(
            name=post_id or image or str(number),
            words=words,
            image=image or None,
            aspects=labels.spans_of(fields.value("aspects"), words, text, "aspects", conflicts),
            opinions=labels.spans_of(fields.value("opinions"), words, text, "opinions", conflicts),
            sentiment=_sentiment(fields),
            pair=labels.pair_words(_text(labels.label_text(fields.value("pair")))),
            text=text,
        )


def _text(value: Any) -> str:
    """Returns text of the same length as in the file, so that character offsets hold."""
    return _HALF_EMOJI.sub("\ufffd", value if isinstance(value, str) else scalar(value))


def _name(value: Any) -> str:
    return without_point(_text(value).strip())


def _words(fields: Fields) -> tuple[tuple[str, ...], str | None]:
    given = fields.value("words")
    if "text" in fields.keys and str(given).isdecimal():  # Exports often count the words under that name.
        given = None
    if isinstance(given, str):
        given = given.split() if listed(given) == [given] else listed(given)
    if isinstance(given, list) and given:
        words = tuple(_text(word).strip() for word in given)
        if "" in words:
            raise FormatError(f"word {words.index('')} is blank. Delete it, and renumber the spans after it.")
        labels.check_size(sum(map(len, words)), len(words))
        return words, None
    text = written(_text(fields.value("text")), fields.name("text"))
    labels.check_size(len(text), 0)
    words = tuple(text[start:end] for start, end in word_spans(text))
    labels.check_size(0, len(words))
    if not words or not is_text(text):
        raise LeftOut("no words")
    return words, text


def _sentiment(fields: Fields) -> int | None:
    code = labels.label_text(fields.value("code"))
    if code and not code.isalpha():
        return labels.coded_sentiment(code, _MVSA_SINGLE)
    return labels.sentiment_of(code or fields.value("sentiment"))


def _with_aspects_together(found: list[_Found]) -> list[_Found]:
    """Joins the rows that each give one aspect of the same post."""
    joined: dict[object, _Found] = {}
    for number, one in enumerate(found):
        key = (one.post.image, one.post.words, one.split) if ONE_ASPECT in one.fields.values else number
        if first := joined.get(key):
            aspects = tuple(dict.fromkeys((*(first.post.aspects or ()), *(one.post.aspects or ()))))
            one = first._replace(post=dataclasses.replace(first.post, aspects=aspects))
        joined[key] = one
    return list(joined.values())


def _with_implied_images(found: list[_Found], path: Path, images: Path | None) -> list[_Found]:
    """A file without an image field, such as MVSA-Single's less its labels, may have pictures named after its ids."""
    ids = [_name(one.fields.value("id")) if "image" not in one.fields.keys else "" for one in found]
    names = [name for name in ids if name]
    if not names or not any(map(picture_folder(path, names, images).has, names)):
        return found
    pairs = zip(found, ids, strict=True)
    return [one._replace(post=dataclasses.replace(one.post, image=name or one.post.image)) for one, name in pairs]
