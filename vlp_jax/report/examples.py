"""The section of examples: a few of the predictions that each run's latest evaluation saved."""

import json
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vlp_jax.errors import some
from vlp_jax.report.cards import ExampleCard, draw_row
from vlp_jax.report.comparison import Group
from vlp_jax.report.markup import Html, folded, tag
from vlp_jax.report.pictures import Album
from vlp_jax.report.runs import Run
from vlp_jax.train.workdir import contents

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
