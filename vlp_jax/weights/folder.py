"""Model folders: a card that describes the model, and its weights. A workdir holds the same card."""

import dataclasses
from pathlib import Path
from typing import Any

from vlp_jax import files
from vlp_jax.data.byte_pairs import BytePairs, read_byte_pairs, read_listed
from vlp_jax.data.clip_pairs import ClipPairs, is_clips, read_clip_pairs
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.tokenizer import WordPiece, read_tokenizer
from vlp_jax.errors import UserError
from vlp_jax.weights.origin import Origin, read_origin
from vlp_jax.weights.sources import file_finder
from vlp_jax.weights.tables import Weights
from vlp_jax.weights.torch_file import read_tensors
from vlp_jax.weights.torch_writing import write_safetensors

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
