"""The fitting of a new model's exemplars, in closed form. K counts them, and A the answers."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from vlp_jax.backbones.bert.exemplars import likeness
from vlp_jax.console import log
from vlp_jax.data.corpus import Corpus
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.metrics.retrieval import unit_vectors
from vlp_jax.nn.answering import AnswerConfig, ExemplarConfig
from vlp_jax.nn.block import block_number
from vlp_jax.nn.parameters import initialise_missing, shapes_of
from vlp_jax.regiontext.answering.settings import AnswerSettings
from vlp_jax.regiontext.answering.tasks import AnswerTask, Reading, answer_task
from vlp_jax.regiontext.packs import Selection
from vlp_jax.regiontext.shortcut import of_first_host
from vlp_jax.regiontext.tasks import share_shape
from vlp_jax.train.distributed.mesh import make_mesh
from vlp_jax.train.pack_runner import PackRunner, collect_parts
from vlp_jax.train.recipe import bound
from vlp_jax.weights.tables import Weights

_SENTENCES = "exemplars/sentences/"
_RIDGES = (0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10)
_EXAMPLES_PER_PACK = 64


def with_exemplars(
    model: nn.Module,
    weights: Weights,
    start: Weights,
    reading: Reading,
    settings: AnswerSettings,
    corpus: Corpus,
    tokenizer: TextTokenizer,
) -> tuple[Any, Weights]:
    """Return a new model's config and `weights` with exemplars of `corpus`, if the settings ask for them.

    `start` has all the starting model's weights. The exemplars use every block of it, however few the trunk keeps.
    """
    if not settings.exemplars.share or "train" not in corpus.splits:
        return model.config, weights
    answering: AnswerConfig = model.config.answering
    pairs = corpus.pairs("train", tokenizer, model.config.max_regions)
    data = Selection(pairs, tokenizer, reading.positions - 2, cut_captions=True, split="train")
    task = answer_task(corpus, data, answering, reading, training=True)
    if not (available := len(task)):  # The run is refused for that, with a better message.
        return model.config, weights
    task.items = np.sort(np.random.default_rng(settings.seed).permutation(task.items)[: settings.exemplars.most])

    encoder = _sentence_encoder(start)
    exemplars = ExemplarConfig(
        count=len(task),
        share=settings.exemplars.share * len(task) / available,
        layers=max((block_number(path) or 0 for path in encoder), default=model.config.trunk.layers),
        pictures=1 if reading.pictures == "one" else 2,
        pools_regions=corpus.features.grid is None,
    )
    config = dataclasses.replace(model.config, answering=dataclasses.replace(answering, exemplars=exemplars))
    model = model.clone(config=config)
    read = [path for path in shapes_of(model) if path.startswith(("trunk/embeddings/", "exemplars/"))]
    weights = weights | {path: encoder[path] for path in read if path in encoder}
    weights |= jax.device_get(initialise_missing(model, weights, settings.seed, paths=read))
    return config, weights | of_first_host(_fit(model, {path: weights[path] for path in read}, task))


def _sentence_encoder(start: Weights) -> Weights:
    """Return the weights of the exemplars' text encoder: those of the start's exemplars, or else its trunk's."""
    if own := {path: weight for path, weight in start.items() if path.startswith(_SENTENCES)}:
        return own
    if not start:
        return {}
    copied = {
        _SENTENCES + path.removeprefix("trunk/").removeprefix("embeddings/"): weight
        for path, weight in start.items()
        if path.startswith(("trunk/encoder/", "trunk/embeddings/norm/"))
    }
    return copied | {f"{_SENTENCES}positions": start["trunk/embeddings/positions"] + start["trunk/embeddings/types"][0]}


def _fit(model: nn.Module, weights: Weights, task: AnswerTask) -> Weights:
    """Return the stored vectors of a task's examples, and the coefficients that give their answers' scores."""
    log.info(f"Storing {len(task):,} training examples as exemplars.")
    share_shape([task], [1], _EXAMPLES_PER_PACK)
    runner = PackRunner(make_mesh()).using(weights)
    summaries = collect_parts(
        runner, "exemplars", lambda params, pack: bound(model, params, None).exemplar_summaries(pack), task
    )
    fitted, vectors = {}, {}
    for side, summary_KD in summaries.items():
        centre_D = summary_KD.mean(0)
        vectors[side] = unit_vectors(summary_KD - centre_D)
        fitted |= {f"exemplars/{side}_centre": centre_D, f"exemplars/{side}_vectors": vectors[side]}

    scores_KA = task.targets(task.items)
    prior_A = scores_KA.mean(0)
    coefficients_KA = ridge_coefficients(np.asarray(likeness(vectors, vectors)), scores_KA - prior_A)
    return fitted | {"exemplars/prior": prior_A, "exemplars/coefficients": coefficients_KA}


def ridge_coefficients(kernel_KK: np.ndarray, target_KA: np.ndarray) -> np.ndarray:
    """Return the coefficients of a kernel ridge regression, with the ridge that best predicts each left-out example.

    One eigendecomposition gives every ridge's leave-one-out errors, so no validation split is needed.
    """
    value_K, axes_KK = np.linalg.eigh(kernel_KK)
    projected_KA = axes_KK.T @ target_KA
    squared_axes_KK = axes_KK**2

    def solution(ridge: float) -> tuple[float, np.ndarray]:
        inverse_K = 1 / (value_K.clip(0) + ridge)
        coefficients_KA = axes_KK @ (inverse_K[:, None] * projected_KA)
        left_out_error_KA = coefficients_KA / (squared_axes_KK @ inverse_K)[:, None]
        return float(np.sum(left_out_error_KA**2)), coefficients_KA

    return min(map(solution, _RIDGES), key=lambda error_and_coefficients: error_and_coefficients[0])[1]
