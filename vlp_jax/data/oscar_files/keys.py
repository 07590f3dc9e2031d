"""Oscar's `torch.save` files, whose image keys are now numbers and now text."""

import json
from pathlib import Path
from typing import Any

from vlp_jax.data.annotations.entries import id_key
from vlp_jax.data.pickles import read_saved
from vlp_jax.errors import UserError


def read_by_image(path: Path, what: str) -> dict[str, Any]:
    """A `torch.save` file that gives `what` for each image, in the file's order."""
    saved = read_saved(path)
    if not isinstance(saved, dict) or not saved:
        raise UserError(f"{path} must hold a dict from image keys to {what}, and not an empty one. Check the path.")
    by_image = {}
    for spelling, value in saved.items():
        if (key := id_key(spelling)) in by_image:
            raise UserError(f"{path} has the image {key} twice, in two spellings. Keep one.")
        by_image[key] = value
    return by_image


def as_list(value: Any) -> list[Any] | None:
    """A list, which may have been saved as a JSON string. None for anything else."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return None
    return list(value) if isinstance(value, list | tuple) else None
