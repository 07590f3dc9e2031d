"""The base of the trunks on CLIP's towers, which read pixels.

Shapes: N examples, L tokens, D a width.
"""

import abc
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from vlp_jax.backbones.clip.model import Clip, TowerState
from vlp_jax.data.packing import Pack, pad
from vlp_jax.data.streams import Task
from vlp_jax.errors import UserError
from vlp_jax.heads.targets import SplitListing
from vlp_jax.heads.tasks import RowLoader, RowTask
from vlp_jax.heads.trunk import REGION_FEATURES, TOKEN_FEATURES, Arrays, Trunk
from vlp_jax.inference.batching import Buckets
from vlp_jax.inference.predictor import checked_texts
from vlp_jax.nn.answering import Inputs
from vlp_jax.nn.parameters import Params, shapes_of
from vlp_jax.pixeltext.frozen import cache_frozen_layers, cached_state
from vlp_jax.pixeltext.inputs import TowerInputs, tokenised
from vlp_jax.pixeltext.starting import tokenizer_of
from vlp_jax.train.recipe import Training, bound, layer_number
from vlp_jax.weights.folder import ModelCard, Tokenizer
from vlp_jax.weights.tables import Weights


class PixelTrunk(Trunk):
    """A trunk whose `network` is a `Clip`. This class has the text's side, and a subclass that of the pictures."""

    network: Clip
    examples_at_once = 8  # of a caller's

    def __init__(self, name: str, card: ModelCard, inputs: Inputs, dropout: float, dtype: DTypeLike) -> None:
        super().__init__(name, card, inputs, dropout, dtype)
        assert card.clip_tokenizer
        self.tokenizer = card.clip_tokenizer
        self.opened: dict[str, TowerInputs] = {}  # The splits in use, which a subclass enters.
        self.cached_layers: dict[str, int] = {}  # By tower, how many layers a pack's cached states have passed.
        self.widths = {"pooled": (self.reads_text + self.reads_pictures) * self.config.embed_width}
        if self.reads_text:
            self.widths |= {"text": self.config.embed_width, "tokens": self.config.text.width}
        if self.reads_pictures:
            self.widths |= {"image": self.config.embed_width, "regions": self.config.image.width}

    @abc.abstractmethod
    def text_vectors(self, model: Any, state: TowerState) -> jax.Array:
        """Return the bound model's vectors of texts that have come so far in their tower."""

    @abc.abstractmethod
    def picture_features(self, model: Any, pack: Pack) -> Arrays:
        """Return `image`, `regions` and `region_mask`."""

    @abc.abstractmethod
    def picture_loader(self, images: Iterable[Any]) -> tuple[RowLoader, int]:
        """Check a caller's pictures, and return what reads them, and their number."""

    @property
    @abc.abstractmethod
    def region_layers(self) -> int:
        """How many of the image tower's layers lie below the states that a head gets as `regions`."""

    @property
    def towers(self) -> Clip:
        """The part of the network whose frozen layers can be cached."""
        return self.network

    @classmethod
    def tokenizer_of(cls, name: str, card: ModelCard, named: str) -> Tokenizer:
        return tokenizer_of(name, card, named)

    def encode(self, params: Params, pack: Pack, training: Training | None, wanted: Collection[str]) -> Arrays:
        """Return all features. They lie on the way to the vectors, and the compiler drops those that are not read."""
        model = bound(self.network, params, training)
        features: Arrays = {}
        if self.reads_text:
            features |= self._text_features(model, pack)
        if self.reads_pictures:
            features |= self.picture_features(model, pack)
        vectors = [features[name] for name in ("text", "image") if name in features]
        return features | {"pooled": jnp.concatenate(vectors, axis=1)}

    def _text_features(self, model: Clip, pack: Pack) -> Arrays:
        """Return `text`, and as `tokens` the states that enter the last block, which computes only one position."""
        ids_NL = pack["ids"]
        state = model.text_input(ids_NL)
        if "text_states" in pack:
            state = cached_state(model, "text", self.cached_layers["text"], pack["text_states"], ids_NL)
        state = model.text(state, self.config.text.layers)
        end_N = (ids_NL == self._end_mark).argmax(1)
        return {
            "text": self.text_vectors(model, state),
            "tokens": state.states.reshape(len(ids_NL), -1, state.states.shape[-1]),
            "token_mask": jnp.arange(ids_NL.shape[1]) <= end_N[:, None],
        }

    @functools.cached_property
    def _end_mark(self) -> int:
        return self.tokenizer.encode([""], self.config.positions)[0][-1]

    def split_task(
        self, inputs: TowerInputs, load_pictures: RowLoader, listing: SplitListing, size: int, fingerprint: str
    ) -> Task:
        """Return the task of a split, given what reads its pictures or clips."""
        towers: list[tuple[RowLoader, np.ndarray]] = []
        if self.reads_text:
            towers.append((inputs.text_arrays, inputs.caption_texts))
        if self.reads_pictures:
            towers.append((load_pictures, listing.text_images if self.reads_text else np.arange(len(listing.images))))
        return RowTask(towers, size, fingerprint)

    def task_of(self, texts: Iterable[str], images: Iterable[Any]) -> Task:
        loaders = []
        if self.reads_text:
            loaders.append(self._text_loader(texts))
        if self.reads_pictures:
            loaders.append(self.picture_loader(images))
        counts = [count for _, count in loaders]
        several = {count for count in counts if count != 1}
        if len(several) > 1:
            raise UserError(f"There are {counts[0]} texts and {counts[1]} images. Give as many of each, or one.")
        examples = max(several, default=1)
        size = Buckets(1, largest=self.examples_at_once).fit(examples)
        return RowTask([(load, np.arange(examples).clip(max=count - 1)) for load, count in loaders], size)

    def _text_loader(self, texts: Iterable[str]) -> tuple[RowLoader, int]:
        texts = [text.encode(errors="replace").decode() for text in checked_texts(texts)]
        self.require_readable(texts)
        tokens = tokenised(texts or [""], self.tokenizer, self.config)

        def load(numbers: np.ndarray, capacity: int) -> Pack:
            return {"ids": pad(tokens["ids"][tokens["caption_texts"][numbers]], capacity, np.int32)}

        return load, len(texts)

    def require_readable(self, texts: Sequence[str]) -> None:
        """Refuse texts that the tokeniser would lose."""
        if self.reads_text and texts:
            self.tokenizer.require_readable(texts, self.name)

    def cache_frozen(self, frozen: Callable[[], Weights], wanted: Collection[str]) -> None:
        weights = frozen()
        trained = [path for path in shapes_of(self.towers) if path not in weights]
        most = {}  # The cache must not reach beyond the states that the head reads.
        if self.reads_text:
            most["text"] = self.config.text.layers if TOKEN_FEATURES & set(wanted) else self.config.text.depth
        if self.reads_pictures:
            most["image"] = self.region_layers if REGION_FEATURES & set(wanted) else self.config.image.depth
        for tower, limit in most.items():
            blocks = self.config.tower(tower).layers
            layers = [layer_number(path, blocks) for path in trained if path.startswith(f"{tower}/")]
            if stop := min([limit, *layers]):
                self.cached_layers[tower] = stop
        if self.cached_layers:
            cache_frozen_layers(self.towers, weights, self.cached_layers, self.opened)
