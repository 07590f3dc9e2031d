"""Extracts the aspects of many posts, scores them, and keeps them in the form of the Twitter data."""

import collections
import dataclasses
import functools
import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from vlp_jax.data.layout import Pack, pad
from vlp_jax.data.planning import PackShape, choose_rows
from vlp_jax.data.posts.post import POLARITIES, Post, Span
from vlp_jax.data.streams import PackPlan
from vlp_jax.recipes.mabsa import generation
from vlp_jax.recipes.mabsa.examples import pointer_classes, reading
from vlp_jax.recipes.mabsa.inputs import TokenizedPost
from vlp_jax.recipes.mabsa.metrics import aspect_scores, read_spans
from vlp_jax.recipes.mabsa.model import Mabsa
from vlp_jax.recipes.mabsa.settings import AspectDecodingSettings
from vlp_jax.recipes.mabsa.tasks import PostTask
from vlp_jax.recipes.mabsa.tokens import ANY_POLARITY, CLOSE, FIRST_POINTER, FIRST_TAG, FREE, PREFIX, SHARED
from vlp_jax.train.predictions import PredictionTable, Row
from vlp_jax.train.recipe import Runner


@dataclasses.dataclass
class DecodingTask(PostTask):
    """Posts to decode, each with a template of what its positions may hold."""

    settings: AspectDecodingSettings
    given: bool  # whether the posts' spans are given, so that only their polarities are decoded

    @functools.cached_property
    def shape(self) -> PackShape:
        count = min(self.per_pack, len(self))
        longest = self.longest()
        # Rows are left part empty, since a place in the search costs as much empty as taken.
        rows = choose_rows(self.sample()["encoder"], longest["encoder"], round(1.15 * count))
        return PackShape(count, {"encoder": rows}, {}, longest)

    def longest(self) -> dict[str, int]:
        """Return the most that any post needs of each of the pack's lengths."""
        needs = self.encoder_needs(self.items)
        needs["decoded"] = (
            2 + 3 * self.inputs.sizes.aspects[self.items] if self.given else self.decoded(needs["encoder"])
        )
        return {name: int(need.max()) for name, need in needs.items() if name != "post"}

    def decoded(self, slots_N: np.ndarray) -> np.ndarray:
        """Return a search's most positions for posts of so many encoder slots. The original multiplies in float32."""
        limit_N = (np.float32(slots_N) * np.float32(self.settings.max_len_a)).astype(int) + self.settings.max_len
        return limit_N.clip(len(PREFIX) + 2, self.inputs.config.trunk.positions) - SHARED

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        inputs, shape = self.inputs, self.shape
        encoder_inputs, templates, word_starts = [], [], []
        for number, length in zip(plan.drawn["post"].tolist(), self.decoded(plan.drawn["encoder"]), strict=True):
            post = inputs.posts.post(number)
            text = inputs.text(post)
            template = np.full(length - 2, FREE)
            if self.given:
                template = np.array(pointer_classes("masc", text, text.within(post.aspects)), int)
                template[2::3] = ANY_POLARITY
            encoder_inputs.append(reading(inputs.config, text.pieces, inputs.regions(number)))
            templates.append(pad([FREE, *template, CLOSE], shape.longest["decoded"], np.int32))
            word_starts.append(pad(np.isin(np.arange(1 + len(text.pieces)), text.firsts), shape.longest["text"], bool))
        return self.encoder_pack(encoder_inputs, plan, shape) | {
            "template": pad(templates, shape.examples, np.int32),
            "word_starts": pad(word_starts, shape.examples, bool),
        }


def scored(runner: Runner, model: Mabsa, task: DecodingTask, split: str) -> dict[str, float]:
    """Return a split's scores, and keep its predictions in the form of the Twitter data.

    Aspects behind the cut of a long post count as missed.
    """
    name = model.config.task
    tagged = name != "mate"
    predicted = decode(runner, model, task)
    posts = [task.inputs.posts.post(number) for number in task.items.tolist()]
    gold, entries = [], []
    for post, classes in zip(posts, predicted, strict=True):
        text = task.inputs.text(post)
        gold.append(pointer_classes(name, text, post.aspects or ()))
        aspects = _span_records(spans_of(classes, text, name), post.words)
        entries.append({"id": post.name, "words": post.words, "image_id": post.image, "aspects": aspects})
    runner.keep(f"{split}.json", "[\n" + ",\n".join(map(json.dumps, entries)) + "\n]\n")

    def row(place: int) -> Row:
        post = posts[place]
        labels = sorted(span if tagged else span._replace(polarity=None) for span in set(post.aspects or ()))
        spans = {"aspects": entries[place]["aspects"], "labels": _span_records(labels, post.words)}
        return {"id": post.name, "image": post.image, "words": post.words} | spans

    runner.offer(PredictionTable("aspects", len(entries), row))
    return aspect_scores(predicted, gold, FIRST_POINTER, tagged) | chance_scores(posts, tagged)


def decode(runner: Runner, model: Mabsa, task: DecodingTask) -> list[list[int]]:
    """Return, for each of the task's posts, the decoded classes between the prefix and the end."""
    beams, constrained = (1, False) if task.given else (task.settings.num_beams, task.settings.constrained)
    search = functools.partial(generation.search, model, beams, constrained)
    by_post = {}
    for plan, decoded in runner.map(f"aspects_{beams}_{constrained}", search, task):
        for number, classes in zip(plan.drawn["post"].tolist(), decoded.ids_NKG[:, 0, 1:].tolist(), strict=False):
            by_post[number] = classes[: classes.index(CLOSE)]
    return [by_post[number] for number in task.items.tolist()]


def spans_of(classes: list[int], text: TokenizedPost, task: str) -> list[Span]:
    """Return the spans of words that decoded classes point at.

    A pointer into a word stands for that word. A span that begins at <s> or has no polarity is left out.
    """
    spans = set()
    for pointers, tag in read_spans(classes, FIRST_POINTER, tagged=task != "mate")[0].items():
        first, last = (np.searchsorted(text.firsts, np.subtract(pointers, FIRST_POINTER), "right") - 1).tolist()
        if first >= 0 and (tag is None or tag >= FIRST_TAG):
            spans.add(Span(first, last + 1, None if tag is None else POLARITIES[tag - FIRST_TAG]))
    return sorted(spans)


def chance_scores(posts: Sequence[Post], tagged: bool) -> dict[str, float]:
    """Return what a guess scores that names one random word of each post, always with the commonest polarity."""
    spans = [(span, len(post.words)) for post in posts for span in set(post.aspects or ())]
    polarities = collections.Counter(span.polarity for span, _ in spans)
    commonest = max(sorted(polarities, key=str), key=polarities.__getitem__, default=None)
    guessable = [(span.polarity, 1 / words) for span, words in spans if span.end - span.start == 1]
    right = sum(odds for polarity, odds in guessable if polarity == commonest or not tagged)
    span_f1 = 200 * right / (len(posts) + len(spans))
    if not tagged:
        return {"chance_oe_f": span_f1}
    return {"chance_aesc_f": span_f1, "chance_sc_acc": 100 * polarities[commonest] / max(1, len(spans))}


def _span_records(spans: Iterable[Span], words: Sequence[str]) -> list[dict[str, Any]]:
    return [
        {"from": start, "to": end, "term": words[start:end]} | ({"polarity": polarity} if polarity else {})
        for start, end, polarity in spans
    ]
