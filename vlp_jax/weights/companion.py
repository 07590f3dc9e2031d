"""The file beside exported weights that holds what the original's files cannot: feature settings and our options."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.sources import Source, modern_name

FORMAT_VERSION = 1
COMPANION = "vlp_jax.json"


def write_companion(folder: Path, card: ModelCard, tensors: Mapping[str, np.ndarray]) -> None:
    fields = card.as_json() | {"shapes_sha256": _digest(tensors)}
    files.write_json(folder / COMPANION, files.format_stamp("export", FORMAT_VERSION) | fields)


def read_companion(source: Source, kind: str, outranked: bool) -> ModelCard | None:
    """It holds for any file in its folder with the same names and shapes, such as one that was trained further."""
    if source.config.get("model_type") == kind:  # Its config says all, and `transformers` would not have cached ours.
        path = source.shards[0].with_name(COMPANION)
    else:
        path = source.find(COMPANION) or source.shards[0].with_name(COMPANION)
    if not path.is_file():
        return None
    fields = files.read_json_object(path)
    files.check_format(fields, "export", FORMAT_VERSION, path)
    card = ModelCard.of_json(fields, None, path)
    if (card.kind, fields.get("shapes_sha256")) != (kind, _digest(source.tensors)):
        log.warning(f"{path} describes another model than {source.origin}, so its settings are not used.")
    elif outranked:
        log.warning(f"With --heads or --model-config, the settings in {path} are not used.")
    else:
        log.info(f"{source.origin}: with the settings in {COMPANION}")
        return card
    return None


def _digest(tensors: Mapping[str, np.ndarray]) -> str:
    shapes = sorted((modern_name(name), tensor.shape) for name, tensor in tensors.items())
    return hashlib.sha256(repr(shapes).encode()).hexdigest()
