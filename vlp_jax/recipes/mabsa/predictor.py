"""A fine-tuned VLP-MABSA in use: the aspects of a caller's posts, and their polarities.

The model comes first, then how characters map to words, and last how the command's posts are read.
"""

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
from vlp_jax.data.formats.paths import IMAGE_FILE
from vlp_jax.data.formats.reading import read_texts
from vlp_jax.data.packing import PackShape, Rows
from vlp_jax.data.posts.demo import POSTS
from vlp_jax.data.posts.opening import is_info_file, open_posts
from vlp_jax.data.posts.original import FEATURES_FOLDER, RegionFolder, read_bare_regions
from vlp_jax.data.posts.post import REGIONS, Post, Posts, Span, word_spans
from vlp_jax.data.posts.reading import picture_files, read_posts
from vlp_jax.data.regions import Regions
from vlp_jax.errors import UserError
from vlp_jax.inference.batching import Buckets
from vlp_jax.inference.photos import checked_photos
from vlp_jax.inference.predictor import (
    ENCODING,
    SPLIT,
    TEXT,
    TEXT_FILE,
    TEXT_FLAGS,
    Flag,
    Inputs,
    Request,
    ResultRow,
    checked_options,
    checked_texts,
)
from vlp_jax.inference.regions import Picture, RegionPredictor, is_feature_file
from vlp_jax.nn.replicas import for_all_devices
from vlp_jax.precision import activation_dtype
from vlp_jax.prepare.input_files import file_stamp
from vlp_jax.recipes.mabsa.evaluation import DecodingTask, decode, spans_of
from vlp_jax.recipes.mabsa.examples import PostInputs, image_slots
from vlp_jax.recipes.mabsa.model import Mabsa
from vlp_jax.recipes.mabsa.settings import AspectDecodingSettings
from vlp_jax.recipes.mabsa.tokens import FinetuneTask
from vlp_jax.recipes.mabsa.weights import MABSA
from vlp_jax.weights.folder import Model, ModelCard

_POSTS_AT_ONCE = 64
_ROW_LENGTHS = Buckets.doubling(64)
_PostWithImage = tuple[Post, Picture | None]

_NUM_BEAMS = Flag("--num-beams", "beams (default: 4)", int, "N")
_IMAGE = Flag("--image", "the photo of each --text", repeated=True)
_IMAGE_FOLDER = Flag("--images", "the photos of a file of posts (default: beside it)", Path, "DIR")
_ASPECT = Flag("--aspect", "a term of --text to judge", repeated=True)
_GIVEN_ASPECTS = Flag("--given-aspects", "judge the aspects that INPUT lists", bool)
_NO_IMAGES = Flag("--no-images", "read the texts alone, though the model reads images", bool)
_UNCONSTRAINED = Flag("--unconstrained", "decode as the original, which allows bad spans", bool)


@dataclasses.dataclass(frozen=True)
class Aspect:
    """Something that a post has an opinion of."""

    term: str
    start: int  # The term is text[start:end].
    end: int
    polarity: str | None  # POS, NEU or NEG; None from a model that was trained for mate


class AspectModel(RegionPredictor):
    """A VLP-MABSA model that was fine-tuned for `task`. It extracts aspects, or judges those that it is given."""

    families = (MABSA,)
    title = "an aspect model"
    flags = (SPLIT, *TEXT_FLAGS, _NUM_BEAMS, _IMAGE, _IMAGE_FOLDER, _ASPECT, _GIVEN_ASPECTS, _NO_IMAGES, _UNCONSTRAINED)

    def __init__(self, name: str, model: Model) -> None:
        super().__init__(name, model)
        self.task: str = self.config.task
        self.reads_images: bool = self.config.feature_width > 0
        self._module = Mabsa(self.config, dtype=activation_dtype("auto"))

    @classmethod
    def suits(cls, card: ModelCard) -> bool:
        return super().suits(card) and MABSA.config_of(card).task in get_args(FinetuneTask)

    def extract(
        self,
        texts: Iterable[str],
        images: Iterable[Picture | None] | None = None,
        *,
        num_beams: int = 4,
        constrained: bool = True,
    ) -> list[list[Aspect]]:
        """Return each text's aspects, in the order in which it has them."""
        posts = [_make_post(text) for text in checked_texts(texts)]
        return self._aspects(posts, images, judging=False, num_beams=num_beams, constrained=constrained)

    def classify(
        self,
        texts: Iterable[str],
        aspects: Iterable[Iterable[str | tuple[int, int] | Aspect]],
        images: Iterable[Picture | None] | None = None,
    ) -> list[list[Aspect]]:
        """Return each text's aspects with their polarities, in its order. A term stands for all its occurrences."""
        texts = checked_texts(texts)
        terms = [_aspect_list(of_text) for of_text in _aspect_list(aspects)]
        if len(texts) != len(terms):
            raise UserError(f"There are {len(texts)} texts and {len(terms)} lists of aspects. Give as many of each.")
        return self._aspects(list(map(_make_post, texts, terms)), images, judging=True)

    def predict_rows(self, request: Request) -> Iterator[ResultRow]:
        """Yield each post with its aspects."""
        judging = bool(request[_ASPECT] or request[_GIVEN_ASPECTS]) or self.task == "masc"
        options = request.keywords([_NUM_BEAMS])
        if request[_UNCONSTRAINED]:
            options["constrained"] = False
        if judging and options:
            raise UserError("Given aspects are judged without a search. Remove --num-beams and --unconstrained.")
        for batch in request.batches(_RequestedPosts(self, request, judging).inputs(), for_all_devices(_POSTS_AT_ONCE)):
            posts, images = zip(*batch, strict=True)
            unlabelled = [post.name for post in posts if post.aspects is None]
            if judging and unlabelled:
                raise UserError(
                    f"Post {unlabelled[0]} lists no aspects for {self.name} to judge. Add them to its file."
                )
            for post, aspects in zip(posts, self._aspects(posts, images, judging=judging, **options), strict=True):
                yield {"id": post.name, "text": _text_of(post), "aspects": list(map(dataclasses.asdict, aspects))}

    def format_row(self, row: ResultRow) -> list[list[str]]:
        """Return a line for each aspect, or else the post's id alone."""
        lines = [
            [row["id"], str(aspect["start"]), str(aspect["end"]), aspect["polarity"] or "-", aspect["term"]]
            for aspect in row["aspects"]
        ]
        return lines or [[row["id"]]]

    def table_rows(self, row: ResultRow) -> list[ResultRow]:
        """Return a line for each aspect, or else one without any."""
        blank = dict.fromkeys(field.name for field in dataclasses.fields(Aspect))
        return [{"id": row["id"], "text": row["text"]} | aspect for aspect in row["aspects"] or [blank]]

    def _aspects(
        self, posts: Sequence[Post], images: Iterable[Picture | None] | None, *, judging: bool, **options: Any
    ) -> list[list[Aspect]]:
        """Decode each post's aspects, or if `judging`, the polarities of those that it has."""
        if judging and self.task == "mate":
            raise UserError(f"{self.name} finds aspects, and knows no polarities. Give it no aspects.")
        if not judging and self.task == "masc":
            raise UserError(f"{self.name} gives the polarity of known aspects. Name them: --aspect, or `classify`.")
        settings = checked_options(AspectDecodingSettings, options)
        inputs = self._inputs(posts, self._post_regions(images, len(posts)), judging=judging)
        # A post without words, or without an aspect to judge, has nothing to decode.
        numbers = [number for number, post in enumerate(posts) if post.words and (post.aspects or not judging)]
        lengths = [inputs.sizes.pieces[number] + 2 + image_slots(inputs.region_counts[number]) for number in numbers]
        decoded: dict[int, list[int]] = {}
        for group in _ROW_LENGTHS.group(lengths):
            task = _BucketedPosts(inputs, np.array(numbers)[group], settings.posts_per_pack, settings, judging)
            decoded |= zip(task.items.tolist(), decode(self.runner, self._module, task), strict=True)
        return [
            _aspects_at(post, spans_of(decoded.get(number, []), inputs.text(post), self.task))
            for number, post in enumerate(posts)
        ]

    def _inputs(self, posts: Sequence[Post], regions: Sequence[Regions | None], *, judging: bool) -> PostInputs:
        """Tokenise posts, and refuse one that the model has too few positions for."""
        tokenizer = self.model.card.byte_pairs
        assert tokenizer
        limit = self.config.most_pieces
        inputs = PostInputs(InMemoryPosts(posts, regions), tokenizer, self.config, limit, True)
        if not posts:
            return inputs
        pieces_N = inputs.sizes.pieces
        if pieces_N.max() > limit:
            beginning = " ".join(posts[int(pieces_N.argmax())].words)[:40]
            raise UserError(f"The post {beginning!r} has {pieces_N.max():,} pieces. Cut it to {limit:,}.")
        if judging and 3 * inputs.sizes.aspects.max() + 4 > self.config.trunk.positions:
            raise UserError(f"A post has {inputs.sizes.aspects.max():,} aspects, too many to write. Split it.")
        return inputs

    def _post_regions(self, images: Iterable[Picture | None] | None, count: int) -> list[Regions | None]:
        """Return the regions of each of `count` posts, or None where no image is read."""
        if images is None:
            if count and self.reads_images:
                log.warning(f"{self.name} was trained on posts with their images, and these texts come without.")
            images = [None] * count
        images = checked_photos(images, Picture | None)
        if len(images) != count:
            raise UserError(f"There are {count} texts and {len(images)} images. Give an image or None for each text.")
        present = [image for image in images if image is not None]
        if present and not self.reads_images:
            log.warning(f"{self.name} was trained on text alone, so the images are not read.")
            return [None] * count
        all_regions = self.regions_of(present)
        for number, regions in enumerate(all_regions, 1):
            self._require_width(regions, f"Image {number}")
        remaining = iter(all_regions)
        return [None if image is None else next(remaining) for image in images]

    def _read_features(self, path: Path) -> Regions:
        return read_bare_regions(path) or super()._read_features(path)


class InMemoryPosts(Posts):
    """A caller's posts as a split, each with its regions or None."""

    fingerprint = ""

    def __init__(self, posts: Sequence[Post], regions: Sequence[Regions | None]) -> None:
        self._posts = posts
        self._regions = regions

    def __len__(self) -> int:
        return len(self._posts)

    def post(self, number: int) -> Post:
        return self._posts[number]

    @property
    def region_counts(self) -> np.ndarray:
        return np.array([len(regions or ()) for regions in self._regions])

    def regions(self, number: int, *, class_probs: bool = True) -> Regions:
        regions = self._regions[number]
        assert regions is not None
        return dataclasses.replace(regions, features_RD=regions.features_RD.astype(np.float32))


class _BucketedPosts(DecodingTask):
    """A caller's posts, in packs of few shapes."""

    @functools.cached_property
    def shape(self) -> PackShape:
        needs = self.longest()
        count = Buckets.doubling(largest=self.per_pack).fit(len(self))
        slots = _ROW_LENGTHS.fit(needs["encoder"])
        decoded = Buckets.doubling().fit(needs["decoded"]) if self.given else int(self.decoded(np.array(slots)))
        longest = {"encoder": slots, "text": slots, "regions": REGIONS if needs["regions"] else 0, "decoded": decoded}
        return PackShape(count, {"encoder": Rows(max(1, count // 2), slots)}, {}, longest)


def _make_post(text: str, aspects: Sequence[Any] = ()) -> Post:
    """Split a text into words, and find the words of each aspect."""
    places = word_spans(text)
    spans = sorted({span for aspect in aspects for span in _find_aspect(text, places, aspect)})
    return Post("", tuple(text[start:end] for start, end in places), aspects=tuple(spans), text=text)


def _find_aspect(text: str, places: Sequence[tuple[int, int]], aspect: Any) -> list[Span]:
    """Return the spans of words that a term, an `Aspect` or a pair of offsets stands for."""
    offsets: list[tuple[int, ...]] = []
    if isinstance(aspect, str):
        pattern = r"\s+".join(map(re.escape, aspect.split()))
        offsets = [match.span() for match in re.finditer(pattern, text, re.IGNORECASE)]
    elif isinstance(aspect, Aspect):
        offsets = [(aspect.start, aspect.end)]
    elif isinstance(aspect, Sequence | np.ndarray) and len(aspect) == 2:
        offsets = [tuple(aspect)]
    starts = {start: word for word, (start, _) in enumerate(places)}
    ends = {end: word + 1 for word, (_, end) in enumerate(places)}
    spans = [
        Span(starts[start], ends[end]) for start, end in offsets if start in starts and end in ends and start < end
    ]
    if not spans:
        raise UserError(f"The aspect {aspect!r} is not whole words of {text[:60]!r}. Give it as the text has it.")
    return spans


def _aspects_at(post: Post, spans: Sequence[Span]) -> list[Aspect]:
    """Turn spans of words into aspects, whose offsets count characters."""
    text = _text_of(post)
    if post.text is None:
        next_starts = itertools.accumulate(len(word) + 1 for word in post.words)
        places = [(start - len(word) - 1, start - 1) for word, start in zip(post.words, next_starts, strict=True)]
    else:
        places = word_spans(text)
    offsets = ((places[span.start][0], places[span.end - 1][1], span.polarity) for span in spans)
    return [Aspect(text[start:end], start, end, polarity) for start, end, polarity in offsets]


def _text_of(post: Post) -> str:
    """Return the text in which an aspect's offsets count."""
    return " ".join(post.words) if post.text is None else post.text


def _aspect_list(aspects: Any) -> list[Any]:
    if isinstance(aspects, str) or not isinstance(aspects, Iterable):
        raise UserError(f"The aspects hold {aspects!r}. Give a list for each text, as in [['soup', 'service']].")
    return list(aspects)


class _RequestedPosts:
    """The posts of a command, each with its image. All inputs are checked at once, and images read as needed."""

    def __init__(self, model: AspectModel, request: Request, judging: bool) -> None:
        self._model = model
        self._request = request
        self._judging = judging
        self._folder: Path | None = request[_IMAGE_FOLDER].expanduser() if request[_IMAGE_FOLDER] else None
        self._text_only = bool(request[_NO_IMAGES])

    def inputs(self) -> list[Inputs[_PostWithImage]]:
        typed = Inputs.of(self._typed_posts())
        return [typed, *(part for source in self._request.inputs for part in self._posts_in(source))]

    def _typed_posts(self) -> list[_PostWithImage]:
        """Return the posts of --text or --texts. Lines keep their numbers and spaces, for ids and offsets to fit."""
        request, name = self._request, self._model.name
        images, aspects = request[_IMAGE], request[_ASPECT]
        if request[TEXT] and request[TEXT_FILE]:
            raise UserError("--text and --texts would number their posts alike. Give one of them.")
        if request[TEXT_FILE]:
            texts = read_texts(request[TEXT_FILE], request[ENCODING])
        else:
            texts = dict(enumerate(request[TEXT], 1))
        if not texts and not request.inputs:
            raise UserError(f'{name} reads posts. Give --text "The soup was great", or a file of posts.')
        if images and self._text_only:
            raise UserError("--image and --no-images contradict each other. Remove one.")
        if images and len(images) != len(texts):
            raise UserError(f"There are {len(texts)} texts and {len(images)} of --image. Give one for each --text.")
        if aspects and (len(texts) != 1 or request.inputs):
            raise UserError(
                "--aspect goes with one --text. For more, list the aspects in a file, and give --given-aspects."
            )
        if self._judging and texts and not aspects:
            raise UserError(f"{name} is to judge known aspects. Name them with --aspect.")
        if not request.inputs and (request[SPLIT] or self._folder):
            raise UserError("--split and --images go with a data set or a file of posts. For a text, give --image.")
        checked_texts(texts.values())
        posts = [dataclasses.replace(_make_post(text, aspects), name=str(number)) for number, text in texts.items()]
        if posts and self._model.reads_images and not images and not self._text_only:
            log.warning(f"{name} was trained on posts with their images, and these texts come without. See --image.")
        return list(itertools.zip_longest(posts, images))

    def _posts_in(self, source: str) -> list[Inputs[_PostWithImage]]:
        path = Path(source).expanduser()
        if IMAGE_FILE.search(source) or is_feature_file(source):
            raise UserError(f'{source} is an image, and this model reads posts. Give --text "..." --image {source}.')
        if source != POSTS and not path.exists():
            raise UserError(f'{source} does not exist. Give a file of posts, a data set, or a post as --text "...".')
        if path.is_file() and not is_info_file(path):
            return [self._posts_in_file(path)]
        return self._posts_in_data_set(source)

    def _posts_in_file(self, path: Path) -> Inputs[_PostWithImage]:
        if self._request[SPLIT]:
            raise UserError(f"{path} is one file, and only a data set has splits. Leave out --split.")
        labels = ["aspects"] if self._judging else []
        try:
            posts = read_posts(path, self._folder, encoding=self._request[ENCODING], labelled=labels)
        except UserError as error:
            if path.suffix != ".txt":
                raise
            raise UserError(f"{error} For a post on each line, use --texts.") from error
        if not self._uses_images(path, has_images=any(post.image for post in posts)):
            return Inputs.of([(post, None) for post in posts])
        files = self._image_files(posts, path)
        if not any(files):
            raise UserError(
                f"None of the photos that {path} names is found. "
                "Give their folder with --images, or --no-images to read the texts alone."
            )
        if missing := [post.image for post, file in zip(posts, files, strict=True) if post.image and not file]:
            log.warning(f"{len(missing):,} posts are read without their photos, such as {missing[0]}. See --images.")
        keys = [f"{post} {file and file_stamp(file)}" for post, file in zip(posts, files, strict=True)]
        return Inputs(keys, lambda first: self._with_images(posts[first:], files[first:]))

    def _posts_in_data_set(self, source: str) -> list[Inputs[_PostWithImage]]:
        if self._folder:
            raise UserError(f"--images goes with a file of posts, and {source} is a data set. Name one of its files.")
        data = open_posts(source)
        splits = [data.split(split_name(name)) for name in self._request[SPLIT] or data.splits]
        features = None if self._text_only else data.features
        with_images = self._uses_images(source, has_images=features is not None)
        if with_images and features:
            self._model.check_features(features, source)
        return [_stored_posts(split, with_images=with_images) for split in splits]

    def _uses_images(self, source: object, *, has_images: bool) -> bool:
        """Tell whether a source's images are read. Refuse a source without any, if the model was trained on some."""
        if self._text_only:
            return False
        if self._model.reads_images and not has_images:
            raise UserError(
                f"The model was trained on posts with their images, and {source} has none. "
                "Give posts with images, or --no-images to read the texts alone."
            )
        if has_images and not self._model.reads_images:
            log.warning(f"{source} is read without images: the model was trained on text alone.")
        return self._model.reads_images

    def _image_files(self, posts: Sequence[Post], path: Path) -> list[Path | None]:
        """Return each post's photo, or its npz file if --images names the original's folder of regions."""
        root = self._folder
        if root and root.name == FEATURES_FOLDER:
            root = root.parent
        if root and (root / FEATURES_FOLDER).is_dir():
            folder = RegionFolder(root)
            return [folder.file(post.image) if post.image and folder.has(post.image) else None for post in posts]
        return picture_files(posts, path, self._folder)

    def _with_images(self, posts: Sequence[Post], files: Sequence[Path | None]) -> Iterator[_PostWithImage]:
        """Yield each post with its decoded photo or its npz file. A bad photo does not stop its file of posts."""
        photos = self._model.read_photos([file for file in files if file and not is_feature_file(file)])
        for post, file in zip(posts, files, strict=True):
            image = next(photos) if file and not is_feature_file(file) else file
            if isinstance(image, str):
                log.warning(f"Post {post.name} is read without {file}: {image}.")
                image = None
            yield post, image


def _stored_posts(posts: Posts, *, with_images: bool) -> Inputs[_PostWithImage]:
    def read(number: int) -> _PostWithImage:
        has_regions = with_images and posts.region_counts[number]
        return posts.post(number), posts.regions(number, class_probs=False) if has_regions else None

    return Inputs([posts.fingerprint] * len(posts), lambda first: map(read, range(first, len(posts))))
