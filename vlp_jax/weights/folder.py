"""Model folders: a card that describes a model, and its weights.

A workdir holds the same card. So does an exported folder, as a companion to the original's files.

A model folder of version 1 holds these files:

- `model.json`: `format` (`vlp_jax.model`), `version`, `kind` (the model family), `config` (the sizes), `features` (how
  regions were made) and `heads_assumed`.
- `weights.safetensors`: float32 tensors by path, such as `text/trunk/encoder/layer_0/ffn_in/kernel`. Matrices are [in,
  out].
- `vocab.txt` or `tokenizer.json` with `tokenizer_config.json`, or `vocab.json` with `merges.txt`: The tokeniser, if one
  was found.
- `origin.json`, `origin.safetensors`: A converted model's original names, dtypes and ignored tensors, which export
  needs to give the source back.
"""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

from vlp_jax import files, outputs
from vlp_jax.console import log
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.data.tokenizers.byte_pairs import BytePairs, read_raw_vocabulary
from vlp_jax.data.tokenizers.choosing import read_text_tokenizer
from vlp_jax.data.tokenizers.clip_pairs import ClipPairs, is_clip_vocabulary
from vlp_jax.data.tokenizers.from_json import JsonTokenizer
from vlp_jax.data.tokenizers.siglip import SiglipTokenizer
from vlp_jax.errors import UserError
from vlp_jax.hub import Finder
from vlp_jax.weights.origin import Origin, read_origin
from vlp_jax.weights.sources import TorchCheckpoint, file_finder, modern_name
from vlp_jax.weights.tables import Tensors, Weights
from vlp_jax.weights.torch_files import read_tensors, read_wrapped, write_safetensors

FORMAT_VERSION = 1
EXPORT_VERSION = 1
CARD = "model.json"
WEIGHTS = "weights.safetensors"
COMPANION = "vlp_jax.json"

ClipTokenizer = ClipPairs | SiglipTokenizer
Tokenizer = TextTokenizer | BytePairs | ClipTokenizer


@dataclasses.dataclass(frozen=True)
class ModelCard:
    """All that it takes to use a model, apart from its weights."""

    kind: str  # The name of its model family.
    config: dict[str, Any]  # The family's config dataclass, as JSON.
    tokenizer: Tokenizer | None
    features: FeatureInfo | None  # The region features that it was trained on.
    heads_assumed: bool = False  # A PyTorch file without a config does not say how many attention heads it has.

    @property
    def word_pieces(self) -> TextTokenizer | None:
        return self.tokenizer if isinstance(self.tokenizer, TextTokenizer) else None

    @property
    def byte_pairs(self) -> BytePairs | None:
        return self.tokenizer if isinstance(self.tokenizer, BytePairs) else None

    @property
    def clip_pairs(self) -> ClipPairs | None:
        return self.tokenizer if isinstance(self.tokenizer, ClipPairs) else None

    @property
    def clip_tokenizer(self) -> ClipTokenizer | None:
        """The tokeniser of a CLIP or SigLIP."""
        return self.tokenizer if isinstance(self.tokenizer, ClipTokenizer) else None

    def as_json(self) -> dict[str, Any]:
        """Return all fields but the tokeniser, which has files of its own."""
        return {
            "kind": self.kind,
            "config": self.config,
            "features": dataclasses.asdict(self.features) if self.features else None,
            "heads_assumed": self.heads_assumed,
        }

    @classmethod
    def of_json(cls, fields: dict[str, Any], tokenizer: Tokenizer | None, path: Path) -> "ModelCard":
        """Return the card that `as_json` wrote to `path`."""
        try:
            features = FeatureInfo(**fields["features"]) if fields["features"] else None
            return cls(fields["kind"], fields["config"], tokenizer, features, fields["heads_assumed"])
        except (KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from error

    def save(self, folder: Path) -> None:
        if self.tokenizer:
            self.tokenizer.save(folder)
        files.write_json(folder / CARD, files.format_stamp("model", FORMAT_VERSION) | self.as_json())


@dataclasses.dataclass(frozen=True)
class Model:
    """A model in memory: its card and its weights."""

    card: ModelCard
    weights: Weights  # These may lack whole parts, such as heads, which then start fresh.
    step: int = 0  # Set if it is a run's checkpoint.
    origin: Origin | None = None  # Set if it was converted, and not trained since.


def has_card(folder: Path) -> bool:
    """Say whether a folder is our model folder or workdir. UNITER's runs have a model.json too, with no stamp."""
    return (folder / CARD).is_file() and "format" in files.read_json_object(folder / CARD)


def read_card(folder: Path) -> ModelCard:
    """Read the card of a model folder or a workdir, with its tokeniser."""
    fields = files.read_json_object(folder / CARD)
    files.check_format(fields, "model", FORMAT_VERSION, folder / CARD)
    try:
        find = file_finder(str(folder))
        tokenizer = read_tokenizer(find, tokenizer_type_of(find))
    except (KeyError, TypeError) as error:
        raise UserError(f"The tokeniser in {folder} is damaged ({error}). Restore it from a copy.") from error
    return ModelCard.of_json(fields, tokenizer, folder / CARD)


def tokenizer_type_of(find: Finder) -> type[Tokenizer]:
    """Return the class that reads the tokeniser among a model's files. A card does not record it."""
    if SiglipTokenizer.is_among(find):
        return SiglipTokenizer
    vocabulary = None if JsonTokenizer.is_saved_among(find) else read_raw_vocabulary(find)
    if vocabulary is None:
        return TextTokenizer
    return ClipPairs if is_clip_vocabulary(vocabulary) else BytePairs


def read_tokenizer(find: Finder, tokenizer_type: Any) -> Tokenizer | None:
    """Read the tokeniser of this type among a model's files, or return None if there is none."""
    return read_text_tokenizer(find) if tokenizer_type is TextTokenizer else tokenizer_type.read(find)


def save_model(model: Model, folder: Path) -> None:
    """Write a new model folder, whole or not at all."""
    outputs.require_vacant(folder)
    with outputs.staged(folder) as draft:
        model.card.save(draft)
        write_safetensors(draft / WEIGHTS, model.weights)
        if model.origin:
            model.origin.save(draft)


def read_model(folder: Path, *, lazy: bool = False, card: ModelCard | None = None) -> Model:
    """Read a model folder, apart from a `card` that the caller has read already.

    With `lazy`, all its weights stay in their file until they are used.
    """
    card = card or read_card(folder)
    weights = read_wrapped(folder / WEIGHTS)[0] if lazy else read_tensors(folder / WEIGHTS)
    return Model(card, weights, origin=read_origin(folder))


def write_companion(folder: Path, card: ModelCard, tensors: Tensors) -> None:
    """Write a card beside exported tensors, so that import restores what the original's files cannot say."""
    fields = card.as_json() | {"shapes_sha256": _shapes_checksum(tensors)}
    files.write_json(folder / COMPANION, files.format_stamp("export", EXPORT_VERSION) | fields)


def read_companion(source: TorchCheckpoint, family_name: str, *, plain: bool, overridden: bool) -> ModelCard | None:
    """Return the card that export wrote beside a checkpoint, unless it does not fit or it is `overridden`.

    It holds for any file in its folder with the same names and shapes, such as one that was trained further.
    A `plain` checkpoint is one whose config.json names its family.
    """
    path = source.shards[0].with_name(COMPANION)
    # The hub is not asked about a plain backbone: its config says all, and `transformers` would not have cached ours.
    if not plain:
        path = source.find(COMPANION) or path
    if not path.is_file():
        return None
    fields = files.read_json_object(path)
    files.check_format(fields, "export", EXPORT_VERSION, path)
    card = ModelCard.of_json(fields, None, path)
    if (card.kind, fields.get("shapes_sha256")) != (family_name, _shapes_checksum(source.tensors)):
        log.warning(f"{path} describes another model than {source.origin}, so its settings are not used.")
    elif overridden:
        log.warning(f"With --heads or --model-config, the settings in {path} are not used.")
    else:
        log.info(f"{source.origin}: with the settings in {COMPANION}")
        return card
    return None


def _shapes_checksum(tensors: Tensors) -> str:
    shapes = sorted((modern_name(name), tensor.shape) for name, tensor in tensors.items())
    return hashlib.sha256(repr(shapes).encode()).hexdigest()
