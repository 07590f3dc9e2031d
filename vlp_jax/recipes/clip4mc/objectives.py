"""InfoNCE between the clips and the captions of a whole step, and CLIP4MC's swap of labels."""

import dataclasses
import math
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp

from vlp_jax.backbones.clip.model import TowerState
from vlp_jax.data.packing import Pack
from vlp_jax.nn.losses import SHARED_TEXTS, cross_entropy, mask_scores, masked_average
from vlp_jax.nn.parameters import Params
from vlp_jax.nn.products import product
from vlp_jax.pixeltext.contrast import negatives_of, run_frozen_layers
from vlp_jax.pixeltext.frozen import cached_state
from vlp_jax.recipes.clip4mc.model import Clip4mc
from vlp_jax.recipes.clip4mc.settings import Swap
from vlp_jax.train.recipe import Contrast, Encoded, Objective, Outcome, Training, bound

_LABELS = ("clip", "entity_size", "swap_draw", "target_draw", *SHARED_TEXTS)
_WEIGHTS = {"none": {"video": 1.0}, "simple": {"video": 0.5, "motion": 0.5}, "full": {"video": 0.5, "motion": 5.0}}


@dataclasses.dataclass(frozen=True)
class VideoText:
    """The contrastive objective between the clips and captions of a step, with CLIP4MC's swap of labels if set."""

    model: Clip4mc
    swap: Swap | None = None
    # By tower, the layers that a pack's cached states have passed through.
    frozen_layers: Mapping[str, int] = dataclasses.field(default_factory=dict)

    def objective(self) -> Objective:
        contrast = Contrast(self.encode, self.compare, self.advance)
        return Objective(contrast.within_pack, contrast)

    def advance(self, frozen: Params, pack: Pack, trained: Collection[str]) -> Pack:
        advanced = run_frozen_layers(bound(self.model, frozen, None), lambda tower: self._input(tower, pack), trained)
        replaced = {"text_states"} | ({"frames", "image_states"} if "image" in advanced else set())
        return {key: value for key, value in pack.items() if key not in replaced} | advanced

    def frame_features(self, params: Params, pack: Pack) -> jax.Array:
        """Return the features of a pack's frames, as [clips, frames, width]."""
        features_ND = bound(self.model, params, None).image(self._input("image", pack)).states
        clips = next(len(pack[key]) for key in ("clip", "frames", "image_states") if key in pack)
        return features_ND.reshape(clips, -1, self.model.config.embed_width)

    def text_vectors(self, params: Params, pack: Pack) -> jax.Array:
        """Return the unit vectors of a pack's captions."""
        return bound(self.model, params, None).text_vectors(self._input("text", pack))

    def encode(self, params: Params, pack: Pack, training: Training | None) -> Encoded:
        branches = bound(self.model, params, training).branches(self.frame_features(params, pack))
        vectors = branches | {"text": self.text_vectors(params, pack)}
        return Encoded(vectors, {name: pack[name] for name in _LABELS if name in pack})

    def compare(self, params: Params, packs: Encoded, number: jax.Array) -> Outcome:
        """One pack's clips against every caption of the step, and its captions against every clip."""
        size, scale = packs.labels["clip"].shape[1], bound(self.model, params, None).scale()
        own_B = number * size + jnp.arange(size)
        vectors, labels = jax.tree.map(lambda rows: rows.reshape(-1, *rows.shape[2:]), packs)
        clip_C = labels["clip"]
        real_B = clip_C[own_B] > 0
        negative_2BC = jnp.stack(negatives_of(clip_C, clip_C, labels, own_B, own_B))
        target_B2 = self.targets({name: value[own_B] for name, value in labels.items()}, own_B, negative_2BC)
        counted_2BC = negative_2BC | (own_B[:, None] == jnp.arange(len(clip_C)))

        terms, scores_2BC = {}, jnp.zeros(())
        for branch, weight in _WEIGHTS[self.model.config.motion].items():
            both_2CD = jnp.stack([vectors[branch], vectors["text"]])
            cosines_2BC = product("wbd,wcd->wbc", both_2CD[:, own_B], both_2CD[::-1], self.model.dtype, exact=True)
            loss_2B = floored_cross_entropy(mask_scores(scale * cosines_2BC, counted_2BC), target_B2.T)
            terms[branch], scores_2BC = masked_average(weight * loss_2B.mean(0), real_B), scores_2BC + cosines_2BC
        metrics = {"acc": (mask_scores(scores_2BC, counted_2BC).argmax(2) == own_B).mean(0)}
        metrics["scale"] = jnp.broadcast_to(scale, size)
        if self.swap:
            metrics["swapped"] = (target_B2 != own_B[:, None]).mean(1)
        outputs = {"real": real_B} | {name: vector_CD[own_B] for name, vector_CD in vectors.items()}
        return Outcome(terms, {name: masked_average(values_B, real_B) for name, values_B in metrics.items()}, outputs)

    def targets(self, labels: dict[str, jax.Array], own_B: jax.Array, negative_2BC: jax.Array) -> jax.Array:
        """The column that each pair should pick, from clip to caption and from caption to clip."""
        if not self.swap:
            return jnp.stack([own_B, own_B], axis=1)
        keep_B = 1 - self.swap.most * jax.nn.relu(1 - labels["entity_size"] / self.swap.threshold)
        negative_B2C = negative_2BC.swapaxes(0, 1)
        other_B2 = jnp.zeros((len(own_B), 2), jnp.int32)
        if self.swap.target == "random":
            skipped_B2 = jnp.floor(labels["target_draw"] * negative_B2C.sum(2))
            other_B2 = (negative_B2C.cumsum(2) > skipped_B2[:, :, None]).argmax(2)
        is_negative_B2 = jnp.take_along_axis(negative_B2C, other_B2[:, :, None], axis=2)[:, :, 0]
        swapped_B2 = (labels["swap_draw"] > keep_B[:, None]) & is_negative_B2
        return jnp.where(swapped_B2, other_B2, own_B[:, None])

    def _input(self, tower: str, pack: Pack) -> TowerState:
        """Return how far a tower has come on a pack: advanced already, cached, or at its start."""
        if tower in pack:
            return pack[tower]
        if tower == "text":
            if "text_states" in pack:
                return cached_state(self.model, tower, self.frozen_layers[tower], pack["text_states"], pack["ids"])
            return self.model.text_input(pack["ids"])
        if "image_states" in pack:
            states_NLD = pack["image_states"].reshape(-1, *pack["image_states"].shape[2:])
            return cached_state(self.model, tower, self.frozen_layers[tower], states_NLD, None)
        return self.model.pictures(pack["frames"], pack.get("crop"))


def floored_cross_entropy(logits_MC: jax.Array, labels_M: jax.Array) -> jax.Array:
    """Return CLIP4MC's cross-entropy, which adds 1e-8 to the probability.

    A hopeless row costs 18.42 and has no gradient.
    """
    return -jnp.logaddexp(-cross_entropy(logits_MC, labels_M), math.log(1e-8))
