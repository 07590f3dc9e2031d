"""The report of one or more runs: its sections, put together as one page."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from vlp_jax import __version__
from vlp_jax.report import curves, examples, tables
from vlp_jax.report.cards import ExampleCard
from vlp_jax.report.comparison import Group, distinct
from vlp_jax.report.markup import Content, Html, tag, write_document
from vlp_jax.report.runs import Run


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
    predictions = {"Examples": examples.section(groups, cards, images)}
    comparisons = {"Scores": tables.scores(groups), "Settings": tables.settings(groups)}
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
