"""The answers in the text stores of VQA, SNLI-VE and NLVR2.

A record of VQA or SNLI-VE has a `target` with the `labels` of its right answers, which are numbers, and their
`scores`. One of NLVR2 has two images, and 0 or 1 as its `target`. A record of a test set may have none.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from vlp_jax.data.cached import CachedArrays, byte_strings, digest
from vlp_jax.data.questions.labels import Label
from vlp_jax.errors import UserError

StoreTask = Literal["captions", "VQA", "SNLI-VE", "NLVR2"]
MOST_ANSWERS = 1_000_000


def task_of(record: Mapping[str, Any], folder: Path) -> StoreTask:
    """Return what a text store is for, going by one of its records and by the words of its name."""
    words = re.findall(r"[a-z]+", folder.name.lower())
    images = record.get("img_fname")
    if "target" in record and isinstance(images, list) and len(images) == 2:
        return "NLVR2"
    if "gold_label" in record or ("target" in record and "ve" in words):
        return "SNLI-VE"
    if isinstance(record.get("target"), dict) or "question" in record or "vqa" in words:
        return "VQA"
    return "captions"


def target_arrays(records: Iterable[tuple[str, Mapping[str, Any]]], folder: Path) -> dict[str, np.ndarray]:
    """Return the targets of a store's records, which come with their ids, as the arrays of an index."""
    counts, types = [], []
    numbers: list[int] = []
    scores: list[float] = []
    for text_id, record in records:
        target = record.get("target")
        right = {} if target is None else _right_answers(target, f"{folder}: the target of {text_id}")
        counts.append(-1 if target is None else len(right))
        numbers += right.keys()
        scores += right.values()
        types.append(str(record.get("answer_type") or ""))
    type_names, type_numbers = np.unique(byte_strings(types), return_inverse=True)
    columns: dict[str, np.ndarray] = {
        "counts": np.array(counts, np.int32),  # of each text's right answers, or -1 if they are withheld
        "numbers": np.array(numbers, np.int32),
        "scores": np.array(scores, np.float64),
        "types": type_numbers.astype(np.int32),
        "type_names": type_names,
    }
    return columns | {"digest": digest(columns.values())}


def labels_in(targets: CachedArrays, answers: tuple[str, ...]) -> Iterator[Label]:
    """Yield each text's label from the arrays of `target_arrays`. Without `answers`, a number is its own name."""
    names = (answers[number] if answers else str(number) for number in targets["numbers"].tolist())
    scored = zip(names, targets["scores"].tolist(), strict=True)
    type_names = [name.decode() for name in targets["type_names"].tolist()]
    for count, type_number in zip(targets["counts"].tolist(), targets["types"].tolist(), strict=True):
        scores = None if count < 0 else dict(itertools.islice(scored, count))
        yield Label(scores, type_names[type_number])


def _right_answers(target: Any, place: str) -> dict[int, float]:
    """Return the score of each answer's number in a record's `target`."""
    match target:
        case int(number):
            numbers, scores = [int(number)], [1.0]
        case {"labels": list() | None as numbers, "scores": list() | None as scores}:
            numbers, scores = numbers or [], scores or []
        case _:
            raise _bad_target(target, place)
    are_numbers = all(type(number) is int and 0 <= number < MOST_ANSWERS for number in numbers)
    are_scores = all(isinstance(score, int | float) and 0 <= score <= 1 for score in scores)
    if not (are_numbers and are_scores and len(numbers) == len(scores)):
        raise _bad_target(target, place)
    return dict(zip(numbers, scores, strict=True))


def _bad_target(target: Any, place: str) -> UserError:
    return UserError(
        f"{place} is {target!r:.80}. It must be a class number below {MOST_ANSWERS:,}, or such `labels` with as many "
        "`scores` from 0 to 1. Make the store again."
    )
