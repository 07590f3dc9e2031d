"""Parameters as flat dicts by path. Every whole model has a `probe` method that runs all of them on a made-up input."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
from flax import traverse_util

Params = dict[str, jax.Array]


def variables(params: Mapping[str, Any]) -> dict[str, Any]:
    """The form that `Module.apply` takes."""
    return {"params": traverse_util.unflatten_dict(dict(params), sep="/")}


def initialise(model: nn.Module, key: jax.Array) -> Params:
    return traverse_util.flatten_dict(model.init({"params": key}, method="probe")["params"], sep="/")


def shapes_of(model: nn.Module) -> dict[str, jax.ShapeDtypeStruct]:
    return jax.eval_shape(lambda: initialise(model, jax.random.key(0)))


def complete(model: nn.Module, given: Mapping[str, Any], seed: int, sharding: Any = None) -> Params:
    """The `given` weights, and new ones for the rest, on the devices."""

    def fresh() -> Params:
        return {path: value for path, value in initialise(model, jax.random.key(seed)).items() if path not in given}

    return jax.jit(fresh, out_shardings=sharding)() | jax.device_put(dict(given), sharding)


def parts_of(paths: Any) -> list[str]:
    """Short names for groups of parameters, for messages: "image/trunk/encoder", "mlm_head"."""
    parts = set()
    for path in paths:
        names = path.split("/")
        depth = names.index("trunk") + 2 if "trunk" in names else 1 if names[0].endswith("_head") else 2
        parts.add("/".join(names[:depth]))
    return sorted(parts)
