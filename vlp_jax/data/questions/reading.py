"""Reads questions and labelled texts from a source. docs/question-data.md lists the fields."""

import collections
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vlp_jax.console import log
from vlp_jax.data.formats.entries import (
    Annotations,
    CaptionRow,
    checked_row,
    image_name,
    is_blank,
    single_spaced,
    strip_decimal_point,
)
from vlp_jax.data.formats.fields import (
    ROLES,
    Fields,
    FormatError,
    as_list,
    as_text,
    check_limit,
    checked_text,
    matching_names,
    name_key,
    parse_literal,
)
from vlp_jax.data.formats.paths import picture_folder
from vlp_jax.data.formats.source import LABEL_ADVICE, RecordSource, missing_column_message
from vlp_jax.data.questions.labels import answer_key
from vlp_jax.data.questions.published import PublishedPictures, split_in_name
from vlp_jax.data.questions.question import Question, QuestionEntry
from vlp_jax.errors import UserError, some
from vlp_jax.metrics.vqa import VOTERS, vote_scores

_MAX_ANSWER_CHARACTERS = 1000
_REAL_ANSWERS = ("na", "n/a", "null")  # Elsewhere they stand for a blank cell.
_NUMBER = re.compile(r"-?\d+(\.\d+)?", re.ASCII)
_LIST_OF_NUMBERS = re.compile(r"\[[-\d.,\s]+\]")


class _Row(NamedTuple):
    """A question as one record gives it."""

    caption: CaptionRow
    second_image: str | None
    answers: list[str]  # as listed, with repeats
    answer_type: str


def read_questions(source: RecordSource, images: Path | None = None) -> Annotations:
    """Return an entry for each question, and the pictures' files. A picture may be in several splits."""
    rows = source.read("questions", lambda fields: [_read_row(fields)], needed=("image",))
    if "second image" not in source.used and any(row.second_image for row in rows):
        source.used["second image"] = source.used["image"]  # One field lists both.
    is_classified = "label" in source.used
    if "text" not in source.used:
        if not is_classified:
            raise UserError(f"{source}: {missing_column_message('caption', source.names())} {LABEL_ADVICE}")
        log.info(f"{source} has no texts, so its labels are those of the pictures alone.")
    if not is_classified:  # A meme or a product may do without words.
        source.skipped |= {row.caption.place: "no question" for row in rows if not row.caption.caption}
        rows = [row for row in rows if row.caption.caption]
    rows = _without_placeholders(_with_whole_numbers(_usable(rows, source)))
    if not rows:
        raise UserError(f"{source} holds no questions. Check that it is the right file, or give --caption-column.")

    entries = []
    for row, question_id, scores in zip(rows, _ids(rows), _scores(rows, is_classified), strict=True):
        question = Question(question_id, row.caption.caption, scores, row.answer_type, row.second_image)
        entries.append(QuestionEntry.of(row.caption.image, row.caption.split or None, [question], is_classified))
    _log_answers(entries)
    names = list(dict.fromkeys(entry.name for entry in entries))
    files = source.pictures or PublishedPictures(picture_folder(source.path, names, images))
    return Annotations(list(entries), files)


# One record.


def _read_row(fields: Fields) -> _Row:
    first, second = _picture_names(fields)
    question_id = strip_decimal_point(fields.text("id"))
    caption = checked_row(CaptionRow(fields.place, first, _text(fields), fields.text("split"), question_id))
    answer_type = single_spaced(fields.text("answer type")).rstrip(".")
    return _Row(caption, second, _answers(fields), "" if is_blank(answer_type) else answer_key(answer_type))


def _text(fields: Fields) -> str:
    """Return a record's text, or "" if it is blank. A title and a description are joined, in that order."""
    names = sorted(fields.roles.get("text", ()), key=lambda name: not name_key(name).startswith("title"))
    parts = [checked_text(as_text(fields.values[name]), name) for name in names]
    return " ".join(part for part in parts if not is_blank(part))


def _picture_names(fields: Fields) -> tuple[str, str | None]:
    """Return the names of a record's picture, and of its second one if it has two."""
    names = [as_text(name) for name in as_list(fields.value("image"))] or [""]
    if "second image" in fields.roles:
        names.append(fields.text("second image"))
    check_limit(len(names), 2, "pictures", "text", "Keep one or two")
    if len(names) == 1:
        return names[0], None
    if not image_name(names[1]):
        raise FormatError("the second image's name is missing. Fill it in, or delete the entry.")
    return names[0], image_name(names[1])


def _answers(fields: Fields) -> list[str]:
    """Return all answers of a record. Several fields may have them, and each may hold a list."""
    answers = []
    for name in fields.roles.get("label") or fields.roles.get("answer", []):
        value = fields.values[name]
        if isinstance(value, str) and _LIST_OF_NUMBERS.fullmatch(value):
            value = parse_literal(re.sub(r"(?<=[\d.])\s+(?=[-\d])", ",", value)) or value  # NumPy writes no commas.
        answers += [_answer_text(item, name) for item in as_list(value)]
    given = [answer for answer in answers if answer]
    has_a_blank_vote = len(answers) == VOTERS == len(given) + 1  # Without it, the nine others would all score 1.
    return answers if has_a_blank_vote and "label" not in fields.roles else given


def _answer_text(item: Any, field: str) -> str:
    """Return one answer as text, or "" if it is blank. It may be an object such as {"answer": "yes"}."""
    if isinstance(item, dict) and (names := matching_names(item, ROLES["questions"]["answer"])):
        item = item[names[0]]
    text = str(item).lower() if isinstance(item, bool) else single_spaced(checked_text(as_text(item), field))
    check_limit(len(text), _MAX_ANSWER_CHARACTERS, "characters", "answer")
    return "" if is_blank(text) and text.lower() not in _REAL_ANSWERS else text


# All records together.


def _usable(rows: list[_Row], source: RecordSource) -> list[_Row]:
    """Return the rows that are kept, and tell the source why the others are not.

    Answers may be withheld from any split but train.
    """
    unfit = source.reject_unsplit({row.caption.place: row.caption.split for row in rows})
    if any(row.second_image for row in rows):
        single = [row.caption.place for row in rows if not row.second_image]
        source.reject(dict.fromkeys(single, "it has one picture, though others have two. Give all the same number."))
        unfit.update(single)
    rows = [row for row in rows if row.caption.place not in unfit]

    has_training_rows = any(row.caption.split in ("", "train") for row in rows)
    if has_training_rows and not any(row.answers for row in rows):
        return _as_test_questions(rows, source)
    kept = []
    for row in rows:
        if row.answers or row.caption.split not in ("", "train"):
            kept.append(row)
        else:
            source.skipped[row.caption.place] = "no answer"
    return kept


def _as_test_questions(rows: list[_Row], source: RecordSource) -> list[_Row]:
    """Put rows of which none has an answer in the test split, if the file's name says so. Otherwise refuse them."""
    split = split_in_name(source.path)
    if not split.startswith("test"):
        raise UserError(
            f"{source}: {missing_column_message('answer', source.names())} {LABEL_ADVICE} "
            "If the answers are withheld, call the file test, or say so in a field called split."
        )
    return [row._replace(caption=dataclasses.replace(row.caption, split=split)) for row in rows]


def _with_whole_numbers(rows: list[_Row]) -> list[_Row]:
    """Turn "2.0" into "2" if all answers are numbers, since a data frame writes a column of numbers so."""
    if not all(_NUMBER.fullmatch(answer) for row in rows for answer in row.answers):
        return rows
    return [row._replace(answers=[re.sub(r"\.0+$", "", answer) for answer in row.answers]) for row in rows]


def _without_placeholders(rows: list[_Row]) -> list[_Row]:
    """Withhold the answers of a split that has only -1, as hubs write it, unless train has that as a class."""
    training = [row for row in rows if row.caption.split in ("", "train")]
    if any("-1" in row.answers for row in training):
        return rows
    answered = {row.caption.split for row in rows if set(row.answers) - {"-1"}}
    return [row if row.caption.split in answered else row._replace(answers=[]) for row in rows]


def _ids(rows: Sequence[_Row]) -> list[str]:
    """Return each row's id. That is the source's if its split has it once, and otherwise one such as dog.jpg#0."""
    uses = collections.Counter((row.caption.split, row.caption.caption_id) for row in rows)
    counts = collections.Counter[str]()  # of each picture's questions so far
    ids = []
    for caption in (row.caption for row in rows):
        is_unique = caption.caption_id and uses[caption.split, caption.caption_id] == 1
        ids.append(caption.caption_id if is_unique else f"{caption.image}#{counts[caption.image]}")
        counts[caption.image] += 1
    return ids


def _scores(rows: Sequence[_Row], is_classified: bool) -> list[dict[str, float] | None]:
    """Return the worth of each row's answers, or None if it has none. Many answers to one question are votes."""
    scores: list[dict[str, float] | None] = []
    for row in rows:
        spellings = {answer_key(answer): answer for answer in row.answers}
        scores.append(dict.fromkeys(spellings.values(), 1.0) or None)
    voted = [number for number, row in enumerate(rows) if len(row.answers) >= VOTERS and not is_classified]
    for number, by_vote in zip(voted, vote_scores([rows[number].answers for number in voted]), strict=True):
        scores[number] = by_vote
    return scores


def _log_answers(entries: Sequence[QuestionEntry]) -> None:
    scores = [question.scores for entry in entries for question in entry.questions]
    counts = collections.Counter(answer_key(answer) for answers in scores for answer in answers or ())
    texts, answers = ("texts", "labels") if entries[0].is_classified else ("questions", "answers")
    if not any(question.text for entry in entries for question in entry.questions):
        texts = "rows"
    message = f"Read {len(scores):,} {texts}, with {len(counts):,} different {answers}"
    commonest = some([f"{answer[:30]} ({count:,})" for answer, count in counts.most_common()], most=8)
    message += f": {commonest}." if counts else "."
    if withheld := scores.count(None):
        message += f" {withheld:,} have none, and cannot be scored."
    log.info(message)
