"""What an index is made from: photos, a data set, and further sentences."""

import os
import shutil
from pathlib import Path

from vlp_jax import drafts
from vlp_jax.data import demo
from vlp_jax.data.corpus import Corpus, PreparedCorpus, names_original_data, open_corpus
from vlp_jax.data.regions import FeatureInfo
from vlp_jax.data.store import MANIFEST, is_prepared, partial_folder
from vlp_jax.errors import UserError
from vlp_jax.inference.storage import ALL_REGIONS
from vlp_jax.prepare.own_features import prepare_feature_files
from vlp_jax.prepare.photos import prepare_photos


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
    """Returns the regions of a folder's photos, or else of its npz files.

    They are kept apart from the index's draft, so that they outlast a failure.
    """
    begun = Path(f"{index.resolve()}.photos")
    out = begun if partial_folder(begun).exists() else drafts.work_folder(index, ".photos")
    if detect:
        return PreparedCorpus(prepare_photos(folder, out, features, ALL_REGIONS))
    return PreparedCorpus(prepare_feature_files(folder, out, features))


def link_regions(regions: Path, place: Path) -> None:
    """Puts the stored `regions` at `place` too, without using more space if the file system has hard links."""
    for folder, _, names in os.walk(regions):
        copy = place / Path(folder).relative_to(regions)
        copy.mkdir()
        for name in names:
            try:
                os.link(Path(folder, name), copy / name)
            except OSError:
                shutil.copyfile(Path(folder, name), copy / name)
