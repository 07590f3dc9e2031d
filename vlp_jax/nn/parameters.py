"""Parameters as flat dicts by path, such as "text/trunk/encoder/layer_0/ffn_in/kernel".

Every whole model has a `probe` method, which uses all its parameters on a made-up input. So a model can be
initialised, and its shapes listed, without any data.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import flax.linen as nn
import jax
from flax import traverse_util
from jax.extend import core
from jax.interpreters import partial_eval
from jax.sharding import Sharding

Params = dict[str, jax.Array]
Shardings = Sharding | Mapping[str, Sharding] | None  # one for all parameters, or one for each path


def variables(params: Mapping[str, Any]) -> dict[str, Any]:
    """Nest flat parameters into the form that `Module.apply` takes."""
    return {"params": traverse_util.unflatten_dict(dict(params), sep="/")}


def initialise(model: nn.Module, key: jax.Array) -> Params:
    return traverse_util.flatten_dict(model.init({"params": key}, method="probe")["params"], sep="/")


def shapes_of(model: nn.Module) -> dict[str, jax.ShapeDtypeStruct]:
    """Return the shape and type of each parameter, without computing any."""
    return jax.eval_shape(lambda: initialise(model, jax.random.key(0)))


def complete(
    model: nn.Module,
    weights: Mapping[str, Any],
    seed: int,
    sharding: Shardings = None,
    paths: Iterable[str] | None = None,
) -> Params:
    """Return all parameters of a model on the devices: `weights`, and newly initialised ones for the rest."""
    return initialise_missing(model, weights, seed, sharding, paths) | put_on_devices(weights, sharding)


def initialise_missing(
    model: nn.Module,
    weights: Mapping[str, Any],
    seed: int,
    sharding: Shardings = None,
    paths: Iterable[str] | None = None,
) -> Params:
    """Return new values for the parameters that `weights` lacks. If it lacks none, nothing is compiled.

    The initialisers run one by one, so that all tensors of a shape share one small program. As one program, those of a
    base model take far longer to compile. The price is that the tensors lie whole on one device until they are sharded.
    A caller that knows the `paths` of all the model's parameters saves a trace of the model.
    """
    missing = [path for path in paths or shapes_of(model) if path not in weights]
    if not missing:
        return {}

    def new_params() -> Params:
        params = initialise(model, jax.random.key(seed))
        return {path: params[path] for path in missing}

    traced = jax.make_jaxpr(new_params)()
    needed, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(missing))  # This drops the model's forward pass.
    values = core.jaxpr_as_fun(core.ClosedJaxpr(needed, traced.consts))()
    if jax.process_count() > 1:
        values = jax.device_get(values)
    by_path = dict(zip(sorted(missing), values, strict=True))  # JAX flattens a dict in the order of its keys.
    return put_on_devices(by_path, sharding)


def put_on_devices(weights: Mapping[str, Any], sharding: Shardings) -> Params:
    """Put weights that every process holds on the devices.

    With several processes, `jax.device_put` would send each array to all of them, to compare the copies.
    """

    def put(path: str, weight: Any) -> jax.Array:
        target = sharding[path] if isinstance(sharding, Mapping) else sharding
        if target is None or target.is_fully_addressable or isinstance(weight, jax.Array):
            return jax.device_put(weight, target)
        return jax.make_array_from_callback(weight.shape, target, weight.__getitem__)

    return {path: put(path, weight) for path, weight in weights.items()}


def parts_of(paths: Iterable[str]) -> list[str]:
    """Return short names for groups of parameters, for messages: "image/trunk/encoder", "mlm_head"."""
    parts = set()
    for path in paths:
        names = path.split("/")
        if "trunk" in names:
            depth = names.index("trunk") + 2
        elif names[0].endswith("_head"):
            depth = 1
        else:
            depth = 2
        parts.add("/".join(names[:depth]))
    return sorted(parts)
