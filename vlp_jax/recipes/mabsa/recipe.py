"""What both of VLP-MABSA's recipes have in common."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.posts.demo import POSTS
from vlp_jax.data.posts.opening import open_posts
from vlp_jax.errors import UserError
from vlp_jax.imagetext.starting import require_split
from vlp_jax.imagetext.tables import figure_table
from vlp_jax.models.bart import Dropouts
from vlp_jax.nn.block import block_number
from vlp_jax.recipes.mabsa.inputs import Inputs, splits_of
from vlp_jax.recipes.mabsa.model import HeadDropouts, Mabsa
from vlp_jax.recipes.mabsa.settings import MabsaSettings
from vlp_jax.recipes.mabsa.starting import FIXED, KINDS, tokenizer_of
from vlp_jax.recipes.mabsa.tasks import NEEDS, TrainingTask, usable
from vlp_jax.recipes.mabsa.tokens import ADDED
from vlp_jax.recipes.mabsa.weights import MABSA
from vlp_jax.train.precision import activation_dtype
from vlp_jax.train.recipe import Recipe, Role, SplitFacts
from vlp_jax.weights.folder import ModelCard


class MabsaRecipe(Recipe):
    kinds = KINDS
    prepare_arguments = "posts.json --images photos/"
    model: Mabsa

    def __init__(self, settings: MabsaSettings, card: ModelCard) -> None:
        config, m = MABSA.config_of(card), settings.model
        if config.known_tokens < ADDED:
            raise UserError(f"{settings.init} has other added tokens than ours, so it cannot be scored. Train from it.")
        self.settings, self.data = settings, open_posts(settings.data.path)
        self.tokenizer = tokenizer_of(settings, card, config.base_vocab)
        inner = (m.dropout if rate is None else rate for rate in (m.attention_dropout, m.activation_dropout))
        heads = HeadDropouts(m.pointer_dropout, m.pointer_mlp_dropout, m.classif_dropout)
        self.model = Mabsa(config, Dropouts(m.dropout, *inner), heads, activation_dtype(settings.precision))
        self._splits = splits_of(self.data, settings.data.held_out, settings.data.held_out_with_copies)
        self._images, self._trained_on = self._reads_images(), card.features
        self.inputs = functools.cache(self._inputs)
        if settings.data.path == POSTS:
            log.info("Data: synthetic posts about invented places and products, with drawings of shapes.")

    def splits(self) -> Sequence[str]:
        return list(self._splits)

    def check_inputs(self, splits: Sequence[str], *, training: bool) -> None:
        if self.settings.text_only or not self.model.config.feature_width:
            return
        if not self.data.features:
            raise UserError(
                f"The model was trained on posts with their images, and {self.data.root} has none. "
                "Give data with images, or score the text alone: --config.text_only=True."
            )
        if self._trained_on:
            self._trained_on.require_like(self.data.features, "The model", self.data.root)

    def describe(self, split: str) -> SplitFacts:
        return SplitFacts(self._splits[split].fingerprint, {"posts": len(self._splits[split])})

    def role(self, path: str) -> Role:
        """The stack is the embeddings, the encoder's blocks, the decoder's, and the heads."""
        trunk = self.model.config.trunk
        top = 1 + trunk.encoder.layers + trunk.decoder.layers
        layer = 0 if path.startswith(("trunk/", "regions/")) else top
        if block := block_number(path):
            layer = block + trunk.encoder.layers * path.startswith("trunk/decoder/")
        return Role(not path.endswith(("/bias", "/scale")), layer, top, path not in FIXED)

    def task(self, objective: str, split: str, rate: float = 0.0) -> TrainingTask:
        """It may be empty."""
        inputs = self.inputs(split)
        task = TrainingTask(inputs, self.usable(objective, split), self.settings.examples_per_pack, objective, rate)
        if len(task) and task.shape.longest["decoder"] > self.model.config.trunk.positions:
            raise UserError(f"A post in {split} of {self.data.root} has more spans than the model can write. Split it.")
        return task

    def usable(self, objective: str, split: str) -> np.ndarray:
        items, total = usable(self.inputs(split), objective), len(self._splits[split])
        if 0 < len(items) < total:
            log.info(f"{split}: {objective} leaves out {total - len(items):,} posts without {NEEDS[objective]}.")
        return items

    def table(self, scores: Mapping[str, Mapping[str, float]]) -> str:
        return figure_table(scores)

    def _inputs(self, split: str) -> Inputs:
        require_split(self.data.root, split, self.splits())
        limit = min(self.settings.data.max_txt_len, self.model.config.most_pieces)
        inputs = Inputs(self._splits[split], self.tokenizer, self.model.config, limit, self._images)
        if split == "val" and split not in self.data.splits:
            log.info(f"The data has no validation split, so {len(inputs.posts):,} training posts are held out for one.")
        if cut := int((inputs.sizes.pieces > limit).sum()):
            log.info(f"{split}: {cut:,} posts have over {limit} pieces, and are cut to that length.")
        return inputs

    def _reads_images(self) -> bool:
        config = self.model.config
        if self.settings.text_only or not config.feature_width or not (features := self.data.features):
            log.info("Reading the text alone, without images.")
            return False
        if features.width != config.feature_width:
            raise UserError(
                f"{self.data.root} has {features.width}-wide features, but the model reads {config.feature_width}. "
                "Give data with the model's own features, or set --config.text_only=True."
            )
        return True
