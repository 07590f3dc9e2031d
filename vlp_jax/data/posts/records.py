"""A post from a JSON object or a table's row. docs/posts.md lists the fields."""

import dataclasses
import functools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from vlp_jax.data.annotations.entries import SPLITS, image_name, is_text, split_name, without_point
from vlp_jax.data.annotations.fields import IMAGE_NAMES, SPLIT_NAMES, Columns, FormatError, plain, scalar, spelt_value
from vlp_jax.data.posts import labels
from vlp_jax.data.posts.post import SENTIMENTS, Post
from vlp_jax.data.posts.words import word_spans
from vlp_jax.errors import UserError, some

# In order of preference, and spelt as `plain` gives them.
_NAMES = {
    "words": ("words", "tokens"),
    "text": ("text", "tweet", "tweettext", "fulltext", "post", "content", "sentence", "review", "comment", "caption"),
    "id": ("id", "postid", "tweetid", "guid"),
    "image": tuple(name for name in IMAGE_NAMES if name not in ("id", "name")),
    "split": SPLIT_NAMES,
    "aspects": ("aspects", "aspect"),
    "opinions": ("opinions", "opinion"),
    "sentiment": ("sentiment", "polarity", "sentimentlabel", "label"),
    "code": ("emotionlabel",),
    "pair": ("pair", "anp"),
}
LABELS = frozenset({"aspects", "opinions", "sentiment", "code", "pair"})
_TELLING = {"words", "tweet", "aspects", "opinions", "sentiment", "polarity", "sentimentlabel", "emotionlabel", "anp"}
_MVSA_SINGLE = SENTIMENTS[::-1]  # what emotion_label 0, 1 and 2 mean: the reverse of the original's MVSA files
_HALF_EMOJI = re.compile(r"[\ud800-\udfff]")  # JSON can spell it, and UTF-8 cannot.


@dataclasses.dataclass(frozen=True)
class Record:
    post: Post
    place: str
    split: str | None
    implied_image: str | None  # the id, if the record has no field for an image


@functools.lru_cache(256)
def find_keys(header: tuple[str, ...], columns: Columns) -> dict[str, str]:
    """The key of `header` that plays each role, for the roles that it has."""
    given = {"text": columns.caption, "image": columns.image, "split": columns.split}
    names = _NAMES | {role: (plain(name),) for role, name in given.items() if name}
    keys = {plain(key): key for key in header}
    found = {role: [keys[name] for name in usual if name in keys] for role, usual in names.items()}
    return {role: fitting[0] for role, fitting in found.items() if fitting and not (role == "words" and given["text"])}


def names_posts(header: Iterable[str], columns: Columns) -> bool:
    """Whether these keys or columns are those of posts and not of captions, which may have a "label" too."""
    names = {plain(name) for name in header}
    if names & {"caption", "captions", "sentences", "raw"}:
        return False
    has_text = names & {plain(columns.caption or "text"), *_NAMES["words"], *_NAMES["text"]}
    return bool(has_text and names & _TELLING)


def read_record(record: Any, number: int, place: str, columns: Columns, unread: Collection[str] = ()) -> Record:
    """`number` names a post that has neither an id nor an image. The post may turn out to have no words."""
    if not isinstance(record, Mapping):
        raise FormatError(f'{place}: not an object. Write it as {{"text": "Lovely day in Oslo", "image": "a.jpg"}}.')
    keys = find_keys(tuple(record), columns)
    if not keys.keys() & {"words", "text"}:
        found = some([repr(key[:40]) for key in record], most=12) or "nothing"
        raise FormatError(f'{place}: found no text among {found}. Put it under "{columns.caption or "text"}".')
    fields = {role: None if role in unread else record[key] for role, key in keys.items()}
    post_id, image = _name(fields.get("id"), place), image_name(_name(fields.get("image"), place))
    place += f" (post {post_id or image})" if post_id or image else ""
    words, text = _words(fields, place)
    implied_image = post_id if post_id and "image" not in fields else None
    post = Post(
        name=post_id or image or str(number),
        words=words,
        image=image or (implied_image if "code" in fields else None),
        aspects=labels.spans_of(fields.get("aspects"), words, text, f"{place}, aspects"),
        opinions=labels.spans_of(fields.get("opinions"), words, text, f"{place}, opinions"),
        sentiment=_sentiment(fields, place),
        pair=pair_words(_text(labels.label_text(fields.get("pair"), place), place)),
        text=text,
    )
    split = split_name(scalar(fields.get("split"), place))
    return Record(post, place, split or None, implied_image)


def check_split(record: Record) -> None:
    if record.split not in SPLITS:
        found = f"the split is {record.split[:40]!r}" if record.split else "this post has no split, though others do"
        raise UserError(f"{record.place}: {found}. Give every post one of train, val and test, or give none.")


def pair_words(name: str) -> str | None:
    return " ".join(name.replace("_", " ").split()) or None


def _text(value: Any, place: str) -> str:
    """Of the same length as in the file, so that character offsets hold."""
    return _HALF_EMOJI.sub("\ufffd", value if isinstance(value, str) else scalar(value, place))


def _name(value: Any, place: str) -> str:
    return without_point(_text(value, place).strip())


def _words(fields: Mapping[str, Any], place: str) -> tuple[tuple[str, ...], str | None]:
    given = fields.get("words")
    if "text" in fields and str(given).isdecimal():  # Exports often count the words under that name.
        given = None
    if isinstance(given, str):
        spelt = spelt_value(given) if given.startswith("[") else None
        given = spelt if isinstance(spelt, list) else given.split()
    if isinstance(given, list) and given:
        words = tuple(_text(word, place).strip() for word in given)
        if "" in words:
            raise FormatError(f"{place}: word {words.index('')} is blank. Delete it, and renumber the spans after it.")
        labels.check_size(sum(map(len, words)), len(words), place)
        return words, None
    text = _text(fields.get("text"), place)
    labels.check_size(len(text), 0, place)
    words = tuple(text[start:end] for start, end in word_spans(text)) if is_text(text) else ()
    labels.check_size(0, len(words), place)
    return words, text


def _sentiment(fields: Mapping[str, Any], place: str) -> int | None:
    code = labels.label_text(fields.get("code"), place)
    if code and not code.isalpha():
        return labels.coded_sentiment(code, _MVSA_SINGLE, place)
    return labels.sentiment_of(code or fields.get("sentiment"), place)
