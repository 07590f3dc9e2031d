"""VLP-MABSA's scores of extracted aspects, on sequences of pointer classes without their prefix and end."""

import collections
from collections.abc import Iterable, Sequence

Found = dict[tuple[int, int], int | None]  # the tag of each pair of pointers


def read_spans(body: Sequence[int], first_pointer: int, tagged: bool) -> tuple[Found, bool]:
    """The well-formed spans, and whether there were others. As in the original, an unfinished last one is no fault."""
    spans: Found = {}
    malformed = False
    for group in _closed_by_tags(body, first_pointer) if tagged else zip(body[::2], body[1::2], strict=False):
        if len(group) != 2 + tagged or not first_pointer <= group[0] <= group[1]:
            malformed = True
        elif not tagged or group[2]:
            spans[group[0], group[1]] = group[2] if tagged else None
    return spans, malformed


def aspect_scores(
    predicted: Sequence[Sequence[int]], gold: Sequence[Sequence[int]], first_pointer: int, tagged: bool
) -> dict[str, float]:
    """In percent under the original's names, but for the shares `em` and `invalid` and the count `sc_all_num`."""
    found, malformed = zip(*(read_spans(body, first_pointer, tagged) for body in predicted), strict=True)
    ours, theirs = _over_split(found), _over_split(read_spans(body, first_pointer, tagged)[0] for body in gold)
    both = ours.keys() & theirs.keys()
    scores = _named("ae" if tagged else "oe", *_precision_recall(len(both), len(ours), len(theirs)))
    if tagged:
        tags = [(ours[span], theirs[span]) for span in both]
        right = sum(own == true for own, true in tags)
        scores = _named("aesc", *_precision_recall(right, len(ours), len(theirs))) | scores | _polarity_scores(tags)
    exact = sum(list(own) == list(true) for own, true in zip(predicted, gold, strict=True))
    return scores | {"em": round(exact / len(gold), 4), "invalid": round(sum(malformed) / len(gold), 4)}


def _closed_by_tags(body: Sequence[int], first_pointer: int) -> list[Sequence[int]]:
    ends = [place + 1 for place, value in enumerate(body) if value < first_pointer]
    return [body[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def _over_split(posts: Iterable[Found]) -> dict[tuple[int, ...], int | None]:
    return {(post, *span): tag for post, spans in enumerate(posts) for span, tag in spans.items()}


def _polarity_scores(tags: Sequence[tuple[int | None, int | None]]) -> dict[str, float]:
    """`sc_f` is the F1 of the mean precision and the mean recall, and `sc_macro_f` the mean of the F1s."""
    right = collections.Counter(own for own, true in tags if own == true)
    given, wanted = (collections.Counter(pair[side] for pair in tags) for side in (0, 1))
    each = [_precision_recall(right[tag], given[tag], wanted[tag]) for tag in given | wanted] or [(0.0, 0.0)]
    precision, recall = (sum(column) / len(each) for column in zip(*each, strict=True))
    return _named("sc", precision, recall) | {
        "sc_macro_f": _percent(sum(_f1(*pair) for pair in each) / len(each)),
        "sc_acc": _percent(right.total() / max(1, len(tags))),
        "sc_all_num": len(tags),
    }


def _precision_recall(right: int, given: int, wanted: int) -> tuple[float, float]:
    return right / max(1, given), right / max(1, wanted)


def _f1(precision: float, recall: float) -> float:
    return 2 * precision * recall / ((precision + recall) or 1)


def _named(prefix: str, precision: float, recall: float) -> dict[str, float]:
    values = {"f": _f1(precision, recall), "pre": precision, "rec": recall}
    return {f"{prefix}_{name}": _percent(value) for name, value in values.items()}


def _percent(share: float) -> float:
    return round(100 * share, 2)
