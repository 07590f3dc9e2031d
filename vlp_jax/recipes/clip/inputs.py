"""One split of captioned pictures as the towers read it: whole, cropped and flipped, or as cached states."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

from vlp_jax.backbones.clip.config import ClipConfig
from vlp_jax.backbones.clip.inputs import fit_picture
from vlp_jax.data.cached import CachedArrays
from vlp_jax.data.captions.pictures import Pictures
from vlp_jax.data.packing import Pack, pad
from vlp_jax.data.texts import equal_text_index, final_mark_ids
from vlp_jax.errors import UserError
from vlp_jax.iterators import load_ahead
from vlp_jax.metrics.relevance import Relevance
from vlp_jax.pixeltext.crops import random_box
from vlp_jax.pixeltext.inputs import TowerInputs, tokenised
from vlp_jax.prepare.images import image_or_reason
from vlp_jax.recipes.clip.settings import PictureData
from vlp_jax.weights.folder import ClipTokenizer


class SplitInputs(TowerInputs):
    """The inputs of one split of captioned pictures."""

    def __init__(self, pictures: Pictures, tokenizer: ClipTokenizer, config: ClipConfig) -> None:
        inputs = (pictures.fingerprint, tokenizer.fingerprint, config.positions, config.siglip)
        super().__init__(CachedArrays("clip-tokens", inputs, lambda: tokenised(pictures.texts(), tokenizer, config)))
        self.pictures = pictures
        self._config = config
        marks = final_mark_ids(tokenizer.spellings())
        owners = pictures.caption_images
        self._equal_texts = equal_text_index(inputs, self.caption_tokens(), marks, owners, len(pictures))

    @property
    def relevance(self) -> Relevance:
        return Relevance.of(self.pictures.caption_images, len(self.pictures), self._equal_texts)

    @property
    def picture_count(self) -> int:
        return len(self.pictures)

    @property
    def pictures_fingerprint(self) -> str:
        return self.pictures.pictures_fingerprint

    def pictures_from(self, first: int) -> Iterator[np.ndarray]:
        return load_ahead(self.pixels, range(first, len(self.pictures)))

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

    def _decoded(self, picture: int) -> Image.Image:
        image = image_or_reason(self.pictures.file(picture), None)
        if isinstance(image, str):
            name = self.pictures.names()[picture]
            raise UserError(f"The picture {name} cannot be read: {image}. Restore it, or prepare the data set again.")
        return image
