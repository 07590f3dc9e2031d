"""LightningDOT's network: a BERT for captions, a UNITER for regions, and the heads of pre-training."""

import dataclasses
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from vlp_jax.backbones.bert.model import Bert, BertConfig, TiedHead
from vlp_jax.backbones.uniter.model import RegionClassifier, Uniter
from vlp_jax.data.packing import Pack
from vlp_jax.nn.attention import same_segment
from vlp_jax.nn.layers import dense, gelu, layer_norm, unit_length
from vlp_jax.nn.shortcut import Shortcut, ShortcutConfig, image_summaries


@dataclasses.dataclass(frozen=True)
class TwoTowerConfig:
    """The sizes of the towers, and how their vectors are compared."""

    text: BertConfig
    image: BertConfig
    feature_width: int
    classes: int
    project_dim: int  # 0: a tower's vector is its first hidden state
    image_token: int = 101  # The image tower's whole text: BERT's [CLS].
    cls_concat: Literal["add", "multiply", "none"] = "add"
    score: Literal["dot", "cosine"] = "dot"
    temperature: float = 1.0
    max_regions: int = 100  # of an image, in training
    shortcut: ShortcutConfig | None = None  # It adds to each tower's vector, and is `project_dim` wide.


class Projection(nn.Module):
    """The MLP from a tower's first state to its vector. With a `width` of 0, it is the identity."""

    config: BertConfig
    width: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x_ND: jax.Array) -> jax.Array:
        if not self.width:
            return x_ND
        x_NE = gelu(dense(2 * self.config.width, self.config.init_std, self.dtype, "expand")(x_ND))
        x_NE = layer_norm(1e-12, self.dtype, "norm")(x_NE)
        return dense(self.width, self.config.init_std, self.dtype, "output")(x_NE)


class TextTower(nn.Module):
    """A BERT, which returns the states at the slots `read_M` of a `text` stream."""

    config: TwoTowerConfig
    dropout: float
    dtype: DTypeLike

    def setup(self) -> None:
        self.trunk = Bert(self.config.text, self.dropout, self.dtype)
        self.projection = Projection(self.config.text, self.config.project_dim, self.dtype)

    def __call__(self, stream: Pack, read_M: jax.Array | None) -> jax.Array:
        return self.trunk(stream["ids"], stream["positions"], stream["segments"], read_M)


class ImageTower(nn.Module):
    """A UNITER that reads a `regions` stream: each image's regions, after one token that stands for the image."""

    config: TwoTowerConfig
    dropout: float
    dtype: DTypeLike

    def setup(self) -> None:
        self.trunk = Uniter(self.config.image, self.dropout, self.dtype, feature_width=self.config.feature_width)
        self.projection = Projection(self.config.image, self.config.project_dim, self.dtype)

    def __call__(self, stream: Pack, read_M: jax.Array | None) -> jax.Array:
        token_1D = self.trunk.embeddings(jnp.array([self.config.image_token]), jnp.zeros(1, jnp.int32))
        x_TD = jnp.where(stream["is_region"][:, None], self.trunk.embed_regions(stream), token_1D)
        return self.trunk.encoder(x_TD, same_segment(stream["segments"]), read_M)


class TwoTowers(nn.Module):
    """Both towers, with the heads of the masked tasks."""

    config: TwoTowerConfig
    dropout: float = 0.0
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        config = self.config
        self.text = TextTower(config, self.dropout, self.dtype)
        self.image = ImageTower(config, self.dropout, self.dtype)
        self.mlm_head = TiedHead(config.image, self.dtype, config.image.activation, torch_init=True)
        self.mrfr_head = TiedHead(config.image, self.dtype, torch_init=True)
        self.mrc_head = RegionClassifier(config.image, config.classes, self.dtype, torch_init=True)
        self.itm_head = dense(2, config.image.init_std, self.dtype)
        if config.shortcut:
            self.shortcut = Shortcut(config.shortcut)

    def vectors(self, pack: Pack, stream: str, states_TD: jax.Array | None = None) -> jax.Array:
        """Return each example's float32 vector from one tower. Two vectors' inner product is their score.

        A caller that has the tower's last states at all slots gives them, so that it does not run again.
        """
        tower, first_N = self._tower(stream), pack[stream]["first"]
        side = "regions" if stream == "regions" else "text"
        if states_TD is None and self.config.shortcut and side == "text":
            states_TD = tower(pack[stream], None)
        first_ND = tower(pack[stream], first_N) if states_TD is None else states_TD[first_N]
        vector_NP = tower.projection(first_ND).astype(jnp.float32)
        if self.config.shortcut:
            if side == "regions":  # This needs none of the text tower's parameters.
                summary_NS = image_summaries(pack[stream], pooled=self.config.shortcut.pools_regions)
            else:
                summary_NS = self.shortcut.summaries(side, pack[stream], self.text.trunk.embeddings.words, states_TD)
            vector_NP += self.shortcut(side, summary_NS)
        return unit_length(vector_NP) if self.config.score == "cosine" else vector_NP

    def summaries(self, pack: Pack, stream: str) -> jax.Array:
        """Return the shortcut's input for each example of a stream. Only the text tower's parameters are read."""
        states_TD = None if stream == "regions" else self.text(pack[stream], None)
        return self.shortcut.summaries(stream, pack[stream], self.text.trunk.embeddings.words, states_TD)

    def word_logits(self, pack: Pack) -> jax.Array:
        # The original ties this head to the image tower's word table, not the text tower's.
        return self.mlm_head(self._scored_states(pack, "text", "regions"), self.image.trunk.embeddings.words)

    def region_features(self, pack: Pack) -> jax.Array:
        states_MD = self._scored_states(pack, "regions", "text")
        return self.mrfr_head(states_MD, self.image.trunk.regions.projection_FD)

    def region_logits(self, pack: Pack) -> jax.Array:
        return self.mrc_head(self._scored_states(pack, "regions", "text"))

    def probe(self) -> list[jax.Array]:
        """Run every part once, so that initialisation makes all parameters."""
        text_TD, image_TD = self.text.trunk.probe(), self.image.trunk.probe()
        outputs = [
            self.text.projection(text_TD),
            self.image.projection(image_TD),
            self.mlm_head(text_TD, self.image.trunk.embeddings.words),
            self.mrfr_head(image_TD, self.image.trunk.regions.projection_FD),
            self.mrc_head(image_TD),
            self.itm_head(image_TD),
        ]
        if self.config.shortcut:
            outputs.append(self.shortcut.probe(2 * self.config.text.width, self.config.feature_width))
        return outputs

    def _tower(self, stream: str) -> TextTower | ImageTower:
        return self.image if stream == "regions" else self.text

    def _scored_states(self, pack: Pack, stream: str, other: str) -> jax.Array:
        """Return the states at the scored slots, fused with the other tower's first state if the pack has one."""
        states_MD = self._tower(stream)(pack[stream], pack[stream]["scored"])
        if other not in pack:
            return states_MD
        first_MD = self._tower(other)(pack[other], pack[other]["first"])[pack["scored"]["example"]]
        return states_MD * first_MD if self.config.cls_concat == "multiply" else states_MD + first_MD
