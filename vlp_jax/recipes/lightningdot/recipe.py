"""LightningDOT's recipes: pre-training the two towers, and fine-tuning them for retrieval.

Hard negatives are mined in each data set's training split. The draw is saved with the checkpoints.
"""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np

import vlp_jax  # A re-ranker may be of any system, and `vlp_jax.search` knows them all.
from vlp_jax.backbones.bert.model import BertConfig
from vlp_jax.backbones.bert.weights import BERT
from vlp_jax.backbones.uniter.weights import UNITER
from vlp_jax.console import log
from vlp_jax.data.corpus import Corpus
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.splits import validation_split
from vlp_jax.data.streams import Source
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.errors import UserError
from vlp_jax.metrics.tables import Scores, recall_table
from vlp_jax.nn.shortcut import ShortcutConfig
from vlp_jax.recipes.lightningdot.evaluation import Reranking, retrieval_figures
from vlp_jax.recipes.lightningdot.model import TwoTowerConfig, TwoTowers
from vlp_jax.recipes.lightningdot.objectives import ContrastiveMatching, Distiller
from vlp_jax.recipes.lightningdot.settings import (
    ModelSettings,
    PretrainSettings,
    RetrievalSettings,
    TowerSettings,
    TwoTowerSettings,
)
from vlp_jax.recipes.lightningdot.tasks import ContrastTask, FineTuningTask, HardNegativeTask, read_generated
from vlp_jax.recipes.lightningdot.weights import LIGHTNINGDOT
from vlp_jax.regiontext.cross import CrossModel
from vlp_jax.regiontext.objectives import MASKED_HEADS, base_task, masked_objective
from vlp_jax.regiontext.packs import BOTH, Selection, View, masked_view
from vlp_jax.regiontext.recipe import (
    EvaluateDataset,
    InputLimits,
    PairRecipe,
    open_mixture,
    region_text_rule,
    regions_to_read,
    training_command,
)
from vlp_jax.regiontext.settings import OWN_TEACHER
from vlp_jax.regiontext.shortcut import ShortcutFit, lacks_shortcut
from vlp_jax.regiontext.tasks import PairTask
from vlp_jax.regiontext.teacher import dual_teacher_name
from vlp_jax.regiontext.vectors import SplitVectors
from vlp_jax.train.recipe import ParameterRule, Runner, activation_dtype, warn_of_unused_options
from vlp_jax.train.starting import (
    Start,
    checked_weights,
    choose_word_pieces,
    heads_for,
    new_model,
    open_start,
    warn_of_other_sizes,
)
from vlp_jax.weights.folder import Model, ModelCard
from vlp_jax.weights.tables import Weights

_TOWER_FAMILIES = {"text": BERT, "image": UNITER}  # The family that, as `init`, starts that tower alone.
_PARTS = {  # The paths of the parts that `model.reinit` can name.
    "mlm_head": ("mlm_head/",),
    "mrfr_head": ("mrfr_head/",),
    "mrc_head": ("mrc_head/",),
    "text_projection": ("text/projection/", "shortcut/"),
    "image_projection": ("image/projection/", "shortcut/"),
    "feature_projection": ("image/trunk/regions/features/", "image/trunk/regions/mask", "mrfr_head/bias", "shortcut/"),
}


class TwoTowerRecipe(PairRecipe):
    """What pre-training and fine-tuning share: the model, an optional teacher, and evaluation by retrieval."""

    families = (LIGHTNINGDOT, UNITER, BERT)
    unused: ClassVar[tuple[str, ...]] = ("text/trunk/pooler/", "image/trunk/pooler/", "itm_head/")
    model: TwoTowers
    settings: TwoTowerSettings

    @classmethod
    def starting_model(cls, settings: TwoTowerSettings) -> Model:
        corpora = open_mixture(settings)
        corpus = corpora[settings.data.name]
        starts, trunks, weights = _open_towers(settings, corpora.values())
        text, image = starts["text"], starts["image"]
        fallback = image.card.word_pieces if image.card else None
        tokenizer = choose_word_pieces(text, settings.tokenizer, corpus, fallback=fallback)
        config = _model_config(settings, starts, trunks, tokenizer, corpus.features)
        start = dataclasses.replace(image, weights=weights)  # The image tower's card says which features it knows.
        model, reinit = TwoTowers(config), settings.model.reinit
        weights = checked_weights(
            start, model, corpus.root, corpus.features, parts=_PARTS, reinit=reinit, unused=cls.unused
        )
        is_new = not any(start.config_as(LIGHTNINGDOT) for start in starts.values())
        if (settings.model.shortcut and is_new) or (config.shortcut and lacks_shortcut(weights)):
            fit = ShortcutFit(
                lambda shortcut: TwoTowers(_with_shortcut(config, shortcut)),
                reads="text/trunk/",
                outputs=("text/projection/output/", "image/projection/output/"),
                settings=settings,
                corpus=corpus,
                tokenizer=tokenizer,
                positions=config.text.positions,
                teacher=settings.teacher.model,
                width=settings.model.project_dim,
            )
            shortcut, weights = fit.add_to(weights)
            config = _with_shortcut(config, shortcut)
        return new_model(LIGHTNINGDOT, config, weights, tokenizer, corpus.features)

    def __init__(self, settings: TwoTowerSettings, card: ModelCard) -> None:
        config = LIGHTNINGDOT.config_of(card)
        limits = InputLimits(config.text.positions, config.feature_width, config.classes, config.max_regions)
        super().__init__(settings, card, limits)
        warn_of_unused_options(
            settings.model, score=config.score, temperature=config.temperature, cls_concat=config.cls_concat
        )
        self.model = TwoTowers(config, settings.model.dropout, activation_dtype(settings.precision))
        self.distiller = None
        self.dual_teacher = dual_teacher_name(settings.teacher.model, self.main.features, config.shortcut)
        self.imitated = config.shortcut.teacher if config.shortcut else ""
        if not self.dual_teacher and settings.teacher.model not in ("", OWN_TEACHER):
            self.distiller = Distiller(CrossModel.load(settings.teacher.model, self.model.dtype), settings.teacher)

    @functools.cached_property
    def score(self) -> str:
        return self.recall_metric()

    def check_inputs(self, splits: Sequence[str], *, training: bool) -> None:
        super().check_inputs(splits, training=training)
        if self.distiller:
            for corpus in self.corpora.values():
                self.distiller.teacher.require_data(corpus)

    def check_teacher(self, teacher: CrossModel, heads: Sequence[str]) -> None:
        """Refuse a teacher that lacks one of the `heads`, or cannot read the captions that the student reads."""
        teacher.require_heads(heads)
        teacher.require_vocabulary(self.tokenizer)
        room = teacher.module.config.trunk.positions - 2
        if room < min(self.settings.data.max_txt_len, self.limits.caption_pieces):
            raise UserError(f"{teacher.name} reads captions of {room} word pieces. Set config.data.max_txt_len={room}.")

    def fixed_weights(self) -> Weights:
        return self.distiller.weights if self.distiller else {}

    def scorer(self, data: Mapping[str, Selection], selecting: bool) -> EvaluateDataset:
        per_pack = self.settings.examples_per_pack
        vectors = {name: SplitVectors(self.model, selection, per_pack) for name, selection in data.items()}
        if selecting or not self.settings.rerank.model:
            return lambda runner, name: retrieval_figures(runner, vectors[name])
        reranking = self._reranking
        scorers = {name: reranking.model.pair_scorer(self.corpora[name], data[name].split) for name in data}
        return lambda runner, name: reranking.figures(runner, vectors[name], scorers[name])

    def parameter_rule(self, path: str) -> ParameterRule:
        return tower_rule(path, self.model.config, self.unused)

    def table(self, scores: Scores) -> str:
        return recall_table(scores)

    @functools.cached_property
    def _reranking(self) -> Reranking:
        """The re-ranker, with the main data set's validation split if its weight is to be fitted."""
        options = self.settings.rerank
        reranker = vlp_jax.search.load_reranker(options.model, self.tokenizer)
        validation = None
        if options.weight is None and (split := validation_split(self.splits())):
            data = self.evaluation_data(split)[self.settings.data.name]
            vectors = SplitVectors(self.model, data, self.settings.examples_per_pack)
            validation = vectors, reranker.pair_scorer(self.main, split)
        return Reranking(reranker, options.depths, self.model.config.temperature, options.weight, validation)


class Pretrain(TwoTowerRecipe):
    """Pre-training: matching captions with images, and the masked tasks, which a teacher may teach."""

    settings_type = PretrainSettings
    settings: PretrainSettings

    def __init__(self, settings: PretrainSettings, card: ModelCard) -> None:
        super().__init__(settings, card)
        matching = ContrastiveMatching(self.model, settings.same_image_negatives, teaching=settings.teacher)
        itm = matching.objective(settings.negatives == "step")
        distil = self.distiller.masked_term if self.distiller else None
        self.objectives = {
            name: itm if name == "itm" else masked_objective(self.model, name, distil) for name in settings.objectives
        }
        if self.dual_teacher and settings.teacher.model != OWN_TEACHER and "itm" not in self.objectives:
            raise UserError("A dual encoder as config.teacher.model teaches itm alone. Give that a share.")
        if self.distiller:
            taught = [base_task(name) for name in self.objectives if name != "itm"]
            if not taught:
                raise UserError("config.teacher.model teaches masked tasks only, and there is none. Give one a share.")
            self.check_teacher(self.distiller.teacher, [MASKED_HEADS[task] for task in taught])
            self.distiller.check_outputs(taught, self.model.config)

    def task(self, objective: str, data: Selection, training: bool) -> PairTask:
        fused = self.model.config.cls_concat != "none"
        view = view_of(objective, fused=fused, taught=training and self.distiller is not None)
        if objective == "itm":
            return ContrastTask(data, view)
        return PairTask(data, view, region_rate=self.settings.mrm_prob)

    def scorer(self, data: Mapping[str, Selection], selecting: bool) -> EvaluateDataset:
        retrieve = super().scorer(data, selecting)
        validate = self.validator(data, without_predictions=["itm"])
        return lambda runner, name: retrieve(runner, name) | validate(runner, name)

    def advice(self, model: str, data: str) -> str:
        return (
            "Next, fine-tune it for retrieval, or search with it as it is:\n"
            f"  {training_command('retrieval', self.model.config.text.layers, model, data)}\n"
            f"  vlp-jax index {model} {data} --out my-index"
        )


class Retrieval(TwoTowerRecipe):
    """Fine-tuning on matching alone, optionally with mined negatives, generated captions and a teacher."""

    settings_type = RetrievalSettings
    unused = (*TwoTowerRecipe.unused, "mlm_head/", "mrfr_head/", "mrc_head/")
    settings: RetrievalSettings

    def __init__(self, settings: RetrievalSettings, card: ModelCard) -> None:
        super().__init__(settings, card)
        if self.distiller:
            self.check_teacher(self.distiller.teacher, [self.distiller.teacher.score_head])
        if settings.data.generated.path and not settings.data.generated.weight:
            log.warning("config.data.generated.path has no effect while config.data.generated.weight is 0.")
        matching = ContrastiveMatching(
            self.model,
            settings.same_image_negatives,
            1 + settings.hard_negatives,
            settings.data.generated.weight,
            self.distiller,
            settings.teacher.images,
            settings.teacher,
        )
        self.objectives = {"itm": matching.objective(settings.negatives == "step")}

    def task(self, objective: str, data: Selection, training: bool) -> PairTask:
        generated = None
        if self.settings.data.generated.weight:
            path = Path(self.settings.data.generated.path).expanduser()
            generated = read_generated(path, data.pairs.image_names(), self.tokenizer, self.limits.positions)
        view = View((*BOTH, "generated") if generated else BOTH, padded=self.distiller is not None)
        if self.settings.hard_negatives:
            return HardNegativeTask(data, view, generated, negatives=self.settings.hard_negatives)
        return FineTuningTask(data, view, generated)

    def mine(self, source: Source, runner: Runner, rng: np.random.Generator) -> np.ndarray:
        task = cast(HardNegativeTask, source.task)
        text_NP, image_MP = SplitVectors(self.model, task.data, self.settings.examples_per_pack)(runner)
        return task.mine(text_NP, image_MP, rng, runner.mesh)

    def advice(self, model: str, data: str) -> str:
        return (
            "Next, search with it. In place of the data set, `index` also takes a folder of photos:\n"
            f"  vlp-jax index {model} {data} --out my-index\n"
            '  vlp-jax search my-index "a dog in the snow" --html results.html'
        )


def view_of(objective: str, *, fused: bool, taught: bool) -> View:
    """Return what a pre-training objective reads.

    A teacher sees the whole pair even where the student, without fusion, reads one half of it.
    """
    if objective == "itm":
        return View(BOTH)
    view = masked_view(objective)
    towers = view.joint if fused else (str(view.masked),)
    return dataclasses.replace(view, towers=towers, joint=view.joint if taught else ())


def tower_rule(path: str, config: TwoTowerConfig, unused: tuple[str, ...]) -> ParameterRule:
    """Return a parameter's rule. Each tower, with the heads that read it, is a stack of its own."""
    tower = config.text if path.startswith(("text/", "mlm_head/")) else config.image
    return region_text_rule(path, tower.layers, unused)


# A new run's towers, which may each start from another model


def _open_towers(
    settings: TwoTowerSettings, corpora: Collection[Corpus]
) -> tuple[dict[str, Start], dict[str, BertConfig], Weights]:
    """Return each tower's start, the sizes of the towers that have one, and their weights under this model's paths.

    `init` wins over a tower's own: LightningDOT gives everything, BERT the text tower, and UNITER the image tower.
    """
    open_once = functools.cache(lambda name: open_start(name, TwoTowerRecipe.families, corpora))
    init = open_once(settings.init)
    whole = init.config_as(LIGHTNINGDOT) is not None
    starts, trunks = {}, {}
    weights = dict(init.weights) if whole else {}
    for tower, family in _TOWER_FAMILIES.items():
        tower_settings: TowerSettings = getattr(settings.model, tower)
        start = starts[tower] = init if whole or init.config_as(family) else open_once(tower_settings.init)
        if start.card:
            trunks[tower] = _pretrained_trunk(start, start.card, tower, tower_settings)
            weights |= _tower_weights(start, tower)
    return starts, trunks, weights


def _pretrained_trunk(start: Start, card: ModelCard, tower: str, settings: TowerSettings) -> BertConfig:
    if two_towers := start.config_as(LIGHTNINGDOT):
        trunk: BertConfig = getattr(two_towers, tower)
    elif uniter := start.config_as(UNITER):
        trunk = uniter.trunk
    else:
        trunk = BERT.config_of(card)
    section = f"model.{tower}"
    if card.heads_assumed and settings.heads and settings.width in (None, trunk.width):
        trunk = dataclasses.replace(trunk, heads=heads_for(trunk.width, settings.heads, section))
    elif card.heads_assumed:
        log.warning(
            f"{start.name} does not state its attention heads: taking {trunk.heads}. "
            f"To change that, set config.{section}.heads."
        )
    sizes = {key: getattr(trunk, key) for key in ("layers", "width", "heads", "ffn_width")}
    warn_of_other_sizes(settings, start.name, sizes, section)
    return trunk


def _tower_weights(start: Start, tower: str) -> Weights:
    """Return a tower's weights. As in the original, UNITER or BERT gives its trunk only, and no head."""
    if start.config_as(LIGHTNINGDOT):
        return {path: weight for path, weight in start.weights.items() if path.startswith(f"{tower}/")}
    return {f"{tower}/{path}": weight for path, weight in start.weights.items() if path.startswith("trunk/")}


def _model_config(
    settings: TwoTowerSettings,
    starts: Mapping[str, Start],
    pretrained: Mapping[str, BertConfig],
    tokenizer: TextTokenizer,
    features: FeatureInfo,
) -> TwoTowerConfig:
    trunks = dict(pretrained)
    for tower in starts:
        if tower not in trunks:
            other = next(iter(trunks.values()), None)
            trunks[tower] = _new_trunk(tower, getattr(settings.model, tower), other, len(tokenizer))
    _check_trunks(trunks, starts, len(tokenizer))
    earlier_image = starts["image"].config_as(LIGHTNINGDOT)
    earlier = starts["text"].config_as(LIGHTNINGDOT) or earlier_image
    return TwoTowerConfig(
        text=trunks["text"],
        image=trunks["image"],
        feature_width=features.width,
        classes=earlier.classes if earlier and not settings.classifies else features.classes,
        image_token=earlier_image.image_token if earlier_image else tokenizer.cls_id,
        max_regions=regions_to_read(settings.data.max_bb, earlier_image.max_regions if earlier_image else None),
        shortcut=earlier.shortcut if earlier else None,
        **_scoring_fields(settings.model, earlier),
    )


def _with_shortcut(config: TwoTowerConfig, shortcut: ShortcutConfig) -> TwoTowerConfig:
    return dataclasses.replace(config, shortcut=shortcut, project_dim=shortcut.width)


def _new_trunk(tower: str, settings: TowerSettings, other: BertConfig | None, pieces: int) -> BertConfig:
    """Return the sizes of a tower without starting weights. Its width and heads default to the other tower's."""
    width = settings.width or (other.width if other else 768)
    heads = heads_for(width, settings.heads or (other.heads if other else None), f"model.{tower}")
    ffn_width = settings.ffn_width or 4 * width
    return BertConfig(pieces, width, settings.layers, heads, ffn_width, init_std=settings.init_std)


def _check_trunks(trunks: Mapping[str, BertConfig], starts: Mapping[str, Start], pieces: int) -> None:
    for tower, trunk in trunks.items():
        source = starts[tower].name or f"config.model.{tower}"
        if trunk.width != trunks["text"].width:
            raise UserError(
                f"The image tower ({source}) is {trunk.width} wide and the text tower {trunks['text'].width}. "
                "Choose equally wide towers in config.model.text and config.model.image."
            )
        if trunk.vocab_size < pieces:
            raise UserError(
                f"{source} knows {trunk.vocab_size:,} word pieces, but the tokeniser has {pieces:,}. "
                "Start both towers from models with the same vocabulary."
            )


def _scoring_fields(settings: ModelSettings, earlier: TwoTowerConfig | None) -> dict[str, Any]:
    """Return the config's fields on how pairs are scored. What the settings leave unset is as `earlier` had it."""
    keys = ("project_dim", "cls_concat", "score", "temperature")
    asked = {key: getattr(settings, key) for key in keys if getattr(settings, key, None) is not None}
    if earlier is None:
        return {"project_dim": 768} | asked
    before = {key: getattr(earlier, key) for key in keys}
    if changed := [key for key in asked if key != "project_dim" and asked[key] != before[key]]:
        changes = ", ".join(f"{key} from {before[key]} to {asked[key]}" for key in changed)
        log.warning(f"Compared with the starting weights' training, config.model changes {changes}.")
    new_projections = {"text_projection", "image_projection"} <= set(settings.reinit)
    if not new_projections and settings.project_dim not in (None, earlier.project_dim):
        del asked["project_dim"]
        log.warning(
            f"Keeping the starting weights' project_dim of {earlier.project_dim}. For {settings.project_dim}, "
            "set --config.model.reinit=text_projection,image_projection."
        )
    return before | asked
