"""Gives pytest's warning filters to every Python process that a test launches. conftest.py puts it on their path.

PYTHONWARNINGS cannot do this, since it matches whole module names only.
"""

import builtins
import tomllib
import warnings
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))
for line in project["tool"]["pytest"]["ini_options"]["filterwarnings"]:
    action, message, category, module = [*line.split(":"), ""][:4]
    warnings.filterwarnings(action, message, getattr(builtins, category or "Warning"), module)
