"""A trained cross-encoder beside another model: as its teacher, or to score chosen pairs."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from vlp_jax.console import log
from vlp_jax.data.layout import Pack
from vlp_jax.data.planning import PackShape
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.tokenizer import WordPiece
from vlp_jax.errors import UserError
from vlp_jax.imagetext.mapping import collected
from vlp_jax.imagetext.tasks import BOTH, PairTask, Selection, View, share_shape
from vlp_jax.models.parameters import Params, variables
from vlp_jax.models.uniter import UniterWithHeads
from vlp_jax.train.loading import load_model_of_kind
from vlp_jax.train.recipe import Runner
from vlp_jax.weights.convert import warn_of_assumed_heads
from vlp_jax.weights.folder import Model, ModelCard
from vlp_jax.weights.tables import Weights
from vlp_jax.weights.uniter import UNITER

_PAIRS_AT_ONCE, _PAIRS_IN_SILENCE = 1 << 20, 40_000


@dataclasses.dataclass(frozen=True)
class CrossModel:
    name: str
    card: ModelCard
    module: UniterWithHeads
    weights: Weights

    @classmethod
    def of(cls, name: str, model: Model, dtype: Any) -> "CrossModel":
        return cls(name, model.card, UniterWithHeads(UNITER.config_of(model.card), dtype=dtype), model.weights)

    @classmethod
    def load(cls, name: str, dtype: Any) -> "CrossModel":
        model = load_model_of_kind(name, UNITER)
        warn_of_assumed_heads(name, model.card)
        return cls.of(name, model, dtype)

    @property
    def score_head(self) -> str:
        return "rank_head" if self.module.config.ranks else "itm_head"

    def require(self, heads: Sequence[str], features: FeatureInfo | None) -> None:
        """That these heads are trained, and that the model can read these features."""
        if lacking := [head for head in heads if not any(path.startswith(head) for path in self.weights)]:
            raise UserError(f"{self.name} has no {lacking[0]}, which is needed here. Use a UNITER model that has it.")
        if idle := [head for head in heads if head in self.module.config.idle_heads]:
            raise UserError(
                f"The run of {self.name} did not train its {idle[0]}, which is needed here. "
                "Use a UNITER model that was trained with that task."
            )
        if features and features.width != self.module.config.feature_width:
            raise UserError(
                f"{self.name} reads {self.module.config.feature_width}-wide features, but these are {features.width} "
                "wide. Use a UNITER model that was trained on this kind of data."
            )
        if features and self.card.features:
            self.card.features.warn_if_unlike(features, f"That model is {self.name}; train it on this kind of data.")

    def tokenizer_or(self, other: WordPiece) -> WordPiece:
        """A bare PyTorch file has no tokeniser, and takes that of the model which it works with."""
        if self.card.tokenizer is None:
            self.require_vocabulary(other)
        return self.card.tokenizer or other

    def require_vocabulary(self, tokenizer: WordPiece) -> None:
        own = self.card.tokenizer
        if (own and own.vocab != tokenizer.vocab) or len(tokenizer) > self.module.config.trunk.vocab_size:
            raise UserError(f"{self.name} has another vocabulary than this model. Start both from the same BERT.")


@dataclasses.dataclass
class ListedPairs(PairTask):
    """A task whose examples are given captions, each with a given image."""

    captions: np.ndarray
    images: np.ndarray
    recombines = True

    def __len__(self) -> int:
        return len(self.captions)

    def choose(self, examples: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        return self.captions[examples], self.images[examples]


@dataclasses.dataclass(frozen=True)
class PairScorer:
    """Scores pairs of one split with the cross-encoder whose weights a runner holds."""

    module: UniterWithHeads
    data: Selection
    examples_per_pack: int

    def __call__(self, runner: Runner, caption_N: np.ndarray, image_N: np.ndarray) -> np.ndarray:
        task = ListedPairs(self.data, View(joint=BOTH), caption_N, image_N)
        task.shape = self._shape
        return collected(runner, "pair_scores", functools.partial(pair_scores, self.module), task)

    def matrix(self, runner: Runner) -> np.ndarray:
        """[captions, images]"""
        captions, images = len(self.data.pairs.caption_images), len(self.data.pairs.region_counts)
        size = np.clip(captions * images // 10, _PAIRS_IN_SILENCE, _PAIRS_AT_ONCE)
        scores_NM, block = np.empty((captions, images), np.float32), max(1, size // captions)
        for start in range(0, images, block):
            if captions * images > _PAIRS_IN_SILENCE:
                log.info(f"Scoring all {captions * images:,} pairs of {self.data.split}: {start / images:.0%}")
            grid = np.mgrid[:captions, start : min(images, start + block)]
            scores_NM[:, start : start + block] = self(runner, *grid.reshape(2, -1)).reshape(grid.shape[1:])
        return scores_NM

    @functools.cached_property
    def _shape(self) -> PackShape:
        pairs, rng = self.data.pairs, np.random.default_rng(0)
        sizes = (len(pairs.caption_images), len(pairs.region_counts))
        size = min(10_000, sizes[0] * sizes[1])
        typical = ListedPairs(self.data, View(joint=BOTH), *(rng.integers(count, size=size) for count in sizes))
        share_shape([typical], [1], self.examples_per_pack)
        return typical.shape


def pair_scores(module: UniterWithHeads, params: Params, pack: Pack) -> jax.Array:
    return module.bind(variables(params)).rank_scores(pack["joint"])
