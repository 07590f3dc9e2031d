"""Synthetic data for the demos: drawings of coloured shapes, with captions."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.data.store import StoredExample

SHAPES = "demo:shapes"  # the value of data.path that asks for this data

_SPLITS = {"train": 2000, "val": 100, "test": 200}
COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 180, 60),
    "blue": (50, 80, 230),
    "yellow": (235, 220, 50),
    "purple": (160, 50, 200),
    "white": (240, 240, 240),
}
_OUTLINES: dict[str, list[tuple[float, float]]] = {  # in the unit square
    "square": [(0, 0), (1, 0), (1, 1), (0, 1)],
    "triangle": [(0.5, 0), (1, 1), (0, 1)],
    "diamond": [(0.5, 0), (1, 0.5), (0.5, 1), (0, 0.5)],
    "hourglass": [(0, 0), (1, 0), (0, 1), (1, 1)],
}
_THINGS = [(colour, outline) for colour in COLOURS for outline in _OUTLINES]
_OPENINGS = ("", "a drawing of ", "there is ", "the picture shows ")
_CELL, _GRID, _THUMBNAIL, _CAPTIONS = 32, 3, 6, 3
FEATURES = FeatureInfo("demo thumbnails", 3 * _THUMBNAIL**2, 1 + len(_THINGS))


def invent_splits() -> dict[str, list[StoredExample]]:
    """Return the examples of each split, which are the same every time."""
    splits = {}
    for number, (split, size) in enumerate(_SPLITS.items()):
        rng = np.random.default_rng(number)
        splits[split] = [_captioned(f"{split}-{i}", rng) for i in range(size)]
    return splits


def draw(rng: np.random.Generator, shapes: Sequence[tuple[str, str]] = ()) -> Regions:
    """Draw the `shapes`, each a colour and an outline, or else two to four random ones, and return their regions.

    The regions are the whole drawing and each shape, and a feature is a region's thumbnail.
    """
    side = _CELL * _GRID
    canvas = Image.fromarray(rng.integers(0, 60, (side, side, 3), np.uint8))
    if shapes:
        things = np.array([_THINGS.index(shape) for shape in shapes])
    else:
        things = rng.choice(len(_THINGS), rng.integers(2, 5), replace=False)
    boxes = [(0, 0, side, side)]
    for thing, cell in zip(things, rng.permutation(_GRID**2), strict=False):
        colour, outline = _THINGS[thing]
        size = int(rng.integers(_CELL // 2, _CELL))
        x, y = (int(_CELL * index + rng.integers(_CELL - size)) for index in (cell // _GRID, cell % _GRID))
        corners = [(x + u * (size - 1), y + v * (size - 1)) for u, v in _OUTLINES[outline]]
        ImageDraw.Draw(canvas).polygon(corners, fill=COLOURS[colour])
        boxes.append((x, y, x + size, y + size))

    thumbnails = [canvas.resize((_THUMBNAIL, _THUMBNAIL), Image.Resampling.BOX, box) for box in boxes]
    names = [" ".join(_THINGS[thing]) for thing in things]
    return Regions(
        features_RD=np.stack([np.asarray(thumbnail).ravel() for thumbnail in thumbnails]) / 128 - 1,
        boxes_R4=np.array(boxes) / side,
        class_probs_RC=np.eye(1 + len(_THINGS))[[0, *(things + 1)]],
        tags=("drawing", *names),
    )


def redraw(regions: Regions, side: int) -> Image.Image:
    """Return the drawing that `draw` made these regions of, without its noise."""
    canvas = Image.new("RGB", (side, side), (30, 30, 30))
    for name, (left, top, right, bottom) in zip(regions.tags[1:], (side * regions.boxes_R4[1:]).tolist(), strict=True):
        colour, outline = name.split()
        corners = [(left + u * (right - left), top + v * (bottom - top)) for u, v in _OUTLINES[outline]]
        ImageDraw.Draw(canvas).polygon(corners, fill=COLOURS[colour])
    return canvas


def _captioned(name: str, rng: np.random.Generator) -> StoredExample:
    regions = draw(rng)
    return StoredExample(name, regions, {f"{name}-{i}": _describe(regions.tags[1:], rng) for i in range(_CAPTIONS)})


def _describe(names: tuple[str, ...], rng: np.random.Generator) -> str:
    *others, last = (f"a {names[i]}" for i in rng.permutation(len(names)))
    return f"{rng.choice(_OPENINGS)}{', '.join(others)} and {last}"
