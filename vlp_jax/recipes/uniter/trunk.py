"""UNITER under a user's own head."""

from typing import Any

import jax
from jax.typing import DTypeLike

from vlp_jax.backbones.uniter.model import UniterWithHeads
from vlp_jax.backbones.uniter.weights import UNITER
from vlp_jax.data.packing import Pack
from vlp_jax.heads.region_trunks import JointTrunk
from vlp_jax.nn.answering import Inputs
from vlp_jax.weights.folder import ModelCard


class UniterTrunk(JointTrunk):
    """The cross-encoder, without its heads and its shortcut."""

    families = (UNITER,)

    def __init__(self, name: str, card: ModelCard, inputs: Inputs, dropout: float, dtype: DTypeLike) -> None:
        super().__init__(name, card, inputs, dropout, dtype)
        self.network = UniterWithHeads(self.config, dropout, dtype)

    def states(self, bert: Any, stream: Pack, read_M: jax.Array | None) -> jax.Array:
        return bert.encode(stream, read_M)
