"""A few of the predictions that a run's latest evaluation saved."""

import json
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vlp_jax.errors import some
from vlp_jax.recipes.affection.report import composed
from vlp_jax.report.markup import Content, Html, folded, number, tag
from vlp_jax.report.pictures import Album
from vlp_jax.report.runs import Run
from vlp_jax.train import names

Row = Mapping[str, Any]
Picture = Callable[[str], Html]
_SHOWN, _FOUND, _TARGETS, _LONGEST = 6, 5, 8, 600
_UNFOLDED_TABLES, _DETAILS = 2, ("region", "error", "probability")
_RIGHT, _WRONG = "\N{CHECK MARK}", "\N{BALLOT X}"


def examples(run: Run, images: Path | None) -> list[Html]:
    """Of the split that picks the best checkpoint, if there is one, and of the main data set."""
    if not (splits := run.predicted_splits):
        return []
    split = run.eval_split if run.eval_split in splits else splits[0]
    evaluation, parts = run.evaluations[split], list[Html]()
    album = Album(evaluation.data, split, images)
    for table, saved in evaluation.predictions.items():
        path, picture = run.folder / names.predictions_file(split, table), _finder(album, "video" in table)
        if "." not in table and (rows := _some_rows(run, path, saved.rows)):
            title = f"{table.replace('_', ' ')}: {len(rows)} of {saved.examples:,} in {split}"
            title += f", after step {evaluation.step:,}" if evaluation.step else ""
            cards = tag("div.examples", (_card(row, picture) for row in rows))
            parts.append(tag("div", tag("h4", title), cards) if len(parts) < _UNFOLDED_TABLES else folded(title, cards))
    if album.missing:
        missing, place = some(sorted(album.missing), 2), f" in {images}" * bool(images)
        run.note(f"Pictures of {run.name} are not found{place}: {missing}. Name their folder with --images.")
    return parts


def _finder(album: Album, clips: bool) -> Picture:
    return lambda name: album.picture(name, clips)


def _some_rows(run: Run, path: Path, count: int) -> list[Any]:
    wanted = set(random.Random(0).sample(range(count), min(count, _SHOWN)))
    try:
        with path.open("rb") as file:
            return [json.loads(line) for place, line in enumerate(file) if place in wanted]
    except (OSError, ValueError) as error:
        run.note(f"{path} cannot be read ({getattr(error, 'strerror', error)}). Evaluate again to make it anew.")
        return []


def _card(row: Any, picture: Picture) -> Html:
    """The row's keys tell its kind. A row of any other kind, as from a recipe of one's own, is shown as it is."""
    kinds = {"found": _ranking, "references": _caption, "labels": _aspects, "heads": _idiom, "targets": _guesses}
    try:
        return next(draw(row, picture) for key, draw in kinds.items() if key in row)
    except (StopIteration, LookupError, TypeError, ValueError, AttributeError):
        fields = row.items() if isinstance(row, dict) else [("", row)]
        lines = (tag("p", tag("span.note", f"{key} "), _text(value)) for key, value in fields)
        return tag("article.example.plain", tag("div", lines))


def _example(picture: Content, *body: Content) -> Html:
    return tag("article.example", tag("div.picture", picture) if picture else None, tag("div", body))


def _text(value: Any) -> Html:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return tag("bdi", text[:_LONGEST] + "…" * (len(text) > _LONGEST))


def _chip(right: bool, *content: Content) -> Html:
    return tag(f"span.chip.{'good' if right else 'bad'}", f"{_RIGHT if right else _WRONG} ", content)


def _score(value: float | None) -> str:
    return "NaN" if value is None else number(value)


def _ranking(row: Row, picture: Picture) -> Html:
    rank, found = row["rank"], row["found"][:_FOUND]
    verdict = _chip(rank == 1, f"rank {rank:,}" if rank else "no rank")
    if "caption" not in row:
        texts = (
            tag(f"li.{'right' * hit['right']}", _text(hit["caption"]), tag("span.note", f" {_score(hit['score'])}"))
            for hit in found
        )
        return _example((picture(row["image"]), verdict), tag("ol", texts))
    own = tag("figure.own", picture(row["image"]), tag("figcaption.note", "its own"))
    hits = (
        tag(
            f"figure.{'right' * hit['right']}",
            picture(hit["image"]),
            tag("figcaption.note", f"{_RIGHT} " * hit["right"], _score(hit["score"])),
        )
        for hit in found
    )
    return tag("article.example.strip", tag("p", _text(row["caption"]), " ", verdict), tag("div", own, hits))


def _caption(row: Row, picture: Picture) -> Html:
    return _example(
        picture(row["image"]),
        tag("p.lead", _text(row["caption"] or "(empty)")),
        tag("p.note", f"confidence {_score(row['confidence'])}; references:" if row["references"] else None),
        tag("ul.note", (tag("li", _text(text)) for text in row["references"][:_FOUND])),
    )


def _aspects(row: Row, picture: Picture) -> Html:
    found, wanted = (
        {(span["from"], span["to"], span.get("polarity", "")) for span in row[key]} for key in ("aspects", "labels")
    )
    return _example(
        picture(row["image"]) if row["image"] else None,
        tag("p", _chip(found == wanted, "predicted")),
        tag("p", _marked(row["words"], sorted(found)), dir="auto"),
        None
        if found == wanted
        else [tag("p.note", "labelled"), tag("p", _marked(row["words"], sorted(wanted)), dir="auto")],
    )


def _marked(words: Sequence[str], spans: Sequence[tuple[int, int, str]]) -> Iterator[Content]:
    """Spans that overlap repeat the words that they share."""
    done = 0
    for start, end, polarity in spans:
        look = {"POS": "good", "NEG": "bad"}.get(polarity, "")
        yield " ".join([*words[done:start], ""])
        yield tag(f"mark.{look}", " ".join(words[start:end]), tag("small", polarity) if polarity else None), " "
        done = max(done, end)
    yield " ".join(words[done:])


def _idiom(row: Row, picture: Picture) -> Html:
    def verdict(head: str, own: Row) -> Html:
        said, label = f"{own['predicted']} {own['probability'] or 0:.0%}", own["label"]
        chip = tag("span.chip", said) if label is None else _chip(label == own["predicted"], said)
        remark = f" {head}" + f", labelled {label}" * (label not in (None, own["predicted"]))
        return tag("p", chip, tag("span.note", remark))

    tree = None if row["merges"] is None else tag("div.tree", _branch(composed(row["pieces"], row["merges"])))
    return _example(
        None,
        tag("p.lead", _text(row["idiom"])),
        tag("p.note", _text(row["context"])) if row["context"] else None,
        (verdict(head, own) for head, own in row["heads"].items()),
        tree,
    )


def _branch(tree: Any) -> Html:
    """Without the nodes that only carry an item up a level."""
    if isinstance(tree, str):
        return tag("span.leaf", tree)
    return _branch(tree[0]) if len(tree) == 1 else tag("span.node", (tag("span", _branch(child)) for child in tree))


def _guesses(row: Row, picture: Picture) -> Html:
    def named(answer: str | int) -> Content:
        return tag("q", _text(answer)) if isinstance(answer, str) else f"class {answer}"

    def chip(target: Row) -> Html:
        more = (f" {k} {_score(v) if isinstance(v, float) else v}" for k, v in target.items() if k in _DETAILS)
        if "label" not in target:
            return _chip(target["right"], more) if "right" in target else tag("span.chip", more)
        right, said = target["label"] == target["predicted"], named(target["predicted"])
        return _chip(right, said, None if right else [", not ", named(target["label"])], tag("small", more))

    targets = sorted(row["targets"], key=lambda target: target.get("label") == target.get("predicted"))
    hidden = sorted((target["word"], target["word"] + 1, "") for target in targets if "word" in target)
    return _example(
        picture(row["image"]) if row["image"] else None,
        tag("p", _marked(row["words"], hidden), dir="auto"),
        tag("p", ([chip(target), " "] for target in targets[:_TARGETS])) if targets else tag("p.note", "none masked"),
        tag("p.note", f"and {len(targets) - _TARGETS} more") if len(targets) > _TARGETS else None,
    )
