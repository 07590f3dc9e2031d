"""Vision-language pre-training in JAX."""

# JAX is imported only inside the functions, so that importing this package is quick.
import importlib
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from vlp_jax.errors import UserError

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from vlp_jax import prepare
    from vlp_jax.train.custom import CustomRecipe
    from vlp_jax.train.extra_losses import Forward

__all__ = ["CustomRecipe", "Forward", "UserError", "evaluate", "fit", "get_config", "load", "prepare"]
__version__ = "0.1.0"

_Path = str | os.PathLike[str]
_HOMES = {"CustomRecipe": "vlp_jax.train.custom", "Forward": "vlp_jax.train.extra_losses"}


def load(path: _Path) -> Any:
    """Gives one of the models of `vlp_jax.search`, such as a `Retriever` or a `VideoModel`, or an `Index`.

    A model is named as `config.init` names one: a model folder, a PyTorch file, or a workdir as DIR[@best|@STEP].
    """
    from vlp_jax import search

    return search.load(os.fspath(path))


def get_config(config: _Path, overrides: Mapping[str, Any] | None = None) -> "ConfigDict":
    """The settings of what `--config` takes, such as "retrieval:small", to change and build on."""
    from ml_collections import ConfigDict

    from vlp_jax.train.config import flatten, read_config

    return ConfigDict(read_config(os.fspath(config), flatten(overrides or {})), type_safe=False)


def fit(
    config: "_Path | Mapping[str, Any] | ConfigDict | type[CustomRecipe]",
    overrides: Mapping[str, Any] | None = None,
    *,
    workdir: _Path | None = None,
    verbose: bool = True,
) -> dict[str, dict[str, float]]:
    """Trains, or resumes the run in `workdir`, and returns its closing scores by split.

    `config` is what `--config` takes, such as "retrieval:small", or a dict of settings. `overrides` has dotted keys.
    """
    from vlp_jax.running import from_code

    return from_code("train", config, overrides or {}, workdir, verbose)


def evaluate(
    config: "_Path | Mapping[str, Any] | ConfigDict | type[CustomRecipe]",
    overrides: Mapping[str, Any] | None = None,
    *,
    workdir: _Path | None = None,
    verbose: bool = True,
) -> dict[str, dict[str, float]]:
    """Scores `eval_split` with the run in `workdir`, or with the model that `overrides` names as `init`."""
    from vlp_jax.running import from_code

    return from_code("eval", config, overrides or {}, workdir, verbose)


def __getattr__(name: str) -> Any:
    if name == "prepare":  # a subpackage that can be called
        return importlib.import_module("vlp_jax.prepare")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
