"""Oscar's models in use: they caption a caller's images, match them with texts, or answer questions about them."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NoReturn

import numpy as np
import pydantic

from vlp_jax.console import log
from vlp_jax.data import packing
from vlp_jax.data.captions.pairs import Pairs
from vlp_jax.data.packing import Pack, PackShape, Rows, round_up
from vlp_jax.data.streams import PackPlan
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.errors import UserError
from vlp_jax.inference.answering import Answerer
from vlp_jax.inference.batching import Buckets, InMemoryPairs, TaggedRegions
from vlp_jax.inference.predictor import SPLIT, Flag, Request, ResultRow, checked_options, numbered_cells
from vlp_jax.inference.regions import Picture, RegionTextPredictor, Reranker, checked_images, is_feature_file
from vlp_jax.precision import activation_dtype
from vlp_jax.recipes.oscar.generation import CaptionGenerator, captions_by_image
from vlp_jax.recipes.oscar.inputs import needs_tags, with_length
from vlp_jax.recipes.oscar.model import Oscar
from vlp_jax.recipes.oscar.objectives import match_scores
from vlp_jax.recipes.oscar.settings import CaptionDecodingSettings, SamplingSettings
from vlp_jax.recipes.oscar.tasks import ContextView, MatchView
from vlp_jax.recipes.oscar.vqa import reading_of
from vlp_jax.recipes.oscar.weights import OSCAR
from vlp_jax.regiontext.packs import Selection
from vlp_jax.regiontext.tasks import PairTask
from vlp_jax.weights.folder import Model, ModelCard

_IMAGES_PER_PACK = 16
_MOST_SAMPLES = 64
_BEAMS = 5
_BEAMS_TO_RESCORE = 16

_SEARCH_FLAGS = (
    Flag("--num-beams", "beams; 1 is greedy (default: 5, or 16 for a model that rescores them)", int, "N"),
    Flag("--num-keep-best", "how many of the beams to print (default: 1)", int, "N"),
    Flag("--length-penalty", "above 1 favours longer beams (default: 1)", float, "X"),
)
_DECODING_FLAGS = (
    Flag("--repetition-penalty", "above 1 discourages tokens that have been used (default: 1)", float, "X"),
    Flag("--max-gen-length", "the most tokens, plus two (default: as the model was trained)", int, "N"),
)
_SAMPLE = Flag("--sample", "draw so many captions at random, in place of a search", int, "N")
_SAMPLING_FLAGS = (
    Flag("--temperature", "with --sample: divides the logits (default: 1)", float, "X"),
    Flag("--top-k", "with --sample: only so many of the likeliest tokens", int, "N"),
    Flag("--top-p", "with --sample: only the likeliest tokens that make up this probability", float, "X"),
    Flag("--seed", "with --sample (default: 0)", int, "N"),
)


@dataclasses.dataclass(frozen=True)
class Caption:
    """A caption that the model wrote."""

    text: str
    conf: float  # the exponential of its score, which is a log-probability per token
    others: tuple["Caption", ...] = ()  # the next best beams, or the further samples

    def __str__(self) -> str:
        return self.text


class _OscarPredictor(RegionTextPredictor):
    """An Oscar model that was trained for `task`. It reads an image's tags with its regions."""

    families = (OSCAR,)
    task: ClassVar[str]

    def __init__(self, name: str, model: Model) -> None:
        super().__init__(name, model)
        self._module = Oscar(with_length(self.config, None), dtype=activation_dtype("auto"))
        self._needs_tags = needs_tags(self.config, model.card.features)
        self._warned_of_tags = False

    @classmethod
    def suits(cls, card: ModelCard) -> bool:
        return super().suits(card) and OSCAR.config_of(card).task == cls.task

    def _check_split(self, pairs: Pairs, place: str) -> None:
        if self._needs_tags and not pairs.tag_lengths.any():
            self._refuse_untagged(place)

    def _tagged_regions(self, images: Iterable[Picture]) -> list[TaggedRegions]:
        """Return each image's regions and tags. The tags are read before the regions are cut to the model's number."""
        images = checked_images(images)
        tagged = []
        for number, regions in enumerate(self.regions_of(images), 1):
            if isinstance(regions, TaggedRegions):
                tags = regions.tag_pieces
            else:
                (tags,) = self._encode([" ".join(regions.tags)])
            tagged.append(TaggedRegions.of(self._fit(regions, number), tags))
        has_tags = [len(regions.tag_pieces) > 0 for regions in tagged]
        npz_files = [number for number, image in enumerate(images) if is_feature_file(image)]
        if self._needs_tags and npz_files and not any(has_tags[number] for number in npz_files):
            self._refuse_untagged(images[npz_files[0]])
        if self.config.lengths.tags and not all(has_tags) and not self._warned_of_tags:
            self._warned_of_tags = True
            log.warning(f"Some images have no tags, so {self.name} goes by their regions alone.")
        return tagged

    def _refuse_untagged(self, place: object) -> NoReturn:
        raise UserError(
            f"{self.name} was trained with its images' tags, and {place} has none. Give features with tags, "
            "or fine-tune the model without them: --config.init=MODEL --config.model.add_od_labels=False."
        )


class Matcher(Reranker, _OscarPredictor):
    """An Oscar model that was trained for retrieval. It has to run once for every pair."""

    task = "retrieval"

    def __init__(self, name: str, model: Model, tokenizer: TextTokenizer | None = None) -> None:
        super().__init__(name, model, tokenizer)
        self._pair_logits = functools.partial(match_scores, self._module)
        self._view = MatchView(lengths=self.config.lengths)
        self._positions = self.config.lengths.text

    def _pair_regions(self, images: Iterable[Picture]) -> list[TaggedRegions]:
        return self._tagged_regions(images)

    def score(self, texts: Iterable[str], images: Iterable[Picture]) -> np.ndarray:
        """Return the probability that each text goes with the image at its place.

        A list of one goes with all of the other. A model with one label gives its raw output instead.
        """
        scores = self.logits(texts, images).astype(np.float64)
        return scores if self.config.classifier.labels == 1 else np.exp(-np.logaddexp(0, -scores))


class OscarAnswerer(Answerer, _OscarPredictor):
    """An Oscar model that was trained to answer questions."""

    task = "vqa"
    _module: Oscar

    def __init__(self, name: str, model: Model) -> None:
        super().__init__(name, model)
        self._reading = reading_of(self.config)

    def _question_regions(self, images: Iterable[Picture]) -> list[TaggedRegions]:
        return self._tagged_regions(images)


class Captioner(_OscarPredictor):
    """An Oscar model that was trained for captioning."""

    task = "captioning"
    title = "a caption model"
    flags = (SPLIT, *_SEARCH_FLAGS, *_DECODING_FLAGS, _SAMPLE, *_SAMPLING_FLAGS)

    def caption(self, images: Iterable[Picture], **options: Any) -> list[Caption]:
        """Caption images by beam search, by default with 5 beams, or 16 if the model rescores them.

        The options are `max_gen_length` and those of `config.decoding`.
        """
        beams = _BEAMS_TO_RESCORE if self.config.rescores else _BEAMS
        settings = checked_options(_SearchOptions, {"num_beams": beams} | options)
        generator = self._generator(settings.max_gen_length)
        search = functools.partial(generator.search, settings)
        return self._decode(self._task(images, generator, settings.images_per_pack), generator, search, settings)

    def sample(self, images: Iterable[Picture], **options: Any) -> list[Caption]:
        """Draw captions at random. The options are `count`, `seed`, `max_gen_length` and those of `config.sampling`."""
        settings = checked_options(_SamplingOptions, options)
        generator = self._generator(settings.max_gen_length)
        sample = functools.partial(generator.sample, settings.shaping, settings.count)
        task = self._task(images, generator, _IMAGES_PER_PACK, settings.seed)
        return self._decode(task, generator, sample, (settings.shaping, settings.count, generator.length))

    def predict_rows(self, request: Request) -> Iterator[ResultRow]:
        """Yield each image's caption in COCO's result format."""
        write_captions = self._requested_method(request)
        for batch in self._image_batches(request):
            names, images = zip(*batch, strict=True)
            for name, caption in zip(names, write_captions(images), strict=True):
                row: ResultRow = {"image_id": name, "caption": caption.text, "conf": caption.conf}
                if caption.others:
                    row["others"] = [{"caption": other.text, "conf": other.conf} for other in caption.others]
                yield row

    def format_row(self, row: ResultRow) -> list[list[str]]:
        return [[row["image_id"], caption["caption"]] for caption in (row, *row.get("others", ()))]

    def table_rows(self, row: ResultRow) -> list[ResultRow]:
        best = {name: value for name, value in row.items() if name != "others"}
        return [best | numbered_cells(row.get("others", ()))]

    def _requested_method(self, request: Request) -> Callable[[Iterable[Picture]], list[Caption]]:
        """Return `caption` or `sample` with the command's options, and refuse the options of the other."""
        count = request[_SAMPLE]
        if count is None:
            if idle := [flag.name for flag in _SAMPLING_FLAGS if flag in request.values]:
                raise UserError(f"{min(idle)} does nothing without --sample. Remove it.")
            return functools.partial(self.caption, **request.keywords(_SEARCH_FLAGS + _DECODING_FLAGS))
        if idle := [flag.name for flag in _SEARCH_FLAGS if flag in request.values]:
            raise UserError(f"{min(idle)} does nothing with --sample. Remove it.")
        if not 1 <= count <= _MOST_SAMPLES:
            raise UserError(f"--sample is {count}. Give 1 to {_MOST_SAMPLES}.")
        return functools.partial(self.sample, count=count, **request.keywords(_SAMPLING_FLAGS + _DECODING_FLAGS))

    def _generator(self, length: int | None) -> CaptionGenerator:
        config = with_length(self.config, length)
        return CaptionGenerator(self._module.clone(config=config), self.tokenizer, config.lengths.generated)

    def _task(self, images: Iterable[Picture], generator: CaptionGenerator, per_pack: int, seed: int = 0) -> PairTask:
        """Return the images as a task with a row for each, as long as the model allows."""
        regions = self._tagged_regions(images)
        lengths = generator.model.config.lengths
        selection = Selection(InMemoryPairs(regions=regions), self.tokenizer, 0, cut_captions=True)
        task = _SeededTask(selection, ContextView(lengths=lengths), seed)
        longest = {"tokens": 1 + lengths.tag_slots, "region_count": self.config.max_regions}
        count = Buckets(1, 4, largest=per_pack).fit(len(regions))
        task.shape = PackShape(count, {"joint": Rows(count, round_up(sum(longest.values())))}, {}, longest)
        return task

    def _decode(self, task: PairTask, generator: CaptionGenerator, decode: Any, compiled_in: object) -> list[Caption]:
        """Run `decode` over a task. Calls with equal `compiled_in` options share one program."""
        program = f"captions_{zlib.crc32(repr(compiled_in).encode())}"
        by_image = dict(captions_by_image(self.runner, program, decode, task, generator))
        captions = []
        for image in range(len(task)):
            best, *others = by_image[image]
            rest = tuple(Caption(other.text, other.confidence) for other in others)
            captions.append(Caption(best.text, best.confidence, rest))
        return captions


class _SearchOptions(CaptionDecodingSettings):
    images_per_pack: int = pydantic.Field(_IMAGES_PER_PACK, ge=1, le=4096)
    max_gen_length: int | None = pydantic.Field(None, ge=3)


class _SamplingOptions(SamplingSettings):
    count: int = pydantic.Field(1, ge=1, le=_MOST_SAMPLES)
    seed: int = pydantic.Field(0, ge=0, lt=2**31)
    max_gen_length: int | None = pydantic.Field(None, ge=3)


@dataclasses.dataclass
class _SeededTask(PairTask):
    """A task in which an image's samples depend on the seed and on that image, and not on the others given with it."""

    seed: int

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        contents = (self.pairs.regions(image).features_RD.tobytes() for image in plan.drawn["image"])
        seeds = packing.pad([(self.seed, zlib.crc32(content)) for content in contents], self.shape.examples, np.uint32)
        return super().load(plan, rng) | {"seeds": seeds}
