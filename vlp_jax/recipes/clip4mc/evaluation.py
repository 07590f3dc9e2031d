"""The vectors of a split's clips and captions, and their scores."""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np

from vlp_jax.data.clip_pairs import ClipPairs
from vlp_jax.data.layout import Pack
from vlp_jax.imagetext.mapping import collected
from vlp_jax.imagetext.rankings import Rankings
from vlp_jax.metrics.video_text import Ties, video_text_figures
from vlp_jax.models.clip import Partway
from vlp_jax.models.parameters import Params
from vlp_jax.recipes.clip4mc.model import Clip4mc
from vlp_jax.recipes.clip4mc.tasks import TextTask, VideoTask
from vlp_jax.train.recipe import Runner, bound

_ROUNDING = 1e-5  # A mean of frames differs by less when their order changes.


def text_encoder(model: Clip4mc) -> Callable[[Params, Pack], jax.Array]:
    return lambda params, pack: bound(model, params, None).text_vectors(Partway.of_texts(pack["ids"]))


def video_encoder(model: Clip4mc) -> Callable[[Params, Pack], jax.Array]:
    """[clips, 2, width]: each clip's vector, and that of the clip played backwards."""

    def encode(params: Params, pack: Pack) -> jax.Array:
        own = bound(model, params, None)
        features_BTD = own.frame_features(pack["frames"])
        both_BWTD = jnp.stack([features_BTD, features_BTD[:, ::-1]], axis=1)
        return own.video_vectors(both_BWTD.reshape(-1, *features_BTD.shape[1:])).reshape(len(features_BTD), 2, -1)

    return encode


def scored(
    runner: Runner, model: Clip4mc, videos: VideoTask, texts: TextTask, tokenizer: ClipPairs | None, ties: Ties
) -> dict[str, float]:
    video_MD, backwards_MD = collected(runner, "videos", video_encoder(model), videos).swapaxes(0, 1)
    text_ND, clip_N = collected(runner, "texts", text_encoder(model), texts), texts.clips.caption_clips

    def captions() -> Iterable[str]:
        """Captions that are stored as tokens can be scored without a tokeniser, but not read."""
        return texts.clips.texts(tokenizer) if tokenizer else (f"caption {n}" for n in range(len(clip_N)))

    Rankings(texts.clips.names, captions, texts.relevance, noun="video").offer_vectors(runner, text_ND, video_MD)
    lead_N = np.einsum("nd,nd->n", text_ND, (video_MD - backwards_MD)[clip_N])
    order = 100 * float(np.where(np.abs(lead_N) < _ROUNDING, 0.5, lead_N > 0).mean())
    return video_text_figures(text_ND, video_MD, texts.relevance, ties) | {"order_acc": order, "chance_order_acc": 50.0}
