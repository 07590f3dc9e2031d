"""Oscar's network: one BERT over a pack's `joint` stream of caption, tags and regions, with each task's heads."""

import dataclasses
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from vlp_jax.backbones.bert.exemplars import Exemplars, WithAnswers
from vlp_jax.backbones.bert.model import Bert, BertConfig, TiedHead
from vlp_jax.data.packing import Pack
from vlp_jax.nn.answering import AnswerConfig
from vlp_jax.nn.attention import same_segment
from vlp_jax.nn.layers import Dropout, dense, layer_norm, unit_length
from vlp_jax.nn.products import score_dense
from vlp_jax.nn.shortcut import (
    SUMMARY_LENGTH,
    Shortcut,
    ShortcutConfig,
    WithPairShortcut,
    example_sums,
    image_summaries,
)
from vlp_jax.recipes.oscar.guidance import Guidance
from vlp_jax.recipes.oscar.tasks import CAPTION, QUERY, TAG, Lengths

BOX_COLUMNS = 6  # the corners, the width and the height, which follow the detector's values
_RULED_OUT = -10.0  # the logit of wrong tags in an example that has none
MaskType = Literal["CLR", "CL", "CR", "LR"]
OscarTask = Literal["pretraining", "captioning", "retrieval", "vqa"]


@dataclasses.dataclass(frozen=True)
class ClassifierConfig:
    """The sizes of the head that matches pairs, and the attention mask that it is trained with."""

    labels: Literal[1, 2] = 2
    hidden_scale: int = 0  # of an MLP; 0 is a single layer
    mask: MaskType = "CLR"


@dataclasses.dataclass(frozen=True)
class OscarConfig:
    """The sizes of an Oscar, its heads, and the lengths that it reads."""

    trunk: BertConfig
    feature_width: int  # without the box columns
    task: OscarTask  # what it was last trained for
    head: Literal["tied", "untied", "2020"] | None  # The 2020 release's is untied, and has no bias.
    classifier: ClassifierConfig | None
    region_norm_eps: float | None  # None if the regions have no norm
    lengths: Lengths = Lengths()  # noqa: RUF009 - it is frozen
    max_regions: int = 50
    standardised: bool = False  # A fixed mean and deviation are taken out of each feature.
    shortcut: ShortcutConfig | None = None  # It adds to the logit of a match, or of the contrast's classes.
    rescorer: ShortcutConfig | None = None  # It helps a captioner to choose among its finished beams.
    guidance: Guidance = Guidance()  # noqa: RUF009 - it is frozen
    contrast_classes: int = 0  # of pre-training's head, which says which text is polluted; 0 is no such head
    answering: AnswerConfig | None = None
    answer_hidden_scale: int = 0  # of an MLP as the answer head; 0 is a single layer

    @property
    def rescores(self) -> bool:
        """Whether a search orders its finished beams with the rescorer's help."""
        return self.rescorer is not None and self.guidance.rescoring_weight > 0


class RegionProjection(nn.Module):
    """The linear map from a region's features and box to the width of the trunk."""

    config: BertConfig
    norm_eps: float | None
    standardised: bool
    dropout: float
    dtype: DTypeLike

    @nn.compact
    def __call__(self, features_TF: jax.Array, geometry_T7: jax.Array) -> jax.Array:
        if self.standardised:
            mean_F = self.param("fixed_mean", nn.initializers.zeros, features_TF.shape[1:])
            features_TF = (features_TF - mean_F) / self.param("fixed_deviation", nn.initializers.ones, mean_F.shape)
        features_TF = Dropout(self.dropout)(features_TF)
        row_TF = jnp.concatenate([features_TF, geometry_T7[:, :BOX_COLUMNS]], 1, dtype=self.dtype)
        x_TD = dense(self.config.width, self.config.init_std, self.dtype, "features")(row_TF)
        return x_TD if self.norm_eps is None else layer_norm(self.norm_eps, self.dtype, "norm")(x_TD)


class OscarTrunk(Bert):
    """A BERT that also embeds regions. Tags have the second token type."""

    region_norm_eps: float | None = None
    standardised: bool = False
    feature_dropout: float = 0.0

    def setup(self) -> None:
        super().setup()
        self.regions = RegionProjection(
            self.config, self.region_norm_eps, self.standardised, self.feature_dropout, self.dtype
        )

    def embed(self, stream: Pack) -> jax.Array:
        words_TD = self.embeddings(stream["ids"], stream["positions"], (stream["parts"] == TAG).astype(jnp.int32))
        if "features" not in stream:
            return words_TD
        return jnp.where(stream["is_region"][:, None], self.regions(stream["features"], stream["geometry"]), words_TD)


class Classifier(nn.Module):
    """A head on the pooled state: one layer, or with a `hidden_scale` an MLP that is so many widths wide."""

    labels: int
    hidden_scale: int
    init_std: float
    dropout: float
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x_ND: jax.Array) -> jax.Array:
        x_ND = Dropout(self.dropout)(x_ND)
        if scale := self.hidden_scale:
            x_ND = jax.nn.relu(dense(scale * x_ND.shape[1], self.init_std, self.dtype, "hidden")(x_ND))
        return score_dense(self.labels, self.init_std, self.dtype, "output")(x_ND)


class Oscar(WithPairShortcut, WithAnswers):
    """The trunk, with the heads of one task: for words, for pollution, for pairs or for answers."""

    config: OscarConfig
    dropout: float = 0.0
    dtype: DTypeLike = jnp.float32
    attention_dropout: float | None = None
    feature_dropout: float = 0.0

    def setup(self) -> None:
        config, trunk = self.config, self.config.trunk
        self.trunk = OscarTrunk(
            trunk,
            self.dropout,
            self.dtype,
            self.attention_dropout,
            config.region_norm_eps,
            config.standardised,
            self.feature_dropout,
        )
        self.mlm_head = TiedHead(trunk, self.dtype, trunk.activation, biased=config.head != "2020")
        if config.head in ("untied", "2020"):
            initial = nn.initializers.normal(trunk.init_std)
            self.decoder = self.param("decoder", initial, (trunk.vocab_size, trunk.width))
        if config.contrast_classes:
            self.contrast_head = score_dense(config.contrast_classes, trunk.init_std, self.dtype)
        if config.classifier:
            sizes = config.classifier.labels, config.classifier.hidden_scale
            self.match_head = Classifier(*sizes, trunk.init_std, self.dropout, self.dtype)
        if config.answering:
            answers = len(config.answering.answers)
            self.answer_head = Classifier(answers, config.answer_hidden_scale, trunk.init_std, self.dropout, self.dtype)
            self.exemplars = Exemplars(config.answering, trunk, config.feature_width, self.dtype)
        if config.shortcut:
            self.shortcut = Shortcut(config.shortcut)
        if config.rescorer:
            self.rescorer = Shortcut(config.rescorer)

    def caption_states(self, stream: Pack, read_M: jax.Array | None) -> jax.Array:
        return self.trunk.encoder(self.trunk.embed(stream), caption_mask(stream), read_M)

    def word_logits(self, states_MD: jax.Array) -> jax.Array:
        return self.mlm_head(states_MD, self.trunk.embeddings.words if self.config.head == "tied" else self.decoder)

    def cached_logits(
        self, ids_T: jax.Array, positions_T: jax.Array, visible_BQK: jax.Array, read_M: jax.Array
    ) -> jax.Array:
        """Return word logits from caption slots alone. The cache has the keys and values of everything else."""
        return self.word_logits(self.trunk.encoder(self.trunk.embeddings(ids_T, positions_T), visible_BQK, read_M))

    def caption_cosines(self, stream: Pack, ids_NKG: jax.Array) -> jax.Array:
        """Return the rescorer's cosine of each of a stream's N images with each of its K captions."""
        config = self.config.rescorer
        assert config
        has_piece_BW = jnp.any(ids_NKG.reshape(-1, ids_NKG.shape[2], 1) == jnp.array(config.pieces), axis=1)
        text_BP = self.rescorer("text", SUMMARY_LENGTH * unit_length(has_piece_BW.astype(jnp.float32)))
        text_NKP = unit_length(text_BP).reshape(*ids_NKG.shape[:2], -1)
        image_NP = self.rescorer("regions", image_summaries(stream, pooled=config.pools_regions))
        return jnp.einsum("nkp,np->nk", text_NKP, unit_length(image_NP))

    def match_logits(self, stream: Pack) -> jax.Array:
        assert self.config.classifier
        visible_BLL = match_mask(stream, self.config.classifier.mask)
        first_ND = self.trunk.encoder(self.trunk.embed(stream), visible_BLL, stream["first"])
        logits_NC = self.match_head(self.trunk.pool(first_ND))
        if self.config.shortcut:
            logits_NC = logits_NC.at[:, -1].add(self.shortcut_logits(stream))
        return logits_NC

    def pretraining_logits(self, stream: Pack) -> tuple[jax.Array, jax.Array]:
        """Return the word logits of the masked slots, and each example's logits of the contrast."""
        examples = len(stream["first"])
        read_M = jnp.concatenate([stream["first"], stream["scored"]])
        states_MD = self.trunk.encoder(self.trunk.embed(stream), same_segment(stream["segments"]), read_M)
        contrast_NC = self.contrast_head(self.trunk.pool(states_MD[:examples]))
        if self.config.shortcut:
            contrast_NC = contrast_NC.at[:, 1:].add(self._pollution_logits(stream))
        return self.word_logits(states_MD[examples:]), contrast_NC

    def _pollution_logits(self, stream: Pack) -> jax.Array:
        """Return what the shortcut adds to the polluted classes: how badly the tags, and the caption, suit the image.

        It reads the tags as if they were a caption. A head of two classes gets the odds that either is wrong.
        """
        is_tag_T = stream["parts"] == TAG
        has_tags_N = example_sums(is_tag_T[:, None], is_tag_T, stream["first"])[:, 0] > 0
        tags_N = self.shortcut_logits(stream | {"parts": jnp.where(is_tag_T, CAPTION, TAG)})
        logits_N2 = jnp.stack([jnp.where(has_tags_N, -tags_N, _RULED_OUT), -self.shortcut_logits(stream)], axis=1)
        return logits_N2 if self.config.contrast_classes == 3 else jax.nn.logsumexp(logits_N2, axis=1, keepdims=True)

    def answer_logits(self, pack: Pack) -> jax.Array:
        """Return each example's logit of each answer."""
        stream = pack["joint"]
        first_ND = self.trunk.encoder(self.trunk.embed(stream), same_segment(stream["segments"]), stream["first"])
        return self.answer_head(self.trunk.pool(first_ND))

    def probe(self) -> list[jax.Array]:
        """Run every part once, so that initialisation makes all parameters."""
        x_TD = self.trunk.probe() + self.trunk.regions(jnp.eye(2, self.config.feature_width), jnp.eye(2, 7))
        outputs = [x_TD]
        if self.config.head:
            outputs.append(self.word_logits(x_TD))
        if self.config.contrast_classes:
            outputs.append(self.contrast_head(x_TD))
        if self.config.classifier:
            outputs.append(self.match_head(x_TD))
        if self.config.answering:
            outputs += [self.answer_head(x_TD), *self.probe_exemplars()]
        if self.config.shortcut:
            outputs.append(self.shortcut.probe(self.config.trunk.width, self.config.feature_width))
        if self.config.rescorer:
            outputs.append(self.rescorer.probe(0, self.config.feature_width))
        return outputs


def caption_mask(stream: Pack) -> jax.Array:
    """Return which slots each slot sees in captioning.

    Every slot sees the tags, the regions and itself. The caption and its queries also see its earlier words.
    """
    part_BL, position_BL, region_BL = _by_row(stream, "parts", "positions", "is_region")
    context_BL = region_BL | (part_BL == TAG)
    earlier_BLL = (position_BL[:, None] < position_BL[:, :, None]) & (part_BL != QUERY)[:, None]
    itself_LL = jnp.eye(part_BL.shape[1], dtype=bool)
    return same_segment(stream["segments"]) & (context_BL[:, None] | itself_LL | earlier_BLL & ~context_BL[:, :, None])


def match_mask(stream: Pack, mask: MaskType) -> jax.Array:
    """Return which slots each slot sees in matching.

    The caption (C), the tags (L) and the regions (R) each see themselves, and those named see each other.
    """
    if mask == "CLR":
        return same_segment(stream["segments"])
    part_BL, region_BL = _by_row(stream, "parts", "is_region")
    groups = {"C": (part_BL == CAPTION) & ~region_BL, "L": part_BL == TAG, "R": region_BL}
    return same_segment(stream["segments"]) & same_segment(groups[mask[0]] | groups[mask[1]])


def _by_row(stream: Pack, *names: str) -> list[jax.Array]:
    return [stream[name].reshape(stream["segments"].shape) for name in names]
