"""CLIP's softmax loss and SigLIP's sigmoid loss, between the pictures and the captions of a whole step.

Each caption is one term. With one caption a picture, both losses are the published ones.
Shapes: B and T are a pack's pictures and captions, P and C the step's, L tokens, D width.
"""

import dataclasses
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp

from vlp_jax.backbones.clip.model import Clip, TowerState
from vlp_jax.data.packing import Pack
from vlp_jax.nn.layers import unit_length
from vlp_jax.nn.losses import SHARED_TEXTS, mask_scores, masked_average
from vlp_jax.nn.parameters import Params
from vlp_jax.nn.products import product
from vlp_jax.pixeltext.contrast import negatives_of, run_frozen_layers
from vlp_jax.pixeltext.frozen import cached_state
from vlp_jax.train.recipe import Contrast, Encoded, Objective, Outcome, Training, bound

_LABELS = ("picture", "owner", "owner_place", *SHARED_TEXTS)
_CLIP_THRESHOLD = 0.25  # CLIP has no bias, so its sigmoid loss takes this cosine for an even chance.


@dataclasses.dataclass(frozen=True)
class PictureText:
    """The contrastive objective between the pictures and captions of a step."""

    model: Clip
    loss: str  # "softmax" or "sigmoid"
    frozen_layers: Mapping[str, int]  # by tower. A pack's cached states have passed through so many.

    def objective(self) -> Objective:
        contrast = Contrast(self.encode, self.compare, self.advance)
        return Objective(contrast.within_pack, contrast)

    def advance(self, frozen: Params, pack: Pack, trained: Collection[str]) -> Pack:
        model = bound(self.model, frozen, None)
        advanced = run_frozen_layers(model, lambda tower: self._input(model, tower, pack), trained)
        replaced = {"text_states"} | ({"pixels", "image_states"} if "image" in advanced else set())
        return {key: value for key, value in pack.items() if key not in replaced} | advanced

    def encode(self, params: Params, pack: Pack, training: Training | None) -> Encoded:
        vectors = {tower: self.vectors(tower, params, pack) for tower in ("image", "text")}
        return Encoded(vectors, {name: pack[name] for name in _LABELS if name in pack})

    def vectors(self, tower: str, params: Params, pack: Pack) -> jax.Array:
        """Return the unit vectors of a pack's pictures or texts."""
        model = bound(self.model, params, None)
        return unit_length(getattr(model, tower)(self._input(model, tower, pack)).states.astype(jnp.float32))

    def compare(self, params: Params, packs: Encoded, number: jax.Array) -> Outcome:
        """Score one pack's captions against every picture of the step, and its pictures against every caption."""
        model = bound(self.model, params, None)
        pictures, captions = packs.labels["picture"].shape[1], packs.labels["owner"].shape[1]
        picture_B = number * pictures + jnp.arange(pictures)
        caption_T = number * captions + jnp.arange(captions)
        vectors, labels = jax.tree.map(lambda rows: rows.reshape(-1, *rows.shape[2:]), packs)
        negative_BC, negative_TP = negatives_of(labels["picture"], labels["owner"], labels, picture_B, caption_T)
        real_T, place_T = labels["owner"][caption_T] > 0, labels["owner_place"][caption_T]
        scale = model.scale()

        def logits(query_QD: jax.Array, item_ID: jax.Array) -> jax.Array:
            return scale * product("qd,id->qi", query_QD, item_ID, self.model.dtype, exact=True)

        logits_TP = logits(vectors["text"][caption_T], vectors["image"])
        own_T = jnp.take_along_axis(logits_TP, picture_B[place_T, None], axis=1)[:, 0]
        wrong_TP = mask_scores(logits_TP, negative_TP)
        if self.loss == "sigmoid":
            bias = model.bias() if self.model.config.siglip else -_CLIP_THRESHOLD * scale
            loss_T = jax.nn.softplus(-own_T - bias) + jax.nn.softplus(wrong_TP + bias).sum(1)
        else:
            wrong_BC = mask_scores(logits(vectors["image"][picture_B], vectors["text"]), negative_BC)
            rivals_2T = jnp.stack([jax.nn.logsumexp(wrong_TP, 1), jax.nn.logsumexp(wrong_BC, 1)[place_T]])
            loss_T = jax.nn.softplus(rivals_2T - own_T).mean(0)  # the cross-entropy of one pair among its negatives

        metrics = {"acc": own_T > wrong_TP.max(1), "scale": jnp.broadcast_to(scale, captions)}
        return Outcome(
            terms={self.loss: masked_average(loss_T, real_T)},
            metrics={name: masked_average(values_T, real_T) for name, values_T in metrics.items()},
            outputs={"real": real_T, "image": vectors["image"][picture_B[place_T]], "text": vectors["text"][caption_T]},
        )

    def _input(self, model: Clip, tower: str, pack: Pack) -> TowerState:
        """Return how far a tower has come on a pack: advanced already, cached, or at its start."""
        state = pack.get(tower)
        if state is None:
            state = self._unadvanced(tower, pack)
            if tower == "image" and "seen_patches" in pack:
                state = self._with_seen_patches(model, state, pack["seen_patches"])
        return state

    def _unadvanced(self, tower: str, pack: Pack) -> TowerState:
        states_BLD = pack.get(f"{tower}_states")
        if states_BLD is None:
            return self.model.text_input(pack["ids"]) if tower == "text" else self.model.picture_input(pack["pixels"])
        ids_BL = pack["ids"] if tower == "text" else None
        return cached_state(self.model, tower, self.frozen_layers[tower], states_BLD, ids_BL)

    def _with_seen_patches(self, model: Clip, state: TowerState, seen_BK: jax.Array) -> TowerState:
        """Run the frozen layers on all patches, or else the stem, and then keep only the patches `seen_BK`."""
        state = model.image(state, max(1, self.frozen_layers["image"]))
        states_BLD = state.states.reshape(len(seen_BK), -1, state.states.shape[-1])
        if states_BLD.shape[1] == 1:  # Every layer that reads patches is frozen.
            return state
        if not self.model.config.siglip:  # The class token stays first.
            seen_BK = jnp.pad(seen_BK + 1, ((0, 0), (1, 0)))
        kept_BKD = jnp.take_along_axis(states_BLD, seen_BK[:, :, None], axis=1)
        return dataclasses.replace(state, states=kept_BKD.reshape(-1, kept_BKD.shape[-1]))
