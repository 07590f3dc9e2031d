"""The fitting of a new model's exemplars. K counts them, A the answers, and W word pieces."""

import collections
import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from vlp_jax.backbones.bert.exemplars import direction, likeness, with_offsets
from vlp_jax.backbones.bert.weights import BERT
from vlp_jax.console import log
from vlp_jax.data.corpus import Corpus
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.metrics.retrieval import unit_vectors
from vlp_jax.nn.answer_forms import FORMS, forms_of
from vlp_jax.nn.answering import AnswerConfig, ExemplarConfig
from vlp_jax.nn.block import block_number
from vlp_jax.nn.parameters import initialise_missing, shapes_of
from vlp_jax.regiontext.answering.settings import AnswerSettings
from vlp_jax.regiontext.answering.tasks import AnswerTask, Reading, answer_task
from vlp_jax.regiontext.packs import Selection
from vlp_jax.regiontext.shortcut import of_first_host
from vlp_jax.regiontext.tasks import share_shape
from vlp_jax.train.distributed.mesh import make_mesh
from vlp_jax.train.pack_runner import PackRunner, collect
from vlp_jax.train.recipe import bound
from vlp_jax.train.starting import Start
from vlp_jax.weights.tables import Weights

_SENTENCES = "exemplars/sentences/"
_RIDGES = (0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10)
_FORM_RIDGE = 0.5
_MOST_PIECES = 2000
_FEWEST_USES = 3  # A rarer piece gets no offset, which would only name its few questions.
_OFFSET_PASSES, _OFFSET_BATCH, _OFFSET_RATE, _OFFSET_RIDGE = 12, 256, 1e-3, 0.03
_EXAMPLES_PER_PACK = 64


def with_exemplars(
    model: nn.Module,
    weights: Weights,
    start: Start,
    reading: Reading,
    settings: AnswerSettings,
    corpus: Corpus,
    tokenizer: TextTokenizer,
) -> tuple[Any, Weights]:
    """Return a new model's config and `weights` with exemplars of `corpus`, if the settings ask for them.

    They read a text with every block of the `start`, however few the trunk keeps.
    """
    if "exemplars/prior" in start.weights:
        log.warning(
            f"The exemplars of {start.name} are not kept, and much of what it knows is in them. "
            "To keep that, prepare its training examples together with the new ones."
        )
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
    questions = [set(task.data.pieces(question).tolist()) for question in task.items.tolist()]
    answers = [set(pieces) for pieces in tokenizer.encoder()(list(answering.answers))]
    has_forms = answering.task == "vqa" and answering.inputs != "pictures"
    exemplars = ExemplarConfig(
        count=len(task),
        share=settings.exemplars.share * len(task) / available,
        layers=max((block_number(path) or 0 for path in encoder), default=model.config.trunk.layers),
        pictures=1 if reading.pictures == "one" else 2,
        pools_regions=corpus.features.grid is None,
        pieces=_commonest_pieces(questions + answers) if has_forms else (),
    )
    config = dataclasses.replace(model.config, answering=dataclasses.replace(answering, exemplars=exemplars))
    model = model.clone(config=config)
    read = [path for path in shapes_of(model) if path.startswith(("trunk/embeddings/", "exemplars/"))]
    weights = weights | {path: encoder[path] for path in read if path in encoder}
    weights |= jax.device_get(initialise_missing(model, weights, settings.seed, paths=read))
    fitted = _fit(model, {path: weights[path] for path in read}, task, answers, settings.seed)
    return config, weights | of_first_host(fitted)


def _fit(model: nn.Module, weights: Weights, task: AnswerTask, answers: Sequence[set[int]], seed: int) -> Weights:
    """Return all that the exemplars learn from a task's examples. `answers` has the pieces of each answer."""
    scores_KA = task.targets(task.items)
    prior_A = scores_KA.mean(0)
    fitted, vectors = _centred_summaries(model, weights, task)
    if pieces := model.config.answering.exemplars.pieces:
        has_piece_KW = np.array([np.isin(pieces, task.data.pieces(item)) for item in task.items.tolist()], np.float32)
        image_K = task.pairs.caption_images[task.items]
        fitted["offsets"] = _learn_offsets(vectors, has_piece_KW, scores_KA - prior_A, image_K, seed)
        vectors["text"] = with_offsets(vectors["text"], jnp.asarray(has_piece_KW), fitted["offsets"])
        fitted |= _fit_forms(has_piece_KW, answers, pieces, scores_KA)
    fitted |= {f"{side}_vectors": vector_KD for side, vector_KD in vectors.items()}
    fitted["coefficients"] = ridge_coefficients(np.asarray(likeness(vectors, vectors)), scores_KA - prior_A)
    fitted["prior"] = prior_A
    return {f"exemplars/{name}": np.asarray(array) for name, array in fitted.items()}


def _sentence_encoder(start: Start) -> Weights:
    """Return the weights of the exemplars' text encoder: those of the start's exemplars, or else its trunk's."""
    weights = start.weights
    if own := {path: weight for path, weight in weights.items() if path.startswith(_SENTENCES)}:
        return own
    if not weights:
        return {}
    if not start.config_as(BERT):
        log.warning(f"The exemplars read texts with {start.name}, which is no sentence encoder. Compare init=auto.")
    copied = {
        _SENTENCES + path.removeprefix("trunk/").removeprefix("embeddings/"): weight
        for path, weight in weights.items()
        if path.startswith(("trunk/encoder/", "trunk/embeddings/norm/"))
    }
    return copied | {
        f"{_SENTENCES}positions": weights["trunk/embeddings/positions"] + weights["trunk/embeddings/types"][0]
    }


def _centred_summaries(
    model: nn.Module, weights: Weights, task: AnswerTask
) -> tuple[dict[str, Any], dict[str, jax.Array]]:
    """Return the mean of the examples' texts and of their pictures, and each example's directions from there."""
    log.info(f"Storing {len(task):,} training examples as exemplars.")
    share_shape([task], [1], _EXAMPLES_PER_PACK)
    runner = PackRunner(make_mesh()).using(weights)
    summaries = collect(
        runner, "exemplars", lambda params, pack: bound(model, params, None).exemplar_summaries(pack), task
    )
    centres = {f"{side}_centre": x_KD.mean(0) for side, x_KD in summaries.items()}
    return centres, {side: direction(jnp.asarray(x_KD - x_KD.mean(0))) for side, x_KD in summaries.items()}


def _learn_offsets(
    vectors: dict[str, jax.Array], has_piece_KW: np.ndarray, target_KA: np.ndarray, image_K: np.ndarray, seed: int
) -> jax.Array:
    """Return a vector for each word piece, under which each question is best predicted by the others.

    A batch keeps a picture's questions together. They show which wordings mean the same, and which only look alike.
    """
    is_used_W1 = has_piece_KW.sum(0)[:, None] >= _FEWEST_USES
    optimizer = optax.adam(_OFFSET_RATE)

    def left_out_error(offsets_WD: jax.Array, batch: Any) -> jax.Array:
        sides, has_piece_BW, target_BA = batch
        sides = sides | {"text": with_offsets(sides["text"], has_piece_BW, offsets_WD * is_used_W1)}
        inverse_BB = jnp.linalg.inv(likeness(sides, sides) + _OFFSET_RIDGE * jnp.eye(len(target_BA)))
        return jnp.mean(jnp.sum((inverse_BB @ target_BA / jnp.diag(inverse_BB)[:, None]) ** 2, axis=1))

    @jax.jit
    def step(offsets_WD: jax.Array, state: Any, batch: Any) -> tuple[Any, Any]:
        change_WD, state = optimizer.update(jax.grad(left_out_error)(offsets_WD, batch), state)
        return optax.apply_updates(offsets_WD, change_WD), state

    offsets_WD = jnp.zeros((len(is_used_W1), vectors["text"].shape[1]))
    state = optimizer.init(offsets_WD)
    examples = (jax.device_get(vectors), has_piece_KW, target_KA)
    rng, size = np.random.default_rng(seed), min(_OFFSET_BATCH, len(image_K))
    for _ in range(_OFFSET_PASSES):
        order_K = np.argsort(rng.permutation(image_K.max() + 1)[image_K], kind="stable")
        for example_B in order_K[: len(order_K) // size * size].reshape(-1, size):
            offsets_WD, state = step(offsets_WD, state, jax.tree.map(operator.itemgetter(example_B), examples))
    return offsets_WD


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


def _commonest_pieces(texts: Sequence[set[int]]) -> tuple[int, ...]:
    counts = collections.Counter(piece for pieces in texts for piece in pieces)
    return tuple(sorted(counts, key=lambda piece: (-counts[piece], piece))[:_MOST_PIECES])


def _fit_forms(
    has_piece_KW: np.ndarray, answers: Sequence[set[int]], pieces: Sequence[int], scores_KA: np.ndarray
) -> Weights:
    """Return the ridge regression from a question's pieces to the form of its answer."""
    answer_pieces_AW = np.array([np.isin(pieces, list(answer)) for answer in answers], np.float32)
    answer_pieces_AW[answer_pieces_AW.sum(1) < [len(answer) for answer in answers]] = 0  # A part does not name it.

    form_KA = np.asarray(forms_of(*map(jnp.asarray, (has_piece_KW, answer_pieces_AW, scores_KA.mean(0)))))
    target_K3 = np.stack([(scores_KA * (form_KA == form)).max(1) for form in range(FORMS)], axis=1)
    x_KW, bias_3 = unit_vectors(has_piece_KW), target_K3.mean(0)
    kernel_W3 = np.linalg.solve(x_KW.T @ x_KW + _FORM_RIDGE * np.eye(len(pieces)), x_KW.T @ (target_K3 - bias_3))
    fitted = {"answer_pieces": answer_pieces_AW, "kernel": kernel_W3.astype(np.float32), "bias": bias_3}
    return {f"forms/{name}": array for name, array in fitted.items()}
