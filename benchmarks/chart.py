"""The README's chart: how many times as fast as PyTorch each case is."""

from collections.abc import Mapping
from pathlib import Path

from benchmarks.table import Result, machines
from vlp_jax.errors import UserError

_SIDES = {"ratio": ("against eager PyTorch", "#2166ac"), "compiled_ratio": ("against torch.compile", "#e08214")}
_BAR = 0.38


def draw(results: Mapping[str, Result], path: Path) -> None:
    """Bars start at 1 on a logarithmic axis, so a case in which we are slower points to the left."""
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError as error:
        raise UserError("The chart needs matplotlib. Run pip install '.[plot]'.") from error

    chart = Figure(figsize=(7, 1.1 + 0.36 * len(results)), layout="constrained")
    axes, drawn = chart.subplots(), [1.0]
    for offset, (key, (label, colour)) in zip((-_BAR / 2, _BAR / 2), _SIDES.items(), strict=True):
        ratios = {row + offset: one[key] for row, one in enumerate(results.values()) if key in one}
        if ratios:
            axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], _BAR, left=1, color=colour, label=label)
        for place, ratio in ratios.items():
            text = f"{ratio:.{1 if ratio >= 10 else 2}f}"
            axes.annotate(text, (max(ratio, 1), place), (3, 0), textcoords="offset points", va="center", size=8)
        drawn += ratios.values()
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    ticks = (0.1, 0.2, 0.5, 1, 1.5, 2, 3, 5, 10, 20, 50, 100, 200)
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_yticks(range(len(results)), list(results))
    axes.set(xlim=(0.9 * min(drawn), 1.3 * max(drawn)), ylim=(len(results) - 0.4, -0.6))
    axes.set_xlabel(f"Times as fast ({machines(results.values())})")
    axes.minorticks_off()
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    chart.legend(loc="outside upper center", ncols=2, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        chart.savefig(path, facecolor="white", metadata={"Date": None} if path.suffix == ".svg" else None)
