"""Model folders: a card that describes the model, and its weights. A workdir holds the same card."""

import dataclasses
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.tokenizers.byte_pairs import BytePairs, read_byte_pairs, read_listed
from vlp_jax.data.tokenizers.clip_pairs import ClipPairs, is_clips, read_clip_pairs
from vlp_jax.data.tokenizers.wordpiece import WordPiece, read_tokenizer
from vlp_jax.errors import UserError
from vlp_jax.weights.origin import Origin, read_origin
from vlp_jax.weights.sources import TorchCheckpoint, file_finder, modern_name
from vlp_jax.weights.tables import Weights
from vlp_jax.weights.torch_files import read_tensors, write_safetensors

FORMAT_VERSION = 1
CARD, WEIGHTS = "model.json", "weights.safetensors"
Tokenizer = WordPiece | BytePairs | ClipPairs


@dataclasses.dataclass(frozen=True)
class ModelCard:
    """All that it takes to use a model, apart from its weights."""

    kind: str
    config: dict[str, Any]  # the kind's config dataclass, as JSON
    tokenizer: Tokenizer | None
    features: FeatureInfo | None  # of the regions it was trained on
    heads_assumed: bool = False  # a PyTorch file without a config does not say how many attention heads it has

    @property
    def word_pieces(self) -> WordPiece | None:
        return self.tokenizer if isinstance(self.tokenizer, WordPiece) else None

    @property
    def byte_pairs(self) -> BytePairs | None:
        return self.tokenizer if isinstance(self.tokenizer, BytePairs) else None

    @property
    def clip_pairs(self) -> ClipPairs | None:
        return self.tokenizer if isinstance(self.tokenizer, ClipPairs) else None

    def as_json(self) -> dict[str, Any]:
        """All but the tokeniser, which has files of its own."""
        return {
            "kind": self.kind,
            "config": self.config,
            "features": self.features and dataclasses.asdict(self.features),
            "heads_assumed": self.heads_assumed,
        }

    @classmethod
    def of_json(cls, fields: dict[str, Any], tokenizer: Tokenizer | None, path: Path) -> "ModelCard":
        try:
            features = fields["features"] and FeatureInfo(**fields["features"])
            return cls(fields["kind"], fields["config"], tokenizer, features, fields["heads_assumed"])
        except (KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from error

    def save(self, folder: Path) -> None:
        if self.tokenizer:
            self.tokenizer.save(folder)
        files.write_json(folder / CARD, files.format_stamp("model", FORMAT_VERSION) | self.as_json())


@dataclasses.dataclass(frozen=True)
class Model:
    card: ModelCard
    weights: Weights  # may lack whole parts, such as heads, which then start fresh
    step: int = 0  # if it is a run's checkpoint
    origin: Origin | None = None  # if it was converted, and not trained since


def has_card(folder: Path) -> bool:
    """UNITER's runs also write a model.json, which has no format stamp."""
    return (folder / CARD).is_file() and "format" in files.read_json_object(folder / CARD)


def read_card(folder: Path) -> ModelCard:
    fields = files.read_json_object(folder / CARD)
    files.check_format(fields, "model", FORMAT_VERSION, folder / CARD)
    try:
        find = file_finder(str(folder))
        listed = read_listed(find)
        tokenizer = (read_clip_pairs if is_clips(listed) else read_byte_pairs)(find) if listed else read_tokenizer(find)
    except (KeyError, TypeError) as error:
        raise UserError(f"The tokeniser in {folder} is damaged ({error}). Restore it from a copy.") from error
    return ModelCard.of_json(fields, tokenizer, folder / CARD)


def save_model(model: Model, folder: Path) -> None:
    files.require_vacant(folder)
    with files.staged(folder) as draft:
        model.card.save(draft)
        write_safetensors(draft / WEIGHTS, model.weights)
        if model.origin:
            model.origin.save(draft)


def read_model(folder: Path) -> Model:
    return Model(read_card(folder), read_tensors(folder / WEIGHTS), origin=read_origin(folder))


EXPORT_VERSION = 1
COMPANION = "vlp_jax.json"


def write_companion(folder: Path, card: ModelCard, tensors: Mapping[str, np.ndarray]) -> None:
    fields = card.as_json() | {"shapes_sha256": _digest(tensors)}
    files.write_json(folder / COMPANION, files.format_stamp("export", EXPORT_VERSION) | fields)


def read_companion(source: TorchCheckpoint, kind: str, outranked: bool) -> ModelCard | None:
    """It holds for any file in its folder with the same names and shapes, such as one that was trained further."""
    if source.config.get("model_type") == kind:  # Its config says all, and `transformers` would not have cached ours.
        path = source.shards[0].with_name(COMPANION)
    else:
        path = source.find(COMPANION) or source.shards[0].with_name(COMPANION)
    if not path.is_file():
        return None
    fields = files.read_json_object(path)
    files.check_format(fields, "export", EXPORT_VERSION, path)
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
