"""The data kind of questions. `data/corpus.py` opens it, as it does captions."""

from collections.abc import Iterator
from pathlib import Path

from vlp_jax.data.data_kind import RegionKind
from vlp_jax.data.demo import FEATURES
from vlp_jax.data.formats.entries import Annotations
from vlp_jax.data.formats.source import RecordSource
from vlp_jax.data.questions.demo import INVENTORS, QUESTIONS, invent_splits
from vlp_jax.data.questions.labels import Label
from vlp_jax.data.questions.question import stored_labels
from vlp_jax.data.store import Dataset, Split


class QuestionKind(RegionKind):
    """Texts about one or two pictures, with answers. An example is a picture with the texts that name it first."""

    name = "questions"
    contents = "questions"
    noun = "question"
    version = 6
    keeps_pictures = True
    config = "uniter_vqa"
    demo = QUESTIONS
    demo_folder = "questions-1"

    def read(self, source: RecordSource, images: Path | None) -> Annotations:
        raise NotImplementedError

    def demo_folders(self) -> dict[str, str]:
        return {path: f"{self.demo_folder}-{path.removeprefix('demo:')}" for path in INVENTORS}

    def write_demo(self, out: Path, path: str) -> None:
        self.write(out, FEATURES, invent_splits(path), job=path)

    def has_labels(self, dataset: Dataset) -> bool:
        return True

    def labels(self, split: Split) -> Iterator[Label]:
        return stored_labels(split)


KIND = QuestionKind()
