"""The report of one or more runs, as one page."""

import time
from collections.abc import Sequence
from pathlib import Path

from vlp_jax import __version__
from vlp_jax.errors import some
from vlp_jax.report import curves, tables
from vlp_jax.report.comparison import Group, as_csv
from vlp_jax.report.examples import examples
from vlp_jax.report.markup import Content, Html, data_url, folded, tag, write_document

_MOST_WITH_EXAMPLES = 12


def write_report(path: Path, groups: Sequence[Group], images: Path | None = None) -> None:
    runs, classes = [run for group in groups for run in group.runs], curves.line_classes(groups)
    shown = _examples(groups, images)  # Before the overview, which shows what was found missing here.
    compared = {"Scores": _scores(groups), "Settings": tables.settings(groups)}
    compared, charted = {heading: own for heading, own in compared.items() if own}, curves.sections(runs, classes)
    workdirs = [run for run in runs if not run.parent]
    title = workdirs[0].name if len(workdirs) == 1 else f"{len(workdirs)} runs"
    headings = [*compared, *charted, *["Examples"] * bool(shown)]
    header = tag(
        "header",
        tag("h1", tag("bdi", title)),
        tag("p.note", f"Written by vlp-jax {__version__} on {time.strftime('%Y-%m-%d at %H:%M %Z')}"),
        tag("nav", (tag("a", heading, href=f"#{heading.lower()}") for heading in headings)),
    )
    body = (
        tables.overview(runs, classes),
        (_section(*section) for section in compared.items()),
        tag("div", curves.legend(runs, classes), (_section(*section) for section in charted.items())),
        _section("Examples", shown) if shown else None,
    )
    write_document(
        path, f"{title}: vlp-jax report", header, tag("main", body), more_style=curves.highlighting(len(runs))
    )


def _section(heading: str, content: Content) -> Html:
    return tag("section", tag("h2", heading), content, id=heading.lower())


def _scores(groups: Sequence[Group]) -> list[Html]:
    if not (found := tables.scores(groups)):
        return []
    repeats = "Runs that differ only by seed share a column: mean ± standard deviation. "
    link = tag("a", "Save as CSV", href=data_url("text/csv", as_csv(groups).encode()), download="scores.csv")
    return [tag("p.note", repeats * any(len(group.runs) > 1 for group in groups), link), tag("div.tables", found)]


def _examples(groups: Sequence[Group], images: Path | None) -> list[Html]:
    """Of the first run of each group."""
    parts: list[Html] = []
    for run in (group.runs[0] for group in groups):
        if len(parts) < _MOST_WITH_EXAMPLES and (own := examples(run, images)):
            alone = len(groups) == 1 == len(groups[0].runs)
            parts.append(folded(run.name, own) if parts else tag("div", None if alone else tag("h3", run.name), own))
    if bare := [group.runs[0].name for group in groups if group.splits and not group.runs[0].predicted_splits]:
        remedy = "Evaluate again with --mode=eval --config.keep.predictions=sample to get examples."
        parts.append(tag("p.note", f"No predictions are saved of {some(bare)}. {remedy}"))
    return parts
