"""Where the paths in an original's options lie on this machine."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from vlp_jax import hub
from vlp_jax.files import absolute_path


class PathResolver:
    """A translator of the original's paths into absolute ones, which remembers those that it did not find."""

    def __init__(self, mounts: Mapping[str, str], default_mounts: Mapping[str, str]) -> None:
        """Use the user's `mounts`, and those of the original's own container only where they find something."""
        self._mounts = mounts
        self._default_mounts = default_mounts
        self.missing: list[str] = []

    def locate(self, text: str) -> Path:
        """Return where a path leads, whether or not anything is there."""
        path = _mounted(text, self._mounts) or absolute_path(text)
        fallback = _mounted(text, self._default_mounts)
        return fallback if fallback and not exists(path) and exists(fallback) else path

    def needed(self, text: str) -> str:
        """Return the path of something that the run needs, and remember it if it is missing."""
        path = self.locate(text)
        if not exists(path) and str(path) not in self.missing:
            self.missing.append(str(path))
        return str(path)

    def model(self, text: str) -> str:
        """Return the path of a model that the run needs, or its present name on the hub."""
        if exists(self.locate(text)) or _mounted(text, self._mounts) or not hub.is_name(text):
            return self.needed(text)
        return f"google-bert/{text}" if re.match("bert-(base|large)-", text) else text


def exists(path: Path) -> bool:
    """Return whether a path exists. Unlike `Path.exists`, this does not fail in a folder that we may not enter."""
    return os.path.exists(path)  # noqa: PTH110


def _mounted(text: str, mounts: Mapping[str, str]) -> Path | None:
    """Return where the deepest mount that holds a path puts it, or None if no mount holds it."""
    holders = [folder for folder in mounts if Path(text).is_relative_to(folder)]
    if not holders:
        return None
    deepest = max(holders, key=lambda folder: len(Path(folder).parts))
    return absolute_path(str(Path(mounts[deepest]) / Path(text).relative_to(deepest)))
