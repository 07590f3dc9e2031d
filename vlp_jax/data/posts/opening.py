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
from vlp_jax.data.formats.fields import plain
from vlp_jax.data.formats.named_paths import NamedPaths
from vlp_jax.data.formats.opening import kind_of, open_source, split_files
from vlp_jax.data.posts import demo
from vlp_jax.data.posts.original import FEATURES, RegionFolder, read_mvsa
from vlp_jax.data.posts.post import Post, Posts, PostSet, PreparedSet
from vlp_jax.data.posts.reading import picture_files, posts_by_split
from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.data.store import MANIFEST, Dataset, partial_folder, require_known_split
from vlp_jax.errors import UserError, some

_INFO_KEYS = (
    *("data_dir", "text_dir", "img_region_dir", "senti_dir", "ANP_dir", "ANP_class_dir"),
    *("aspect_span_path", "opinion_span_path"),
)
_FORMS = (
    "Give a folder made by `vlp-jax prepare` from posts, a folder with train.json, dev.json and test.json, "
    f"one of the original's info files, or {demo.POSTS}."
)


def open_posts(path: str) -> PostSet:
    if not path:
        raise UserError(f"config.data.path is not set. {_FORMS}")
    if path == SHAPES:
        raise UserError(f"{SHAPES} is a data set of captions, not of posts. {_FORMS}")
    root = demo.posts_dataset() if path == demo.POSTS else Path(path).expanduser()
    if root.is_file():
        return _open_info(root)
    if (root / MANIFEST).is_file() or partial_folder(root).exists():
        return PreparedSet(Dataset(root))
    if not root.is_dir() or not split_files(root):
        raise UserError(f"{root} {'holds no posts' if root.exists() else 'does not exist'}. {_FORMS}")
    return _open_twitter(root, root, None)


def is_info_file(path: Path) -> bool:
    try:
        return path.stat().st_size < 2**16 and bool(
            {"datadir", "textdir"} & {*map(plain, files.read_json_object(path))}
        )
    except UserError:
        return False


def _open_info(path: Path) -> PostSet:
    if not is_info_file(path) and kind_of(open_source(path)) == "posts":
        raise UserError(f"{path} is one file of posts. Make a data set of it with `vlp-jax prepare`, and give that.")
    info = NamedPaths(path, files.read_json_object(path), _INFO_KEYS)
    regions = info.find("img_region_dir")
    if folder := info.existing("data_dir"):
        return _open_twitter(path, folder, regions)
    if texts := info.existing("text_dir"):
        folders = {"train": RegionFolder(regions)} if regions else {}
        return InPlaceSet(path, {"train": read_mvsa(info, texts)}, folders)
    raise UserError(f"{path} is not an info file: it has neither data_dir nor text_dir. {_FORMS}")


def _open_twitter(root: Path, folder: Path, regions: Path | None) -> PostSet:
    """Without an info file, which is when `root` is `folder`, the regions are looked for in that folder."""
    source = open_source(folder)
    posts = {name or "train": members for name, members in posts_by_split(source).items()}
    source.warn_of_skipped()
    if root == folder:
        regions = _regions_in(folder)
    if regions is None:
        if any(picture_files(next(iter(posts.values()))[:100], folder)):
            log.info("Reading %s as text only. `vlp-jax prepare` makes a data set with its photos.", folder)
        return InPlaceSet(root, posts, {})
    return InPlaceSet(root, posts, {name: RegionFolder(_subfolder(regions, name)) for name in posts})


def _regions_in(folder: Path) -> Path | None:
    """`folder` or the one in it that has a region folder for some split."""
    places = [folder, *sorted(place for place in folder.iterdir() if place.is_dir())]
    found = [place for place in places if any((_subfolder(place, name) / FEATURES).is_dir() for name in SPLITS)]
    if len(found) > 1:
        raise UserError(
            f"{folder} has several folders of regions: {some([place.name for place in found])}. "
            "Give an info file that names one as img_region_dir."
        )
    return found[0] if found else None


def _subfolder(regions: Path, split: str) -> Path:
    return regions / ("dev" if split == "val" and not (regions / "val").is_dir() else split)


class InPlaceSet(PostSet):
    """`folders` has each split's regions, or is empty."""

    def __init__(self, root: Path, posts: Mapping[str, Sequence[Post]], folders: Mapping[str, RegionFolder]) -> None:
        self.root, self.splits = root, list(posts)
        self.posts, self.folders = posts, folders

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
    def __init__(self, source: InPlaceSet, name: str) -> None:
        self._source, self._name = source, name
        self._posts, self._folder = source.posts[name], source.folders.get(name)
        # Of the words, labels and images' names: the region files are out of bounds for a text-only run.
        self.fingerprint = hashlib.sha256(ascii(self._posts).encode()).hexdigest()

    def __len__(self) -> int:
        return len(self._posts)

    def post(self, number: int) -> Post:
        return self._posts[number]

    @functools.cached_property
    def region_counts(self) -> np.ndarray:
        images = [post.image for post in self._posts]
        if not (folder := self._folder) or not (features := self._source.features):
            return np.zeros(len(self), np.int32)
        counts = folder.counts(images, features)
        if missing := [image for image, count in zip(images, counts, strict=True) if image and not count]:
            if not counts.any():
                raise _none_found(folder, missing[0])
            log.warning(
                "%d of the %d posts of %s have no regions, and count as having no image. The first lacks %s.",
                *(len(missing), len(self), self._name, folder.file(missing[0])),
            )
        return counts

    def regions(self, number: int, *, class_probs: bool = True) -> Regions:
        image, features = self._posts[number].image, self._source.features
        if not (image and features and self._folder):
            raise ValueError(f"Post {number} has no regions.")
        return self._folder.regions(image, features.classes if class_probs else 0)


def _none_found(folder: RegionFolder, image: str) -> UserError:
    return UserError(
        f"No post has regions in {folder.root}; the first would be {folder.file(image)}. "
        "Correct img_region_dir in the info file, or train without images."
    )
