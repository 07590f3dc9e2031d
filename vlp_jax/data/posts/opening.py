"""Opens what `data.path` names for a recipe that reads posts. docs/posts.md lists the forms."""

from pathlib import Path

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.data.annotations.entries import SPLITS
from vlp_jax.data.annotations.fields import plain
from vlp_jax.data.annotations.kinds import kind_of, open_source, split_files
from vlp_jax.data.demo import SHAPES
from vlp_jax.data.named_paths import NamedPaths
from vlp_jax.data.posts import demo
from vlp_jax.data.posts.in_place import InPlaceSet
from vlp_jax.data.posts.mvsa import read_mvsa
from vlp_jax.data.posts.post import PostSet
from vlp_jax.data.posts.prepared import PreparedSet
from vlp_jax.data.posts.reading import picture_files, posts_by_split
from vlp_jax.data.posts.region_folder import FEATURES, RegionFolder
from vlp_jax.data.store import MANIFEST, Dataset, partial_folder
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
