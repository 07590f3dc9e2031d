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
    """The `given` weights, and new ones for the rest, on the devices. `sharding` is one for all, or a dict by path."""

    def fresh() -> Params:
        return {path: value for path, value in initialise(model, jax.random.key(seed)).items() if path not in given}

    of_fresh = {p: own for p, own in sharding.items() if p not in given} if isinstance(sharding, dict) else sharding
    return jax.jit(fresh, out_shardings=of_fresh)() | placed(given, sharding)


def placed(weights: Mapping[str, Any], sharding: Any) -> Params:
    """Like `device_put`, which with several processes would send each array to all of them, to compare the copies."""

    def put(weight: Any, own: Any) -> jax.Array:
        if own is None or own.is_fully_addressable or isinstance(weight, jax.Array):
            return jax.device_put(weight, own)
        return jax.make_array_from_callback(weight.shape, own, weight.__getitem__)

    return {path: put(w, sharding[path] if isinstance(sharding, dict) else sharding) for path, w in weights.items()}


def parts_of(paths: Any) -> list[str]:
    """Short names for groups of parameters, for messages: "image/trunk/encoder", "mlm_head"."""
    parts = set()
    for path in paths:
        names = path.split("/")
        depth = names.index("trunk") + 2 if "trunk" in names else 1 if names[0].endswith("_head") else 2
        parts.add("/".join(names[:depth]))
    return sorted(parts)
