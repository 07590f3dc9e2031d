"""The table of data kinds. A kind is imported when it is first asked for, so that `--help` starts without NumPy."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING

from vlp_jax.errors import UserError

if TYPE_CHECKING:
    from vlp_jax.data.data_kind import DataKind
    from vlp_jax.data.store import Dataset

# Each kind's name, and the package whose `kind.py` defines its `KIND`.
KINDS = {
    "captions": "vlp_jax.data.captions",
    "posts": "vlp_jax.data.posts",
    "clips": "vlp_jax.data.clips",
    "idioms": "vlp_jax.data.idioms",
    "questions": "vlp_jax.data.questions",
}


def kind_named(name: str) -> "DataKind":
    """Return the data kind that `--kind` calls so."""
    return importlib.import_module(f"{KINDS[name]}.kind").KIND


def data_kinds() -> "list[DataKind]":
    """Return every data kind, in the order of the table."""
    return [kind_named(name) for name in KINDS]


def locate(path: str) -> Path:
    """Return the file or folder that `data.path` names. A synthetic data set of any kind is written on first use."""
    if path.startswith("demo:"):
        for kind in map(kind_named, KINDS):
            if path in kind.demo_folders():
                return kind.locate(path)
    return Path(path).expanduser()


def stored_kind(dataset: "Dataset") -> "DataKind":
    """Return the kind of data that a prepared data set holds."""
    for kind in map(kind_named, KINDS):
        if kind.holds(dataset):
            return kind
    raise UserError(f"{dataset.root} is damaged: no data set has the version {dataset.version}. Copy it again.")


def require_regions(dataset: "Dataset") -> None:
    """Refuse a data set that is not stored with the regions of pictures."""
    require_pictures(dataset)
    if dataset.version == stored_kind(dataset).version_without_regions:
        raise UserError(
            f"{dataset.root} was prepared with --detector none, so it has no regions, and this model reads regions. "
            "Prepare it again without that option, or use it with the clip config, or with a model of that."
        )


def require_pictures(dataset: "Dataset") -> None:
    """Refuse a data set of a kind that is not made from pictures."""
    kind = stored_kind(dataset)
    if kind.made_from != "pictures":
        raise UserError(
            f"{dataset.root} holds {kind.contents}. Use it with the {kind.config} config, or with a model of that."
        )
