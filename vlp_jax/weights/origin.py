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
from vlp_jax.weights.sources import TorchCheckpoint
from vlp_jax.weights.tables import Table, Weights, export_tensors
from vlp_jax.weights.torch_files import read_tensors, write_safetensors

FORMAT_VERSION = 1
RECORD, UNUSED = "origin.json", "origin.safetensors"
_FRACTION = re.compile(r".*(dropout|layerdrop|_prob|_eps|_factor|_range|_std|_init_value|_penalty|temperature|top_p)")


class OriginRecord(pydantic.BaseModel):
    """Under the names of the file as it spells them."""

    wrapper: str | None
    config: dict[str, Any]
    dtypes: dict[str, str]  # of every tensor, in the file's order
    table: Table  # the entries of the kind's table that the file had


@dataclasses.dataclass(frozen=True)
class Origin:
    record: OriginRecord
    unused: dict[str, np.ndarray]  # buffers, heads that we do not have, and tied copies that disagreed

    @classmethod
    def of(cls, source: TorchCheckpoint, table: Table) -> "Origin":
        tensors, spelt, found = source.tensors, source.spellings, []
        for entry in table:
            if names := entry.names_in(tensors):
                copies = tuple(spelt[name] for name in names[1:] if np.array_equal(tensors[name], tensors[names[0]]))
                found.append(dataclasses.replace(entry, theirs=spelt[names[0]], copies=copies))
        used = {name for entry in found for name in (entry.theirs, *entry.copies)}
        dtypes = {spelt[name]: tensor.dtype.name for name, tensor in tensors.items()}
        unused = {spelt[name]: tensor.copy() for name, tensor in tensors.items() if spelt[name] not in used}
        return cls(OriginRecord(wrapper=source.wrapper, config=source.config, dtypes=dtypes, table=found), unused)

    def tensors(self, weights: Weights) -> dict[str, np.ndarray]:
        """The file's tensors, in its order and number types, made from our `weights`."""
        table, dtypes = self.record.table, self.record.dtypes
        names = {name for entry in table for name in (entry.theirs, *entry.copies)} | self.unused.keys()
        if {e.ours for e in table} != weights.keys() or names != dtypes.keys() or {*dtypes.values()} - DTYPES.keys():
            raise UserError(f"The model's {RECORD} does not fit its weights. Convert it again, or delete that file.")
        tensors = export_tensors(weights, table) | self.unused
        typed: dict[tuple[int, str], np.ndarray] = {}  # so that tied tensors stay one
        for name, dtype in dtypes.items():
            if (id(tensors[name]), dtype) not in typed:
                typed[id(tensors[name]), dtype] = tensors[name].astype(DTYPES[dtype], copy=False)
        return {name: typed[id(tensors[name]), dtype] for name, dtype in dtypes.items()}

    def save(self, folder: Path) -> None:
        files.write_json(folder / RECORD, files.format_stamp("origin", FORMAT_VERSION) | self.record.model_dump())
        if self.unused:
            write_safetensors(folder / UNUSED, self.unused)


def with_floats(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a source's config with 1.0 again where reading made it 1, which `transformers` would refuse."""
    restored = dict(config)
    for key, value in config.items():
        if isinstance(value, dict):
            restored[key] = with_floats(value)
        elif type(value) is int and _FRACTION.fullmatch(key):
            restored[key] = float(value)
    return restored


def read_origin(folder: Path) -> Origin | None:
    if not (path := folder / RECORD).is_file():
        return None
    fields = files.read_json_object(path)
    files.check_format(fields, "origin", FORMAT_VERSION, path)
    try:
        record = OriginRecord.model_validate(fields)
    except pydantic.ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(f"{place} in {path} is damaged. Restore it, or delete it: only export needs it.") from error
    return Origin(record, read_tensors(folder / UNUSED) if (folder / UNUSED).is_file() else {})
