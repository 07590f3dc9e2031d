"""The confusion matrices of a report."""

from collections.abc import Mapping, Sequence

from vlp_jax.metrics.classes import confusion_matrix
from vlp_jax.report.cards import user_text
from vlp_jax.report.comparison import Group
from vlp_jax.report.markup import Html, tag


def matrices(groups: Sequence[Group]) -> Html | None:
    """Return the matrix of each split that has one, for the first run of each group."""
    tables = []
    for run in (group.runs[0] for group in groups):
        for split, figures in run.scores.items():
            if matrix := confusion_matrix(figures):
                tables.append(_table(f"{run.name}, {split}" if len(groups) > 1 else split, matrix))
    if not tables:
        return None
    return tag("div", tag("p.note", "A row is a true class, and a column a predicted one."), tag("div.tables", tables))


def _table(title: str, matrix: Mapping[str, Mapping[str, float]]) -> Html:
    head = tag("tr", tag("th", user_text(title)), (tag("th", user_text(name), scope="col") for name in matrix))
    rows = []
    for true, counts in matrix.items():
        cells = (tag("td.right" if name == true else "td", f"{count:,.0f}") for name, count in counts.items())
        rows.append(tag("tr", tag("th", user_text(true), scope="row"), cells))
    return tag("div.table.confusion", tag("table", tag("thead", head), tag("tbody", rows)))
