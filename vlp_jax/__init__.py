"""Vision-language pre-training in JAX."""

# JAX is imported only inside the functions, so that importing this package is quick.
import importlib
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, overload

from vlp_jax.errors import UserError

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from vlp_jax import opening as opening
    from vlp_jax import prepare
    from vlp_jax import search as search
    from vlp_jax.heads.head import Features, Head
    from vlp_jax.heads.predictor import HeadModel
    from vlp_jax.heads.targets import Example
    from vlp_jax.inference.index import Index
    from vlp_jax.inference.predictor import Predictor
    from vlp_jax.train.custom_recipe import CustomRecipe
    from vlp_jax.train.extra_losses import Forward

__all__ = [
    "CustomRecipe",
    "Example",
    "Features",
    "Forward",
    "Head",
    "UserError",
    "evaluate",
    "fit",
    "get_config",
    "load",
    "prepare",
]
__version__ = "0.1.0"

_Path = str | os.PathLike[str]
_LAZY_MODULES = ("opening", "prepare", "search")  # `prepare` is a subpackage that can be called.
_LAZY_CLASSES = {
    "CustomRecipe": "vlp_jax.train.custom_recipe",
    "Forward": "vlp_jax.train.extra_losses",
    "Head": "vlp_jax.heads.head",
    "Features": "vlp_jax.heads.head",
    "Example": "vlp_jax.heads.targets",
}


@overload
def load(path: _Path) -> "Predictor | Index": ...
@overload
def load(path: _Path, head: "type[Head]") -> "HeadModel": ...
def load(path: _Path, head: "type[Head] | None" = None) -> "Predictor | Index | HeadModel":
    """Open a trained model as its predictor, such as a `vlp_jax.search.Retriever`, or open an `Index`.

    A model is named as `config.init` names one: a model folder, a PyTorch file, or a workdir as DIR[@best|@STEP].
    A run that trained a `Head` needs that class as `head`, since a stored model never holds code.
    """
    from vlp_jax import opening

    if head is not None:
        return opening.load_with_head(os.fspath(path), head)
    return opening.load(os.fspath(path))


def get_config(config: _Path, overrides: Mapping[str, Any] | None = None) -> "ConfigDict":
    """Return the settings of what `--config` takes, such as "retrieval:small", to change and build on."""
    from ml_collections import ConfigDict

    from vlp_jax.train.config import flatten, read_config

    return ConfigDict(read_config(os.fspath(config), flatten(overrides or {})), type_safe=False)


def fit(
    config: "_Path | Mapping[str, Any] | ConfigDict | type[CustomRecipe | Head]",
    overrides: Mapping[str, Any] | None = None,
    *,
    workdir: _Path | None = None,
    verbose: bool = True,
) -> dict[str, dict[str, float]]:
    """Train, or resume the run in `workdir`, and return its final scores by split.

    `config` is what `--config` takes, such as "retrieval:small", a dict of settings, or the class of a user's own
    recipe or head. `overrides` has dotted keys.
    """
    from vlp_jax.jobs import run_from_python

    return run_from_python("train", config, overrides or {}, workdir, verbose)


def evaluate(
    config: "_Path | Mapping[str, Any] | ConfigDict | type[CustomRecipe | Head]",
    overrides: Mapping[str, Any] | None = None,
    *,
    workdir: _Path | None = None,
    verbose: bool = True,
) -> dict[str, dict[str, float]]:
    """Score `eval_split` with the run in `workdir`, or with the model that `overrides` names as `init`."""
    from vlp_jax.jobs import run_from_python

    return run_from_python("eval", config, overrides or {}, workdir, verbose)


def __getattr__(name: str) -> Any:
    """Import a public name when it is first used."""
    if name in _LAZY_MODULES:
        return importlib.import_module(f"vlp_jax.{name}")
    if name not in _LAZY_CLASSES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_CLASSES[name]), name)
