"""One split as the towers read it: pixels and token ids, or else the cached states of the frozen layers."""

import numpy as np
from PIL import Image

from vlp_jax.backbones.clip.config import ClipConfig
from vlp_jax.backbones.clip.inputs import fit_picture, token_rows
from vlp_jax.console import log
from vlp_jax.data.cached import CachedArrays
from vlp_jax.data.cached_rows import CachedRows
from vlp_jax.data.captions.pictures import Pictures
from vlp_jax.data.packing import Pack, pad, round_up
from vlp_jax.data.texts import equal_text_index, final_mark_ids
from vlp_jax.errors import UserError
from vlp_jax.metrics.relevance import Relevance
from vlp_jax.pixeltext.crops import random_box
from vlp_jax.prepare.images import image_or_reason
from vlp_jax.recipes.clip.settings import PictureData
from vlp_jax.weights.folder import ClipTokenizer

_TEXTS_AT_ONCE = 10_000


class SplitInputs:
    """The inputs of one split. A *text* is a distinct row of token ids, which equal captions share."""

    def __init__(self, pictures: Pictures, tokenizer: ClipTokenizer, config: ClipConfig) -> None:
        self.pictures = pictures
        self.states: dict[str, CachedRows] = {}  # by tower, once its frozen layers are cached
        self._config = config
        inputs = (pictures.fingerprint, tokenizer.fingerprint, config.positions, config.siglip)
        self.tokens = CachedArrays("clip-tokens", inputs, lambda: _tokenised(pictures.texts(), tokenizer, config))

        def words(text: int) -> np.ndarray:
            return self.tokens["ids"][text, : self.tokens["lengths"][text] - 1]  # without the end mark

        marks = final_mark_ids(tokenizer.spellings())
        owners = pictures.caption_images
        self._equal_texts = equal_text_index(inputs, map(words, self.caption_texts), marks, owners, len(pictures))

    @property
    def caption_texts(self) -> np.ndarray:
        """The number of each caption's text."""
        return self.tokens["caption_texts"]

    @property
    def relevance(self) -> Relevance:
        return Relevance.of(self.pictures.caption_images, len(self.pictures), self._equal_texts)

    def pixels(self, picture: int) -> np.ndarray:
        """Return a whole picture at the model's size."""
        return fit_picture(self._decoded(picture), self._config)

    def picture_arrays(self, pictures: np.ndarray, capacity: int) -> Pack:
        """Return a pack's arrays for the image tower."""
        if "image" in self.states:
            return {"image_states": self.states["image"].read(pictures, capacity)}
        return {"pixels": pad([self.pixels(picture) for picture in pictures.tolist()], capacity, np.uint8)}

    def augmented_arrays(
        self, pictures: np.ndarray, capacity: int, settings: PictureData, rng: np.random.Generator
    ) -> Pack:
        """Return a pack's arrays for the image tower, with the random crops and flips that the settings ask for."""
        rows = []
        for image in map(self._decoded, pictures.tolist()):
            crops = settings.smallest_crop < 1
            box = random_box(image.height, image.width, settings.smallest_crop, rng) if crops else None
            pixels_HWC = fit_picture(image, self._config, box)
            rows.append(pixels_HWC[:, ::-1] if settings.flip and rng.random() < 0.5 else pixels_HWC)
        return {"pixels": pad(rows, capacity, np.uint8)}

    def text_arrays(self, texts: np.ndarray, capacity: int) -> Pack:
        """Return a pack's arrays for the text tower."""
        arrays = {"ids": pad(self.tokens["ids"][texts], capacity, np.int32)}
        if "text" in self.states:
            arrays["text_states"] = self.states["text"].read(texts, capacity)
        return arrays

    def _decoded(self, picture: int) -> Image.Image:
        image = image_or_reason(self.pictures.file(picture), None)
        if isinstance(image, str):
            name = self.pictures.names()[picture]
            raise UserError(f"The picture {name} cannot be read: {image}. Restore it, or prepare the data set again.")
        return image


def _tokenised(captions: list[str], tokenizer: ClipTokenizer, config: ClipConfig) -> dict[str, np.ndarray]:
    """Return the distinct rows of ids with their lengths, and the row of each caption."""
    batches = (captions[start : start + _TEXTS_AT_ONCE] for start in range(0, len(captions), _TEXTS_AT_ONCE))
    rows_NL = np.concatenate([token_rows(tokenizer, batch, config) for batch in batches])
    ids_UL, text_N = np.unique(rows_NL, axis=0, return_inverse=True)
    (end_mark,) = tokenizer.encode([""], config.positions)[0][-1:]
    length_U = 1 + (ids_UL == end_mark).argmax(1)
    if full := int((length_U == config.positions).sum()):
        log.info(f"{full:,} texts fill the model's {config.positions} positions. Any longer are cut to that length.")
    if not config.siglip:  # Nothing after CLIP's end mark is read.
        ids_UL = ids_UL[:, : round_up(int(length_U.max()), 8)]
    return {"ids": ids_UL, "lengths": length_U, "caption_texts": text_N.ravel()}
