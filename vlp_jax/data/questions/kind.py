"""The data kind of questions. `data/corpus.py` opens it, as it does captions."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from vlp_jax.data.data_kind import RegionKind
from vlp_jax.data.demo import FEATURES
from vlp_jax.data.formats.entries import Annotations, ImageEntry
from vlp_jax.data.formats.fields import Columns
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.data.questions.demo import INVENTORS, QUESTIONS, invent_splits
from vlp_jax.data.questions.labels import Label
from vlp_jax.data.questions.published import is_published, open_questions
from vlp_jax.data.questions.question import QuestionEntry, questions_of, stored_labels, stored_questions
from vlp_jax.data.questions.reading import read_questions
from vlp_jax.data.store import Dataset, Payload, Split, StoredExample


class QuestionKind(RegionKind):
    """Texts about one or two pictures, with answers. An example is a picture with the texts that name it first."""

    name = "questions"
    contents = "questions"
    noun = "question"
    shared_by_copies = "both their words and their pictures"
    option_groups = (*RegionKind.option_groups, "answers")
    implied_by = ("answer_column", "label_column", "second_image_column")
    version = 6
    keeps_pictures = True
    config = "uniter_vqa"
    demo = QUESTIONS
    demo_folder = "questions-1"

    def recognises(self, path: Path, encoding: str | None) -> bool:
        return is_published(path)

    def open_source(self, path: Path, columns: Columns, encoding: str | None, media: Path | None) -> RecordSource:
        return open_questions(path, columns, encoding, media)

    def read(self, source: RecordSource, images: Path | None) -> Annotations:
        return read_questions(source, images)

    def as_read(self, roles: Collection[str]) -> Self:
        if "label" not in roles:
            return self
        kind = copy.copy(self)
        if "text" in roles:
            kind.noun = "text"
        else:
            kind.noun = "labelled pair" if "second image" in roles else "labelled picture"
        return kind

    def count(self, entries: Sequence[ImageEntry]) -> int:
        return sum(len(entry.captions) for entry in entries)

    def config_for(self, dataset: Dataset, entries: Iterable[ImageEntry]) -> str:
        entry = next(entry for entry in entries if entry.captions)
        assert isinstance(entry, QuestionEntry)
        has_two_pictures = entry.questions[0].second_image is not None  # Only the classifier has heads for those.
        return "uniter_classify" if entry.is_classified or has_two_pictures else self.config

    def example(self, entry: ImageEntry, payload: Payload | None) -> StoredExample:
        return stored_questions(entry.name, payload, questions_of(entry))

    def demo_folders(self) -> dict[str, str]:
        return {path: f"{self.demo_folder}-{path.removeprefix('demo:')}" for path in INVENTORS}

    def write_demo(self, out: Path, path: str) -> None:
        self.write(out, FEATURES, invent_splits(path), job=path)

    def has_labels(self, dataset: Dataset) -> bool:
        return True

    def labels(self, split: Split) -> Iterator[Label]:
        return stored_labels(split)

    def row_fields(self, entry: ImageEntry, number: int) -> dict[str, Any]:
        question = questions_of(entry)[number]
        fields: dict[str, Any] = {"id": question.id, "answers": question.scores}
        if question.answer_type:
            fields["answer_type"] = question.answer_type
        if question.second_image:
            fields["second_image"] = question.second_image
        return fields

    def row_line(self, row: Mapping[str, Any]) -> str:
        pictures = f"{row['name']} and {row['second_image']}" if "second_image" in row else row["name"]
        answers = "".join(f" [{answer[:40]}]" for answer in row["answers"] or ())
        return f"{pictures}: {row['text'][:100]}{answers}"

    def split_line(self, split: Split) -> str:
        line = f"{split.caption_count:7d} {self.noun}s"
        return line if self.noun.startswith("labelled") else f"{line} about {len(split)} images"


KIND = QuestionKind()
