"""Which examples each objective reads, how they are masked, and what shape of pack holds them."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from vlp_jax.data import masking
from vlp_jax.data.layout import Pack
from vlp_jax.data.pairs import Pairs
from vlp_jax.data.planning import PackShape, choose_rows, round_up
from vlp_jax.data.streams import PackPlan
from vlp_jax.data.tokenizer import WordPiece
from vlp_jax.recipes.lightningdot.packs import Example, lay_out

_SAMPLE = 100_000  # examples whose lengths decide a pack's shape


@dataclasses.dataclass(frozen=True)
class View:
    """What an objective needs of the data."""

    streams: tuple[str, ...]
    masked: str | None = None  # the stream with scored positions
    per_image: bool = False  # an example is an image, not a caption
    class_probs: bool = False


def view_of(objective: str, fused: bool) -> View:
    if objective == "itm":
        return View(("text", "regions"))
    task, _, variant = objective.partition("_")
    masked = "text" if task == "mlm" else "regions"
    streams = ("text", "regions") if fused and not variant else (masked,)
    return View(streams, masked, per_image=variant == "only_i", class_probs=task in ("mrc", "mrckl"))


@dataclasses.dataclass
class PairTask:
    """A `Task`. Its shape is set by `share_shape`."""

    pairs: Pairs
    view: View
    tokenizer: WordPiece
    longest_caption: int  # in pieces
    cut_captions: bool  # A longer caption is cut to that length, or else left out.
    region_rate: float
    shape: PackShape = dataclasses.field(init=False)

    @property
    def fingerprint(self) -> str:
        return self.pairs.fingerprint

    @functools.cached_property
    def items(self) -> np.ndarray:
        """The image or caption that each example is."""
        if self.view.per_image:
            return np.arange(len(self.pairs.region_counts), dtype=np.int32)
        lengths = self.pairs.caption_lengths
        usable = (lengths <= self.longest_caption) | self.cut_captions
        return np.flatnonzero(usable & (lengths > 0) if self.view.masked == "text" else usable).astype(np.int32)

    def __len__(self) -> int:
        return len(self.items)

    def draw(self, examples: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        item = self.items[examples]
        image = item if self.view.per_image else self.pairs.caption_images[item]
        drawn = {"item": item, "image": image, "regions": 1 + self.pairs.region_counts[image]}
        if not self.view.per_image:
            drawn["text"] = 2 + np.minimum(self.pairs.caption_lengths[item], self.longest_caption)
        if self.view.masked:
            words = self.view.masked == "text"
            maskable = drawn["text"] - 2 if words else drawn["regions"] - 1
            drawn["masked"] = rng.binomial(maskable, masking.WORD_RATE if words else self.region_rate)
            drawn["scored"] = np.maximum(1, drawn["masked"])
        return drawn

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        return lay_out(self.sample(plan, rng), plan.starts, self.shape, self.view.class_probs)

    def sample(self, plan: PackPlan, rng: np.random.Generator) -> list[Example]:
        counts = plan.drawn.get("masked", np.zeros(plan.examples, int))
        rows = zip(plan.drawn["item"].tolist(), plan.drawn["image"].tolist(), counts.tolist(), strict=True)
        return [self._example(item, image, count, rng) for item, image, count in rows]

    def _example(self, caption: int, image: int, count: int, rng: np.random.Generator) -> Example:
        ids = regions = scored = labels = None
        if "text" in self.view.streams:
            seen = pieces = self.pairs.pieces(caption)[: self.longest_caption]
            if self.view.masked == "text":
                seen, positions = masking.mask_words(pieces, count, self.tokenizer, rng)
                scored, labels = positions + 1, pieces[positions]
            ids = np.concatenate([[self.tokenizer.ids["[CLS]"]], seen, [self.tokenizer.ids["[SEP]"]]])
        if "regions" in self.view.streams:
            regions = self.pairs.regions(image)
            if self.view.masked == "regions":
                scored = masking.mask_regions(len(regions), count, rng)
        return Example(image, ids, regions, scored, labels)


def share_shape(tasks: Sequence[PairTask], weights: Sequence[float], examples: int) -> None:
    """Gives tasks of one view the one shape that holds `examples` on average, and any single example of theirs."""
    view, rng = tasks[0].view, np.random.default_rng(0)
    examples = min(examples, max(map(len, tasks)))
    samples, longest = [], dict.fromkeys(view.streams, 0)
    for task, weight in zip(tasks, weights, strict=True):
        spread = np.linspace(0, len(task), math.ceil(_SAMPLE * weight / sum(weights)), endpoint=False).astype(int)
        samples.append(task.draw(spread, rng))
        whole = task.draw(np.arange(len(task)), rng)
        longest = {name: max(length, int(whole[name].max())) for name, length in longest.items()}

    def sampled(name: str) -> np.ndarray:
        return np.concatenate([sample[name] for sample in samples])

    lists = {}
    if view.masked:
        scored = sampled("scored")
        lists["scored"] = round_up(max(longest[view.masked], _roomy(scored.mean(), scored.std(), examples)))
    streams = {name: choose_rows(sampled(name), longest[name], examples) for name in view.streams}
    shape = PackShape(round_up(1.1 * examples), streams, lists)
    for task in tasks:
        task.shape = shape


def _roomy(mean: float, deviation: float, examples: int) -> float:
    """A total that few packs reach, so that it seldom stops one from filling up."""
    return examples * mean + 2 * deviation * examples**0.5
