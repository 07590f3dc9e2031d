"""A fine-tuned VLP-MABSA, applied to a caller's posts."""

import argparse
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.formats.entries import split_name
from vlp_jax.data.formats.folder import IMAGE_FILE
from vlp_jax.data.formats.reading import read_texts
from vlp_jax.data.planning import PackShape, Rows
from vlp_jax.data.posts.demo import POSTS
from vlp_jax.data.posts.opening import is_info_file, open_posts
from vlp_jax.data.posts.original import FEATURES, RegionFolder, bare_regions
from vlp_jax.data.posts.post import REGIONS, Post, Posts, Span, word_spans
from vlp_jax.data.posts.reading import picture_files, read_posts
from vlp_jax.data.regions import Regions
from vlp_jax.errors import UserError
from vlp_jax.inference.predictor import check_lengths, checked_options, listed, power_of_two
from vlp_jax.inference.regions import Picture, RegionReader, UnreadablePictureError
from vlp_jax.recipes.mabsa.evaluation import DecodingTask, decode, spans_of
from vlp_jax.recipes.mabsa.examples import image_slots
from vlp_jax.recipes.mabsa.inputs import Inputs
from vlp_jax.recipes.mabsa.model import Mabsa
from vlp_jax.recipes.mabsa.settings import AspectDecodingSettings
from vlp_jax.recipes.mabsa.tokens import Tuned
from vlp_jax.recipes.mabsa.weights import MABSA
from vlp_jax.train.precision import activation_dtype
from vlp_jax.weights.folder import Model, ModelCard

_SHORTEST_ROW = 64


@dataclasses.dataclass(frozen=True)
class Aspect:
    term: str
    start: int  # The term is text[start:end].
    end: int
    polarity: str | None  # POS, NEU or NEG; None from a model that was trained for mate


class GivenPosts(Posts):
    fingerprint = ""

    def __init__(self, posts: Sequence[Post], regions: Sequence[Any]) -> None:
        self._posts, self._regions = posts, regions

    def __len__(self) -> int:
        return len(self._posts)

    def post(self, number: int) -> Post:
        return self._posts[number]

    @property
    def region_counts(self) -> np.ndarray:
        return np.array([len(regions or ()) for regions in self._regions])

    def regions(self, number: int, *, class_probs: bool = True) -> Regions:
        return dataclasses.replace(own := self._regions[number], features_RD=own.features_RD.astype(np.float32))


class _BucketedPosts(DecodingTask):
    """Lengths and counts are powers of two, so that most calls compile nothing."""

    @functools.cached_property
    def shape(self) -> PackShape:
        count, needs = min(self.per_pack, power_of_two(len(self))), self.longest()
        slots = power_of_two(max(_SHORTEST_ROW, needs["encoder"]))
        decoded = power_of_two(needs["decoded"]) if self.given else int(self.decoded(np.array(slots)))
        longest = {"encoder": slots, "text": slots, "regions": REGIONS * (needs["regions"] > 0), "decoded": decoded}
        return PackShape(count, {"encoder": Rows(max(1, count // 2), slots)}, {}, longest)


class AspectModel(RegionReader):
    """A VLP-MABSA model that was fine-tuned for `task`."""

    kind = MABSA

    def __init__(self, name: str, model: Model) -> None:
        super().__init__(name, model)
        self.task: str = self._config.task
        self._module = Mabsa(self._config, dtype=activation_dtype("auto"))

    @classmethod
    def suits(cls, card: ModelCard) -> bool:
        return super().suits(card) and MABSA.config_of(card).task in get_args(Tuned)

    @property
    def reads_images(self) -> bool:
        return self._config.feature_width > 0

    def extract(
        self,
        texts: Iterable[str],
        images: Iterable[Picture | None] | None = None,
        *,
        num_beams: int = 4,
        constrained: bool = True,
    ) -> list[list[Aspect]]:
        """Each text's aspects, in the order in which it has them."""
        posts = [post_of(text) for text in listed(texts, str, "text", "a string")]
        return self.of_posts(posts, images, num_beams=num_beams, constrained=constrained)

    def classify(
        self,
        texts: Iterable[str],
        aspects: Iterable[Iterable[str | tuple[int, int] | Aspect]],
        images: Iterable[Picture | None] | None = None,
    ) -> list[list[Aspect]]:
        """Each text's given aspects with their polarities, in its order. A term stands for all its occurrences."""
        texts, given = listed(texts, str, "text", "a string"), [_terms(one) for one in _terms(aspects)]
        if len(texts) != len(given):
            raise UserError(f"There are {len(texts)} texts and {len(given)} lists of aspects. Give as many of each.")
        return self.of_posts([post_of(*pair) for pair in zip(texts, given, strict=True)], images, given=True)

    def of_posts(
        self, posts: Sequence[Post], images: Iterable[Picture | None] | None, given: bool = False, **options: Any
    ) -> list[list[Aspect]]:
        if given and self.task == "mate":
            raise UserError(f"{self._name} finds aspects, and knows no polarities. Give it no aspects.")
        if not given and self.task == "masc":
            raise UserError(f"{self._name} gives the polarity of known aspects. Name them: --aspect, or `classify`.")
        settings, tokenizer = checked_options(AspectDecodingSettings, options), self._model.card.byte_pairs
        assert tokenizer
        regions, limit = self._regions(images, len(posts)), self._config.most_pieces
        inputs = Inputs(GivenPosts(posts, regions), tokenizer, self._config, limit, True)
        if posts and (pieces := inputs.sizes.pieces).max() > limit:
            post = posts[int(pieces.argmax())]
            raise UserError(f"The post {' '.join(post.words)[:40]!r} has {pieces.max():,} pieces. Cut it to {limit:,}.")
        if posts and given and 3 * inputs.sizes.aspects.max() + 4 > self._config.trunk.positions:
            raise UserError(f"A post has {inputs.sizes.aspects.max():,} aspects, too many to write. Split it.")
        slots = np.array([_slots(inputs, number, given) for number in range(len(posts))])
        bodies: dict[int, list[int]] = {}
        for size in set(slots.tolist()) - {0}:  # So that one long post does not slow the others.
            task = _BucketedPosts(inputs, np.flatnonzero(slots == size), settings.posts_per_pack, settings, given)
            bodies |= zip(task.items.tolist(), decode(self._runner, self._module, task), strict=True)
        return [
            _located(post, spans_of(bodies.get(number, []), inputs.text(post), self.task))
            for number, post in enumerate(posts)
        ]

    def _from_file(self, path: Path) -> Regions:
        return bare_regions(path) or super()._from_file(path)

    def _regions(self, images: Iterable[Picture | None] | None, count: int) -> list[Regions | None]:
        if images is None and count and self.reads_images:
            log.warning(f"{self._name} was trained on posts with their images, and these texts come without.")
        images = [None] * count if images is None else listed(images, Picture | None, "image", "a path or None")
        if len(images) != count:
            raise UserError(f"There are {count} texts and {len(images)} images. Give an image or None for each text.")
        present = [image for image in images if image is not None]
        if present and not self.reads_images:
            log.warning(f"{self._name} was trained on text alone, so the images are not read.")
            return [None] * count
        found = self.regions_of(present)
        for number, regions in enumerate(found, 1):
            self._require_width(regions, f"Image {number}")
        remaining = iter(found)
        return [None if image is None else next(remaining) for image in images]


def text_of(post: Post) -> str:
    """What an aspect's offsets count in."""
    return " ".join(post.words) if post.text is None else post.text


def post_of(text: str, aspects: Sequence[Any] = ()) -> Post:
    check_lengths([text])
    places = word_spans(text)
    spans = sorted({span for aspect in aspects for span in _spans(text, places, aspect)})
    return Post("", tuple(text[start:end] for start, end in places), aspects=tuple(spans), text=text)


def _spans(text: str, places: Sequence[tuple[int, int]], aspect: Any) -> list[Span]:
    starts, ends = ({place[side]: word + side for word, place in enumerate(places)} for side in (0, 1))
    if isinstance(aspect, str):
        pattern = r"\s+".join(map(re.escape, aspect.split()))
        offsets = [found.span() for found in re.finditer(pattern, text, re.IGNORECASE)]
    elif isinstance(aspect, Aspect):
        offsets = [(aspect.start, aspect.end)]
    else:
        offsets = [tuple(aspect)] if isinstance(aspect, Sequence | np.ndarray) and len(aspect) == 2 else []
    if found := [Span(starts[a], ends[b]) for a, b in offsets if a in starts and b in ends and a < b]:
        return found
    raise UserError(f"The aspect {aspect!r} is not whole words of {text[:60]!r}. Give it as the text has it.")


def _located(post: Post, spans: Sequence[Span]) -> list[Aspect]:
    text, ends = text_of(post), itertools.accumulate(len(word) + 1 for word in post.words)
    joined = [(end - len(word) - 1, end - 1) for word, end in zip(post.words, ends, strict=True)]
    places = joined if post.text is None else word_spans(text)
    offsets = ((places[span.start][0], places[span.end - 1][1], span.polarity) for span in spans)
    return [Aspect(text[start:end], start, end, polarity) for start, end, polarity in offsets]


def _terms(given: Any) -> list[Any]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise UserError(f"The aspects hold {given!r}. Give a list for each text, as in [['soup', 'service']].")
    return list(given)


def _slots(inputs: Inputs, number: int, given: bool) -> int:
    """The length of the rows that a post is decoded in, or 0 if there is nothing to decode."""
    post = inputs.posts.post(number)
    needed = inputs.sizes.pieces[number] + 2 + image_slots(inputs.region_counts[number])
    return power_of_two(max(_SHORTEST_ROW, int(needed))) if post.words and (post.aspects or not given) else 0


Posted = tuple[Post, Picture | None]


@dataclasses.dataclass(frozen=True)
class PostReader:
    model: AspectModel
    splits: Sequence[str]
    images: Path | None  # the folder of a file's photos
    text_only: bool
    aspects: bool  # whether a file's own are needed
    encoding: str | None = None

    def posts_in(self, source: str) -> Iterator[Posted]:
        """The source is opened and checked at once, and its images are read as they are needed."""
        path = Path(source).expanduser()
        if IMAGE_FILE.search(source) or source.lower().endswith(".npz"):
            raise UserError(f'{source} is an image, and this model reads posts. Give --text "..." --image {source}.')
        if source != POSTS and not path.exists():
            raise UserError(f'{source} does not exist. Give a file of posts, a data set, or a post as --text "...".')
        return self._in_file(path) if path.is_file() and not is_info_file(path) else self._in_data_set(source)

    def _in_file(self, path: Path) -> Iterator[Posted]:
        if self.splits:
            raise UserError(f"{path} is one file, and only a data set has splits. Leave out --split.")
        try:
            posts = read_posts(path, self.images, encoding=self.encoding, labelled=["aspects"] if self.aspects else [])
        except UserError as error:
            raise UserError(f"{error}{' For a post on each line, use --texts.' * (path.suffix == '.txt')}") from error
        if not self._reads_images(path, any(post.image for post in posts)):
            return ((post, None) for post in posts)
        found = self._image_files(posts, path)
        if not any(found):
            raise UserError(
                f"None of the photos that {path} names is found. "
                "Give their folder with --images, or --no-images to read the texts alone."
            )
        if missing := [post.image for post, file in zip(posts, found, strict=True) if post.image and not file]:
            log.warning(f"{len(missing):,} posts are read without their photos, such as {missing[0]}. See --images.")
        return ((post, file and self._picture(post, file)) for post, file in zip(posts, found, strict=True))

    def _in_data_set(self, source: str) -> Iterator[Posted]:
        if self.images:
            raise UserError(f"--images goes with a file of posts, and {source} is a data set. Name one of its files.")
        data = open_posts(source)
        parts = [data.split(split_name(name)) for name in self.splits or data.splits]
        features = None if self.text_only else data.features
        if (images := self._reads_images(source, features is not None)) and features:
            self.model.check_features(features, source)
        return (one for part in parts for one in _with_regions(part, images))

    def _reads_images(self, source: object, has_some: bool) -> bool:
        if not self.text_only and self.model.reads_images and not has_some:
            raise UserError(
                f"The model was trained on posts with their images, and {source} has none. "
                "Give posts with images, or --no-images to read the texts alone."
            )
        if not self.text_only and has_some and not self.model.reads_images:
            log.warning(f"{source} is read without images: the model was trained on text alone.")
        return has_some and self.model.reads_images and not self.text_only

    def _image_files(self, posts: Sequence[Post], path: Path) -> list[Path | None]:
        root = self.images and (self.images.parent if self.images.name == FEATURES else self.images)
        if root and (root / FEATURES).is_dir():
            folder = RegionFolder(root)
            return [folder.file(post.image) if post.image and folder.has(post.image) else None for post in posts]
        return picture_files(posts, path, self.images)

    def _picture(self, post: Post, file: Path) -> Picture | None:
        """A bad photo does not stop a file."""
        try:
            return file if file.suffix.lower() == ".npz" else self.model.picture(file)
        except UnreadablePictureError as error:
            log.warning(f"Post {post.name} is read without {file}: {error.__cause__}.")
            return None


def _with_regions(posts: Posts, images: bool) -> Iterator[Posted]:
    for number, count in enumerate(posts.region_counts if images else [0] * len(posts)):
        yield posts.post(number), posts.regions(number, class_probs=False) if count else None


_BATCH = 64


def aspect_rows(model: AspectModel, args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    given = bool(args.aspect) or args.given_aspects or model.task == "masc"
    options = ({"constrained": False} if args.unconstrained else {}) | (
        {} if args.num_beams is None else {"num_beams": args.num_beams}
    )
    if given and options:
        raise UserError("Given aspects are judged without a search. Remove --num-beams and --unconstrained.")
    reader = PostReader(
        model, args.split, args.images and args.images.expanduser(), args.no_images, given, args.encoding
    )
    typed = _typed(args, given)
    if typed and model.reads_images and not (args.image or args.no_images):
        log.warning(f"{args.model} was trained on posts with their images, and these texts come without. See --image.")
    posts = itertools.chain(typed, *map(reader.posts_in, args.sources))
    while batch := list(itertools.islice(posts, _BATCH)):
        own, images = zip(*batch, strict=True)
        if given and (unlabelled := [post.name for post in own if post.aspects is None]):
            raise UserError(f"Post {unlabelled[0]} lists no aspects for {args.model} to judge. Add them to its file.")
        for post, aspects in zip(own, model.of_posts(own, images, given, **options), strict=True):
            yield {"id": post.name, "text": text_of(post), "aspects": [dataclasses.asdict(one) for one in aspects]}


def _typed(args: argparse.Namespace, given: bool) -> list[Posted]:
    """A line of --texts has its number, and is kept as it is, so that ids and offsets hold in that file."""
    if args.text and args.texts:
        raise UserError("--text and --texts would number their posts alike. Give one of them.")
    texts = read_texts(args.texts, args.encoding) if args.texts else dict(enumerate(args.text, 1))
    if not texts and not args.sources:
        raise UserError(f'{args.model} reads posts. Give --text "The soup was great", or a file of posts.')
    if args.image and args.no_images:
        raise UserError("--image and --no-images contradict each other. Remove one.")
    if args.image and len(args.image) != len(texts):
        raise UserError(f"There are {len(texts)} texts and {len(args.image)} of --image. Give one for each --text.")
    if args.aspect and (len(texts) != 1 or args.sources):
        raise UserError(
            "--aspect goes with one --text. For more, list the aspects in a file, and give --given-aspects."
        )
    if given and texts and not args.aspect:
        raise UserError(f"{args.model} is to judge known aspects. Name them with --aspect.")
    if not args.sources and (args.split or args.images):
        raise UserError("--split and --images go with a data set or a file of posts. For a text, give --image.")
    posts = (dataclasses.replace(post_of(text, args.aspect), name=str(number)) for number, text in texts.items())
    return list(itertools.zip_longest(posts, args.image))
