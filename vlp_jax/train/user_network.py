"""What a user's own recipe and a user's own head share: a Flax module whose code no stored model has, and its loss."""

import ast
import contextlib
import dataclasses
from collections.abc import Collection, Mapping
from typing import Annotated, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from pydantic import BeforeValidator, JsonValue

from vlp_jax.errors import UserError, closest


def _literal(value: Any) -> Any:
    """Read a flag's text as a Python value, since nothing declares these settings' types."""
    if isinstance(value, str):
        with contextlib.suppress(SyntaxError, ValueError):
            value = ast.literal_eval(value.capitalize() if value in ("true", "false") else value)
    return list(map(_literal, value)) if isinstance(value, tuple) else value


UserValues = dict[str, Annotated[JsonValue, BeforeValidator(_literal)]]  # settings whose names the user chooses


class ListedParameters(nn.Module):
    """A stand-in with the parameters of a network, so that its weights can be read without its class."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...]

    @nn.compact
    def probe(self) -> None:
        for path, shape in self.shapes:
            self.param(path, nn.initializers.zeros, shape)


def fields_of(network: type[nn.Module]) -> list[str]:
    """Return the names of the fields that `config.model` may set."""
    return [field.name for field in dataclasses.fields(network) if field.name not in ("parent", "name")]


def build_network(network: type[nn.Module], fields: Mapping[str, Any], dtype: Any = jnp.float32) -> Any:
    """Make a user's network from the fields in `config.model`, and give it `dtype` if it takes one."""
    known = fields_of(network)
    if unknown := sorted(fields.keys() - set(known)):
        raise UserError(f"config.model.{unknown[0]} is not a field of {network.__name__}. {closest(unknown[0], known)}")
    arguments = {key: _hashable(value) for key, value in fields.items()}
    if "dtype" in known:
        arguments.setdefault("dtype", dtype)
    try:
        return network(**arguments)
    except TypeError as error:
        raise UserError(f"{error}. Set it as config.model.NAME.") from error


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def require_only_parameters(network: nn.Module, collections: Collection[str]) -> None:
    """Refuse a network whose variables have other `collections` than parameters."""
    if others := set(collections) - {"params"}:
        raise UserError(
            f"{type(network).__name__} keeps {min(others)}, and only parameters are trained and saved. "
            "Use a layer without state, such as LayerNorm."
        )


def checked_loss(values: Any, source: str, examples: int) -> dict[str, jax.Array]:
    """Return what the user's function `source` gave, unless it lacks a `loss` or a value for each example."""
    if not isinstance(values, Mapping) or "loss" not in values:
        raise UserError(f"{source} must return a dict with the key 'loss'.")
    for name, value in values.items():
        if jnp.shape(value) != (examples,):
            raise UserError(
                f"{source} gives {name} the shape {jnp.shape(value)}. "
                f"Return a value for each example, {(examples,)}, and leave the mean to the engine."
            )
    return dict(values)


def unpadded(real_N: jax.Array, rows: jax.Array, example: np.ndarray) -> jax.Array:
    """Put `example` in the place of each row that is padding, since a user's loss may not be finite on zeros."""
    return jnp.where(real_N.reshape(-1, *[1] * example.ndim), rows, example)
