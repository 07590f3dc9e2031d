"""What `data.path` names, for the recipe on idioms."""

from pathlib import Path

from vlp_jax.data.held_out import needs_validation
from vlp_jax.data.idioms import demo
from vlp_jax.data.idioms.held_out import HeldOutIdioms
from vlp_jax.data.idioms.idiom import IdiomSet
from vlp_jax.data.idioms.prepared import PreparedIdioms
from vlp_jax.data.idioms.stores import StoredIdioms, find_stores
from vlp_jax.data.store import MANIFEST, Dataset
from vlp_jax.errors import UserError

_FORMS = f"Give a folder made by `vlp-jax prepare LEXICON --out DIR`, one of the original's stores, or {demo.IDIOMS}."


def open_idioms(path: str, annotations: str = "", project: str | None = None, held_out: float = 0.0) -> IdiomSet:
    """Open a data set of idioms. If it has no validation split, the share `held_out` of train serves as one."""
    if not path:
        raise UserError(f"config.data.path is not set. {_FORMS}")
    root = demo.idioms_dataset() if path == demo.IDIOMS else Path(path).expanduser()
    data: IdiomSet
    if (root / MANIFEST).is_file():
        data = PreparedIdioms(Dataset(root))
    elif stores := find_stores(root, project):
        data = StoredIdioms(root, stores, annotations)
    else:
        raise UserError(f"{root} {'is not a data set of idioms' if root.exists() else 'does not exist'}. {_FORMS}")
    if project not in (None, data.project):
        raise UserError(f"{root} is of the project {data.project}, not {project}. Unset config.project.")
    return HeldOutIdioms(data, held_out) if needs_validation(data.splits, held_out) else data
