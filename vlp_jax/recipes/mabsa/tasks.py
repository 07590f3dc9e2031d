"""Which posts each objective reads, what it needs of a pack for each, and how it loads them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from vlp_jax.data.layout import Pack, lay, pad, runs, slots, spread, token_stream
from vlp_jax.data.masking import corrupt
from vlp_jax.data.planning import PackShape, Rows, choose_rows, even_sample, roomy, round_up
from vlp_jax.data.posts.post import REGIONS
from vlp_jax.data.streams import PackPlan
from vlp_jax.recipes.mabsa import examples
from vlp_jax.recipes.mabsa.examples import EncoderInput, Target
from vlp_jax.recipes.mabsa.inputs import UNLABELLED, Inputs
from vlp_jax.recipes.mabsa.tokens import PREFIX

NEEDS = {  # what a post must have to serve each objective
    "mlm": "words",
    "mrm": "regions with class probabilities",
    "sentiment": "a sentiment",
    "anp": "an adjective-noun pair",
    "ae_oe": "aspect and opinion spans",
    "jmasa": "aspects with polarities",
    "mate": "aspects",
    "masc": "aspects with polarities",
}
_SAMPLE = 20_000  # posts whose lengths decide a pack's shape


def usable(inputs: Inputs, objective: str) -> np.ndarray:
    """The posts that have what the objective `NEEDS`."""
    sizes = inputs.sizes
    labels = {
        "sentiment": sizes.sentiment,
        "anp": sizes.pair,
        "ae_oe": np.minimum(sizes.aspects, sizes.opinions),
        "mate": sizes.aspects,
        "jmasa": sizes.polarities,
        "masc": sizes.polarities,
    }
    if objective == "mrm":
        return np.flatnonzero(inputs.region_counts * inputs.config.classes)
    return np.flatnonzero(labels.get(objective, sizes.pieces) != UNLABELLED)


@dataclasses.dataclass
class PostTask:
    """The encoder's side of a `Task`."""

    inputs: Inputs
    items: np.ndarray  # the post that each example is
    per_pack: int

    @property
    def fingerprint(self) -> str:
        return self.inputs.posts.fingerprint

    def __len__(self) -> int:
        return len(self.items)

    def draw(self, examples: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return self.encoder_needs(self.items[examples])

    def encoder_needs(self, post_N: np.ndarray) -> dict[str, np.ndarray]:
        pieces = np.minimum(self.inputs.sizes.pieces[post_N], self.inputs.limit)
        regions = self.inputs.region_counts[post_N]
        encoder = examples.image_slots(regions) + pieces + 2
        return {"post": post_N, "encoder": encoder, "text": pieces + 1, "regions": regions}

    def sample(self) -> dict[str, np.ndarray]:
        return self.draw(even_sample(len(self), _SAMPLE), np.random.default_rng(0))

    def with_encoder(self, readings: Sequence[EncoderInput], plan: PackPlan, shape: PackShape) -> Pack:
        no_features = np.zeros((0, self.inputs.config.feature_width), self.inputs.feature_type)
        return with_encoder(readings, plan.starts["encoder"], shape, no_features)


@dataclasses.dataclass
class TrainingTask(PostTask):
    objective: str
    rate: float = 0.0  # of masking

    @functools.cached_property
    def shape(self) -> PackShape:
        count, sample = min(self.per_pack, len(self)), self.sample()
        longest = {name: int(need.max()) for name, need in self._needs(self.items, None).items()}
        streams = {name: choose_rows(sample[name], longest[name], count) for name in ("encoder", "decoder")}
        scored = round_up(max(1, longest["scored"], min(roomy(sample["scored"], count), streams["decoder"].slots)))
        padded = {name: longest[name] for name in (*streams, "text", "regions")}
        return PackShape(count + max(1, count // 8), streams, {"scored": scored}, padded)

    def draw(self, examples: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return self._needs(self.items[examples], rng)

    def _needs(self, post_N: np.ndarray, rng: np.random.Generator | None) -> dict[str, np.ndarray]:
        """Without `rng`, the most that each post can need."""
        needs, sizes = self.encoder_needs(post_N), self.inputs.sizes
        if self.objective == "mrm":
            hidden_NR = np.arange(REGIONS) < needs["regions"][:, None]
            hidden_NR &= rng.random(hidden_NR.shape) < self.rate if rng else True
            decoder = 2 + (hidden_NR * np.arange(1, REGIONS + 1)).max(1)
            return needs | {"decoder": decoder, "scored": hidden_NR.sum(1), "hidden": hidden_NR}
        if self.objective in ("mlm", "anp", "sentiment"):
            written = {"mlm": needs["text"] - 1, "anp": sizes.pair[post_N]}.get(self.objective, np.zeros_like(post_N))
            return needs | {"decoder": 2 + written, "scored": 1 + written}
        aspects, opinions = sizes.aspects[post_N], sizes.opinions[post_N]
        body = {"ae_oe": 2 * (aspects + opinions) + 1, "mate": 2 * aspects}.get(self.objective, 3 * aspects)
        return needs | {"decoder": len(PREFIX) + body, "scored": body + (self.objective != "masc")}

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        hidden_NR = plan.drawn.get("hidden", np.zeros((plan.examples, 0)))
        rows = zip(plan.drawn["post"].tolist(), hidden_NR, strict=True)
        made = [self.example(number, hidden_R.nonzero()[0].tolist(), rng) for number, hidden_R in rows]
        pack = self.with_encoder([reading for reading, _ in made], plan, self.shape)
        return with_decoder(pack, [target for _, target in made], plan.starts["decoder"], self.shape)

    def example(self, number: int, hidden: Sequence[int], rng: np.random.Generator) -> tuple[EncoderInput, Target]:
        inputs, config, post = self.inputs, self.inputs.config, self.inputs.posts.post(number)
        text, regions = inputs.text(post), inputs.regions(number, class_probs=self.objective == "mrm")
        pieces = text.pieces
        if self.objective == "mlm":
            picked = (rng.random(len(pieces)) < self.rate).nonzero()[0]
            pieces = corrupt(
                pieces, picked, rng.random(len(picked)), config.base_vocab - 1, range(config.base_vocab), rng
            )
            target = examples.words_target(config.tokens["mlm"], text.pieces)
        elif self.objective == "anp":
            target = examples.words_target(config.tokens["AOG"], inputs.pair(post))
        elif self.objective == "sentiment":
            target = examples.sentiment_target(config.tokens, inputs.sizes.sentiment[number])
        elif self.objective == "mrm":
            assert regions and regions.class_probs_RC is not None
            target = examples.regions_target(config.tokens, hidden, regions.class_probs_RC)
        else:
            target = examples.pointer_target(config, post, text)
        return examples.reading(config, pieces, regions, hidden), target


def with_encoder(readings: Sequence[EncoderInput], starts: np.ndarray, shape: PackShape, features: np.ndarray) -> Pack:
    """`features` is an empty array of the features' width and type."""
    rows, room = shape.streams["encoder"], shape.longest["regions"]
    lengths, text_slots = np.array([(len(one.ids), one.text_slot) for one in readings]).T
    stream = token_stream([one.ids for one in readings], [one.positions for one in readings], starts, rows)
    # At a region's slot, its row of the features, counted from 1.
    counts = [one.region_count for one in readings]
    numbers = 1 + slots(room * np.arange(len(readings)), counts).astype(np.int32)
    keys, seen = runs(starts, lengths, shape, "encoder")
    text, pointable = runs(starts + text_slots, lengths - text_slots - 1, shape, "text")  # </s> is not pointed at.
    pack = {
        "encoder": stream | {"region": spread(numbers, slots(starts + 1, counts), rows)},
        "posts": {"keys": keys, "seen": seen, "text": text, "pointable": pointable},
    }
    if room:
        each = [features if one.features_RF is None else one.features_RF for one in readings]
        return pack | {"features": lay(each, room * np.arange(len(each)), Rows(shape.examples, room), features.dtype)}
    return pack


def with_decoder(pack: Pack, targets: Sequence[Target], starts: np.ndarray, shape: PackShape) -> Pack:
    rows, capacity = shape.streams["decoder"], shape.lists["scored"]
    positions = [np.arange(len(one.ids)) for one in targets]
    places = [shape.longest["decoder"] * n + own for n, own in enumerate(positions)]
    queries, _ = runs(starts, np.array([len(own) for own in positions]), shape, "decoder")
    labels = np.concatenate([one.labels for one in targets])
    stored = np.float16 if labels.dtype == np.float16 else np.float32  # The device widens probabilities.
    scored = {
        "slot": np.concatenate([start + one.scored for start, one in zip(starts, targets, strict=True)]),
        "post": np.repeat(np.arange(len(targets)), [len(one.scored) for one in targets]),
    }
    return pack | {
        "decoder": token_stream([one.ids for one in targets], positions, starts, rows)
        | {"query": lay(places, starts, rows, np.int32)},
        "posts": pack["posts"] | {"queries": queries},
        "scored": {name: pad(values, capacity, np.int32) for name, values in scored.items()}
        | {"real": np.arange(capacity) < len(labels)},
        "labels": pad(labels, capacity, np.int32 if labels.ndim == 1 else stored),
    }


def by_post(values: Sequence[Any], shape: PackShape, length: str, dtype: Any) -> np.ndarray:
    return pad([pad(row, shape.longest[length], dtype) for row in values], shape.examples, dtype)
