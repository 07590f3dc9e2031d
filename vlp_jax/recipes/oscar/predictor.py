"""Oscar's models, applied to a caller's images: one captions them, and one matches them with texts."""

import dataclasses
import functools
import zlib
from collections.abc import Iterable
from typing import Any, ClassVar, NoReturn

import numpy as np
import pydantic

from vlp_jax.console import log
from vlp_jax.data import layout
from vlp_jax.data.captions.pairs import Pairs
from vlp_jax.data.layout import Pack
from vlp_jax.data.planning import PackShape, Rows, round_up
from vlp_jax.data.streams import PackPlan
from vlp_jax.errors import UserError
from vlp_jax.inference.batching import GivenPairs, StoredRegions, paired
from vlp_jax.inference.predictor import checked_options, listed
from vlp_jax.inference.regions import PairModel, Picture, RegionTextPredictor, is_feature_file
from vlp_jax.recipes.oscar.evaluation import captions_by_image
from vlp_jax.recipes.oscar.generation import Generator
from vlp_jax.recipes.oscar.model import Oscar
from vlp_jax.recipes.oscar.objectives import match_scores
from vlp_jax.recipes.oscar.settings import CaptionDecodingSettings, SamplingSettings
from vlp_jax.recipes.oscar.starting import needs_tags, with_length
from vlp_jax.recipes.oscar.views import ContextView, MatchView
from vlp_jax.recipes.oscar.weights import OSCAR
from vlp_jax.regiontext.packs import Selection
from vlp_jax.regiontext.tasks import PairTask
from vlp_jax.train.precision import activation_dtype
from vlp_jax.weights.folder import Model, ModelCard

_IMAGES_PER_PACK = 16


@dataclasses.dataclass(frozen=True)
class Caption:
    text: str
    conf: float  # the exponential of its score, which is a log-probability per token
    others: tuple["Caption", ...] = ()  # the next best beams, or the further samples

    def __str__(self) -> str:
        return self.text


class _OscarPredictor(RegionTextPredictor):
    kind = OSCAR
    task: ClassVar[str]

    def __init__(self, name: str, model: Model) -> None:
        super().__init__(name, model)
        self._module, self._warned = Oscar(with_length(self._config, None), dtype=activation_dtype("auto")), False

    @classmethod
    def suits(cls, card: ModelCard) -> bool:
        return super().suits(card) and OSCAR.config_of(card).task == cls.task

    @property
    def _needs_tags(self) -> bool:
        return needs_tags(self._config, self._model.card.features)

    def _check_split(self, pairs: Pairs, place: str) -> None:
        if self._needs_tags and not pairs.tag_lengths.any():
            self._refuse_untagged(place)

    def _refuse_untagged(self, place: object) -> NoReturn:
        raise UserError(
            f"{self._name} was trained with its images' tags, and {place} has none. Give features with tags, "
            "or fine-tune the model without them: --config.init=MODEL --config.model.add_od_labels=False."
        )

    def _seen(self, images: Iterable[Picture]) -> list[StoredRegions]:
        """The tags are read before the regions are cut to the model's number."""
        images, seen = listed(images, Picture, "image", "a path or a Pillow image"), []
        for number, found in enumerate(self.regions_of(images)):
            tags = found.tag_pieces if isinstance(found, StoredRegions) else self._encode([" ".join(found.tags)])[0]
            seen.append(StoredRegions.of(self._fitted(found, number), tags))
        files = [one for image, one in zip(images, seen, strict=True) if is_feature_file(image)]
        if files and self._needs_tags and not any(len(one.tag_pieces) for one in files):
            self._refuse_untagged(next(filter(is_feature_file, images)))
        if self._config.lengths.tags and not self._warned and any(not len(one.tag_pieces) for one in seen):
            self._warned = True
            log.warning(f"Some images have no tags, so {self._name} goes by their regions alone.")
        return seen


class _Search(CaptionDecodingSettings):
    num_beams: int = pydantic.Field(5, ge=1, le=64)
    images_per_pack: int = pydantic.Field(_IMAGES_PER_PACK, ge=1, le=4096)
    max_gen_length: int | None = pydantic.Field(None, ge=3)


class _Sampling(SamplingSettings):
    count: int = pydantic.Field(1, ge=1, le=64)
    seed: int = pydantic.Field(0, ge=0, lt=2**31)
    max_gen_length: int | None = pydantic.Field(None, ge=3)


@dataclasses.dataclass
class _SeededTask(PairTask):
    """An image's samples depend on the seed and on that image, and not on the others that it is given with."""

    seed: int

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        contents = (self.pairs.regions(image).features_RD.tobytes() for image in plan.drawn["image"])
        seeds = layout.pad([(self.seed, zlib.crc32(content)) for content in contents], self.shape.examples, np.uint32)
        return super().load(plan, rng) | {"seeds": seeds}


class Captioner(_OscarPredictor):
    """An Oscar model that was trained for captioning."""

    task = "captioning"

    def caption(self, images: Iterable[Picture], **options: Any) -> list[Caption]:
        """By beam search. The options are `max_gen_length` and those of `config.decoding`, with 5 beams by default."""
        given = checked_options(_Search, options)
        generator = self._generator(given.max_gen_length)
        search = functools.partial(generator.search, given)
        return self._decode(repr(given), search, generator, images, given.images_per_pack)

    def sample(self, images: Iterable[Picture], **options: Any) -> list[Caption]:
        """At random. The options are `count`, `seed`, `max_gen_length` and those of `config.sampling`."""
        given = checked_options(_Sampling, options)
        generator, shaping = self._generator(given.max_gen_length), given.shaping
        sample = functools.partial(generator.sample, shaping, given.count)
        name = (shaping, given.count, generator.length)
        return self._decode(repr(name), sample, generator, images, _IMAGES_PER_PACK, given.seed)

    def _generator(self, length: int | None) -> Generator:
        config = with_length(self._config, length)
        return Generator(self._module.clone(config=config), self.tokenizer, config.lengths.generated)

    def _decode(
        self, options: str, decode: Any, generator: Generator, images: Iterable[Picture], most: int, seed: int = 0
    ) -> list[Caption]:
        seen, lengths = self._seen(images), generator.model.config.lengths
        task = _SeededTask(
            Selection(GivenPairs(regions=seen), self.tokenizer, 0, True), ContextView(lengths=lengths), seed
        )
        # The shape follows from the model and a power of four, so most calls compile nothing.
        longest = {"tokens": 1 + lengths.tag_slots, "region_count": self._config.max_regions}
        count = next((size for size in (1, 4) if len(seen) <= size <= most), most)
        task.shape = PackShape(count, {"joint": Rows(count, round_up(sum(longest.values())))}, {}, longest)
        found = dict(
            captions_by_image(self._runner, f"captions_{zlib.crc32(options.encode())}", decode, task, generator)
        )
        return [Caption(*found[i][0], tuple(Caption(*other) for other in found[i][1:])) for i in range(len(seen))]


class Matcher(_OscarPredictor, PairModel):
    """An Oscar model that was trained for retrieval. It has to run once for every pair."""

    task = "retrieval"

    def score(self, texts: Iterable[str], images: Iterable[Picture]) -> np.ndarray:
        """The probability that each text goes with the image at its place. A list of one goes with all of the other.

        A model with one label gives its raw output instead.
        """
        pairs = paired(self._pieces(texts), self._seen(images))
        function, lengths = functools.partial(match_scores, self._module), self._config.lengths
        scores = self._run("pair_scores", function, pairs, MatchView(lengths=lengths), lengths.text).astype(np.float64)
        return scores if self._config.classifier.labels == 1 else np.exp(-np.logaddexp(0, -scores))
