"""A split's right answers as arrays, and the list of answers that a model chooses from. This uses no JAX."""

import array
import collections
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.cached import CachedArrays
from vlp_jax.data.captions.pairs import Pairs
from vlp_jax.data.corpus import Corpus
from vlp_jax.data.questions.answer_list import read_answer_list
from vlp_jax.data.questions.labels import Label, answer_key
from vlp_jax.errors import UserError, some
from vlp_jax.nn.answering import numbered_answers
from vlp_jax.regiontext.answering.settings import MAX_ANSWERS, AnswerListSettings

UNLISTED = -1  # in place of the logit of an answer that a model does not have


class SplitAnswers:
    """The labels of a split's questions, mapped from the cache. Its distinct answers are numbered as they occur."""

    def __init__(self, pairs: Pairs) -> None:
        self._index = CachedArrays("answers", pairs.labels_fingerprint, lambda: _build_index(pairs.labels()))

    @property
    def names(self) -> list[str]:
        """The distinct answers."""
        return json.loads(self._index["names"].tobytes())

    @property
    def type_names(self) -> list[str]:
        """The distinct answer types. A question without one has the type ""."""
        return json.loads(self._index["type_names"].tobytes())

    @property
    def types(self) -> np.ndarray:
        """The number of each question's answer type."""
        return self._index["types"]

    @property
    def known(self) -> np.ndarray:
        """Whether each question's answers are given, and not withheld."""
        return self._index["known"]

    @property
    def second_images(self) -> np.ndarray:
        """The number of each question's second image, or -1 if it has none."""
        return self._index["second_images"]

    def of(self, question: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the numbers of a question's right answers, and their scores."""
        start, end = self._index["starts"][question : question + 2].tolist()
        return self._index["answers"][start:end], self._index["scores"][start:end]

    def entries(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the question, the answer and the score of every right answer in the split."""
        counts = np.diff(self._index["starts"])
        return np.repeat(np.arange(len(counts)), counts), self._index["answers"], self._index["scores"]


def _build_index(labels: Iterable[Label]) -> dict[str, np.ndarray]:
    numbers: dict[str, int] = {}  # by `answer_key`
    names: list[str] = []
    type_numbers: dict[str, int] = {}
    columns = {name: array.array("i") for name in ("answers", "counts", "known", "types", "second_images")}
    scores = array.array("f")
    for label in labels:
        right: dict[int, float] = {}
        for answer, score in (label.scores or {}).items():
            number = numbers.setdefault(answer_key(answer), len(names))
            if number == len(names):
                names.append(answer)
            right[number] = max(score, right.get(number, 0))
        columns["answers"].extend(right)
        scores.extend(right.values())
        columns["counts"].append(len(right))
        columns["known"].append(label.scores is not None)
        columns["types"].append(type_numbers.setdefault(label.answer_type, len(type_numbers)))
        columns["second_images"].append(-1 if label.second_image is None else label.second_image)

    index = {name: np.array(column, np.int32) for name, column in columns.items()}
    index["starts"] = np.append(0, np.cumsum(index.pop("counts"), dtype=np.int64))
    index["known"] = index["known"].astype(bool)
    texts = {"names": names, "type_names": list(type_numbers)}
    index |= {name: np.frombuffer(json.dumps(listed).encode(), np.uint8) for name, listed in texts.items()}
    return index | {"scores": np.array(scores, np.float32)}


def require_labels(corpus: Corpus) -> None:
    """Refuse a data set whose texts have no answers."""
    if not corpus.has_labels:
        raise UserError(
            f"{corpus.root} has no answers or labels. Prepare a table with an image, a question and an answer in "
            "each row, or with an image, a text and a label (`vlp-jax prepare --label-column NAME`)."
        )


def choose_answers(
    settings: AnswerListSettings, corpus: Corpus, training: Iterable[SplitAnswers], earlier: Sequence[str]
) -> tuple[str, ...]:
    """Return what a new model chooses from: a file's list, or the data set's own, or the commonest in `training`.

    If the data set only numbers its answers, the `earlier` ones of the starting model may name them.
    """
    if settings.path:
        answers = read_answer_list(Path(settings.path).expanduser())
        if len(answers) > MAX_ANSWERS:
            raise UserError(f"{settings.path} has {len(answers):,} answers. Keep at most {MAX_ANSWERS:,}.")
        return answers
    if corpus.answer_list:
        is_named_by_model = is_numbered(corpus.answer_list) and len(earlier) >= len(corpus.answer_list)
        return tuple(earlier if is_named_by_model else corpus.answer_list)

    counts: collections.Counter[str] = collections.Counter()
    spellings: dict[str, str] = {}
    for split in training:
        for name, count in zip(split.names, np.bincount(split.entries()[1]).tolist(), strict=True):
            counts[spellings.setdefault(answer_key(name), name)] += count
    ranked = sorted(counts, key=lambda name: (-counts[name], name))
    answers = tuple(name for name in ranked[: settings.most] if counts[name] >= settings.min_count)
    if len(answers) < 2:
        remedy = "Lower config.answers.min_count." if len(counts) > 1 else "Add texts with other answers."
        raise UserError(
            f"The split train of {corpus.root} gives nothing to choose from: {some(answers) or 'no answer'}. {remedy}"
        )
    log.info(f"The model chooses from {len(answers):,} of the {len(counts):,} answers in train: {some(answers, 5)}.")
    return answers


def is_numbered(answers: Sequence[str]) -> bool:
    """Return whether a list has only stand-ins for its answers' names."""
    return tuple(answers) == numbered_answers(len(answers))


def logits_of(names: Sequence[str], listed: Sequence[str], numbering: Sequence[str] = ()) -> np.ndarray:
    """Return the number of each of `names` among a model's `listed` answers, or `UNLISTED`.

    `numbering` is the list by which the names' files number their answers, if they do. If it has only stand-ins, they
    are places in the model's list, and may end early. If the model's has, the two are the same if equally long.
    """
    if numbering and is_numbered(numbering):
        listed = numbered_answers(len(listed))
    elif len(numbering) == len(listed) and is_numbered(listed):
        listed = numbering
    numbers = {answer_key(answer): number for number, answer in enumerate(listed)}
    return np.array([numbers.get(answer_key(name), UNLISTED) for name in names], np.int32)
