"""A run's starting weights, which it stores once for all its checkpoints.

They supply the frozen parameters, the model of step 0, and the start's share in an average with the trained weights.
"""

import dataclasses
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import numpy as np

from vlp_jax import files
from vlp_jax.errors import UserError
from vlp_jax.train.checkpoint import checksums
from vlp_jax.train.workdir.contents import CHECKPOINTS
from vlp_jax.weights.tables import Weights
from vlp_jax.weights.torch_files import read_tensors, write_safetensors

NAME = "start.safetensors"
_DRAFT = "0.draft"  # A folder, since safetensors makes a temporary file of its own. It is swept as a checkpoint's is.


@dataclasses.dataclass(frozen=True)
class StartFile:
    """What a checkpoint records of the starting weights. By the checksum it never takes another run's for its own."""

    size_and_checksum: list[int]
    frozen: Sequence[str]  # the paths of the parameters that checkpoints leave out
    share: float  # config.start_share

    def read(self, workdir: Path, shapes: Mapping[str, jax.ShapeDtypeStruct]) -> Weights:
        """Check the file, and return its weights. Large tensors are mapped from it, and not copied."""
        path = path_of(workdir)
        if damage := checksums.damage_of(path, self.size_and_checksum):
            raise UserError(
                f"{path} {damage}. It holds the run's starting weights, which all its checkpoints need. Restore it "
                "from a copy, or from a new --workdir in which the same training command has begun."
            )
        weights = read_tensors(path)
        if {key: weight.shape for key, weight in weights.items()} != {key: s.shape for key, s in shapes.items()}:
            raise UserError(f"{path} does not fit the model. Check that the workdir's model.json is its own.")
        return weights

    def averaged(self, start: Weights, trained: Weights) -> Weights:
        """Return the trained parameters as they are scored and used: with their share of the start (WiSE-FT)."""
        if not self.share:
            return trained
        # NumPy would turn an array without axes into a scalar.
        return {key: np.asarray(self.share * start[key] + (1 - self.share) * trained[key]) for key in trained}


def path_of(workdir: Path) -> Path:
    return workdir / CHECKPOINTS / NAME


def write(workdir: Path, weights: Weights) -> list[int]:
    """Store a new run's starting weights, whole or not at all, and return the file's size and checksum."""
    path = path_of(workdir)
    draft = path.with_name(_DRAFT) / NAME
    try:
        draft.parent.mkdir(parents=True, exist_ok=True)
        write_safetensors(draft, weights)
        files.flush(draft)
        draft.replace(path)
        files.flush(path.parent)
    except OSError as error:
        raise UserError(
            f"Saving {path} failed ({error.strerror}). Check the free space and the quota. "
            "The same command then starts again."
        ) from error
    finally:
        shutil.rmtree(draft.parent, ignore_errors=True)
    return checksums.size_and_checksum(path)
