"""VLP-MABSA's tasks: which posts an objective reads, what each needs of a pack, and how the pack is laid out."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from vlp_jax.data.packing import (
    Pack,
    PackShape,
    Rows,
    ample_capacity,
    choose_rows,
    even_sample,
    pad,
    place_tokens,
    round_up,
    scatter,
    sequence_slots,
    slot_rows,
    token_stream,
)
from vlp_jax.data.posts.post import REGIONS
from vlp_jax.data.streams import PackPlan
from vlp_jax.data.texts import corrupt
from vlp_jax.recipes.mabsa.examples import (
    UNLABELLED,
    DecoderTarget,
    EncoderInput,
    PostInputs,
    encoder_input,
    image_slots,
    pointer_target,
    regions_target,
    sentiment_target,
    words_target,
)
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


def posts_serving(inputs: PostInputs, objective: str) -> np.ndarray:
    """Return the numbers of the posts that have what the objective `NEEDS`."""
    if objective == "mrm":
        return np.flatnonzero(inputs.region_counts * inputs.config.classes)
    sizes = inputs.sizes
    labels = {
        "sentiment": sizes.sentiment,
        "anp": sizes.pair,
        "ae_oe": np.minimum(sizes.aspects, sizes.opinions),
        "mate": sizes.aspects,
        "jmasa": sizes.polarities,
        "masc": sizes.polarities,
    }
    return np.flatnonzero(labels.get(objective, sizes.pieces) != UNLABELLED)


@dataclasses.dataclass
class PostTask:
    """The part of a `Task` that training and decoding share: the encoder's input."""

    inputs: PostInputs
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
        encoder = image_slots(regions) + pieces + 2
        return {"post": post_N, "encoder": encoder, "text": pieces + 1, "regions": regions}

    def sample(self) -> dict[str, np.ndarray]:
        """Return the needs of a fixed sample of the examples."""
        return self.draw(even_sample(len(self), _SAMPLE), np.random.default_rng(0))

    def encoder_pack(self, encoder_inputs: Sequence[EncoderInput], plan: PackPlan, shape: PackShape) -> Pack:
        """Lay out the encoder's stream, the slots that each post's decoder reads and points at, and the features."""
        starts, rows = plan.starts["encoder"], shape.streams["encoder"]
        ids = [post.ids for post in encoder_inputs]
        stream = token_stream(ids, [post.positions for post in encoder_inputs], starts, rows)
        lengths, text_slots = np.array([(len(post.ids), post.text_slot) for post in encoder_inputs]).T
        keys, seen = slot_rows(starts, lengths, shape, "encoder")
        text, pointable = slot_rows(
            starts + text_slots, lengths - text_slots - 1, shape, "text"
        )  # </s> is not pointed at.

        # A region's slot holds its row of the features, counted from 1.
        region_counts = [post.region_count for post in encoder_inputs]
        first_rows = shape.longest["regions"] * np.arange(len(ids))
        feature_rows = 1 + sequence_slots(first_rows, region_counts).astype(np.int32)
        pack: Pack = {
            "encoder": stream | {"region": scatter(feature_rows, sequence_slots(starts + 1, region_counts), rows)},
            "posts": {"keys": keys, "seen": seen, "text": text, "pointable": pointable},
        }
        if shape.longest["regions"]:
            empty = np.zeros((0, self.inputs.config.feature_width), self.inputs.feature_type)
            features = [empty if post.features_RF is None else post.features_RF for post in encoder_inputs]
            pack["features"] = place_tokens(
                features, first_rows, Rows(shape.examples, shape.longest["regions"]), empty.dtype
            )
        return pack


@dataclasses.dataclass
class TrainingTask(PostTask):
    """Posts with the decoder's targets under one objective."""

    objective: str
    rate: float = 0.0  # of masking

    @functools.cached_property
    def shape(self) -> PackShape:
        count = min(self.per_pack, len(self))
        sample = self.sample()
        longest = {name: int(need.max()) for name, need in self._needs(self.items, rng=None).items()}
        streams = {name: choose_rows(sample[name], longest[name], count) for name in ("encoder", "decoder")}
        scored = round_up(
            max(1, longest["scored"], min(ample_capacity(sample["scored"], count), streams["decoder"].slots))
        )
        padded = {name: longest[name] for name in (*streams, "text", "regions")}
        return PackShape(count + max(1, count // 8), streams, {"scored": scored}, padded)

    def draw(self, examples: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return self._needs(self.items[examples], rng)

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        hidden_NR = plan.drawn.get("hidden", np.zeros((plan.examples, 0)))
        posts = zip(plan.drawn["post"].tolist(), hidden_NR, strict=True)
        examples = [self.example(number, hidden_R.nonzero()[0].tolist(), rng) for number, hidden_R in posts]
        encoder_inputs, targets = zip(*examples, strict=True)
        return self._with_targets(self.encoder_pack(encoder_inputs, plan, self.shape), targets, plan.starts["decoder"])

    def example(
        self, number: int, hidden: Sequence[int], rng: np.random.Generator
    ) -> tuple[EncoderInput, DecoderTarget]:
        """Return the encoder's input and the decoder's target for one post, whose `hidden` regions are masked."""
        inputs, config = self.inputs, self.inputs.config
        post = inputs.posts.post(number)
        text = inputs.text_at(number)
        regions = inputs.regions(number, class_probs=self.objective == "mrm")
        pieces = text.pieces
        if self.objective == "mlm":
            picked = (rng.random(len(pieces)) < self.rate).nonzero()[0]
            mask_id = config.base_vocab - 1
            pieces = corrupt(pieces, picked, rng.random(len(picked)), mask_id, range(config.base_vocab), rng)
            target = words_target(config.tokens["mlm"], text.pieces)
        elif self.objective == "anp":
            target = words_target(config.tokens["AOG"], inputs.pair(post))
        elif self.objective == "sentiment":
            target = sentiment_target(config.tokens, inputs.sizes.sentiment[number])
        elif self.objective == "mrm":
            assert regions and regions.class_probs_RC is not None
            target = regions_target(config.tokens, hidden, regions.class_probs_RC)
        else:
            target = pointer_target(config, post, text)
        return encoder_input(config, pieces, regions, hidden), target

    def _needs(self, post_N: np.ndarray, rng: np.random.Generator | None) -> dict[str, np.ndarray]:
        """Return what each post needs of a pack. Without `rng`, that is the most that it can need."""
        needs, sizes = self.encoder_needs(post_N), self.inputs.sizes
        if self.objective == "mrm":
            hidden_NR = np.arange(REGIONS) < needs["regions"][:, None]
            if rng:
                hidden_NR &= rng.random(hidden_NR.shape) < self.rate
            decoder = 2 + (hidden_NR * np.arange(1, REGIONS + 1)).max(1)
            return needs | {"decoder": decoder, "scored": hidden_NR.sum(1), "hidden": hidden_NR}
        written = {"mlm": needs["text"] - 1, "anp": sizes.pair[post_N], "sentiment": np.zeros_like(post_N)}
        if self.objective in written:
            return needs | {"decoder": 2 + written[self.objective], "scored": 1 + written[self.objective]}
        aspects, opinions = sizes.aspects[post_N], sizes.opinions[post_N]
        classes = {"ae_oe": 2 * (aspects + opinions) + 1, "mate": 2 * aspects}.get(self.objective, 3 * aspects)
        scored = classes if self.objective == "masc" else classes + 1  # The end is scored too.
        return needs | {"decoder": len(PREFIX) + classes, "scored": scored}

    def _with_targets(self, pack: Pack, targets: Sequence[DecoderTarget], starts: np.ndarray) -> Pack:
        """Add the decoder's stream, its scored positions and their labels to the encoder's pack."""
        shape = self.shape
        rows, capacity = shape.streams["decoder"], shape.lists["scored"]
        lengths = [len(target.ids) for target in targets]
        positions = [np.arange(length) for length in lengths]
        stream = token_stream([target.ids for target in targets], positions, starts, rows)
        # Cross-attention gathers each post's slots by "queries", and "query" leads back from there.
        queries, _ = slot_rows(starts, np.array(lengths), shape, "decoder")
        places = [shape.longest["decoder"] * post + position_L for post, position_L in enumerate(positions)]

        slot_M = np.concatenate([start + target.scored for start, target in zip(starts, targets, strict=True)])
        post_M = np.repeat(np.arange(len(targets)), [len(target.scored) for target in targets])
        labels = np.concatenate([target.labels for target in targets])
        float_type = np.float16 if labels.dtype == np.float16 else np.float32  # The device widens probabilities.
        return pack | {
            "decoder": stream | {"query": place_tokens(places, starts, rows, np.int32)},
            "posts": pack["posts"] | {"queries": queries},
            "scored": {
                "slot": pad(slot_M, capacity, np.int32),
                "post": pad(post_M, capacity, np.int32),
                "real": np.arange(capacity) < len(labels),
            },
            "labels": pad(labels, capacity, np.int32 if labels.ndim == 1 else float_type),
        }
