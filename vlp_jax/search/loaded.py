"""A model on the devices, and how a caller's images become the regions that it reads."""

import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import pydantic
from PIL import Image

from vlp_jax.data.annotations.entries import MAX_CAPTION_CHARACTERS
from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.errors import UserError, closest
from vlp_jax.prepare.detector import Detector
from vlp_jax.prepare.feature_files import read_features
from vlp_jax.prepare.images import UnreadableImageError, read_image
from vlp_jax.prepare.settings import RegionSettings
from vlp_jax.train.evaluation import PackRunner
from vlp_jax.train.mesh import make_mesh
from vlp_jax.weights.convert import Kind, warn_of_assumed_heads
from vlp_jax.weights.folder import Model, ModelCard

Options = TypeVar("Options", bound=pydantic.BaseModel)
Picture = str | os.PathLike | Image.Image | Regions  # A path names a picture or an npz file of features.


class UnreadablePictureError(UserError):
    pass


class Loaded:
    kind: ClassVar[Kind]

    def __init__(self, name: str, model: Model) -> None:
        if model.card.tokenizer is None:
            raise UserError(f"{name} comes without a tokeniser. Convert it with `vlp-jax convert --tokenizer VOCAB`.")
        warn_of_assumed_heads(name, model.card)
        self._name, self._model, self._config = name, model, self.kind.config_of(model.card)
        self._runner = PackRunner(make_mesh()).using(model.weights)

    @classmethod
    def suits(cls, card: ModelCard) -> bool:
        return card.kind == cls.kind.name


class RegionReader(Loaded):
    @functools.cached_property
    def _features(self) -> FeatureInfo:
        return self._model.card.features or FeatureInfo("unknown", self._config.feature_width, 0)

    def regions_of(self, images: Iterable[Picture]) -> list[Regions]:
        """Made as those of the model's training data were."""
        images = listed(images, Picture, "image", "a path or a Pillow image")
        found: dict[int, Any] = {
            i: one if isinstance(one, Regions) else self._stored(one) for i, one in enumerate(images)
        }
        self._require_own_files([found[i] for i, one in enumerate(images) if is_feature_file(one)])
        if photos := [i for i, regions in found.items() if regions is None]:
            found |= self._detector.stream((i, self.picture(images[i])) for i in photos)
        return [found[i] for i in range(len(images))]

    def check_features(self, features: FeatureInfo, data: object = "the data") -> None:
        """Refuse data whose features the model was not trained on."""
        if self._model.card.features:
            self._model.card.features.require_like(features, self._name, data)

    def _require_own_files(self, read: list[Regions]) -> None:
        if not self._features.could_have_made(read):
            raise UserError(
                f"{self._name} reads features from {self._features}, and these npz files are from another detector. "
                "Give images as its training data had them, or fine-tune it on these first (--config.init=MODEL)."
            )

    def _stored(self, image: Any) -> Regions | None:
        if not is_feature_file(image):
            return None
        regions = self._from_file(Path(image).expanduser())
        self._require_width(regions, str(image))
        return regions

    def _from_file(self, path: Path) -> Regions:
        return read_features(path, RegionSettings.of(self._features.settings))

    def picture(self, image: Any) -> Image.Image:
        if isinstance(image, Image.Image):
            return image
        try:
            return read_image(Path(image).expanduser(), self._detector.settings.size)
        except UnreadableImageError as error:
            raise UnreadablePictureError(
                f"{image} cannot be read: {error}. Give a picture such as a JPEG or PNG."
            ) from error

    def _require_width(self, regions: Regions, image: str) -> None:
        width, wanted = regions.features_RD.shape[1], self._config.feature_width
        if width != wanted:
            boxed = " If the last six values of a row are its box, as in Oscar's files, leave them out."
            raise UserError(
                f"{image} has {width}-wide features, but {self._name} reads {wanted}. "
                f"Make them as the model's training data was made.{boxed * (width == wanted + 6)}"
            )

    @property
    def reads_photos(self) -> bool:
        return self._features.from_photos

    def require_detector(self) -> None:
        if not self.reads_photos:
            raise UserError(
                f"{self._name} was trained on features from {self._features}, which cannot be made from photos here. "
                "Give features of that kind: a data set, the originals' files, or npz files."
            )

    @functools.cached_property
    def _detector(self) -> Detector:
        self.require_detector()
        return Detector.from_features(self._features)


def is_feature_file(image: Picture) -> bool:
    return isinstance(image, str | os.PathLike) and os.fspath(image).lower().endswith(".npz")


def listed(given: Any, kind: Any, noun: str, wanted: str) -> list[Any]:
    if isinstance(given, kind) or not isinstance(given, Iterable):
        raise UserError(f"The {noun}s are one {type(given).__name__}. Give a list.")
    items = list(given)
    for number, item in enumerate(items, 1):
        if not isinstance(item, kind):
            raise UserError(f"{noun.capitalize()} {number} is a {type(item).__name__}. Give {wanted}.")
    return items


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def check_lengths(texts: Iterable[str]) -> None:
    if (longest := max(map(len, texts), default=0)) > MAX_CAPTION_CHARACTERS:
        raise UserError(f"A text has {longest:,} characters. Shorten it to {MAX_CAPTION_CHARACTERS:,}.")


def checked_options(kind: type[Options], options: dict[str, Any]) -> Options:
    if unknown := options.keys() - kind.model_fields.keys():
        raise UserError(f"{min(unknown)} is not an option here. {closest(min(unknown), kind.model_fields)}")
    try:
        return kind(**options)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        if not fault["loc"]:
            raise UserError(str(fault["ctx"]["error"])) from error
        raise UserError(f"{fault['loc'][0]}={fault['input']!r} is not allowed. {fault['msg']}.") from error
