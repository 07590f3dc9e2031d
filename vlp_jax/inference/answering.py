"""A model in use that picks an answer or a class for a text about pictures. A system adds its network."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from vlp_jax.data.corpus import Corpus
from vlp_jax.data.packing import Pack
from vlp_jax.data.questions.labels import Label
from vlp_jax.data.regions import Regions
from vlp_jax.errors import UserError
from vlp_jax.inference.batching import InMemoryPairs, bucketed_shape
from vlp_jax.inference.predictor import (
    SPLIT,
    TEXT_FLAGS,
    Flag,
    Inputs,
    Progress,
    Request,
    ResultRow,
    checked_texts,
    numbered_cells,
)
from vlp_jax.inference.regions import (
    NamedPicture,
    Picture,
    RegionTextPredictor,
    checked_images,
    open_input,
    stored_picture,
)
from vlp_jax.nn.answering import AnswerConfig
from vlp_jax.nn.parameters import Params
from vlp_jax.nn.replicas import for_all_devices
from vlp_jax.regiontext.answering.tasks import QuestionTask, Reading
from vlp_jax.train.pack_runner import collect
from vlp_jax.train.recipe import bound
from vlp_jax.weights.folder import ModelCard

_EXAMPLES_AT_ONCE = 256
_USUAL_TOP = 5
_TOP = Flag("--top", f"how many of the likeliest answers to print (default: {_USUAL_TOP})", int, "N")
_Example = tuple[str, list[NamedPicture]]


@dataclasses.dataclass(frozen=True)
class Answer:
    """An answer or a class that the model picked."""

    text: str
    probability: float
    others: tuple["Answer", ...] = ()  # the next likeliest

    def __str__(self) -> str:
        return self.text


class Answerer(RegionTextPredictor):
    """A model that answers questions about pictures, or classifies texts with them.

    A subclass sets the two attributes.
    """

    _module: nn.Module
    _reading: Reading

    title = "a model that answers or classifies"
    flags = (SPLIT, *TEXT_FLAGS, _TOP)

    @classmethod
    def suits(cls, card: ModelCard) -> bool:
        return super().suits(card) and card.config.get("answering") is not None

    @property
    def answers(self) -> tuple[str, ...]:
        """The answers or classes that the model chooses from."""
        return self._answering.answers

    def answer(
        self,
        texts: Iterable[str] = (),
        images: Iterable[Picture] = (),
        second_images: Iterable[Picture] = (),
        *,
        top: int = _USUAL_TOP,
    ) -> list[Answer]:
        """Return the likeliest answer to each text about the image at its place, and the next ones as `others`."""
        if top < 1:
            raise UserError(f"top={top} leaves no answer. Give 1 or more.")
        answers = []
        for probability_A in self.probabilities(texts, images, second_images):
            best = np.argsort(-probability_A, kind="stable")[:top]
            first, *others = (Answer(self.answers[number], float(probability_A[number])) for number in best)
            answers.append(dataclasses.replace(first, others=tuple(others)))
        return answers

    def probabilities(
        self, texts: Iterable[str] = (), images: Iterable[Picture] = (), second_images: Iterable[Picture] = ()
    ) -> np.ndarray:
        """Return a row for each example, with the probability of each of `answers`.

        A list of one goes with all of the others. Only a model of two pictures takes `second_images`.
        """
        given = self._given(checked_texts(texts), checked_images(images), checked_images(second_images))
        count = self._example_count(given)
        if not count:
            return np.zeros((0, len(self.answers)), np.float32)
        pieces = self._word_pieces(given["texts"]) if "texts" in given else [[]]
        sides = [self._question_regions(given[name]) for name in ("images", "second_images") if name in given]
        regions = [side[number % len(side)] for number in range(count) for side in sides]
        pairs = _Questions([pieces[number % len(pieces)] for number in range(count)], regions)

        data = self._selection(pairs, self._reading.positions)
        task = QuestionTask(data, self._reading.view, self._reading.pictures)
        task.shape = bucketed_shape(task)
        return collect(self.runner, "probabilities", self._probabilities, task)

    def predict_rows(self, request: Request) -> Iterator[ResultRow]:
        """Yield the answers to each text about each image or pair. Without a text, a data set's own are answered."""
        inputs = self._answering.inputs
        texts = request.sentences()
        top = _USUAL_TOP if request[_TOP] is None else request[_TOP]
        sources = [] if texts else [open_input(name) for name in request.inputs]
        corpora = [source for source in sources if isinstance(source, Corpus)]
        if corpora and len(corpora) == len(sources):
            splits = [self._stored_examples(data, name) for data in corpora for name in request[SPLIT] or data.splits]
            for examples in request.batches(splits, for_all_devices(_EXAMPLES_AT_ONCE)):
                yield from self._stored_rows(examples, top)
            return

        if inputs == "pictures" and texts:
            raise UserError(f"{self.name} was trained on pictures alone, and reads no text. Leave out --text.")
        if inputs == "text" and request.inputs:
            raise UserError(f"{self.name} was trained on texts alone, and reads no picture. Give only --text.")
        if inputs != "pictures" and not texts:
            raise UserError(f'{self.name} needs a text. Give one, as in --text "what is this?", or a data set.')

        asked = texts or [""]
        for batch in self._example_batches(request):
            # Each picture goes through the detector once, however many texts there are.
            sides = [self.regions_of([image for _, image in side]) for side in zip(*batch, strict=True)]
            repeated = ([regions for regions in side for _ in asked] for side in sides)
            answers = self.answer(texts * len(batch), *repeated, top=top)
            for (group, text), answer in zip(itertools.product(batch, asked), answers, strict=True):
                yield _row([name for name, _ in group], text, answer)

    def format_row(self, row: ResultRow) -> list[list[str]]:
        asked = [*row["images"], *filter(None, [row["text"]])]
        return [[*asked, f"{one['probability']:.3f}", one["answer"]] for one in (row, *row["others"])]

    def table_rows(self, row: ResultRow) -> list[ResultRow]:
        """Return one line with the likeliest answer, and the next ones in numbered columns."""
        cells = dict(zip(("image", "second_image"), row["images"], strict=False))
        cells |= {name: row[name] for name in ("text", "answer", "probability")}
        return [cells | numbered_cells(row["others"])]

    def _question_regions(self, images: Iterable[Picture]) -> Sequence[Regions]:
        return self._fitted_regions(images)

    def _stored_examples(self, corpus: Corpus, split: str) -> Inputs[_Example]:
        """Return a split's own texts, each with its one or two images. Refuse a split that does not suit."""
        pairs = self._checked_pairs(corpus, split)
        named = functools.partial(stored_picture, pairs, pairs.image_names())

        def read_from(first: int) -> Iterator[_Example]:
            labels = pairs.labels() if corpus.has_labels else itertools.repeat(Label(None))
            examples = zip(pairs.captions(), pairs.caption_images.tolist(), labels, strict=False)
            for (_, text), image, label in itertools.islice(examples, first, None):
                yield text, [named(number) for number in (image, label.second_image) if number is not None]

        return Inputs([pairs.fingerprint] * len(pairs.caption_images), read_from)

    def _stored_rows(self, examples: Sequence[_Example], top: int) -> Iterator[ResultRow]:
        inputs = self._answering.inputs
        for _, members in itertools.groupby(examples, lambda example: len(example[1])):
            texts, groups = zip(*members, strict=True)
            sides = [[image for _, image in side] for side in zip(*groups, strict=True)]
            answers = self.answer([] if inputs == "pictures" else texts, *([] if inputs == "text" else sides), top=top)
            for text, group, answer in zip(texts, groups, answers, strict=True):
                yield _row([name for name, _ in group], text, answer)

    def _example_batches(self, request: Request) -> Iterable[list[list[NamedPicture]]]:
        """Return the command's examples, a few at a time. Each is a list of no, one or two images."""
        if self._answering.inputs == "text":
            return [[[]]]
        if self._reading.pictures == "one":
            return ([[image] for image in batch] for batch in self._image_batches(request))
        whole = dataclasses.replace(request, progress=Progress())  # No batch is done until all are answered.
        images = [image for batch in self._image_batches(whole) for image in batch] if request.inputs else []
        if not images or len(images) % 2 or len(images) != len(request.inputs):
            raise UserError(f"{self.name} reads two pictures at a time. Name their files, as in left.jpg right.jpg.")
        return [[images[first : first + 2] for first in range(0, len(images), 2)]]

    def _given(self, texts: list[str], images: list[Picture], second_images: list[Picture]) -> dict[str, list[Any]]:
        """Return the lists that the model reads, by name. Refuse one that it would ignore."""
        inputs = self._answering.inputs
        lists: dict[str, list[Any]] = {"texts": texts, "images": images, "second_images": second_images}
        is_read = {
            "texts": inputs != "pictures",
            "images": inputs != "text",
            "second_images": inputs != "text" and self._reading.pictures != "one",
        }
        for name, items in lists.items():
            if items and not is_read[name]:
                raise UserError(f"{self.name} was trained without {name}, and cannot read them. Leave them out.")
        return {name: items for name, items in lists.items() if is_read[name]}

    def _example_count(self, given: dict[str, list[Any]]) -> int:
        count = max(map(len, given.values()))
        if any(len(items) not in (min(1, count), count) for items in given.values()):
            sizes = " and ".join(f"{len(items)} {name}" for name, items in given.items())
            raise UserError(f"There are {sizes}. Give as many of each, or one.")
        return count

    def _probabilities(self, params: Params, pack: Pack) -> jax.Array:
        return bound(self._module, params, None).votes(pack).probabilities_NA

    @property
    def _answering(self) -> AnswerConfig:
        return self.config.answering


def _row(images: list[str], text: str, answer: Answer) -> ResultRow:
    best, *others = ({"answer": one.text, "probability": one.probability} for one in (answer, *answer.others))
    return {"images": images, "text": text, **best, "others": others}


class _Questions(InMemoryPairs):
    """A caller's texts, each of which has the next no, one or two of the images."""

    @functools.cached_property
    def caption_images(self) -> np.ndarray:
        return np.arange(len(self._pieces)) * (len(self._regions) // len(self._pieces))
