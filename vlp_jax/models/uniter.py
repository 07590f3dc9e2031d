"""UNITER: BERT that also reads image regions."""

import dataclasses
from collections.abc import Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from vlp_jax.models.bert import Bert, BertConfig, TiedHead, Transform
from vlp_jax.nn.layers import dense, layer_norm, torch_dense


@dataclasses.dataclass(frozen=True)
class UniterConfig:
    trunk: BertConfig
    feature_width: int
    classes: int


class RegionEmbeddings(nn.Module):
    config: BertConfig
    feature_width: int
    dtype: DTypeLike

    def setup(self) -> None:
        config = self.config
        self.features = dense(config.width, config.init_std, self.dtype)
        self.geometry = dense(config.width, config.init_std, self.dtype)
        self.features_norm = layer_norm(config.norm_eps, self.dtype)
        self.geometry_norm = layer_norm(config.norm_eps, self.dtype)
        self.norm = layer_norm(config.norm_eps, self.dtype)
        # Only row 1 is read. Row 0 is kept so that checkpoints go back to PyTorch unchanged.
        self.mask = self.param("mask", nn.initializers.normal(config.init_std), (2, self.feature_width))

    def __call__(
        self, features_TF: jax.Array, geometry_T7: jax.Array, hidden_T: jax.Array | None, type_D: jax.Array
    ) -> jax.Array:
        features_TF = features_TF.astype(self.dtype)
        if hidden_T is None:
            seen_TD = self.features(features_TF)
        else:  # Substituting after the projection spares the gradient of every feature.
            stand_in_1D = self.features(self.mask[1:])
            seen_TD = jnp.where(hidden_T[:, None], stand_in_1D, self.features(features_TF))
        return self.norm(self.features_norm(seen_TD) + self.geometry_norm(self.geometry(geometry_T7)) + type_D)

    @property
    def projection_FD(self) -> jax.Array:
        return self.features.variables["params"]["kernel"]


class Uniter(Bert):
    feature_width: int = 2048

    def setup(self) -> None:
        super().setup()
        self.regions = RegionEmbeddings(self.config, self.feature_width, self.dtype)

    def embed_regions(self, stream: Mapping[str, jax.Array]) -> jax.Array:
        """`stream` has `features` and `geometry` per slot, and may flag `hidden` regions."""
        return self.regions(stream["features"], stream["geometry"], stream.get("hidden"), self.embeddings.types[1])

    def probe(self) -> jax.Array:
        stream = {"features": jnp.eye(2, self.feature_width), "geometry": jnp.eye(2, 7), "hidden": jnp.arange(2) == 0}
        x_TD = jnp.concatenate([self.embeddings(jnp.arange(2), jnp.arange(2)), self.embed_regions(stream)])
        return self.pool(self.encoder(x_TD, jnp.ones((1, 4), jnp.int32)))


class RegionClassifier(nn.Module):
    config: BertConfig
    classes: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x_MD: jax.Array) -> jax.Array:
        x_MD = Transform(self.config, self.dtype, name="transform")(x_MD)
        return torch_dense(self.config.width, self.classes, self.dtype, "output")(x_MD).astype(jnp.float32)


class UniterWithHeads(nn.Module):
    """What a UNITER file holds."""

    config: UniterConfig

    def setup(self) -> None:
        trunk = self.config.trunk
        self.trunk = Uniter(trunk, feature_width=self.config.feature_width)
        self.mlm_head = TiedHead(trunk, activation=trunk.activation)
        self.mrfr_head = TiedHead(trunk)
        self.mrc_head = RegionClassifier(trunk, self.config.classes)
        self.itm_head = dense(2, trunk.init_std, jnp.float32)
        self.rank_head = dense(1, trunk.init_std, jnp.float32)

    def probe(self) -> list[jax.Array]:
        x_TD = self.trunk.probe()
        return [
            self.mlm_head(x_TD, self.trunk.embeddings.words),
            self.mrfr_head(x_TD, self.trunk.regions.projection_FD),
            self.mrc_head(x_TD),
            self.itm_head(x_TD),
            self.rank_head(x_TD),
        ]
