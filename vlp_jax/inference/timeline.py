"""A video's scores over time, and the chart that `predict --plot` draws of them."""

import dataclasses
import importlib.util
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from vlp_jax import extras, outputs
from vlp_jax.console import log, printable
from vlp_jax.errors import UserError

_FORMATS = (".png", ".svg", ".pdf")
_MOST_VIDEOS, _MOST_TEXTS = 12, 40
_LINE_STYLES = ("-", "--", ":", "-.")  # The ten colours come round again with the next of these.
_LONGEST_LABEL = 55


@dataclasses.dataclass(frozen=True)
class Timeline:
    """The scores of some texts in a window that slides over a video."""

    starts: np.ndarray  # in seconds, of each window
    ends: np.ndarray
    scores: np.ndarray  # [windows, texts]


def check_plot(path: Path, videos: int, texts: int) -> None:
    """Refuse a chart that could not be drawn, before any video is scored."""
    if path.suffix.lower() not in _FORMATS:
        raise UserError(f"--plot is {path}. Give a file name that ends in {', '.join(_FORMATS)}.")
    if videos > _MOST_VIDEOS or texts > _MOST_TEXTS:
        raise UserError(f"A plot has room for {_MOST_VIDEOS} videos and {_MOST_TEXTS} texts. Give fewer.")
    if not importlib.util.find_spec("matplotlib"):
        raise UserError(f"--plot needs the plot extra. Run {extras.install_command('plot')}")


def write_plot(path: Path, timelines: Mapping[str, Timeline], texts: Sequence[str]) -> None:
    """Draw a panel for each video. A window's score stands at its end."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        figure = Figure((9, 0.6 + 2.8 * len(timelines) + 0.12 * len(texts)), layout="constrained")
        panels = figure.subplots(len(timelines), squeeze=False)[:, 0]
        for axes, (video, timeline) in zip(panels, timelines.items(), strict=True):
            marker = "." if len(timeline.ends) < 40 else ""
            lines = axes.plot(timeline.ends, timeline.scores, marker=marker)
            for number, line in enumerate(lines):
                line.set_linestyle(_LINE_STYLES[number // 10])
            axes.set(title=_label(Path(video).name), xlabel="seconds", ylabel="score")
            axes.grid(alpha=0.3)
        figure.legend(lines, map(_label, texts), loc="outside lower center", ncols=2, frameon=False)
        with outputs.staged(path) as draft, warnings.catch_warnings(record=True, action="always") as caught:
            figure.savefig(draft, format=path.suffix[1:].lower(), dpi=120)
    if path.suffix.lower() != ".svg" and any("Glyph" in str(warning.message) for warning in caught):
        log.warning(f"The font of {path} lacks some of the characters. An SVG uses the fonts of whatever shows it.")


def _label(text: str) -> str:
    """Shorten a text to one printable line, at a space if it has any."""
    text = " ".join(printable(text).split())
    if " " not in text:
        return text[:_LONGEST_LABEL]
    return textwrap.shorten(text, _LONGEST_LABEL, placeholder=" …")
