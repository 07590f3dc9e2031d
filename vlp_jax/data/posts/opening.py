"""Opens what `data.path` names for a recipe that reads posts. docs/posts.md lists the forms."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.data.demo import SHAPES
from vlp_jax.data.formats.entries import SPLITS
from vlp_jax.data.formats.fields import name_key
from vlp_jax.data.formats.opening import detect_kind, open_source, split_files
from vlp_jax.data.formats.paths import NamedPaths
from vlp_jax.data.kinds import require_pictures, stored_kind
from vlp_jax.data.posts.kind import KIND
from vlp_jax.data.posts.original import FEATURES_FOLDER, RegionFolder, read_mvsa
from vlp_jax.data.posts.post import Post, Posts, PostSet, PreparedPostSet
from vlp_jax.data.posts.reading import picture_files, posts_by_split
from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.data.splits import copy_groups, needs_validation
from vlp_jax.data.store import MANIFEST, Dataset, partial_folder, require_known_split
from vlp_jax.errors import UserError, some

_INFO_KEYS = (
    *("data_dir", "text_dir", "img_region_dir", "senti_dir", "ANP_dir", "ANP_class_dir"),
    *("aspect_span_path", "opinion_span_path"),
)
_FORMS = (
    "Give a folder made by `vlp-jax prepare` from posts, a folder with train.json, dev.json and test.json, "
    f"one of the original's info files, or {KIND.demo}."
)


def open_posts(path: str) -> PostSet:
    """Open a prepared data set of posts, or the original's files where they are."""
    if not path:
        raise UserError(f"config.data.path is not set. {_FORMS}")
    if path == SHAPES:
        raise UserError(f"{SHAPES} is a data set of captions, not of posts. {_FORMS}")
    root = KIND.locate(path)
    if root.is_file():
        return _open_info(root)
    if (root / MANIFEST).is_file() or partial_folder(root).exists():
        return _open_prepared(Dataset(root))
    if not root.is_dir() or not split_files(root):
        raise UserError(f"{root} {'holds no posts' if root.exists() else 'does not exist'}. {_FORMS}")
    return _open_twitter(root, root, None)


def is_info_file(path: Path) -> bool:
    """Return whether a file is one of the original's small JSON files that name its folders."""
    if path.stat().st_size >= 2**16:
        return False
    try:
        return any(name_key(key) in ("datadir", "textdir") for key in files.read_json_object(path))
    except UserError:
        return False


def _open_prepared(dataset: Dataset) -> PostSet:
    require_pictures(dataset)
    if not KIND.holds(dataset):
        raise UserError(
            f"{dataset.root} is a data set of {stored_kind(dataset).contents}, not of posts. "
            "Make one of posts with `vlp-jax prepare --kind posts`."
        )
    return PreparedPostSet(dataset)


def _open_info(path: Path) -> PostSet:
    if not is_info_file(path) and detect_kind(open_source(path)) == KIND.name:
        raise UserError(f"{path} is one file of posts. Make a data set of it with `vlp-jax prepare`, and give that.")
    info = NamedPaths(path, files.read_json_object(path), _INFO_KEYS)
    regions = info.find("img_region_dir")
    if folder := info.existing("data_dir"):
        return _open_twitter(path, folder, regions)
    if texts := info.existing("text_dir"):
        folders = {"train": RegionFolder(regions)} if regions else {}
        return InPlacePostSet(path, {"train": read_mvsa(info, texts)}, folders)
    raise UserError(f"{path} is not an info file: it has neither data_dir nor text_dir. {_FORMS}")


def _open_twitter(root: Path, folder: Path, regions: Path | None) -> PostSet:
    """Open a folder in the layout of the Twitter data sets, with a file for each split.

    Without an info file, which is when `root` is `folder`, the regions are looked for in that folder.
    """
    source = open_source(folder)
    posts = {name or "train": members for name, members in posts_by_split(source).items()}
    source.warn_of_skipped()
    if root == folder:
        regions = _regions_in(folder)
    if regions is None:
        first_split = next(iter(posts.values()))
        if any(picture_files(first_split[:100], folder)):
            log.info("Reading %s as text only. `vlp-jax prepare` makes a data set with its photos.", folder)
        return InPlacePostSet(root, posts, {})
    return InPlacePostSet(root, posts, {name: RegionFolder(_subfolder(regions, name)) for name in posts})


def _regions_in(folder: Path) -> Path | None:
    """Return `folder` or the one in it that has a region folder for some split."""
    places = [folder, *sorted(place for place in folder.iterdir() if place.is_dir())]
    holders = [
        place for place in places if any((_subfolder(place, name) / FEATURES_FOLDER).is_dir() for name in SPLITS)
    ]
    if len(holders) > 1:
        raise UserError(
            f"{folder} has several folders of regions: {some([place.name for place in holders])}. "
            "Give an info file that names one as img_region_dir."
        )
    return holders[0] if holders else None


def _subfolder(regions: Path, split: str) -> Path:
    return regions / ("dev" if split == "val" and not (regions / "val").is_dir() else split)


class InPlacePostSet(PostSet):
    """Posts in the original's files, which are read where they are. `folders` has each split's regions, or is empty."""

    def __init__(self, root: Path, posts: Mapping[str, Sequence[Post]], folders: Mapping[str, RegionFolder]) -> None:
        self.root = root
        self.splits = list(posts)
        self.posts = posts
        self.folders = folders

    @functools.cached_property
    def features(self) -> FeatureInfo | None:
        named = [
            (folder, post.image) for name, folder in self.folders.items() for post in self.posts[name] if post.image
        ]
        for folder, image in named:
            if folder.has(image):
                return folder.describe(image)
        if named:
            raise _none_found(*named[0])
        return None

    def split(self, name: str) -> Posts:
        require_known_split(self.root, name, self.splits)
        return _InPlacePosts(self, name)


class _InPlacePosts(Posts):
    def __init__(self, source: InPlacePostSet, name: str) -> None:
        self._source = source
        self._name = name
        self._posts = source.posts[name]
        self._folder = source.folders.get(name)
        # It covers the words, labels and images' names. The region files are out of bounds for a text-only run.
        self.fingerprint = hashlib.sha256(ascii(self._posts).encode()).hexdigest()

    def __len__(self) -> int:
        return len(self._posts)

    def post(self, number: int) -> Post:
        return self._posts[number]

    @functools.cached_property
    def region_counts(self) -> np.ndarray:
        images = [post.image for post in self._posts]
        folder = self._folder
        if not folder or not self._source.features:
            return np.zeros(len(self), np.int32)
        counts = folder.counts(images, self._source.features)
        missing = [image for image, count in zip(images, counts, strict=True) if image and not count]
        if missing:
            if not counts.any():
                raise _none_found(folder, missing[0])
            log.warning(
                f"{len(missing)} of the {len(self)} posts of {self._name} have no regions, "
                f"and count as having no image. The first lacks {folder.file(missing[0])}."
            )
        return counts

    def regions(self, number: int, *, class_probs: bool = True) -> Regions:
        image = self._posts[number].image
        features = self._source.features
        if not (image and features and self._folder):
            raise ValueError(f"Post {number} has no regions.")
        return self._folder.regions(image, features.classes if class_probs else 0)


def _none_found(folder: RegionFolder, image: str) -> UserError:
    return UserError(
        f"No post has regions in {folder.root}; the first would be {folder.file(image)}. "
        "Correct img_region_dir in the info file, or train without images."
    )


def splits_with_validation(data: PostSet, held_out: float, with_copies: bool = True) -> dict[str, Posts]:
    """Return the splits. Data without one for validation, such as MVSA, gives up the same posts in every run."""
    splits = {name: data.split(name) for name in data.splits}
    if not needs_validation(splits, held_out) or len(splits["train"]) < 2:
        return splits
    whole = splits["train"]
    count = max(1, int(held_out * len(whole)))
    drawn = np.random.default_rng(0).permutation(len(whole))[:count]
    val = _with_copies(whole, drawn) if with_copies else np.sort(drawn)
    if not len(val):
        return splits
    parts = {"train": np.setdiff1d(np.arange(len(whole)), val), "val": val}
    mark = "" if np.array_equal(val, np.sort(drawn)) else "+copies"
    return splits | {name: _PostSubset(whole, numbers, name + mark) for name, numbers in parts.items()}


def _with_copies(posts: Posts, drawn: np.ndarray) -> np.ndarray:
    """Return about as many posts as `drawn`, in whole groups that share a text or a picture. Some stay behind."""
    contents = [[" ".join(post.words).casefold(), *([(post.image,)] if post.image else [])] for post in posts]
    groups = {number: group for group in copy_groups(contents) for number in group}
    taken: set[int] = set()
    for number in drawn.tolist():
        if len(taken) < len(drawn) and len(taken) + len(groups[number]) <= len(posts) // 2:
            taken.update(groups[number])
    return np.array(sorted(taken), np.int64)


class _PostSubset(Posts):
    def __init__(self, whole: Posts, numbers: np.ndarray, name: str) -> None:
        self._whole = whole
        self._numbers = numbers
        self.fingerprint = f"{whole.fingerprint}-{name}-{len(numbers)}"

    def __len__(self) -> int:
        return len(self._numbers)

    def post(self, number: int) -> Post:
        return self._whole.post(int(self._numbers[number]))

    @property
    def region_counts(self) -> np.ndarray:
        return self._whole.region_counts[self._numbers]

    def regions(self, number: int, *, class_probs: bool = True) -> Regions:
        return self._whole.regions(int(self._numbers[number]), class_probs=class_probs)
