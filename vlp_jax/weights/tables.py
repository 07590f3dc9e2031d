"""Key tables: which PyTorch tensor each of our parameters is. One table per model serves both directions."""

import dataclasses
from collections.abc import Container, Iterable, Mapping

import numpy as np

from vlp_jax.errors import UserError, some
from vlp_jax.weights.torch_files import MAPPED_BYTES

Weights = dict[str, np.ndarray]  # Our parameters, by path: "text/encoder/layer_0/attention/query/kernel".
Tensors = Mapping[str, np.ndarray]  # A PyTorch state dict, by name: "encoder.layer.0.attention.self.query.weight".


@dataclasses.dataclass(frozen=True)
class Entry:
    """A row of a key table: one of our parameters, and the PyTorch tensor that it is. `origin.json` stores these."""

    ours: str  # The parameter's path.
    theirs: str  # The tensor's name.
    axes: tuple[int, ...] | None = None  # ours = theirs.transpose(axes)
    copies: tuple[str, ...] = ()  # Other names of a tied tensor. As in the originals, a copy wins if they disagree.
    part: tuple[int, int] = (0, 1)  # Which of how many equal parts of the tensor it is, along the first axis.

    @property
    def names(self) -> tuple[str, ...]:
        return self.theirs, *self.copies

    def names_in(self, tensors: Container[str]) -> list[str]:
        """Return those of its names that a file has. The one that wins comes first."""
        return [name for name in (*self.copies, self.theirs) if name in tensors]


Table = list[Entry]


def linear(ours: str, theirs: str) -> Table:
    """Return the entries of a `Dense` layer that is a `torch.nn.Linear`."""
    return [Entry(f"{ours}/kernel", f"{theirs}.weight", axes=(1, 0)), Entry(f"{ours}/bias", f"{theirs}.bias")]


def layer_norm(ours: str, theirs: str) -> Table:
    """Return the entries of a `LayerNorm`."""
    return [Entry(f"{ours}/scale", f"{theirs}.weight"), Entry(f"{ours}/bias", f"{theirs}.bias")]


def under(ours: str, theirs: str, table: Iterable[Entry]) -> Table:
    """Return `table` with both sides' names prefixed. Prefixes include their separator, and may be empty."""
    return [dataclasses.replace(entry, ours=ours + entry.ours, theirs=theirs + entry.theirs) for entry in table]


def stacked(ours: str, theirs: str, layers: int, layer: Table) -> Table:
    """Return the entries of a stack of equal layers. Each prefix has {} for the layer's number."""
    return [entry for number in range(layers) for entry in under(ours.format(number), theirs.format(number), layer)]


def tie(table: Table, ours: str, copy: str) -> Table:
    """Return `table` with `copy` as a further name of the parameter at the path `ours`."""
    return [
        dataclasses.replace(entry, copies=(*entry.copies, copy)) if entry.ours == ours else entry for entry in table
    ]


def untied(table: Iterable[Entry]) -> Table:
    """Return `table` with one name for each parameter."""
    return [dataclasses.replace(entry, copies=()) for entry in table]


@dataclasses.dataclass(frozen=True)
class Imported:
    """The weights that a key table made of a file, and what either side had that the other lacked."""

    weights: Weights
    absent: list[str]  # The paths in optional parts that the file lacks.
    ignored: list[str]  # The file's names that the table lacks.


def import_tensors(
    tensors: Tensors,
    table: Table,
    shapes: Mapping[str, tuple[int, ...]],
    origin: str,
    optional: Iterable[str] = (),
    *,
    lazy: bool = False,
) -> Imported:
    """Return our float32 weights from the `tensors` of the file `origin`, checked against the model's `shapes`.

    `optional` lists path prefixes of parts that a file may lack, but only as a whole.
    With `lazy`, the weights are views of the float32 tensors, whose values are neither read nor checked here.
    """
    names = {entry.ours: entry.names_in(tensors) for entry in table}
    present = [path for path in names if names[path]]
    absent_parts = tuple(part for part in optional if not any(path.startswith(part) for path in present))
    missing = [entry.theirs for entry in table if not names[entry.ours] and not entry.ours.startswith(absent_parts)]
    if missing:
        listing = some(list(dict.fromkeys(missing)))
        raise UserError(f"{origin} lacks {listing}. Check that it is a whole model, and of the kind expected.")

    weights = {}
    for entry in table:
        if names[entry.ours]:
            name = names[entry.ours][0]
            _refuse_quantised(tensors, name, origin)
            weights[entry.ours] = _weight_of(tensors[name], entry, shapes[entry.ours], f"{origin}: {name}", lazy)
    known = {name for entry in table for name in entry.names}
    return Imported(weights, absent=[path for path in names if not names[path]], ignored=sorted(set(tensors) - known))


def export_tensors(weights: Mapping[str, np.ndarray], table: Table) -> dict[str, np.ndarray]:
    """Return the tensors from which `import_tensors` makes `weights`. A tied one is one array under all its names."""
    parts_by_names: dict[tuple[str, ...], dict[int, np.ndarray]] = {}
    for entry in table:
        weight = weights[entry.ours]
        if entry.axes:
            weight = weight.transpose(np.argsort(entry.axes).tolist())
        parts_by_names.setdefault(entry.names, {})[entry.part[0]] = weight

    tensors: dict[str, np.ndarray] = {}
    for names, parts in parts_by_names.items():
        tensor = np.concatenate([parts[number] for number in sorted(parts)]) if len(parts) > 1 else parts[0]
        tensors |= dict.fromkeys(names, tensor)
    return tensors


def _refuse_quantised(tensors: Tensors, name: str, origin: str) -> None:
    """Refuse integers, and float8 with a scale beside it: their values are not the weights themselves."""
    dtype = tensors[name].dtype
    layer = name.rpartition(".")[0]
    scaled = dtype.itemsize == 1 and any(other.startswith(f"{layer}.") and "scale" in other for other in tensors)
    if scaled or dtype.kind in "biu":
        raise UserError(f"{origin}: {name} is quantised to {dtype.name}. Give the model as it was before quantisation.")


def _weight_of(tensor: np.ndarray, entry: Entry, shape: tuple[int, ...], place: str, lazy: bool) -> np.ndarray:
    """Return the entry's part of a tensor, transposed and in float32. Refuse a wrong shape, NaN and infinity.

    A large float32 table is returned as it is and unread, since it may be mapped from its file.
    """
    expected = tuple(shape[axis] for axis in np.argsort(entry.axes)) if entry.axes else shape
    part, parts = entry.part
    expected = (parts * expected[0], *expected[1:]) if expected else ()
    if tensor.shape != expected:
        raise UserError(
            f"{place} has shape {list(tensor.shape)}, but the rest of the model implies {list(expected)}. "
            "Check that the file holds one model, and that its config belongs to it."
        )
    tensor = np.split(tensor, parts)[part] if parts > 1 else tensor
    tensor = tensor.transpose(entry.axes) if entry.axes else tensor
    is_large_table = tensor.nbytes >= MAPPED_BYTES and tensor.flags.c_contiguous and not entry.axes
    if tensor.dtype == np.float32 and (lazy or is_large_table):
        return tensor
    weight = np.array(tensor, np.float32, order="C")
    if not np.isfinite(weight).all():
        raise UserError(f"{place} holds NaN or infinity. Use an earlier checkpoint of that run.")
    return weight
