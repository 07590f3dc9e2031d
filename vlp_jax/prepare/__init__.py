"""From a user's files or rows to a data set. `job.py` is the pipeline.

The package itself can be called: `vlp_jax.prepare(rows, out=...)`.
"""

import dataclasses
import os
import sys
import types
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlp_jax import console
from vlp_jax.errors import UserError, closest

if TYPE_CHECKING:
    from vlp_jax.prepare.job import PathOrRows


def prepare(
    rows: "PathOrRows",
    out: str | os.PathLike[str] | None = None,
    *,
    dry_run: bool = False,
    verbose: bool = True,
    **options: Any,
) -> Any:
    """Make a data set in `out` of a path, any iterable of dicts or a `datasets.Dataset`, and return its path.

    The options are those of `vlp-jax prepare`, such as `images="photos"` or `val_fraction=0.2`.
    With `dry_run`, nothing is written, and the result is the dict that `--dry-run --json` prints.
    """
    from vlp_jax.prepare.job import read_job
    from vlp_jax.prepare.options import Options

    known = [field.name for field in dataclasses.fields(Options)]
    if unknown := [name for name in options if name not in known]:
        raise UserError(f"vlp_jax.prepare has no option {unknown[0]}. {closest(unknown[0], known)}")
    if out is None and not dry_run:
        raise UserError("Give the data set's folder as out=, or dry_run=True to see what would be read.")
    folder = None if dry_run or out is None else Path(out).expanduser()
    with console.printing(verbose):
        job = read_job(rows, Options(**options), folder)
        if folder is None:
            return job.preview()
        job.write(folder)
    return folder


class _CallablePackage(types.ModuleType):
    """A package that can be called.

    Importing a subpackage binds its name in `vlp_jax`, so a function of that name could not stay there.
    """

    __call__ = staticmethod(prepare)


sys.modules[__name__].__class__ = _CallablePackage
