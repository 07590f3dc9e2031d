"""The tables in which a run prints its final scores."""

from collections.abc import Mapping

from vlp_jax.metrics.classes import confusion_matrix, is_confusion
from vlp_jax.metrics.retrieval import DEPTHS, EQUAL_TEXT

Scores = Mapping[str, Mapping[str, float]]  # by split

_LONGEST_LABEL = 16
_CHANCE = "chance_mean_recall"  # Every set of recalls has this figure, after the prefix that names the set.


def recall_table(scores: Scores) -> str:
    """Lay out recalls, with a row for each split of each data set, and for each way of ranking it."""
    rows = {}
    for split, figures in scores.items():
        for prefix in (name.removesuffix(_CHANCE) for name in figures if name.endswith(_CHANCE)):
            rows[prefix + split] = {
                name.removeprefix(prefix): value for name, value in figures.items() if name.startswith(prefix)
            }
    width = max(5, *map(len, rows))
    depths = "".join(f"R@{k}".rjust(6) for k in DEPTHS)
    lines = [
        f"{'':{width}}  {'text to image':>18}  {'image to text':>18}",
        f"{'':{width}}  {depths}  {depths}  mean_recall  (chance)",
    ]
    for label, row in rows.items():
        recalls = f"{_recall_cells(row, 'text_to_image')}  {_recall_cells(row, 'image_to_text')}"
        lines.append(f"{label:{width}}  {recalls}  {row['mean_recall']:11.1f}  {row[_CHANCE]:8.1f}")
    return "\n".join(lines + _equal_text_note(scores))


def _recall_cells(row: Mapping[str, float], way: str) -> str:
    names = [f"{way}_r{k}" for k in DEPTHS]
    return "".join(f"{row[name]:6.1f}" if name in row else f"{'-':>6}" for name in names)


def figure_table(scores: Scores) -> str:
    """Lay out any scores, with a row for each figure and a column for each split. Confusion matrices follow."""
    names = list(dict.fromkeys(name for figures in scores.values() for name in figures if not is_confusion(name)))
    width = max(map(len, names), default=0)
    lines = [f"{'':{width}}" + "".join(f"{split:>10}" for split in scores)]
    for name in names:
        cells = (f"{figures[name]:10.3f}" if name in figures else f"{'-':>10}" for figures in scores.values())
        lines.append(f"{name:{width}}{''.join(cells)}")
    for split, figures in scores.items():
        if matrix := confusion_matrix(figures):
            lines += ["", f"{split}: true classes in rows, predicted ones in columns", *_matrix_lines(matrix)]
    return "\n".join(lines + _equal_text_note(scores))


def _matrix_lines(matrix: Mapping[str, Mapping[str, float]]) -> list[str]:
    labels = [name[:_LONGEST_LABEL] for name in matrix]
    width = max(6, *map(len, labels))
    rows = [["", *labels]]
    for label, counts in zip(labels, matrix.values(), strict=True):
        rows.append([label, *(f"{count:.0f}" for count in counts.values())])
    return [f"{label:{width}}" + "".join(f"  {cell:>{width}}" for cell in cells) for label, *cells in rows]


def _equal_text_note(scores: Scores) -> list[str]:
    if not any(EQUAL_TEXT in name for figures in scores.values() for name in figures):
        return []
    return [f"Captions repeat. {EQUAL_TEXT} accepts an equal caption, and the other figures count it as a miss."]
