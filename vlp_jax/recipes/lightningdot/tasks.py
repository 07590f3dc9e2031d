"""A captioning model's captions of each image, which fine-tuning may mix into its scores."""

import copy
import dataclasses
import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vlp_jax import files
from vlp_jax.data.formats.entries import id_key
from vlp_jax.data.layout import Pack, pad
from vlp_jax.data.streams import PackPlan
from vlp_jax.data.tokenizers.wordpiece import WordPiece
from vlp_jax.errors import UserError, some
from vlp_jax.regiontext.packs import Example
from vlp_jax.regiontext.tasks import PairTask, other_captions, other_images, with_wrong_captions, with_wrong_images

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


@dataclasses.dataclass
class ContrastTask(PairTask):
    """Pairs that are each other's negatives. If texts repeat, a pack also says which shared texts each one has."""

    contrasts = True

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        pack = super().load(plan, rng)
        if self.text_slots:
            caption_N, image_N, capacity = plan.drawn["item"].ravel(), plan.drawn["image"].ravel(), len(pack["real"])
            pack["caption_text"] = pad(self.relevance.texts(caption_N), capacity, np.int32)
            pack["image_texts"] = pad(self.relevance.image_texts(image_N, self.text_slots), capacity, np.int32)
        return pack


@dataclasses.dataclass
class FineTuningTask(ContrastTask):
    generated: GeneratedCaptions | None = None

    @property
    def fingerprint(self) -> str:
        return super().fingerprint + (self.generated.fingerprint if self.generated else "")

    def lengths(self, item: np.ndarray, image: np.ndarray) -> dict[str, np.ndarray]:
        return super().lengths(item, image) | ({"generated": self.generated.lengths(image)} if self.generated else {})

    def sample(self, plan: PackPlan, rng: np.random.Generator) -> list[Example]:
        examples, generated = super().sample(plan, rng), self.generated
        return [dataclasses.replace(e, generated=generated[e.image]) for e in examples] if generated else examples


@dataclasses.dataclass
class HardNegativeTask(FineTuningTask):
    """A `MinedTask`. Until it has a table its negatives are random, which is what its shape is worked out from."""

    negatives: int = 1
    table: np.ndarray | None = None  # from `mine_negatives`, over this task's examples
    recombines = True

    def with_mined(self, table: np.ndarray) -> "HardNegativeTask":
        task = copy.copy(self)
        task.table = table
        return task

    def choose(self, examples: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        caption_N, image_N = super().choose(examples, rng)
        if self.table is None:
            caption_NK = other_captions(self, image_N, self.negatives, rng)
            image_NK = other_images(self, caption_N, self.negatives, rng)
        else:
            caption_NK = with_wrong_captions(self, image_N, self.items[self.table[examples, 0]], rng)
            image_NK = with_wrong_images(self, caption_N, self.table[examples, 1], rng)
        return np.column_stack([caption_N, caption_NK]), np.column_stack([image_N, image_NK])
