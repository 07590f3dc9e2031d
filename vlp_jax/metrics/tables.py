"""Scores as the tables that close a run."""

from collections.abc import Mapping

from vlp_jax.metrics.recall import DEPTHS, EQUAL_TEXT

Scores = Mapping[str, Mapping[str, float]]  # by split


def recall_table(scores: Scores) -> str:
    """A row for each split of each data set, and for each way of ranking it."""
    rows = {
        f"{key.removesuffix('chance_mean_recall')}{split}": (figures, key.removesuffix("chance_mean_recall"))
        for split, figures in scores.items()
        for key in figures
        if key.endswith("chance_mean_recall")
    }
    depths, width = "".join(f"{f'R@{k}':>6}" for k in DEPTHS), max(5, *map(len, rows))
    lines = [
        f"{'':{width}}  {'text to image':>18}  {'image to text':>18}",
        f"{'':{width}}  {depths}  {depths}  mean_recall  (chance)",
    ]
    for label, (figures, prefix) in rows.items():
        row = {key.removeprefix(prefix): value for key, value in figures.items() if key.startswith(prefix)}
        ways = (
            "".join(f"{row[f'{way}_r{k}']:6.1f}" if f"{way}_r{k}" in row else f"{'-':>6}" for k in DEPTHS)
            for way in ("text_to_image", "image_to_text")
        )
        lines.append(
            f"{label:{width}}  {'  '.join(ways)}  {row['mean_recall']:11.1f}  {row['chance_mean_recall']:8.1f}"
        )
    return "\n".join(lines + _equal_text_note(scores))


def figure_table(scores: Scores) -> str:
    """A row for each figure, and a column for each split."""
    names = list(dict.fromkeys(name for figures in scores.values() for name in figures))
    width = max(map(len, names), default=0)
    lines = [f"{'':{width}}" + "".join(f"{split:>10}" for split in scores)]
    for name in names:
        cells = (f"{figures[name]:10.3f}" if name in figures else f"{'-':>10}" for figures in scores.values())
        lines.append(f"{name:{width}}{''.join(cells)}")
    return "\n".join(lines + _equal_text_note(scores))


def _equal_text_note(scores: Scores) -> list[str]:
    if not any(EQUAL_TEXT in name for figures in scores.values() for name in figures):
        return []
    return [f"Captions repeat. {EQUAL_TEXT} accepts an equal caption, and the other figures count it as a miss."]
