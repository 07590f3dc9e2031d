"""A captioning model's captions of each image, which fine-tuning may mix into its scores."""

import dataclasses
import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vlp_jax import files
from vlp_jax.data.annotations.entries import id_key
from vlp_jax.data.tokenizer import WordPiece
from vlp_jax.errors import UserError, some

_KEY = "caption_multiple"


@dataclasses.dataclass(frozen=True)
class GeneratedCaptions:
    """Per image, the sequence [CLS] first [SEP] second [SEP] ..."""

    ids: np.ndarray
    starts: np.ndarray

    def __getitem__(self, image: int) -> np.ndarray:
        return self.ids[self.starts[image] : self.starts[image + 1]]

    def lengths(self, image: np.ndarray) -> np.ndarray:
        return self.starts[image + 1] - self.starts[image]

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.ids.tobytes()).hexdigest()


def read_generated(path: Path, images: Sequence[str], tokenizer: WordPiece, positions: int) -> GeneratedCaptions:
    stated = files.read_json_object(path)
    by_key = {id_key(name): value for name, value in stated.items()}
    listed = {name: by_key[id_key(name)] for name in images if id_key(name) in by_key} | stated
    if absent := [name for name in images if name not in listed]:
        raise UserError(f"{path} has no captions for {some(absent, 3)}. Add them, under the data set's image names.")
    encode, sequences = tokenizer.encoder(), []
    for name in images:
        texts = listed[name].get(_KEY) if isinstance(listed[name], dict) else listed[name]
        texts = [texts] if isinstance(texts, str) else texts
        if not (isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts)):
            raise UserError(f'{path}: {name} has no captions. Write them as {{"{_KEY}": ["a dog", "a pet"]}}.')
        ids = [tokenizer.ids["[CLS]"], *(i for pieces in encode(texts) for i in (*pieces, tokenizer.ids["[SEP]"]))]
        sequences.append(np.array(ids[:positions], np.int32))
    return GeneratedCaptions(np.concatenate(sequences), np.cumsum([0, *map(len, sequences)]))
