"""Oscar under a user's own head."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax.typing import DTypeLike

from vlp_jax.data.packing import Pack
from vlp_jax.data.regions import Regions
from vlp_jax.heads.region_trunks import JointTrunk, RegionReader
from vlp_jax.inference.regions import Picture
from vlp_jax.nn.answering import Inputs
from vlp_jax.recipes.oscar.model import MaskType, Oscar, match_mask
from vlp_jax.recipes.oscar.predictor import Matcher
from vlp_jax.recipes.oscar.recipe import OscarRecipe
from vlp_jax.recipes.oscar.tasks import MatchView
from vlp_jax.recipes.oscar.weights import OSCAR
from vlp_jax.weights.folder import ModelCard


class _TagReader(RegionReader, Matcher):
    """Reads an image's tags with its regions, as a retrieval model does."""

    def regions(self, images: Iterable[Picture]) -> Sequence[Regions]:
        return self._tagged_regions(images)


class OscarHeadTrunk(JointTrunk):
    """An Oscar of any task, without its heads. It reads a text, the tags and the regions as it does in retrieval."""

    families = (OSCAR,)
    unused = OscarRecipe.unused
    reader_type = _TagReader

    def __init__(self, name: str, card: ModelCard, inputs: Inputs, dropout: float, dtype: DTypeLike) -> None:
        super().__init__(name, card, inputs, dropout, dtype)
        self.network = Oscar(dataclasses.replace(self.config, head=None), dropout, dtype)
        self.positions = self.config.lengths.text
        lengths = self.config.lengths if self.reads_pictures else dataclasses.replace(self.config.lengths, tags=False)
        self.view = MatchView(joint=self.view.joint, padded=True, lengths=lengths)

    def states(self, bert: Any, stream: Pack, read_M: jax.Array | None) -> jax.Array:
        mask: MaskType = self.config.classifier.mask if self.config.classifier and self.reads_pictures else "CLR"
        return bert.encoder(bert.embed(stream), match_mask(stream, mask), read_M)
