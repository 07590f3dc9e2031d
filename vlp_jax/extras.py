"""The optional packages: importing one, and saying how to install one that is missing."""

import importlib
import importlib.metadata
import shlex
import sys
from types import ModuleType

from vlp_jax.errors import UserError


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import a module that `extra` brings. `purpose` is what needs it, as in "Reading videos"."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{purpose} needs the {extra} extra. Run {install_command(extra)}") from error


def install_command(extra: str) -> str:
    """Return the command that adds an extra to this environment, from any working folder."""
    pip = f"{shlex.quote(sys.executable)} -m pip install"
    try:
        importlib.metadata.distribution("vlp-jax")
    except importlib.metadata.PackageNotFoundError:  # It runs from a checkout, where pip would not know its name.
        return f"{pip} '.[{extra}]'"
    return f"{pip} 'vlp-jax[{extra}]'"  # pip keeps the installed package, and adds only what that lacks.
