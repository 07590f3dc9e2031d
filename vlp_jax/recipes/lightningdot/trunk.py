"""LightningDOT under a user's own head."""

from collections.abc import Collection

import jax.numpy as jnp
from jax.typing import DTypeLike

from vlp_jax.data.packing import Pack
from vlp_jax.heads.region_trunks import RegionTrunk, region_features, token_features
from vlp_jax.heads.trunk import REGION_FEATURES, TOKEN_FEATURES, Arrays
from vlp_jax.nn.answering import Inputs
from vlp_jax.nn.parameters import Params
from vlp_jax.recipes.lightningdot.model import TwoTowers
from vlp_jax.recipes.lightningdot.recipe import TwoTowerRecipe, tower_rule
from vlp_jax.recipes.lightningdot.weights import LIGHTNINGDOT
from vlp_jax.regiontext.packs import View
from vlp_jax.train.recipe import ParameterRule, Training, bound
from vlp_jax.weights.folder import ModelCard


class TwoTowerTrunk(RegionTrunk):
    """The towers with their shortcut, whose vectors are those of `embed_texts` and `embed_images`."""

    families = (LIGHTNINGDOT,)
    network: TwoTowers

    def __init__(self, name: str, card: ModelCard, inputs: Inputs, dropout: float, dtype: DTypeLike) -> None:
        super().__init__(name, card, inputs, dropout, dtype)
        config = self.config
        self.network = TwoTowers(config, dropout, dtype)
        self.positions = config.text.positions
        self.widths = {}
        streams, parts = [], []
        if self.reads_text:
            streams.append("text")
            parts += ["text/trunk/embeddings/", "text/trunk/encoder/", "text/projection/", "shortcut/text/"]
            self.widths |= {"text": config.project_dim or config.text.width, "tokens": config.text.width}
        if self.reads_pictures:
            streams.append("regions")
            parts += [f"image/trunk/{part}/" for part in ("embeddings", "regions", "encoder")]
            parts += ["image/projection/", "shortcut/regions/"]
            self.widths |= {"image": config.project_dim or config.image.width, "regions": config.image.width}
        self.widths["pooled"] = self.widths.get("text", 0) + self.widths.get("image", 0)
        self.view = View(tuple(streams), padded=True)
        self.parts = tuple(parts)

    def parameter_rule(self, path: str) -> ParameterRule:
        return tower_rule(path, self.config, TwoTowerRecipe.unused)

    def encode(self, params: Params, pack: Pack, training: Training | None, wanted: Collection[str]) -> Arrays:
        model = bound(self.network, params, training)
        features: Arrays = {}
        if self.reads_text:
            states_TD = None
            if TOKEN_FEATURES & set(wanted):
                states_TD = model.text(pack["text"], None)
                features |= token_features(pack, states_TD)
            features["text"] = model.vectors(pack, "text", states_TD)
        if self.reads_pictures:
            states_TD = None
            if REGION_FEATURES & set(wanted):
                states_TD = model.image(pack["regions"], None)
                features |= region_features(pack, states_TD)
            features["image"] = model.vectors(pack, "regions", states_TD)
        vectors = [features[name] for name in ("text", "image") if name in features]
        return features | {"pooled": jnp.concatenate(vectors, axis=1)}
