"""The tasks of LightningDOT's contrastive loss, and the generated captions that fine-tuning may mix into its scores."""

import dataclasses
import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vlp_jax import files
from vlp_jax.data.formats.entries import id_key
from vlp_jax.data.packing import Pack, pad
from vlp_jax.data.streams import PackPlan
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.errors import UserError, some
from vlp_jax.regiontext.mining import MinedPairs
from vlp_jax.regiontext.packs import Example
from vlp_jax.regiontext.tasks import PairTask

_KEY = "caption_multiple"


@dataclasses.dataclass
class ContrastTask(PairTask):
    """Pairs that are each other's negatives. If texts repeat, a pack also says which shared texts each one has."""

    contrasts = True
    taught = True

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        pack = super().load(plan, rng)
        if self.text_slots:
            caption_N, image_N = plan.drawn["item"].ravel(), plan.drawn["image"].ravel()
            capacity = len(pack["real"])
            pack["caption_text"] = pad(self.relevance.texts(caption_N), capacity, np.int32)
            pack["image_texts"] = pad(self.relevance.image_texts(image_N, self.text_slots), capacity, np.int32)
        return pack


@dataclasses.dataclass
class FineTuningTask(ContrastTask):
    """Contrasted pairs, whose images may bring generated captions in a stream of their own."""

    generated: "GeneratedCaptions | None" = None

    @property
    def fingerprint(self) -> str:
        return super().fingerprint + (self.generated.fingerprint if self.generated else "")

    def lengths(self, item: np.ndarray, image: np.ndarray) -> dict[str, np.ndarray]:
        return super().lengths(item, image) | ({"generated": self.generated.lengths(image)} if self.generated else {})

    def sample(self, plan: PackPlan, rng: np.random.Generator) -> list[Example]:
        examples = super().sample(plan, rng)
        if not self.generated:
            return examples
        return [dataclasses.replace(example, generated=self.generated[example.image]) for example in examples]


@dataclasses.dataclass
class HardNegativeTask(FineTuningTask, MinedPairs):
    """Contrasted pairs, each followed by its mined negatives."""


@dataclasses.dataclass(frozen=True)
class GeneratedCaptions:
    """A captioning model's captions, as one sequence for each image: [CLS] first [SEP] second [SEP] ..."""

    ids: np.ndarray
    starts: np.ndarray

    def __getitem__(self, image: int) -> np.ndarray:
        return self.ids[self.starts[image] : self.starts[image + 1]]

    def lengths(self, image: np.ndarray) -> np.ndarray:
        return self.starts[image + 1] - self.starts[image]

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.ids.tobytes()).hexdigest()


def read_generated(path: Path, images: Sequence[str], tokenizer: TextTokenizer, positions: int) -> GeneratedCaptions:
    """Read the captions of the named images from a JSON file, and cut each image's sequence to `positions` ids."""
    entries = files.read_json_object(path)
    by_key = {id_key(name): entry for name, entry in entries.items()}
    entries = {name: by_key[id_key(name)] for name in images if id_key(name) in by_key} | entries
    if absent := [name for name in images if name not in entries]:
        raise UserError(f"{path} has no captions for {some(absent, 3)}. Add them, under the data set's image names.")
    encode = tokenizer.encoder()
    sequences = []
    for name in images:
        texts = entries[name].get(_KEY) if isinstance(entries[name], dict) else entries[name]
        texts = [texts] if isinstance(texts, str) else texts
        if not (isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts)):
            raise UserError(f'{path}: {name} has no captions. Write them as {{"{_KEY}": ["a dog", "a pet"]}}.')
        ids = [tokenizer.cls_id]
        for pieces in encode(texts):
            ids += [*pieces, tokenizer.sep_id]
        sequences.append(np.array(ids[:positions], np.int32))
    return GeneratedCaptions(np.concatenate(sequences), np.cumsum([0, *map(len, sequences)]))
