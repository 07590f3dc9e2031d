"""How a converted model's source file held it, so that export can give that file's tensors back."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from vlp_jax import files
from vlp_jax.data.pickles import DTYPES
from vlp_jax.errors import UserError
from vlp_jax.weights.sources import TorchCheckpoint, invalid_field
from vlp_jax.weights.tables import Table, Weights, export_tensors
from vlp_jax.weights.torch_files import read_tensors, write_safetensors

FORMAT_VERSION = 1
RECORD = "origin.json"
UNUSED = "origin.safetensors"
_FRACTION = re.compile(r".*(dropout|layerdrop|_prob|_eps|_factor|_range|_std|_init_value|_penalty|temperature|top_p)")


class OriginRecord(pydantic.BaseModel):
    """The contents of origin.json. It spells the tensors' names as the source did."""

    wrapper: str | None
    config: dict[str, Any]
    dtypes: dict[str, str]  # The type of every tensor, in the source's order.
    table: Table  # The entries of the family's key table that the source had.


@dataclasses.dataclass(frozen=True)
class Origin:
    """All that a converted model's source had besides our weights."""

    record: OriginRecord
    unused: dict[str, np.ndarray]  # Buffers, heads that we do not have, and tied copies that disagreed.

    @classmethod
    def of(cls, source: TorchCheckpoint, table: Table) -> "Origin":
        """Record how `source` holds the model that `table` imports from it."""
        tensors, spellings = source.tensors, source.spellings
        entries = []
        for entry in table:
            if names := entry.names_in(tensors):
                winner, *others = names
                copies = tuple(spellings[name] for name in others if np.array_equal(tensors[name], tensors[winner]))
                entries.append(dataclasses.replace(entry, theirs=spellings[winner], copies=copies))
        used = {name for entry in entries for name in entry.names}
        dtypes = {spellings[name]: tensor.dtype.name for name, tensor in tensors.items()}
        unused = {spellings[name]: tensor.copy() for name, tensor in tensors.items() if spellings[name] not in used}
        return cls(OriginRecord(wrapper=source.wrapper, config=source.config, dtypes=dtypes, table=entries), unused)

    @property
    def config(self) -> dict[str, Any]:
        """The source's config, with 1.0 again where reading made it 1, which `transformers` would refuse."""
        return _with_floats(self.record.config)

    def tensors(self, weights: Weights) -> dict[str, np.ndarray]:
        """Return the source's tensors, in its order and number types, made from our `weights`."""
        table, dtypes = self.record.table, self.record.dtypes
        paths = {entry.ours for entry in table}
        names = {name for entry in table for name in entry.names} | self.unused.keys()
        if paths != weights.keys() or names != dtypes.keys() or not set(dtypes.values()) <= DTYPES.keys():
            raise UserError(f"The model's {RECORD} does not fit its weights. Convert it again, or delete that file.")

        tensors = export_tensors(weights, table) | self.unused
        casts: dict[tuple[int, str], np.ndarray] = {}  # A tied tensor is cast once, and so stays one array.
        for name, dtype in dtypes.items():
            if (id(tensors[name]), dtype) not in casts:
                casts[id(tensors[name]), dtype] = tensors[name].astype(DTYPES[dtype], copy=False)
        return {name: casts[id(tensors[name]), dtype] for name, dtype in dtypes.items()}

    def save(self, folder: Path) -> None:
        files.write_json(folder / RECORD, files.format_stamp("origin", FORMAT_VERSION) | self.record.model_dump())
        if self.unused:
            write_safetensors(folder / UNUSED, self.unused)


def read_origin(folder: Path) -> Origin | None:
    """Read the origin in a model folder, or return None if it has none."""
    path = folder / RECORD
    if not path.is_file():
        return None
    fields = files.read_json_object(path)
    files.check_format(fields, "origin", FORMAT_VERSION, path)
    try:
        record = OriginRecord.model_validate(fields)
    except pydantic.ValidationError as error:
        field = invalid_field(error)
        raise UserError(f"{field} in {path} is damaged. Restore it, or delete it: only export needs it.") from error
    return Origin(record, read_tensors(folder / UNUSED) if (folder / UNUSED).is_file() else {})


def _with_floats(config: dict[str, Any]) -> dict[str, Any]:
    restored = dict(config)
    for key, value in config.items():
        if isinstance(value, dict):
            restored[key] = _with_floats(value)
        elif type(value) is int and _FRACTION.fullmatch(key):
            restored[key] = float(value)
    return restored
