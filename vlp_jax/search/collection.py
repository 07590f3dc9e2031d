"""What an index is made from: photos, a data set, and further sentences."""

from pathlib import Path

from vlp_jax.console import log
from vlp_jax.data import demo
from vlp_jax.data.annotations.folder import IMAGE_FILE, files_below
from vlp_jax.data.corpus import Corpus, PreparedCorpus, names_original_data, open_corpus
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.store import MANIFEST, Dataset, is_prepared
from vlp_jax.errors import UserError
from vlp_jax.prepare.own_features import prepare_feature_files
from vlp_jax.prepare.photos import ALL, prepare_photos
from vlp_jax.search.storage import ALL_REGIONS


def open_unless_photos(name: str) -> Corpus | None:
    path = Path(name).expanduser()
    if path.is_dir():
        prepared = is_prepared(path)
        return (
            open_corpus(name) if prepared or (not (path / MANIFEST).is_file() and names_original_data(name)) else None
        )
    if name != demo.SHAPES and not Path(name.rpartition(":")[0] or name).expanduser().exists() and not path.exists():
        raise UserError(f"{name} does not exist. Give a folder of photos, or a data set.")
    if path.is_file() and path.suffix.lower() not in (".json", ".yaml", ".yml"):
        raise UserError(f"{name} is a file. Give a folder of photos, or a data set.")
    return open_corpus(name)


def absolute_name(name: str) -> str:
    """A `data.path` that holds from any folder."""
    if name == demo.SHAPES:
        return name
    parts = [name] if Path(name).expanduser().exists() else name.rsplit(":", 1)
    return ":".join(str(Path(part).expanduser().resolve()) for part in parts)


def stored_regions(folder: Path, index: Path, features: FeatureInfo, detect: bool) -> Corpus:
    """Of a folder's photos, or else its npz files. They go beside the index, so that they outlast a failure."""
    out = index.resolve().with_name(index.resolve().name + ".photos")
    if (out / MANIFEST).is_file():
        if not detect or not _is_current(Dataset(out), folder, features):
            raise UserError(f"{out} holds unfinished work on other files or for another model. Delete it.")
        log.info(f"Going on with the regions in {out}.")
        return PreparedCorpus(Dataset(out))
    if detect:
        return PreparedCorpus(prepare_photos(folder, out, features, ALL_REGIONS))
    return PreparedCorpus(prepare_feature_files(folder, out, features))


def _is_current(earlier: Dataset, photos: Path, features: FeatureInfo) -> bool:
    written, names = (earlier.root / MANIFEST).stat().st_mtime, set(filter(IMAGE_FILE.search, files_below(photos)))
    done = {listing.name for listing in earlier.split(ALL).listings()}
    # The files that it lacks must have been there, and unreadable, when it was written.
    unchanged = done <= names and all((photos / name).lstat().st_ctime < written for name in names)
    return unchanged and (earlier.features, earlier.pictures) == (features, photos.resolve())
