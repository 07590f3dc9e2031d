"""The report of one or more runs: its sections, put together as one page.

The page has these parts:

- Runs: Main scores with their step, split size and chance level, and whether they beat it; steps, best step, median
  examples per second and devices; the state: `finished`, `stopped early`, `running`, `failed` (with the error),
  `unfinished` or `evaluation only`.
- Scores: All of `eval.json`, and a column for each other evaluation. Runs of one recipe or main metric share a table.
- Confusion: The matrix of each split of a classifier.
- Settings: Those that differ, side by side, and the rest folded away.
- Evaluation, Objectives, Optimiser, Throughput: A chart for each figure of `metrics.jsonl`, except for constant scores.
  Pointing at a run in the legend dims the others.
- Examples: Six predictions of each table.

A chart averages a longer series into 200 points. With up to four runs, a band shows each point's range, so that spikes
stay visible. A red mark is a value that was not finite. Losses that span more than a factor of 300 get a logarithmic
axis.

Examples are drawn with a fixed seed, not chosen by quality. They come from `eval_split` of the main data set, for the
first run in each of up to 12 groups of seeds. If a run has no predictions, `--mode=eval` adds them. A damaged file
costs only its own part of the page, and a warning names it.
"""

import json
import random
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from vlp_jax import __version__
from vlp_jax.errors import some
from vlp_jax.report import confusion, curves, tables
from vlp_jax.report.cards import ExampleCard, draw_row
from vlp_jax.report.comparison import Group, distinct
from vlp_jax.report.markup import Content, Html, folded, tag, write_document
from vlp_jax.report.pictures import Album
from vlp_jax.report.runs import Run
from vlp_jax.train.workdir import contents


def write_report(
    path: Path, groups: Sequence[Group], cards_of: Callable[[str], Sequence[ExampleCard]], images: Path | None
) -> None:
    """Write the page. `images` is a further folder in which to look for pictures.

    `cards_of` gives a recipe's cards. It may be slow, so it is asked only about runs that have predictions.
    """
    runs = [run for group in groups for run in group.runs]
    cards = {run.predicted_by: cards_of(run.predicted_by) for run in runs if run.predicted_splits}
    line_classes = curves.line_classes(groups)

    # The examples are drawn before the overview, which tells of the files that they found missing.
    predictions = {"Examples": section(groups, cards, images)}
    comparisons = {
        "Scores": tables.scores(groups),
        "Confusion": confusion.matrices(groups),
        "Settings": tables.settings(groups),
    }
    charts = curves.sections(runs, line_classes)
    body = tag(
        "main",
        tables.overview(runs, line_classes),
        _sections(comparisons),
        tag("div", curves.legend(runs, line_classes), _sections(charts)),
        _sections(predictions),
    )

    title = _title(runs)
    headings = [heading for heading, content in {**comparisons, **charts, **predictions}.items() if content]
    card_styles = distinct(card.style for listed in cards.values() for card in listed)
    style = "".join(card_styles) + curves.highlighting(len(runs))
    write_document(path, f"{title}: vlp-jax report", _header(title, headings), body, more_style=style)


def _title(runs: Sequence[Run]) -> str:
    workdirs = [run for run in runs if not run.parent]
    return workdirs[0].name if len(workdirs) == 1 else f"{len(workdirs)} runs"


def _header(title: str, headings: Sequence[str]) -> Html:
    return tag(
        "header",
        tag("h1", tag("bdi", title)),
        tag("p.note", f"Written by vlp-jax {__version__} on {time.strftime('%Y-%m-%d at %H:%M %Z')}"),
        tag("nav", (tag("a", heading, href=f"#{heading.lower()}") for heading in headings)),
    )


def _sections(contents: Mapping[str, Content]) -> list[Html]:
    """Return a section for each heading that has any content."""
    return [
        tag("section", tag("h2", heading), content, id=heading.lower())
        for heading, content in contents.items()
        if content
    ]


_MOST_RUNS = 12
_ROWS_PER_TABLE = 6
_UNFOLDED_TABLES = 2


def section(groups: Sequence[Group], cards: Mapping[str, Sequence[ExampleCard]], images: Path | None) -> list[Html]:
    """Return the examples of the first run of each group, drawn with the `cards` of its recipe."""
    runs = [group.runs[0] for group in groups]
    only_run = len(groups) == 1 and len(groups[0].runs) == 1
    parts: list[Html] = []
    for run in runs:
        if len(parts) == _MOST_RUNS or not run.predicted_splits:
            continue
        tables = _tables(run, cards[run.predicted_by], images)
        if tables and parts:
            parts.append(folded(run.name, tables))
        elif tables:
            parts.append(tag("div", None if only_run else tag("h3", run.name), tables))

    if unsaved := [group.runs[0].name for group in groups if group.splits and not group.runs[0].predicted_splits]:
        remedy = "Evaluate again with --mode=eval --config.keep.predictions=sample to get examples."
        parts.append(tag("p.note", f"No predictions are saved of {some(unsaved)}. {remedy}"))
    return parts


def _tables(run: Run, cards: Sequence[ExampleCard], images: Path | None) -> list[Html]:
    """Return some rows of each table of predictions, from the split that picks the best checkpoint if it has any."""
    split = run.eval_split if run.eval_split in run.predicted_splits else run.predicted_splits[0]
    evaluation = run.evaluations[split]
    album = Album(evaluation.data, split, images)
    parts: list[Html] = []
    for table, saved in evaluation.predictions.items():
        if "." in table:  # It is of a further data set, whose pictures the album lacks.
            continue
        rows = _sample_rows(run, run.folder / contents.predictions_file(split, table), saved.rows)
        if not rows:
            continue
        title = f"{table.replace('_', ' ')}: {len(rows)} of {saved.examples:,} in {split}"
        if evaluation.step:
            title += f", after step {evaluation.step:,}"
        grid = tag("div.examples", (draw_row(row, cards, album.picture) for row in rows))
        parts.append(tag("div", tag("h4", title), grid) if len(parts) < _UNFOLDED_TABLES else folded(title, grid))

    if album.missing:
        place = f" in {images}" if images else ""
        missing = some(sorted(album.missing), 2)
        run.note(f"Pictures of {run.name} are not found{place}: {missing}. Name their folder with --images.")
    return parts


def _sample_rows(run: Run, path: Path, count: int) -> list[Any]:
    """Read a few of a file's `count` rows, the same ones every time."""
    chosen = set(random.Random(0).sample(range(count), min(count, _ROWS_PER_TABLE)))
    try:
        with path.open("rb") as file:
            return [json.loads(line) for place, line in enumerate(file) if place in chosen]
    except (OSError, ValueError) as error:
        run.note(f"{path} cannot be read ({getattr(error, 'strerror', error)}). Evaluate again to make it anew.")
        return []
