"""Key tables: which PyTorch tensor each of our parameters is. One table per model serves both directions."""

import dataclasses
from collections.abc import Container, Iterable, Mapping

import numpy as np

from vlp_jax.errors import UserError, some

Weights = dict[str, np.ndarray]  # by path: "text/encoder/layer_0/attention/query/kernel"


@dataclasses.dataclass(frozen=True)
class Entry:
    ours: str
    theirs: str
    axes: tuple[int, ...] | None = None  # ours = theirs.transpose(axes)
    copies: tuple[str, ...] = ()  # other names of a tied tensor; as in the originals, a copy wins if they disagree
    part: tuple[int, int] = (0, 1)  # which of how many equal parts of theirs it is, along the first axis

    def names_in(self, tensors: Container[str]) -> list[str]:
        """The one that wins comes first."""
        return [name for name in (*self.copies, self.theirs) if name in tensors]


Table = list[Entry]


def linear(ours: str, theirs: str) -> Table:
    return [Entry(f"{ours}/kernel", f"{theirs}.weight", axes=(1, 0)), Entry(f"{ours}/bias", f"{theirs}.bias")]


def layer_norm(ours: str, theirs: str) -> Table:
    return [Entry(f"{ours}/scale", f"{theirs}.weight"), Entry(f"{ours}/bias", f"{theirs}.bias")]


def under(ours: str, theirs: str, table: Iterable[Entry]) -> Table:
    """`table` with both sides' names prefixed. Prefixes include their separator, and may be empty."""
    return [dataclasses.replace(entry, ours=ours + entry.ours, theirs=theirs + entry.theirs) for entry in table]


def tie(table: Table, ours: str, copy: str) -> Table:
    return [dataclasses.replace(e, copies=(*e.copies, copy)) if e.ours == ours else e for e in table]


@dataclasses.dataclass(frozen=True)
class Imported:
    weights: Weights
    absent: list[str]  # paths of the optional parts that the file does not have
    ignored: list[str]  # the file's names that the table does not have


def import_tensors(
    tensors: Mapping[str, np.ndarray],
    table: Table,
    shapes: Mapping[str, tuple[int, ...]],
    origin: str,
    optional: Iterable[str] = (),
) -> Imported:
    """Our float32 weights from `tensors`, checked against the model's `shapes`.

    `optional` lists path prefixes of parts that a file may lack, but only as a whole.
    """
    names = {e.ours: next(iter(e.names_in(tensors)), None) for e in table}
    lacking = tuple(part for part in optional if not any(n for path, n in names.items() if path.startswith(part)))
    missing = list({e.theirs: None for e in table if names[e.ours] is None and not e.ours.startswith(lacking)})
    if missing:
        raise UserError(f"{origin} lacks {some(missing)}. Check that it is a whole model, and of the kind expected.")
    weights = {}
    for entry in table:
        if name := names[entry.ours]:
            _refuse_quantised(tensors, name, origin)
            weights[entry.ours] = _convert(tensors[name], entry, shapes[entry.ours], f"{origin}: {name}")
    known = {name for entry in table for name in (entry.theirs, *entry.copies)}
    return Imported(weights, [path for path, name in names.items() if name is None], sorted(set(tensors) - known))


def export_tensors(weights: Mapping[str, np.ndarray], table: Table) -> dict[str, np.ndarray]:
    """The inverse of `import_tensors`. A tied tensor is one array under each of its names."""
    parts: dict[tuple[str, ...], dict[int, np.ndarray]] = {}
    for entry in table:
        weight = weights[entry.ours]
        if entry.axes:
            weight = weight.transpose(np.argsort(entry.axes).tolist())
        parts.setdefault((entry.theirs, *entry.copies), {})[entry.part[0]] = weight
    whole = {names: np.concatenate([p[i] for i in sorted(p)]) if len(p) > 1 else p[0] for names, p in parts.items()}
    return {name: tensor for names, tensor in whole.items() for name in names}


def _refuse_quantised(tensors: Mapping[str, np.ndarray], name: str, origin: str) -> None:
    """Refuses integers, and float8 with a scale beside it: their values are not the weights themselves."""
    dtype, layer = tensors[name].dtype, name.rpartition(".")[0]
    scaled = dtype.itemsize == 1 and any(other.startswith(f"{layer}.") and "scale" in other for other in tensors)
    if scaled or dtype.kind in "biu":
        raise UserError(f"{origin}: {name} is quantised to {dtype.name}. Give the model as it was before quantisation.")


def _convert(tensor: np.ndarray, entry: Entry, shape: tuple[int, ...], place: str) -> np.ndarray:
    expected = tuple(shape[axis] for axis in np.argsort(entry.axes)) if entry.axes else shape
    part, parts = entry.part
    expected = (parts * expected[0], *expected[1:]) if expected else ()
    if tensor.shape != expected:
        raise UserError(
            f"{place} has shape {list(tensor.shape)}, but the rest of the model implies {list(expected)}. "
            "Check that the file holds one model, and that its config belongs to it."
        )
    tensor = np.split(tensor, parts)[part] if parts > 1 else tensor
    weight = np.array(tensor.transpose(entry.axes) if entry.axes else tensor, np.float32, order="C")
    if not np.isfinite(weight).all():
        raise UserError(f"{place} holds NaN or infinity. Use an earlier checkpoint of that run.")
    return weight
