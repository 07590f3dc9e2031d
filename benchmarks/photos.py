"""Synthetic JPEG files with the sizes of real photos."""

from pathlib import Path

import numpy as np
from PIL import Image

# Like Flickr8k's. The counts fill our batches, as all but the last few of a shard are filled.
_SIZES = {(500, 333): 8, (500, 375): 8, (333, 500): 4, (375, 500): 4}


def write_photos(folder: Path, copies: int) -> list[str]:
    """Smooth colours under some grain, which gives files of a photo's size."""
    folder.mkdir()
    rng, names = np.random.default_rng(0), []
    sizes = [size for size, count in _SIZES.items() for _ in range(copies * count)]
    for number, (width, height) in enumerate(rng.permutation(sizes).tolist()):
        smooth = Image.fromarray(rng.integers(0, 256, (12, 12, 3), np.uint8)).resize((width, height))
        pixels_HW3 = np.asarray(smooth) + rng.normal(0, 12, (height, width, 1))
        names.append(f"{number}.jpg")
        Image.fromarray(pixels_HW3.clip(0, 255).astype(np.uint8)).save(folder / names[-1], quality=95)
    return names
