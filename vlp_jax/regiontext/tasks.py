"""Tasks, which turn a split into an objective's packs, and the drawing of negatives. This uses no JAX.

A task works in two steps. `draw` picks the pairs and how much of each is masked, from lengths alone, so that packs
can be planned without reading anything. `load` then reads one planned pack, in a data worker.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np

from vlp_jax.data import texts
from vlp_jax.data.captions.pairs import Pairs
from vlp_jax.data.packing import Pack, PackShape, ample_capacity, choose_rows, even_sample, round_up
from vlp_jax.data.streams import PackPlan
from vlp_jax.errors import UserError
from vlp_jax.metrics.relevance import Relevance
from vlp_jax.regiontext.packs import Example, Selection, View, lay_out
from vlp_jax.regiontext.taught import TeacherVectors

_SEQUENCES_TO_SAMPLE = 100_000  # Their lengths decide a pack's shape.


@dataclasses.dataclass
class PairTask:
    """A `Task` whose examples are captions with their own images. It has no shape until `share_shape` sets one."""

    data: Selection
    view: View
    region_rate: float = dataclasses.field(default=0.0, kw_only=True)  # the chance that a region is masked
    teacher: TeacherVectors | None = dataclasses.field(default=None, kw_only=True)  # whose vectors each pack has too
    shape: PackShape = dataclasses.field(init=False)
    text_slots: int = dataclasses.field(default=0, init=False)  # how many shared texts a pack can list for an image
    accepts_equal: bool = dataclasses.field(default=True, init=False)  # whether `relevance` knows of equal captions
    contrasts: ClassVar[bool] = False  # whether the loss takes other examples as negatives
    recombines: ClassVar[bool] = False  # whether `choose` may put any caption with any image
    taught: ClassVar[bool] = False  # whether its loss learns from a dual encoder, if the run has one as its teacher
    slack: ClassVar[float] = 1  # Above 1, rows are left part empty so that a pack reaches its number of examples.

    @property
    def pairs(self) -> Pairs:
        return self.data.pairs

    @property
    def fingerprint(self) -> str:
        return self.pairs.fingerprint + (self.teacher.teacher if self.teacher else "")

    @property
    def relevance(self) -> Relevance:
        return self.data.relevance if self.accepts_equal else self.data.relevance.own_image_only

    @functools.cached_property
    def items(self) -> np.ndarray:
        """The image or caption that each example is."""
        if self.view.per_image:
            return np.arange(len(self.pairs.region_counts), dtype=np.int32)
        lengths = self.pairs.caption_lengths
        usable = (lengths <= self.data.longest_caption) | self.data.cut_captions
        if self.view.masked == "text":
            usable &= lengths > 0
        return np.flatnonzero(usable).astype(np.int32)

    @functools.cached_property
    def grouped_items(self) -> tuple[np.ndarray, np.ndarray]:
        """The captions in order of their groups, and those groups: the shared text, or else -1 minus the image."""
        text_N = self.relevance.texts(self.items)
        group_N = np.where(text_N > 0, text_N, -1 - self.pairs.caption_images[self.items])
        order_N = np.argsort(group_N, kind="stable")
        return self.items[order_N], group_N[order_N]

    @functools.cached_property
    def discriminating_items(self) -> np.ndarray:
        """The captions that are wrong for at least one image."""
        return self.items[self.relevance.image_counts(self.items) < self.relevance.images]

    def __len__(self) -> int:
        return len(self.items)

    def choose(self, examples: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return each example's item and image, or a row of each if an example is a group of pairs."""
        item = self.items[examples]
        return item, item if self.view.per_image else self.pairs.caption_images[item]

    def lengths(self, item: np.ndarray, image: np.ndarray) -> dict[str, np.ndarray]:
        """Return the slots that each pair takes in each stream, and its numbers of tokens and regions."""
        tokens = self.view.tokens(self.data, item, image)
        regions = self.pairs.region_counts[image] if self.view.reads("regions") else np.zeros_like(image)
        streams = {"text": tokens, "regions": 1 + regions, "joint": tokens + regions}
        return streams | {"tokens": tokens, "region_count": regions}

    def longest(self) -> dict[str, int]:
        """Return the most that `lengths` can give."""
        if self.recombines:
            image = np.arange(len(self.pairs.region_counts))
            item = np.full_like(image, self.items[self.pairs.caption_lengths[self.items].argmax()])
        else:
            item, image = self.choose(np.arange(len(self)), np.random.default_rng(0))
        return {name: int(lengths.max()) for name, lengths in self.lengths(item, image).items()}

    def most_examples(self, mean: int) -> int:
        """Return how many examples a pack has room for, if it is to hold `mean` on average."""
        return round_up(1.1 * mean)

    def draw(self, examples: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        item, image = self.choose(examples, rng)
        drawn = {"example": examples, "item": item, "image": image} | self.lengths(item, image)
        if self.view.masked:
            words = self.view.masked == "text"
            maskable = drawn["tokens"] - 2 if words else drawn["region_count"]
            drawn["masked"] = rng.binomial(maskable, texts.WORD_RATE if words else self.region_rate)
            drawn["scored"] = np.maximum(1, drawn["masked"])
        return drawn

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        pack = lay_out(self.sample(plan, rng), plan.starts, self.shape, self.view.class_probs)
        return pack | self.teacher.for_pack(plan, len(pack["real"])) if self.teacher else pack

    def sample(self, plan: PackPlan, rng: np.random.Generator) -> list[Example]:
        """Read the examples of a planned pack, and mask them."""
        items, images = (plan.drawn[name].ravel().tolist() for name in ("item", "image"))
        counts = plan.drawn["masked"].tolist() if self.view.masked else [0] * len(items)
        to_read = set(images) if self.view.reads("regions") else set()
        regions = {image: self.pairs.regions(image, class_probs=self.view.class_probs) for image in to_read}
        bare = (Example(image, regions=regions.get(image)) for image in images)
        return [self.view.complete(self.data, *row, rng) for row in zip(bare, items, counts, strict=True)]


class GroupTask(PairTask):
    """A task whose example is a group of pairs that a cross-encoder reads: a true one, and wrong ones made from it."""

    recombines = True

    def most_examples(self, mean: int) -> int:
        """Return a tenth more than `mean`. It is not rounded up further, since a spare group costs many pairs."""
        return mean + max(1, mean // 10)


def share_shape(tasks: Sequence[PairTask], weights: Sequence[float], examples: int) -> None:
    """Give tasks of one view the one shape that holds `examples` on average, and any single example of theirs."""
    view = tasks[0].view
    rng = np.random.default_rng(0)
    examples = min(examples, max(map(len, tasks)))
    group = tasks[0].choose(np.zeros(1, int), rng)[0].size
    limits = [task.longest() for task in tasks]
    samples = []
    for task, weight in zip(tasks, weights, strict=True):
        size = math.ceil(_SEQUENCES_TO_SAMPLE / group * weight / sum(weights))
        plain = copy.copy(task)
        plain.accepts_equal = False  # Checkpoints record the shape, so it depends on the lengths alone.
        samples.append(plain.draw(even_sample(len(task), size), rng))
    longest = {name: max(limit[name] for limit in limits) for name in limits[0]}

    def sampled(name: str) -> np.ndarray:
        return np.concatenate([sample[name] for sample in samples])

    lists = {}
    if view.masked:
        most = longest["tokens" if view.masked == "text" else "region_count"]
        lists["scored"] = round_up(max(most, ample_capacity(sampled("scored"), examples)))
    streams = {name: choose_rows(sampled(name), longest[name], int(tasks[0].slack * examples)) for name in view.streams}
    padded = {name: longest[name] for name in ("tokens", "region_count") if view.padded}
    shape = PackShape(tasks[0].most_examples(examples), streams, lists, padded)
    text_slots = max(task.relevance.most_texts if task.contrasts else 0 for task in tasks)
    for task in tasks:
        task.shape = shape
        task.text_slots = text_slots


# Negatives. N counts pairs, K the negatives of each, and X the negatives that are being replaced.


def why_no_negatives(task: PairTask) -> str | None:
    """Return the reason why the task's captions and images make no wrong pair, or None if they make one."""
    images = task.pairs.caption_images[task.items]
    if (images == images[0]).all():
        return "only one image has a caption"
    if (task.relevance.image_counts(task.items) == task.relevance.images).all():
        return "all images have the same captions, as the model reads them"
    return None


def has_negatives(task: PairTask) -> bool:
    return why_no_negatives(task) is None


def require_negatives(task: PairTask, root: Path | str) -> None:
    """Refuse a task that needs negatives, on data that has none."""
    if (task.recombines or task.contrasts) and (reason := why_no_negatives(task)):
        raise UserError(
            f"The split {task.data.split} of {root} has no negatives to learn from: {reason}. "
            "Add images with other captions."
        )


def other_images(task: PairTask, caption_N: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `count` wrong images for each caption. A caption that suits every image gets other images than its own."""
    images = len(task.pairs.region_counts)
    true_N1 = task.pairs.caption_images[caption_N][:, None]
    image_NK = (true_N1 + rng.integers(1, images, (len(caption_N), count))) % images
    return with_wrong_images(task, caption_N, image_NK, rng)


def other_captions(task: PairTask, image_N: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `count` wrong captions for each image. An image that every caption suits gets those of other images."""
    caption_NK = rng.choice(task.items, (len(image_N), count))
    while (true_NK := task.pairs.caption_images[caption_NK] == image_N[:, None]).any():  # ends if `has_negatives`
        caption_NK[true_NK] = rng.choice(task.items, true_NK.sum())
    return with_wrong_captions(task, image_N, caption_NK, rng)


def with_wrong_images(
    task: PairTask, caption_N: np.ndarray, image_NK: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Replace each image that has a caption equal to its row's by a wrong one, if there is any."""
    relevance = task.relevance
    wrong_N = relevance.images - relevance.image_counts(caption_N)
    row_X, column_X = np.nonzero(relevance.by_equal_text(caption_N[:, None], image_NK) & (wrong_N[:, None] > 0))
    if not len(row_X):
        return image_NK
    image_NK = image_NK.copy()
    image_NK[row_X, column_X] = relevance.nth_wrong_image(caption_N[row_X], rng.integers(wrong_N[row_X]))
    return image_NK


def with_wrong_captions(
    task: PairTask, image_N: np.ndarray, caption_NK: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Replace each caption that equals one of its row's image by a wrong one, if there is any."""
    relevance = task.relevance
    row_X, column_X = np.nonzero(relevance.by_equal_text(caption_NK, image_N[:, None]))
    if not len(row_X):
        return caption_NK

    # An image's right captions are a few runs of the grouped ones. Draw a place among the rest, and step over the runs.
    grouped, groups = task.grouped_items
    image_X = image_N[row_X]
    group_XG = np.column_stack([-1 - image_X, relevance.image_texts(image_X, relevance.most_texts)])
    group_XG = group_XG.astype(groups.dtype)  # or else each search would convert all of `groups`
    start_XG = np.searchsorted(groups, group_XG)
    size_XG = np.searchsorted(groups, group_XG, side="right") - start_XG
    wrong_X = len(grouped) - size_XG.sum(1)
    place_X = rng.integers(np.maximum(1, wrong_X))
    for start_X, size_X in zip(start_XG.T, size_XG.T, strict=True):
        place_X += np.where(place_X >= start_X, size_X, 0)

    caption_NK = caption_NK.copy()
    possible_X = wrong_X > 0
    caption_NK[row_X[possible_X], column_X[possible_X]] = grouped[place_X[possible_X]]
    return caption_NK


def with_wrong_pairs(
    task: PairTask, caption: np.ndarray, image: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Replace the negatives that are still right by any wrong pair of the split. True pairs stay.

    They are left where a caption suits every image, or an image every caption. The example must keep its shape.
    """
    relevance = task.relevance
    right = relevance.by_equal_text(caption, image)
    if not right.any():
        return caption, image
    caption, image = caption.copy(), image.copy()
    caption[right] = rng.choice(task.discriminating_items, right.sum())
    wrong_X = relevance.images - relevance.image_counts(caption[right])
    image[right] = relevance.nth_wrong_image(caption[right], rng.integers(wrong_X))
    return caption, image
