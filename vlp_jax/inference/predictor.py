"""A model on the devices, and how a caller's images become the regions that it reads."""

from collections.abc import Iterable
from typing import Any, ClassVar, TypeVar

import pydantic

from vlp_jax.data.formats.entries import MAX_CAPTION_CHARACTERS
from vlp_jax.errors import UserError, closest
from vlp_jax.train.distributed.mesh import make_mesh
from vlp_jax.train.runner import PackRunner
from vlp_jax.weights.convert import warn_of_assumed_heads
from vlp_jax.weights.family import ModelFamily
from vlp_jax.weights.folder import Model, ModelCard

Options = TypeVar("Options", bound=pydantic.BaseModel)


class Predictor:
    kind: ClassVar[ModelFamily]

    def __init__(self, name: str, model: Model) -> None:
        if model.card.tokenizer is None:
            raise UserError(f"{name} comes without a tokeniser. Convert it with `vlp-jax convert --tokenizer VOCAB`.")
        warn_of_assumed_heads(name, model.card)
        self._name, self._model, self._config = name, model, self.kind.config_of(model.card)
        self._runner = PackRunner(make_mesh()).using(model.weights)

    @classmethod
    def suits(cls, card: ModelCard) -> bool:
        return card.kind == cls.kind.name


def listed(given: Any, kind: Any, noun: str, wanted: str) -> list[Any]:
    if isinstance(given, kind) or not isinstance(given, Iterable):
        raise UserError(f"The {noun}s are one {type(given).__name__}. Give a list.")
    items = list(given)
    for number, item in enumerate(items, 1):
        if not isinstance(item, kind):
            raise UserError(f"{noun.capitalize()} {number} is a {type(item).__name__}. Give {wanted}.")
    return items


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def check_lengths(texts: Iterable[str]) -> None:
    if (longest := max(map(len, texts), default=0)) > MAX_CAPTION_CHARACTERS:
        raise UserError(f"A text has {longest:,} characters. Shorten it to {MAX_CAPTION_CHARACTERS:,}.")


def checked_options(kind: type[Options], options: dict[str, Any]) -> Options:
    if unknown := options.keys() - kind.model_fields.keys():
        raise UserError(f"{min(unknown)} is not an option here. {closest(min(unknown), kind.model_fields)}")
    try:
        return kind(**options)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        if not fault["loc"]:
            raise UserError(str(fault["ctx"]["error"])) from error
        raise UserError(f"{fault['loc'][0]}={fault['input']!r} is not allowed. {fault['msg']}.") from error
