"""A question with its answers, and how a prepared data set stores those of one picture."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from vlp_jax.data.formats.entries import ImageEntry
from vlp_jax.data.questions.labels import Label
from vlp_jax.data.store import Payload, Split, StoredExample
from vlp_jax.errors import UserError


class Question(NamedTuple):
    """A text about a picture, with its answers. It may as well be a statement, whose one answer is its class."""

    id: str
    text: str
    scores: Mapping[str, float] | None  # as in `Label`
    answer_type: str = ""
    second_image: str | None = None  # The name of another picture of the same split, if the text is about two.


@dataclasses.dataclass
class QuestionEntry(ImageEntry):
    """A picture with questions whose first picture it is, as `prepare` plans it."""

    questions: Sequence[Question] = ()
    is_classified: bool = False  # Whether the source calls their answers labels.

    @classmethod
    def of(cls, name: str, split: str | None, questions: Sequence[Question], is_classified: bool = False) -> Self:
        """Return the entry whose captions are the texts of the `questions`."""
        captions = {question.id: question.text for question in questions}
        return cls(name, split, captions, questions=questions, is_classified=is_classified)


def questions_of(entry: ImageEntry) -> Sequence[Question]:
    """Return the questions of an entry that this kind of data has made."""
    assert isinstance(entry, QuestionEntry)
    return entry.questions


def stored_questions(name: str, regions: Payload | None, questions: Sequence[Question]) -> StoredExample:
    """Return what a data set keeps of a picture and the questions whose first picture it is."""
    captions = {question.id: question.text for question in questions}
    labels = [[question.scores, question.answer_type, question.second_image] for question in questions]
    return StoredExample(name, regions, captions, details=[labels])


def stored_labels(split: Split) -> Iterator[Label]:
    """Yield the label of each question in a prepared split, in order."""
    numbers = {listing.name: number for number, listing in enumerate(split.listings())}
    for listing in split.listings():
        (labels,) = listing.details
        for scores, answer_type, second_name in labels:
            if second_name is None:
                yield Label(scores, answer_type)
            elif second_name in numbers:
                yield Label(scores, answer_type, numbers[second_name])
            else:
                raise UserError(
                    f"{split.root} has a text about {listing.name} and {second_name}, but {split.name} lacks the "
                    "second picture, which could not be read. Repair that file, and prepare the data set again."
                )
