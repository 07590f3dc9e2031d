"""The contract between a user's head and the pretrained model under it.

A system lists a `Trunk` in its `System`. Most need only say how their network is called: `region_trunks.py` and
`pixel_trunks.py` have the rest, for the models that read regions and for those that read pixels.
"""

import abc
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Protocol

import flax.linen as nn
import jax
from jax.typing import DTypeLike

from vlp_jax.data.packing import Pack
from vlp_jax.data.streams import Task
from vlp_jax.errors import UserError
from vlp_jax.heads.targets import SplitListing
from vlp_jax.nn.answering import Inputs
from vlp_jax.nn.parameters import Params
from vlp_jax.train.recipe import ParameterRule, Training
from vlp_jax.weights.family import ModelFamily, family_named
from vlp_jax.weights.folder import ModelCard, Tokenizer
from vlp_jax.weights.tables import Weights

Arrays = dict[str, jax.Array]  # by the names of `Features`

TOKEN_FEATURES = frozenset({"tokens", "token_mask"})
REGION_FEATURES = frozenset({"regions", "region_mask"})


class DataSet(Protocol):
    """What a trunk opens: a data set of any kind."""

    root: Path
    splits: list[str]


class Trunk(abc.ABC):
    """A pretrained model as the lower part of a user's network: how its packs are made, and what it makes of them."""

    families: ClassVar[Sequence[ModelFamily]]  # whose models it takes

    network: nn.Module  # The family's, with all its parameters. Their paths stay as they are.
    parts: tuple[str, ...]  # The path prefixes of those that `encode` reads. A run keeps no others.
    widths: dict[str, int]  # Of `pooled`, `text`, `image`, `tokens` and `regions`, as far as the inputs give them.

    def __init__(self, name: str, card: ModelCard, inputs: Inputs, dropout: float, dtype: DTypeLike) -> None:
        """Set up the model that `card` describes, and that messages call `name`. A subclass sets the attributes."""
        self.name = name
        self.card = card
        self.config = family_named(card.kind, self.families).config_of(card)
        self.inputs = inputs
        self.reads_text = inputs != "pictures"
        self.reads_pictures = inputs != "text"

    @classmethod
    @abc.abstractmethod
    def tokenizer_of(cls, name: str, card: ModelCard, named: str) -> Tokenizer:
        """Return the tokeniser of the model `name`, or else the one that is `named` in config.tokenizer."""

    @abc.abstractmethod
    def parameter_rule(self, path: str) -> ParameterRule:
        """Return how the optimiser treats one of the trunk's parameters, as in the system's own recipes."""

    @abc.abstractmethod
    def encode(self, params: Params, pack: Pack, training: Training | None, wanted: Collection[str]) -> Arrays:
        """Return at least the `wanted` features, with a row for each of the pack's `real` flags."""

    @abc.abstractmethod
    def open(self, path: str, held_out: float) -> DataSet:
        """Open a data set, and refuse one that the model cannot read. `held_out` is as in config.data."""

    @abc.abstractmethod
    def check_split(self, data: Any, split: str, *, training: bool) -> None:
        """Refuse a split that the model would misread, such as text in a script that its vocabulary lacks."""

    @abc.abstractmethod
    def split(self, data: Any, split: str, examples_per_pack: int) -> tuple[Task, SplitListing]:
        """Return the task that packs a split's texts, or for "pictures" its pictures, and what they are called."""

    @abc.abstractmethod
    def task_of(self, texts: Iterable[str], images: Iterable[Any]) -> Task:
        """Return the task that packs a caller's inputs. What the trunk does not read is empty."""

    def cache_frozen(self, frozen: Callable[[], Weights], wanted: Collection[str]) -> None:
        """Run the frozen layers once over the splits that are open, for config.cache_frozen."""
        raise UserError(
            f"config.cache_frozen is for models that read pixels, and {self.name} reads none. Leave it out."
        )


def trunk_type(name: str, kind: str, trunks: Sequence[type[Trunk]]) -> type[Trunk]:
    """Return the one of `trunks` that takes the model `name`, whose family is `kind`."""
    by_kind = {family.name: trunk for trunk in trunks for family in trunk.families}
    if kind not in by_kind:
        raise UserError(
            f"{name} is of the kind {kind}, which cannot take a head of your own. "
            f"Set config.init to a model of one of these kinds: {', '.join(sorted(by_kind))}."
        )
    return by_kind[kind]
