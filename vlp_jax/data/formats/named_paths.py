"""The paths that a file gives, such as VLP-MABSA's info file or the YAML file of one of Oscar's splits."""

import difflib
import os
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vlp_jax.console import log
from vlp_jax.data.formats.fields import plain
from vlp_jax.errors import UserError


class NamedPaths:
    """The paths that a file gives by key, as VLP-MABSA's info file and the YAML file of one of Oscar's splits do.

    `entries` are the file's contents, and `keys` all that such a file may have. Keys are matched without regard to
    case and punctuation, and one that looks misspelt is warned of.
    """

    def __init__(self, path: Path, entries: Mapping[Any, object], keys: Sequence[str]) -> None:
        self.path = path
        self._entries = {plain(str(key)): value for key, value in entries.items()}
        known = {plain(key): key for key in keys}
        absent = [key for key in known if key not in self._entries]
        unknown = [str(key) for key in entries if plain(str(key)) not in known]
        for key in unknown:
            if near := difflib.get_close_matches(plain(key), absent, n=1, cutoff=0.8):
                log.warning(f"{path}: {key} is not read. Did you mean {known[near[0]]}?")

    def given(self, key: str) -> object:
        """Return a key's value as the file has it, or None."""
        return self._entries.get(plain(key))

    def find(self, key: str) -> Path | None:
        """Return a key's path, which need not exist, or None if the file gives none.

        It starts from the working directory, as in the originals, or else from the file's folder.
        """
        name = self.given(key)
        if name in (None, ""):
            return None
        if not isinstance(name, str):
            raise UserError(f"{self.path}: {key} is {str(name)[:60]}. Give a path in quotation marks.")
        here = named_path(name, Path.cwd())
        beside = named_path(name, self.path.absolute().parent)
        if not os.path.exists(here):  # noqa: PTH110 - unlike Path's, it is False for an impossible name
            return beside
        if beside.exists() and not here.samefile(beside):
            log.warning(f"{self.path}: {key} is taken to be {here}, not {beside}. For that one, give its full path.")
        return here

    def existing(self, key: str) -> Path | None:
        """Return what `find` does, but refuse a path that does not exist."""
        path = self.find(key)
        if path and not os.path.exists(path):  # noqa: PTH110
            raise UserError(
                f"{self.path}: {key} is {self.given(key)}, which does not exist. "
                "Give a path from the working directory or from this file's folder."
            )
        return path


def named_path(name: str, base: Path) -> Path:
    """Return the path from `base` that a user typed, perhaps on Windows or with accents in another encoding.

    It need not exist.
    """
    name = os.path.expanduser(name.strip().replace("\\", "/"))  # noqa: PTH111 - unlike Path's, it never raises
    spellings = [name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)]
    paths = [base / spelling for spelling in spellings]
    return next(filter(os.path.exists, paths), paths[0])
