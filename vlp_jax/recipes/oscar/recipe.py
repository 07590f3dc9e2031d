"""The base of Oscar's recipes: how a run starts, and what is checked and reported for every task."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np

from vlp_jax.backbones.bert.weights import BERT
from vlp_jax.console import log
from vlp_jax.data.cached import evenly_spaced
from vlp_jax.data.captions.pairs import Pairs
from vlp_jax.data.corpus import Corpus
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.streams import Source
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.errors import UserError
from vlp_jax.precision import activation_dtype
from vlp_jax.recipes.oscar.guidance import Guidance
from vlp_jax.recipes.oscar.inputs import needs_tags, trimmed, with_input_options
from vlp_jax.recipes.oscar.model import Oscar, OscarConfig, OscarTask
from vlp_jax.recipes.oscar.rescoring import fit_rescorer
from vlp_jax.recipes.oscar.settings import OscarSettings
from vlp_jax.recipes.oscar.tasks import Lengths
from vlp_jax.recipes.oscar.weights import OSCAR
from vlp_jax.regiontext.recipe import InputLimits, PairRecipe, open_mixture, regions_to_read
from vlp_jax.regiontext.shortcut import with_pair_shortcut
from vlp_jax.regiontext.tasks import PairTask
from vlp_jax.train.starting import Start, checked_weights, choose_word_pieces, fit_bert, new_model, open_start
from vlp_jax.weights.folder import Model, ModelCard
from vlp_jax.weights.tables import Weights

WORDS = "trunk/embeddings/words"
_MEAN = "trunk/regions/fixed_mean"
_DEVIATION = "trunk/regions/fixed_deviation"
_PARTS = {  # The paths of the parts that `model.reinit` can name.
    "mlm_head": ("mlm_head/", "decoder"),
    "contrast_head": ("contrast_head/",),
    "match_head": ("match_head/",),
    "answer_head": ("answer_head/",),
    "feature_projection": ("trunk/regions/", "shortcut/"),
}
_RECIPES = {  # The recipe that trains a model for each task.
    "pretraining": "oscar_pretrain",
    "captioning": "oscar_caption",
    "retrieval": "oscar_retrieval",
    "vqa": "oscar_vqa",
}
_IMAGES_TO_MEASURE = 1000
EVAL_LOGS = "eval_logs.json"


class OscarRecipe(PairRecipe):
    """What Oscar's recipes share: a model that starts from Oscar, from BERT or from scratch, with one task's head."""

    families = (OSCAR, BERT)
    unused: ClassVar[tuple[str, ...]] = (_MEAN, _DEVIATION)
    report_files: ClassVar[tuple[str, ...]] = (EVAL_LOGS,)
    trains: ClassVar[OscarTask]  # The task in the config of the model that it trains.
    shortcut_head: ClassVar[str] = ""  # The path prefix of the layer that a shortcut adds to, if the task may have one.
    model: Oscar

    @classmethod
    def starting_model(cls, settings: OscarSettings) -> Model:
        mixture = open_mixture(settings)
        corpora = list(mixture.values())
        corpus = corpora[0]
        start = open_start(settings.init, cls.families, corpora, writes=cls.writes_text)
        cls.check_start(start)
        tokenizer = choose_word_pieces(start, settings.tokenizer, corpus)
        trunk = fit_bert(start, settings.model, len(tokenizer))
        tokenizer = cls.adapt_tokenizer(tokenizer, settings, corpora)
        earlier = start.config_as(OSCAR)
        same_task = earlier if earlier and earlier.task == cls.trains else None
        if settings.model.trim_vocabulary and same_task and same_task.shortcut:
            log.info(f"Keeping the whole vocabulary of {start.name}, since its shortcut was fitted to that.")
        elif settings.model.trim_vocabulary:
            tokenizer, ids = trimmed(tokenizer, corpora)
            trunk = dataclasses.replace(trunk, vocab_size=len(ids))
            by_word = [path for path in (WORDS, "decoder", "mlm_head/bias") if path in start.weights]
            start = start.with_weights({path: start.weights[path][ids] for path in by_word})

        config = OscarConfig(
            trunk,
            corpus.features.width,
            cls.trains,
            head=None,
            classifier=None,
            region_norm_eps=_region_norm_eps(settings, earlier),
            lengths=same_task.lengths if same_task else Lengths(),
            max_regions=_max_regions(settings, corpus.features, start, same_task),
            rescorer=same_task.rescorer if same_task and cls.keeps_rescorer(settings) else None,
            guidance=same_task.guidance if same_task else Guidance(),
            standardised=_standardises(settings, earlier),
        )
        config = cls.with_head(config, settings, same_task)
        config = with_input_options(config, settings, trained=same_task is not None)
        training = corpus.pairs("train", tokenizer, config.max_regions)
        config = cls.fit_lengths(config, settings, training)
        config, start = cls.fit_head(config, start, settings, mixture, tokenizer)

        reinit = settings.model.reinit
        weights = checked_weights(
            start, Oscar(config), corpus.root, corpus.features, parts=_PARTS, reinit=reinit, unused=cls.unused
        )
        if config.standardised and _MEAN not in weights:
            weights |= _feature_statistics(training)
        config, weights = cls.with_fitted_parts(config, weights, start, settings, corpus, tokenizer)
        if config.guidance.rescoring_weight and not config.rescorer:
            rescorer, fitted = fit_rescorer(training, corpus.features)
            config, weights = dataclasses.replace(config, rescorer=rescorer), weights | fitted
        mostly_tagged = 2 * np.count_nonzero(training.tag_lengths) > len(training.tag_lengths)
        features = corpus.features.with_tags() if config.lengths.tags and mostly_tagged else corpus.features
        return new_model(OSCAR, config, weights, tokenizer, features)

    @classmethod
    def check_start(cls, start: Start) -> None:
        """Refuse a model that this recipe cannot start from."""

    @classmethod
    def keeps_rescorer(cls, settings: OscarSettings) -> bool:
        """Return whether a starting captioner's rescorer stays, or else is fitted to this run's data."""
        return False

    @classmethod
    def adapt_tokenizer(cls, tokenizer: TextTokenizer, settings: Any, corpora: Sequence[Corpus]) -> TextTokenizer:
        """Return a new run's tokeniser with what the task needs of it, in the same number of pieces."""
        return tokenizer

    @classmethod
    @abc.abstractmethod
    def with_head(cls, config: OscarConfig, settings: Any, same_task: OscarConfig | None) -> OscarConfig:
        """Return a new run's config with the task's head. `same_task` is the start's, if it has learnt this task."""

    @classmethod
    def fit_lengths(cls, config: OscarConfig, settings: Any, training: Pairs) -> OscarConfig:
        """Return a new run's config with the lengths that its training data needs."""
        return config

    @classmethod
    def fit_head(
        cls, config: OscarConfig, start: Start, settings: Any, corpora: Mapping[str, Corpus], tokenizer: TextTokenizer
    ) -> tuple[OscarConfig, Start]:
        """Return a new run's config and its start, once the head suits both the start and the data."""
        if config.head and WORDS in start.weights and "mlm_head" not in settings.model.reinit:
            return config, _with_word_head(start, tied=config.head == "tied")
        return config, start

    @classmethod
    def with_fitted_parts(
        cls,
        config: OscarConfig,
        weights: Weights,
        start: Start,
        settings: Any,
        corpus: Corpus,
        tokenizer: TextTokenizer,
    ) -> tuple[OscarConfig, Weights]:
        """Return a new run's config and weights with what is fitted in closed form, which by default is a shortcut.

        A start that has learnt this task already keeps its way of scoring.
        """
        earlier = start.config_as(OSCAR)
        is_new = earlier is None or earlier.task != cls.trains
        if cls.shortcut_head and (config.shortcut or (is_new and settings.model.shortcut)):
            slots = config.lengths.text
            return with_pair_shortcut(Oscar(config), weights, cls.shortcut_head, slots, settings, corpus, tokenizer)
        return config, weights

    @classmethod
    def network(cls, settings: OscarSettings, card: ModelCard) -> Oscar:
        """Return a model's network with the inputs that the settings ask for. Refuse a model of another task."""
        config = OSCAR.config_of(card)
        if config.task != cls.trains:
            raise UserError(
                f"{settings.init or 'The model'} was trained for {config.task}, so it has no head for {cls.trains}. "
                f"Train {_RECIPES[cls.trains]} from it first."
            )
        config = with_input_options(config, settings, trained=True)
        model, dtype = settings.model, activation_dtype(settings.precision)
        return Oscar(config, model.dropout, dtype, model.attention_dropout, model.feature_dropout)

    def __init__(self, settings: OscarSettings, card: ModelCard) -> None:
        self.model = self.network(settings, card)
        config = self.model.config
        slots = config.lengths.caption if config.task == "captioning" else config.lengths.text
        super().__init__(settings, card, InputLimits(slots, config.feature_width, 0, config.max_regions))
        self.blocks = config.trunk.layers

    def check_inputs(self, splits: Sequence[str], *, training: bool) -> None:
        super().check_inputs(splits, training=training)
        if not needs_tags(self.model.config, self.trained_on):
            return
        for split in splits:
            if split in self.main.splits and not self.main.pairs(split, self.tokenizer, 1).tag_lengths.any():
                raise UserError(
                    f"The model is trained with its images' tags, and {split} of {self.main.root} has none. "
                    "Give data with tags, or do without them: --config.model.add_od_labels=False."
                )

    def sources(self) -> Sequence[Source]:
        sources = super().sources()
        for source in sources:
            pairs = cast(PairTask, source.task).pairs
            counts = {
                "captions are empty, and are left out": (pairs.caption_lengths == 0).sum(),
                "images have no regions": (pairs.region_counts == 0).sum(),
                "images have no tags": (pairs.tag_lengths == 0).sum() if self.model.config.lengths.tags else 0,
            }
            for fact, count in counts.items():
                if count:
                    log.info(f"{source.dataset}: {count:,} {fact}.")
        return sources

    def predict_command(self, model: str, data: str) -> str:
        """Return the command that tries the model: on a photo if it can read one, or else on the run's data."""
        if self.main.features.from_photos:
            return f"vlp-jax predict {model} photo.jpg"
        if self.main.draws_validation:  # Only a run knows its `val`.
            return f"vlp-jax predict {model} {data}"
        return f"vlp-jax predict {model} {data} --split {self.settings.eval_split}"

    @property
    def data_folder(self) -> Path:
        return self.main.root if self.main.root.is_dir() else self.main.root.parent

    def data_file(self, name: str) -> Path:
        """Return the path of a file that a setting names. As in the original, it may lie in the data's folder."""
        path = Path(name).expanduser()
        if not path.exists() and (self.data_folder / name).exists():
            return self.data_folder / name
        return path

    def eval_logs(
        self, entries: Sequence[Mapping[str, Any]], figure_names: Mapping[str, str], *, best: str, scale: float
    ) -> dict[str, Any]:
        """Return the original's eval_logs.json, for `reports`.

        `figure_names` maps the original's names to ours, `scale` converts the values, and the running maximum of the
        original's figure `best` is added.
        """
        keys = {name: f"{self.settings.eval_split}/{figure}" for name, figure in figure_names.items()}
        logs, record = [], 0
        for entry in entries:
            if keys[best] in entry:
                figures = {name: scale * entry[key] for name, key in keys.items()}
                record = max(figures[best], record)
                when = {"epoch": entry["train/epoch"], "global_step": entry["step"]}
                logs.append(when | figures | {f"best_{best}": record})
        return {EVAL_LOGS: logs}


def _max_regions(settings: OscarSettings, features: FeatureInfo, start: Start, same_task: OscarConfig | None) -> int:
    """Return the most regions that a new run reads. A number that was chosen for a grid does not suit a detector."""
    is_grid = features.grid is not None
    was_grid = start.card and start.card.features and start.card.features.grid is not None
    trained = same_task.max_regions if same_task and (is_grid or not was_grid) else None
    default = 1 if is_grid and not settings.model.read_cells else 50
    return regions_to_read(features, settings.data.max_bb, trained, default)


def _region_norm_eps(settings: OscarSettings, earlier: OscarConfig | None) -> float | None:
    """Return the epsilon of the norm on regions, or None for no norm."""
    asked = settings.model.use_img_layernorm
    if earlier is None:
        return None if asked is False else 1e-12
    if asked is not None and asked != bool(earlier.region_norm_eps):
        log.warning(
            f"{settings.init} was trained {'without' if asked else 'with'} a norm on its regions, so this run changes "
            "what its first layer reads. To keep that as it is, set --config.model.use_img_layernorm=None."
        )
        return 1e-12 if asked else None
    return earlier.region_norm_eps


def _standardises(settings: OscarSettings, earlier: OscarConfig | None) -> bool:
    """Return whether features are standardised. Only a new feature projection follows the setting."""
    if earlier and "feature_projection" not in settings.model.reinit:
        return earlier.standardised
    return settings.model.standardise_features


def _feature_statistics(pairs: Pairs) -> Weights:
    """Measure the mean and deviation that standardise the features.

    A detector's features are all positive, and Adam then mostly moves what their projections have in common.
    """
    images = evenly_spaced(len(pairs.region_counts), _IMAGES_TO_MEASURE)
    features_RF = np.concatenate([pairs.regions(i, class_probs=False).features_RD for i in images], dtype=np.float32)
    if len(features_RF) < 2 or not (deviation_F := features_RF.std(0)).any():
        raise UserError("The training images' features do not vary. Set --config.model.standardise_features=False.")
    return {_MEAN: features_RF.mean(0), _DEVIATION: np.maximum(deviation_F, deviation_F.mean() / 10)}


def _with_word_head(start: Start, *, tied: bool) -> Start:
    """Complete the start's head for words: a missing bias is zero, and a missing matrix starts as the word table."""
    words_VD = start.weights[WORDS]
    matrix_VD = start.weights.get("decoder", words_VD)
    if tied and not np.array_equal(matrix_VD, words_VD):
        raise UserError(
            f"{start.name} has learnt a head matrix apart from its word table, and tying them would lose one. "
            "Set --config.model.reinit=mlm_head to start the head afresh, or in captioning "
            "--config.model.tie_weights=None."
        )
    head = {"mlm_head/bias": start.weights.get("mlm_head/bias", np.zeros(len(matrix_VD), np.float32))}
    if not tied:
        head["decoder"] = matrix_VD.copy()
    return start.with_weights(head)
