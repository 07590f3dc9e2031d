"""The fitting of a new model's shortcut: to a teacher's vectors, or else to its training pairs alone.

N counts captions, M images, D and F are the widths of their summaries, and P that of a vector.
"""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.experimental import multihost_utils

from vlp_jax.console import log
from vlp_jax.data.captions.pairs import Pairs, PairsPart
from vlp_jax.data.corpus import Corpus
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.splits import validation_split
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.metrics.retrieval import retrieval_recall, selecting_recall
from vlp_jax.nn.parameters import initialise_missing, shapes_of
from vlp_jax.nn.shortcut import ShortcutConfig
from vlp_jax.regiontext.linear_maps import Affine, canonical_maps, imitating_map, prototypes
from vlp_jax.regiontext.packs import Selection
from vlp_jax.regiontext.settings import OWN_TEACHER, PairSettings, RankerSettings
from vlp_jax.regiontext.teacher import DualTeacher, dual_teacher_name
from vlp_jax.regiontext.vectors import SplitVectors
from vlp_jax.train.distributed import hosts
from vlp_jax.train.distributed.mesh import make_mesh
from vlp_jax.train.pack_runner import PackRunner
from vlp_jax.weights.tables import Weights

_SIDES = ("text", "regions")
_USUAL_WIDTH = 256  # without a teacher
_COMMON_PIECES = 1000
_MOST_PROTOTYPES = 256
_IMAGES_PER_PROTOTYPE = 4
IMAGES_TO_FIT_ON = 5000
_VALIDATION_IMAGES = 200
_EXAMPLES_PER_PACK = 128


def lacks_shortcut(weights: Weights) -> bool:
    """Return whether starting weights have no shortcut to go on from."""
    return not any(path.startswith("shortcut/") for path in weights)


@dataclasses.dataclass
class ShortcutFit:
    """The making of a shortcut for a new run.

    Attributes:
        build: Makes the network with a given shortcut. Its method `summaries(pack, stream)` gives that one's inputs.
        reads: The path prefix of the parameters that `summaries` reads.
        outputs: The path prefixes of the deep part's last layers, which become zero.
        positions: The most slots that a caption may take.
        regions: The most regions that the network reads of an image.
        teacher: The value of config.teacher.model.
        width: That of the vectors, if it is not to be the teacher's.
        ranks: Whether the network is a ranker, whose shortcut also gets prototypes. They would shift a yes or no.
    """

    build: Callable[[ShortcutConfig], nn.Module]
    reads: str
    outputs: tuple[str, ...]
    settings: PairSettings
    corpus: Corpus
    tokenizer: TextTokenizer
    positions: int
    regions: int
    teacher: str
    width: int | None = None
    ranks: bool = False

    def add_to(self, weights: Weights) -> tuple[ShortcutConfig, Weights]:
        """Return the shortcut's config, and the starting weights with it. It is then all that scores a pair."""
        whole = self._pairs("train")
        image_M = whole.captioned_sample(IMAGES_TO_FIT_ON)
        # Where the sample is everything, training finds the teacher's vectors for it in the cache.
        pairs = whole if len(image_M) == len(whole.region_counts) else PairsPart(whole, image_M)
        config = untaught_config(pairs, self.corpus.features, self.width)
        if not len(image_M):  # The run is refused for that, with a better message.
            return config, weights
        log.info(f"Fitting the shortcut on {len(pairs.caption_images):,} captions.")
        model = self.build(config)
        read = [path for path in shapes_of(model) if path.startswith(self.reads)]
        weights = weights | jax.device_get(initialise_missing(model, weights, self.settings.seed, paths=read))
        runner = PackRunner(make_mesh()).using({path: weights[path] for path in read})

        def summaries(pairs: Pairs) -> list[np.ndarray]:
            return SplitVectors(model, self._selection(pairs), _EXAMPLES_PER_PACK, "summaries")(runner)

        text_ND, image_MF = summaries(pairs)
        maps = canonical_maps(text_ND, image_MF, pairs.caption_images, config.width)
        if teacher := self._teacher_to_imitate(maps, summaries):
            vectors = teacher.vectors(self.settings.data.path, self.corpus, pairs)
            teacher.fill()
            maps = [
                imitating_map(text_ND, vectors.of_captions(np.arange(len(text_ND))), vectors.centres[0]),
                imitating_map(image_MF, vectors.of_images(np.arange(len(image_MF))), vectors.centres[1]),
            ]
            config = dataclasses.replace(config, width=teacher.width, teacher=vectors.teacher)
        fitted = map_weights("shortcut", maps)
        if self.ranks and (count := min(_MOST_PROTOTYPES, len(image_M) // _IMAGES_PER_PROTOTYPE)):
            config = dataclasses.replace(config, prototypes=count)
            for side, affine, summary_ND in zip(_SIDES, maps, (text_ND, image_MF), strict=True):
                fitted[f"shortcut/{side}_prototypes"] = prototypes(affine.directions(summary_ND), count)
        shapes = shapes_of(self.build(config))
        zeros = {path: np.zeros(shapes[path].shape, np.float32) for path in shapes if path.startswith(self.outputs)}
        return config, weights | of_first_host(fitted) | zeros

    def _teacher_to_imitate(
        self, maps: list[Affine], summaries: Callable[[Pairs], list[np.ndarray]]
    ) -> DualTeacher | None:
        """Return the run's dual encoder. One that the user has not named must beat `maps` on validation."""
        name = dual_teacher_name(self.teacher, self.corpus.features)
        teacher = DualTeacher(name, self.settings.precision) if name else None
        if teacher is None or self.width not in (None, teacher.width):
            return None
        split = validation_split(self.corpus.splits)
        if self.teacher != OWN_TEACHER or split is None:
            return teacher
        whole = self._pairs(split)
        pairs = PairsPart(whole, whole.captioned_sample(_VALIDATION_IMAGES))
        if not len(pairs.caption_images):
            return teacher
        vectors = teacher.vectors(self.settings.data.path, self.corpus, pairs)
        teacher.fill()
        relevance = self._selection(pairs).relevance
        candidates = [
            [affine.directions(x_ND) for affine, x_ND in zip(maps, summaries(pairs), strict=True)],
            [vectors.of_captions(np.arange(len(pairs.caption_images))), vectors.of_images(np.arange(relevance.images))],
        ]
        recalls = [retrieval_recall(text, image, relevance)[selecting_recall(relevance)] for text, image in candidates]
        own, taught = hosts.all_gather(recalls)[0]
        verdict = "so it teaches" if taught >= own else "so it does not teach"
        log.info(f"On {split}, {name} has a recall of {taught:.1f} against the shortcut's {own:.1f}, {verdict}.")
        return teacher if taught >= own else None

    def _pairs(self, split: str) -> Pairs:
        """Return a split with the regions that a summary reads. A grid's first is the whole picture."""
        return self.corpus.pairs(split, self.tokenizer, self.regions if self.corpus.features.grid is None else 1)

    def _selection(self, pairs: Pairs) -> Selection:
        return Selection(pairs, self.tokenizer, self.positions - 2, cut_captions=True)


def with_pair_shortcut(
    model: nn.Module,
    weights: Weights,
    head: str,
    positions: int,
    settings: PairSettings,
    corpus: Corpus,
    tokenizer: TextTokenizer,
) -> tuple[Any, Weights]:
    """Return a cross-encoder's config and weights with a shortcut, which is fitted unless the weights have one.

    `head` is the path prefix of the layer that gives the deep part's score.
    """
    if not lacks_shortcut(weights):
        return model.config, weights

    def build(shortcut: ShortcutConfig) -> nn.Module:
        return model.clone(config=dataclasses.replace(model.config, shortcut=shortcut))

    fit = ShortcutFit(
        build,
        reads="trunk/embeddings/",
        outputs=(head,),
        settings=settings,
        corpus=corpus,
        tokenizer=tokenizer,
        positions=positions,
        regions=model.config.max_regions,
        teacher=settings.teacher.model if isinstance(settings, RankerSettings) else "",
        ranks=isinstance(settings, RankerSettings),
    )
    shortcut, weights = fit.add_to(weights)
    return build(shortcut).config, weights


def untaught_config(pairs: Pairs, features: FeatureInfo, width: int | None = None) -> ShortcutConfig:
    """Return the config of a shortcut for these training pairs, before any teacher has a say."""
    captions = (set(pairs.pieces(caption).tolist()) for caption in range(len(pairs.caption_images)))
    counts = collections.Counter(piece for pieces in captions for piece in pieces)
    common = sorted(counts, key=lambda piece: (-counts[piece], piece))[:_COMMON_PIECES]
    return ShortcutConfig(width or _USUAL_WIDTH, tuple(common), pools_regions=features.grid is None)


def map_weights(module: str, maps: list[Affine]) -> Weights:
    """Return the two maps under their paths in the `Shortcut` of that name."""
    return {
        f"{module}/{side}/{name}": array
        for side, affine in zip(_SIDES, maps, strict=True)
        for name, array in affine._asdict().items()
    }


def of_first_host(weights: Weights) -> Weights:
    """Return the weights as the first process has fitted them, since machines may round differently."""
    return jax.device_get(multihost_utils.broadcast_one_to_all(weights)) if hosts.several() else weights
