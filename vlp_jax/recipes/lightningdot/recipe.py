"""What pre-training and fine-tuning of the two towers have in common."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from vlp_jax.data.corpus import open_corpus
from vlp_jax.data.coverage import Use, require_coverage, sampled_texts
from vlp_jax.errors import UserError
from vlp_jax.imagetext.cross import CrossModel, pair_scorer
from vlp_jax.imagetext.recipe import Intake, PairRecipe, role_in_stack
from vlp_jax.imagetext.starting import warn_of_unused_options
from vlp_jax.imagetext.tables import Scores, recall_table
from vlp_jax.imagetext.tasks import relevance_of
from vlp_jax.imagetext.views import Selection
from vlp_jax.metrics.recall import selecting_recall
from vlp_jax.recipes.lightningdot.distillation import Distiller
from vlp_jax.recipes.lightningdot.evaluation import Reranking, SplitVectors, retrieval_figures
from vlp_jax.recipes.lightningdot.model import TwoTowerConfig, TwoTowers
from vlp_jax.recipes.lightningdot.settings import TwoTowerSettings
from vlp_jax.recipes.lightningdot.starting import KINDS, starting_model
from vlp_jax.recipes.lightningdot.weights import LIGHTNINGDOT
from vlp_jax.train.precision import activation_dtype
from vlp_jax.train.recipe import Role, Runner
from vlp_jax.weights.folder import Model, ModelCard
from vlp_jax.weights.tables import Weights


class TwoTowerRecipe(PairRecipe):
    kinds = KINDS
    score = "mean_recall"
    unused: ClassVar[tuple[str, ...]] = ("text/trunk/pooler/", "image/trunk/pooler/", "itm_head/")
    model: TwoTowers
    settings: TwoTowerSettings

    @classmethod
    def starting_model(cls, settings: TwoTowerSettings) -> Model:
        return starting_model(settings, open_corpus(settings.data.path, settings.data.held_out), cls.unused)

    def __init__(self, settings: TwoTowerSettings, card: ModelCard) -> None:
        config = LIGHTNINGDOT.config_of(card)
        intake = Intake(config.text.positions, config.feature_width, config.classes, config.max_regions)
        super().__init__(settings, card, intake)
        warn_of_unused_options(
            settings.model, score=config.score, temperature=config.temperature, cls_concat=config.cls_concat
        )
        self.model = TwoTowers(config, settings.model.dropout, activation_dtype(settings.precision))
        self.distiller = None
        if settings.teacher.model:
            self.distiller = Distiller(CrossModel.load(settings.teacher.model, self.model.dtype), settings.teacher)

    @classmethod
    def role_of(cls, path: str, config: TwoTowerConfig) -> Role:
        tower = config.text if path.startswith(("text/", "mlm_head/")) else config.image
        return role_in_stack(path, tower.layers, not path.startswith(cls.unused))

    def role(self, path: str) -> Role:
        return self.role_of(path, self.model.config)

    def fixed_weights(self) -> Weights:
        return self.distiller.weights if self.distiller else {}

    def check_inputs(self, splits: Sequence[str], *, training: bool) -> None:
        super().check_inputs(splits, training=training)
        if self.distiller:
            for corpus in self.corpora.values():
                self.distiller.teacher.require_data(corpus)

    def check_teacher(self, teacher: CrossModel, heads: Sequence[str]) -> None:
        teacher.require(heads, None)
        teacher.require_vocabulary(self.tokenizer)
        room = teacher.module.config.trunk.positions - 2
        if room < min(self.settings.data.max_txt_len, self.intake.positions - 2):
            raise UserError(f"{teacher.name} reads captions of {room} word pieces. Set config.data.max_txt_len={room}.")

    def scorer(self, data: Mapping[str, Selection], selecting: bool) -> Callable[[Runner, str], dict[str, float]]:
        main = data[self.settings.data.name]
        if selecting or main.split == self.settings.eval_split:
            self.score = selecting_recall(relevance_of(main))
        vectors = {name: SplitVectors(self.model, one, self.settings.examples_per_pack) for name, one in data.items()}
        rerankings = {} if selecting or not self.settings.rerank.model else self._rerankings(data)
        return lambda runner, name: retrieval_figures(runner, vectors[name], rerankings.get(name))

    def table(self, scores: Scores) -> str:
        return recall_table(scores)

    def _rerankings(self, data: Mapping[str, Selection]) -> dict[str, Reranking]:
        model = CrossModel.load(self.settings.rerank.model, self.model.dtype)
        model.require([model.score_head], None)
        tokenizer, config = model.tokenizer_or(self.tokenizer), model.module.config
        rerankings = {}
        for name, one in data.items():
            corpus = self.corpora[name]
            model.require_data(corpus)
            texts, place = sampled_texts(corpus, one.split), f"{one.split} of {corpus.root}"
            require_coverage(tokenizer, texts, place, _reranker_remedy, Use.SCORING)
            pairs = corpus.pairs(one.split, tokenizer, config.max_regions)
            own = dataclasses.replace(one, pairs=pairs, tokenizer=tokenizer, longest_caption=config.trunk.positions - 2)
            scorer = pair_scorer(model.module, own, self.settings.examples_per_pack)
            rerankings[name] = Reranking(model, scorer, self.settings.rerank.depths)
        return rerankings


def _reranker_remedy(encoder: str) -> str:
    return f"Re-rank with a UNITER that was trained from {encoder or 'scratch on such text'}."
