"""Decodes the aspects of many posts, and scores them as the original does."""

import collections
import dataclasses
import functools
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from vlp_jax.data.packing import Pack, PackShape, choose_rows, pad
from vlp_jax.data.posts.post import POLARITIES, Post, Span
from vlp_jax.data.streams import PackPlan
from vlp_jax.recipes.mabsa import generation
from vlp_jax.recipes.mabsa.examples import TokenizedPost, encoder_input, pointer_classes
from vlp_jax.recipes.mabsa.model import Mabsa
from vlp_jax.recipes.mabsa.settings import AspectDecodingSettings
from vlp_jax.recipes.mabsa.tasks import PostTask
from vlp_jax.recipes.mabsa.tokens import (
    ANY_POLARITY,
    END_CLASS,
    FIRST_POINTER,
    FIRST_TAG,
    FREE,
    PREFIX,
    SHARED_POSITIONS,
)
from vlp_jax.train.recipe import PredictionTable, Row, Runner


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
        return limit_N.clip(len(PREFIX) + 2, self.inputs.config.trunk.positions) - SHARED_POSITIONS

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
            encoder_inputs.append(encoder_input(inputs.config, text.pieces, inputs.regions(number)))
            templates.append(pad([FREE, *template, END_CLASS], shape.longest["decoded"], np.int32))
            word_starts.append(pad(np.isin(np.arange(1 + len(text.pieces)), text.firsts), shape.longest["text"], bool))
        return self.encoder_pack(encoder_inputs, plan, shape) | {
            "template": pad(templates, shape.examples, np.int32),
            "word_starts": pad(word_starts, shape.examples, bool),
        }


def evaluate_aspects(runner: Runner, model: Mabsa, task: DecodingTask, split: str) -> dict[str, float]:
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
            by_post[number] = classes[: classes.index(END_CLASS)]
    return [by_post[number] for number in task.items.tolist()]


def spans_of(classes: list[int], text: TokenizedPost, task: str) -> list[Span]:
    """Return the spans of words that decoded classes point at.

    A pointer into a word stands for that word. A span that begins at <s> or has no polarity is left out.
    """
    spans = set()
    for pointers, tag in decode_spans(classes, FIRST_POINTER, tagged=task != "mate")[0].items():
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


def aspect_scores(
    predicted: Sequence[Sequence[int]], gold: Sequence[Sequence[int]], first_pointer: int, tagged: bool
) -> dict[str, float]:
    """Return the scores of sequences of classes, which lack their prefix and end, under the original's names.

    All are in percent, but for the shares `em` and `invalid` and the count `sc_all_num`.
    """
    predicted_tags, malformed = _tags_by_span(predicted, first_pointer, tagged)
    gold_tags, _ = _tags_by_span(gold, first_pointer, tagged)
    totals = len(predicted_tags), len(gold_tags)
    matched = predicted_tags.keys() & gold_tags.keys()
    scores = _f1_figures("ae" if tagged else "oe", *_precision_recall(len(matched), *totals))
    if tagged:
        pairs = [(predicted_tags[span], gold_tags[span]) for span in matched]
        right = sum(tag == label for tag, label in pairs)
        scores = _f1_figures("aesc", *_precision_recall(right, *totals)) | scores | _polarity_scores(pairs)
    exact = sum(list(classes) == list(labels) for classes, labels in zip(predicted, gold, strict=True))
    return scores | {"em": round(exact / len(gold), 4), "invalid": round(malformed / len(gold), 4)}


def decode_spans(
    classes: Sequence[int], first_pointer: int, tagged: bool
) -> tuple[dict[tuple[int, int], int | None], bool]:
    """Return the tag of each well-formed pair of pointers, and whether any span was malformed.

    As in the original, an unfinished last span is no fault.
    """
    if tagged:
        ends = [place + 1 for place, value in enumerate(classes) if value < first_pointer]
    else:
        ends = list(range(2, len(classes) + 1, 2))
    spans: dict[tuple[int, int], int | None] = {}
    malformed = False
    for start, end in itertools.pairwise([0, *ends]):
        group = classes[start:end]
        if len(group) != (3 if tagged else 2) or not first_pointer <= group[0] <= group[1]:
            malformed = True
        elif not tagged or group[2]:
            spans[group[0], group[1]] = group[2] if tagged else None
    return spans, malformed


def _tags_by_span(
    sequences: Sequence[Sequence[int]], first_pointer: int, tagged: bool
) -> tuple[dict[tuple[int, ...], int | None], int]:
    """Return the tag of each (post, first pointer, last pointer), and the number of malformed sequences."""
    posts, malformed = zip(*(decode_spans(classes, first_pointer, tagged) for classes in sequences), strict=True)
    return {(post, *span): tag for post, spans in enumerate(posts) for span, tag in spans.items()}, sum(malformed)


def _polarity_scores(pairs: Sequence[tuple[int | None, int | None]]) -> dict[str, float]:
    """Score pairs of a predicted tag and its label. `sc_f` is the F1 of the means, and `sc_macro_f` the mean F1."""
    right = collections.Counter(tag for tag, label in pairs if tag == label)
    predicted = collections.Counter(tag for tag, _ in pairs)
    gold = collections.Counter(label for _, label in pairs)
    by_tag = [_precision_recall(right[tag], predicted[tag], gold[tag]) for tag in predicted | gold] or [(0.0, 0.0)]
    precision, recall = (sum(column) / len(by_tag) for column in zip(*by_tag, strict=True))
    return _f1_figures("sc", precision, recall) | {
        "sc_macro_f": _percent(sum(_f1(*pair) for pair in by_tag) / len(by_tag)),
        "sc_acc": _percent(right.total() / max(1, len(pairs))),
        "sc_all_num": len(pairs),
    }


def _precision_recall(right: int, predicted: int, gold: int) -> tuple[float, float]:
    return right / max(1, predicted), right / max(1, gold)


def _f1(precision: float, recall: float) -> float:
    return 2 * precision * recall / ((precision + recall) or 1)


def _f1_figures(prefix: str, precision: float, recall: float) -> dict[str, float]:
    values = {"f": _f1(precision, recall), "pre": precision, "rec": recall}
    return {f"{prefix}_{name}": _percent(value) for name, value in values.items()}


def _percent(share: float) -> float:
    return round(100 * share, 2)
