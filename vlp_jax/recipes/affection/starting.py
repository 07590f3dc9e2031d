"""Assembles a new run's model from an affection model, from BERT or from nothing."""

import dataclasses

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.idioms.idiom import IdiomSet
from vlp_jax.data.idioms.labels import CLASSES
from vlp_jax.data.idioms.lexicon import are_chinese
from vlp_jax.data.idioms.opening import open_idioms
from vlp_jax.data.tokenizer import WordPiece
from vlp_jax.errors import UserError
from vlp_jax.imagetext.starting import choose_tokenizer, fitted_trunk
from vlp_jax.models.parameters import parts_of, shapes_of
from vlp_jax.recipes.affection.examples import Selection
from vlp_jax.recipes.affection.model import Affection, AffectionConfig, Head
from vlp_jax.recipes.affection.settings import AffectionSettings
from vlp_jax.recipes.affection.variants import Variant
from vlp_jax.recipes.affection.weights import AFFECTION
from vlp_jax.train.loading import load_model
from vlp_jax.weights.bert import BERT
from vlp_jax.weights.folder import Model, ModelCard
from vlp_jax.weights.tables import Weights

KINDS = (AFFECTION, BERT)


def selected(settings: AffectionSettings, data: IdiomSet, split: str, tokenizer: WordPiece, masked: bool) -> Selection:
    unlabelled, drawn = masked and settings.data.use_unlabeled, data.project == "slide"
    idioms, uses = data.members(split), data.uses(split, tokenizer)
    selection = Selection.of(idioms, uses, masked, unlabelled, settings.data.max_contexts, drawn)
    if not any(idioms[place].labels for place in np.unique(selection.idiom_N)):
        remedy = "Prepare the data with --contexts, or do without the masked view: --config.model.variant=max-pooling"
        raise UserError(
            f"No labelled idiom in {split} of {data.root} has a passage. {remedy}."
            if masked
            else f"No example in {split} of {data.root} has a label. Check that the lexicon belongs to the data."
        )
    return selection


def class_weights(counts_C: np.ndarray, scheme: str) -> tuple[float, ...]:
    """With the inverse weights, the mean over examples is 1."""
    if scheme == "original":
        return tuple((counts_C / counts_C.max()).tolist())
    if scheme == "inverse":
        return tuple(((counts_C > 0) * counts_C.sum() / np.count_nonzero(counts_C) / counts_C.clip(min=1)).tolist())
    return (1.0,) * len(counts_C)


def starting_model(settings: AffectionSettings) -> Model:
    data = open_idioms(settings.data.path, settings.data.annotations, settings.project, settings.data.held_out)
    wanted = settings.model
    chinese = are_chinese([idiom.text for idiom in data.members("train")])
    name = settings.init or (settings.encoders.chinese if chinese else settings.encoders.english)
    start = load_model(name, KINDS) if name else None
    earlier = AFFECTION.config_of(start.card) if start and start.card.kind == AFFECTION.name else None
    tokenizer = choose_tokenizer(settings.tokenizer, (name, start.card) if start else None, None, data)
    trunk = fitted_trunk(wanted, name, start.card if start else None, len(tokenizer))
    variant = wanted.chosen(earlier.variant if earlier else Variant())

    training = selected(settings, data, "train", tokenizer, variant.masked)
    counts = {head: training.class_counts(data.project, head) for head in CLASSES[data.project]}
    candidates = training.candidates(settings.data.use_unlabeled) if variant.latent else []
    config = AffectionConfig(
        trunk,
        data.project,
        variant,
        tuple(Head(head, class_weights(own, settings.class_weights)) for head, own in counts.items() if own.any()),
        bool(earlier and earlier.use_context) if wanted.use_context is None else wanted.use_context,
        settings.data.max_txt_len or (earlier or AffectionConfig).max_txt_len,
        settings.use_focal,
        tuple(idiom.number for idiom in candidates),
        tuple(idiom.text for idiom in candidates),
    )
    weights = dict(start.weights) if start else {}
    if earlier and earlier.variant.latent and variant.latent:
        weights["idioms"] = _carried_rows(weights["idioms"], earlier, config, settings.seed)
    return Model(ModelCard(AFFECTION.name, dataclasses.asdict(config), tokenizer, None), _fitting(weights, config))


def as_asked(config: AffectionConfig, settings: AffectionSettings) -> AffectionConfig:
    """Evaluation follows the settings of what a model reads. Its variant lies in its weights."""
    wanted, own = settings.model, config.variant
    if (variant := wanted.chosen(own)) != own:
        log.warning(
            f"config.model names the variant {variant.name}, but the model is {own.name}, and is scored as that. "
            f"To change it, train from it; to keep it, set --config.model.variant={own.name}."
        )
    use_context = config.use_context if wanted.use_context is None else wanted.use_context
    if use_context != config.use_context:
        log.warning(
            f"The model was trained with use_context={config.use_context}, and config.model gives it {use_context}. "
            "To keep its own, set --config.model.use_context=None."
        )
    length = settings.data.max_txt_len or config.max_txt_len
    return dataclasses.replace(config, use_context=use_context, max_txt_len=length)


def _carried_rows(table_CD: np.ndarray, earlier: AffectionConfig, config: AffectionConfig, seed: int) -> np.ndarray:
    """The idioms that the earlier model was trained on keep their vectors."""
    rows = earlier.candidates if earlier.idiom_rows else range(len(earlier.candidates))
    known = dict(zip(earlier.candidate_texts or earlier.candidates, rows, strict=True))
    names = config.candidate_texts if earlier.candidate_texts else config.candidates
    fresh_CD = np.random.default_rng(seed).normal(0, config.trunk.init_std, (len(names), table_CD.shape[1]))
    return np.array([table_CD[known[n]] if n in known else row for n, row in zip(names, fresh_CD, strict=True)], "f4")


def _fitting(weights: Weights, config: AffectionConfig) -> Weights:
    """Another variant or project gives some layers other sizes. Those start afresh."""
    shapes = shapes_of(Affection(config))
    misfits = {path.rpartition("/")[0] for path in weights.keys() & shapes if weights[path].shape != shapes[path].shape}
    kept = {
        path: weight for path, weight in weights.items() if path in shapes and path.rpartition("/")[0] not in misfits
    }
    if kept and (
        fresh := {part.removesuffix("/kernel").removesuffix("/bias") for part in parts_of(shapes.keys() - kept)}
    ):
        log.info(f"Starting afresh: {', '.join(sorted(fresh))}")
    return kept
