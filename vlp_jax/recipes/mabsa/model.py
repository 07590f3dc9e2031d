"""VLP-MABSA's model: BART with regions among its tokens, a pointer head, and the heads of pre-training.

Shapes: T encoder slots, U decoder slots, M scored positions, J text tokens of a post, C classes.

Each word is tokenised on its own. A text-only model has no feature projection. The text begins at position 38, as in
the original, except that a text-only model from plain BART keeps BART's position 0.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from vlp_jax.backbones.bart.model import Bart, BartConfig, Dropouts
from vlp_jax.data.packing import Pack
from vlp_jax.data.posts.post import REGIONS, SENTIMENTS
from vlp_jax.nn.attention import CrossRows, Memory, same_segment
from vlp_jax.nn.layers import Dropout, apply_dense, torch_dense
from vlp_jax.nn.losses import mask_scores
from vlp_jax.nn.products import product
from vlp_jax.recipes.mabsa.tokens import ADDED_TOKENS, AddedTokens, FinetuneTask, TokenLayout

TEXT_START = REGIONS + 2
TrainedTask = (
    FinetuneTask | Literal["pretraining", "other"]
)  # "other" is a fine-tuned file whose classes we do not know


@dataclasses.dataclass(frozen=True)
class MabsaConfig:
    """The sizes, tokens and task of a model, as its card stores them."""

    trunk: BartConfig
    base_vocab: int
    layout: TokenLayout
    task: TrainedTask
    feature_width: int  # 0 if it reads no images
    classes: int = 0  # of the detector, in pre-training
    text_start: int = TEXT_START  # the position of <s>, with or without an image before it
    known_tokens: int = ADDED_TOKENS  # fewer in files of the original's earliest commits

    @property
    def tokens(self) -> AddedTokens:
        return AddedTokens(self.base_vocab, self.layout)

    @property
    def most_pieces(self) -> int:
        return self.trunk.positions - self.text_start - 2


@dataclasses.dataclass(frozen=True)
class HeadDropouts:
    """The dropout rates outside the trunk."""

    pointer: float = 0.0
    pointer_mlp: float = 0.0
    classifier: float = 0.0


class EncodedPosts(NamedTuple):
    """The encoder's output, with the word vectors that the pointer head needs."""

    states_TD: jax.Array
    words_TD: jax.Array
    class_words_CD: jax.Array  # the rows that score the classes before the pointers


class Mabsa(nn.Module):
    """The encoder, the decoder and every head. Only the heads of `config.task` have parameters."""

    config: MabsaConfig
    dropouts: Dropouts = Dropouts()
    head_dropouts: HeadDropouts = HeadDropouts()
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        config, rates = self.config, self.head_dropouts
        self.trunk = Bart(config.trunk, self.dropouts, self.dtype)
        self.regions = _RegionEmbedding(config.trunk.width, self.dtype)
        self.pointer_head = _TwoLayers(config.trunk.width, jax.nn.relu, (0, rates.pointer_mlp), self.dtype)
        self.pointer_dropout = Dropout(rates.pointer)
        self.mlm_head, self.anp_head = _WordHead(self.dtype), _WordHead(self.dtype)
        classifier = functools.partial(_TwoLayers, activation=jnp.tanh, dropouts=(rates.classifier,) * 2)
        self.sentiment_head = classifier(len(SENTIMENTS), dtype=self.dtype)
        self.mrm_head = classifier(config.classes, dtype=self.dtype, init_std=config.trunk.init_std)

    def encode(self, pack: Pack, decoder_ids_U: jax.Array) -> tuple[EncodedPosts, jax.Array]:
        """Encode a pack's posts. Also return the vectors of the decoder's tokens, from the same look-up."""
        stream = pack["encoder"]
        class_ids_C = jnp.array([row or 0 for row in self.config.tokens.classes(self.config.task).scored])
        words_TD, class_words_CD, words_UD = self.trunk.look_up(stream["ids"], class_ids_C, decoder_ids_U)
        x_TD = words_TD
        if "features" in pack:
            region_T = stream["region"]
            x_TD = jnp.where(region_T[:, None] > 0, self.regions(pack["features"])[region_T - 1], words_TD)
        states_TD = self.trunk.encoder(x_TD, stream["positions"], same_segment(stream["segments"]))
        return EncodedPosts(states_TD, words_TD, class_words_CD), words_UD

    def logits(self, objective: str, pack: Pack) -> jax.Array:
        """Return an objective's logits at the pack's scored positions."""
        stream, posts, scored = pack["decoder"], pack["posts"], pack["scored"]
        encoded, words_UD = self.encode(pack, stream["ids"])
        visible_BLL = same_segment(stream["segments"])
        if objective != "sentiment":  # In the original, that task's two tokens see each other.
            visible_BLL = jnp.tril(visible_BLL)
        across = CrossRows(posts["keys"], posts["queries"], stream["query"])
        memory = Memory(encoded.states_TD, posts["seen"][:, None], across)
        x_MD = self.trunk.decoder(words_UD, stream["positions"], visible_BLL, memory, scored["slot"])
        if objective in ("mlm", "anp"):
            return (self.mlm_head if objective == "mlm" else self.anp_head)(x_MD, self.trunk.words)
        if objective in ("mrm", "sentiment"):
            return (self.mrm_head if objective == "mrm" else self.sentiment_head)(x_MD)
        x_MD = self.pointer_dropout(x_MD)
        tags_CD, targets_TD = self.pointer_targets(encoded)
        pointers_MJ = jnp.take_along_axis(_products(x_MD, targets_TD), posts["text"][scored["post"]], 1)
        return self.class_logits(_products(x_MD, tags_CD), pointers_MJ, posts["pointable"][scored["post"]])

    def pointer_targets(self, encoded: EncodedPosts) -> tuple[jax.Array, jax.Array]:
        """Return the vectors that score the classes before the pointers, and those that score pointers to slots."""
        targets_TD = (self.pointer_head(encoded.states_TD) + self.pointer_dropout(encoded.words_TD)) / 2
        return self.pointer_dropout(encoded.class_words_CD).astype(self.dtype), targets_TD.astype(self.dtype)

    @nn.nowrap
    def class_logits(self, tags_C: jax.Array, pointers_J: jax.Array, pointable_J: jax.Array) -> jax.Array:
        """Join the scores of tags and pointers, and exclude the classes that cannot be chosen."""
        chosen_C = jnp.array([row is not None for row in self.config.tokens.classes(self.config.task).scored])
        return jnp.concatenate([mask_scores(tags_C, chosen_C), mask_scores(pointers_J, pointable_J)], -1)

    def probe(self) -> list[jax.Array]:
        """Call every part that the config has, so that `init` makes its parameters."""
        config = self.config
        x_MD = self.trunk.probe()
        outputs = [self.pointer_head(x_MD)]
        if config.feature_width:
            outputs.append(self.regions(jnp.ones((1, config.feature_width))))
        if config.task == "pretraining":
            outputs += [head(x_MD, self.trunk.words) for head in (self.mlm_head, self.anp_head)]
            outputs.append(self.sentiment_head(x_MD))
            if config.classes:
                outputs.append(self.mrm_head(x_MD))
        return outputs


class _RegionEmbedding(nn.Module):
    width: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, features_RF: jax.Array) -> jax.Array:
        return torch_dense(features_RF.shape[1], self.width, self.dtype, "features")(features_RF)


class _TwoLayers(nn.Module):
    """A head of two dense layers. With `init_std`, it is initialised as in BERT, and otherwise as in PyTorch."""

    outputs: int
    activation: Callable[[jax.Array], jax.Array]
    dropouts: tuple[float, float]  # before each layer
    dtype: DTypeLike
    init_std: float | None = None

    @nn.compact
    def __call__(self, x_MD: jax.Array) -> jax.Array:
        def layer(name: str, x_MD: jax.Array, outputs: int, rate: float) -> jax.Array:
            return apply_dense(Dropout(rate)(x_MD), outputs, self.init_std, self.dtype, name)

        hidden_MD = self.activation(layer("hidden", x_MD, x_MD.shape[1], self.dropouts[0]))
        return layer("output", hidden_MD, self.outputs, self.dropouts[1])


class _WordHead(nn.Module):
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x_MD: jax.Array, words_VD: jax.Array) -> jax.Array:
        return _products(x_MD, words_VD.astype(self.dtype)) + self.param("bias", nn.zeros, (1, len(words_VD)))


def _products(x_MD: jax.Array, rows_KD: jax.Array) -> jax.Array:
    return product("md,kd->mk", x_MD, rows_KD, x_MD.dtype)
