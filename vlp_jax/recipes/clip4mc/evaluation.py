"""Two-way retrieval between clips and captions: the recalls, and the median and mean ranks."""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np

from vlp_jax.data.packing import Pack
from vlp_jax.data.tokenizers.clip_pairs import ClipPairs
from vlp_jax.metrics.relevance import Relevance
from vlp_jax.metrics.retrieval import DEPTHS, Figures, Standing, recall_figures, vector_standings, with_equal_text
from vlp_jax.nn.parameters import Params
from vlp_jax.recipes.clip4mc.objectives import VideoText
from vlp_jax.recipes.clip4mc.settings import Ties
from vlp_jax.recipes.clip4mc.tasks import TextTask, VideoTask
from vlp_jax.regiontext.evaluation import Rankings
from vlp_jax.train.pack_runner import collect
from vlp_jax.train.recipe import Runner, bound
from vlp_jax.weights.folder import ClipTokenizer

_ROUNDING = 1e-5  # A mean of frames differs by less when their order changes.


def evaluate_retrieval(
    runner: Runner,
    video_text: VideoText,
    videos: VideoTask,
    texts: TextTask,
    tokenizer: ClipTokenizer | None,
    ties: Ties,
) -> dict[str, float]:
    """Return a split's retrieval figures, and `order_acc`: how often a caption prefers its clip to that in reverse."""
    video_MD, backwards_MD = collect(runner, "videos", video_encoder(video_text), videos).swapaxes(0, 1)
    text_ND = collect(runner, "texts", video_text.text_vectors, texts)
    clip_N = texts.clips.caption_clips

    def captions() -> Iterable[str]:
        # Captions that are stored as tokens can be scored without a tokeniser, but not read.
        if tokenizer is None:
            return (f"caption {n}" for n in range(len(clip_N)))
        return texts.clips.texts(tokenizer if isinstance(tokenizer, ClipPairs) else None)

    Rankings(texts.clips.names, captions, texts.relevance, noun="video").offer_vectors(runner, text_ND, video_MD)
    lead_N = np.einsum("nd,nd->n", text_ND, (video_MD - backwards_MD)[clip_N])
    order = 100 * float(np.where(np.abs(lead_N) < _ROUNDING, 0.5, lead_N > 0).mean())
    return video_text_figures(text_ND, video_MD, texts.relevance, ties) | {"order_acc": order, "chance_order_acc": 50.0}


def video_encoder(video_text: VideoText) -> Callable[[Params, Pack], jax.Array]:
    """Return the function that gives [clips, 2, width]: each clip's vector, and that of the clip played backwards."""

    def encode(params: Params, pack: Pack) -> jax.Array:
        encoder = bound(video_text.model, params, None)
        features_BTD = video_text.frame_features(params, pack)
        both_BWTD = jnp.stack([features_BTD, features_BTD[:, ::-1]], axis=1)
        return encoder.video_vectors(both_BWTD.reshape(-1, *features_BTD.shape[1:])).reshape(len(features_BTD), 2, -1)

    return encode


def video_text_figures(
    text_ND: np.ndarray, video_MD: np.ndarray, relevance: Relevance, ties: Ties = "shared"
) -> Figures:
    """Return the figures of every pair, by inner product. A clip is found through the best of its captions.

    CLIP4MC's rule for ties, "repeated", never applies to the figures that accept an equal caption.
    """

    def figures_of(matches: Relevance) -> Figures:
        standings = vector_standings(text_ND, video_MD, matches)
        ways = {way.replace("image", "video"): standing for way, standing in standings.items()}
        figures = recall_figures(ways)
        for way, standing in ways.items():
            ranks = _with_repeated_ties(standing) if ties == "repeated" and not matches.repeats else _ranks(standing)
            figures |= {f"{way}_{name}": value for name, value in ranks.items()}
        return figures | {"mean_recall": float(np.mean([figures[f"{way}_r{k}"] for way in ways for k in DEPTHS]))}

    return with_equal_text(figures_of, relevance)


def _ranks(standing: Standing) -> Figures:
    rank_Q = 1 + standing.expected_ranks()
    return {"median_rank": float(np.median(rank_Q)), "mean_rank": float(rank_Q.mean())}


def _with_repeated_ties(standing: Standing) -> Figures:
    """Count a query once at every rank that its right candidate shares, so that queries with ties weigh more."""
    scored_Q, wrong_Q = np.isfinite(standing.ahead), standing.candidates - standing.right
    first_Q = np.where(scored_Q, standing.ahead, wrong_Q).astype(int)
    last_Q = first_Q + np.where(scored_Q, standing.tied - standing.tied_right, 0)
    size = last_Q.max() + 2
    counts = np.cumsum(np.bincount(first_Q, minlength=size) - np.bincount(last_Q + 1, minlength=size))
    total = counts.sum()
    middle = counts.cumsum().searchsorted([(total - 1) // 2, total // 2], side="right")
    ranks = {"median_rank": float(middle.mean() + 1), "mean_rank": float(counts @ np.arange(size) / total + 1)}
    return {f"r{k}": float(100 * counts[:k].sum() / total) for k in DEPTHS} | ranks
