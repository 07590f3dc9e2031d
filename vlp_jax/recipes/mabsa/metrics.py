"""VLP-MABSA's scores of extracted aspects, on sequences of pointer classes without their prefix and end."""

import collections
import itertools
from collections.abc import Sequence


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


def read_spans(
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
    posts, malformed = zip(*(read_spans(classes, first_pointer, tagged) for classes in sequences), strict=True)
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
