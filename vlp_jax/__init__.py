"""Vision-language pre-training in JAX."""

import os
from typing import Any

__version__ = "0.1.0"


def load(path: str | os.PathLike[str]) -> Any:
    """Gives one of the models of `vlp_jax.search`, such as a `Retriever` or a `VideoModel`, or an `Index`.

    A model is named as `config.init` names one: a model folder, a PyTorch file, or a workdir as DIR[@best|@STEP].
    """
    from vlp_jax import search  # Not at the top, so that importing this package does not import JAX.

    return search.load(os.fspath(path))
