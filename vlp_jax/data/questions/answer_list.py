"""Reads the list that says which answer each of a model's logits stands for, such as the originals' ans2label files."""

from pathlib import Path
from typing import Any

from vlp_jax import files
from vlp_jax.data.pickles import read_pickle
from vlp_jax.errors import UserError

SNLI_VE_CLASSES = ("contradiction", "entailment", "neutral")  # in the order of UNITER's logits
NLVR2_CLASSES = ("False", "True")
_FORMS = 'Give a list of answers, or each answer with its number, as in {"yes": 0, "no": 1}.'


def read_answer_list(path: Path) -> tuple[str, ...]:
    """Return a file's answers in the order of their numbers.

    A .json or .pkl file holds a list, or maps answers to numbers, or numbers to answers. Any other file has one
    answer a line. Answers are kept as they are spelt: VQA's usual list even has an empty one.
    """
    suffix = path.suffix.lower()
    if suffix == ".json":
        content = files.read_json(path)
    elif suffix in (".pkl", ".pickle"):
        content = read_pickle(path)
    else:
        content = [line.strip() for line in files.read_unicode(path).rstrip().splitlines()]
    if isinstance(content, dict):
        content = _in_order(content, path)
    if not isinstance(content, list | tuple) or not content:
        raise UserError(f"{path} holds no answers. {_FORMS}")

    numbers: dict[str, int] = {}
    for number, answer in enumerate(content):
        if not isinstance(answer, str | int | float):
            raise UserError(f"{path}: answer {number} is neither a text nor a number. {_FORMS}")
        if numbers.setdefault(str(answer), number) != number:
            first = numbers[str(answer)]
            raise UserError(f"{path} has {str(answer)[:80]!r} as answer {first} and as {number}. List each one once.")
    return tuple(numbers)


def _in_order(mapping: dict[Any, Any], path: Path) -> list[Any]:
    """Return the answers of a mapping in either direction. Its numbers must run from 0 without a gap."""
    if all(type(value) is int for value in mapping.values()):
        by_number = {str(number): answer for answer, number in mapping.items()}
    else:
        by_number = {str(number): answer for number, answer in mapping.items()}
    numbers = [str(number) for number in range(len(mapping))]
    for number in numbers:
        if number not in by_number:
            raise UserError(f"{path} has {len(mapping):,} entries, but no answer with the number {number}. {_FORMS}")
    return [by_number[number] for number in numbers]
