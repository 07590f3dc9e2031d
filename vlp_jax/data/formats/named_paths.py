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


def named_path(name: str, base: Path) -> Path:
    """It may have been typed on Windows, or on a system that encodes accents in the other way. It need not exist."""
    typed = os.path.expanduser(name.strip().replace("\\", "/"))  # noqa: PTH111 - unlike Path's, it never raises
    paths = [base / one for one in (typed, *(unicodedata.normalize(form, typed) for form in ("NFC", "NFD")))]
    return next(filter(os.path.exists, paths), paths[0])


class NamedPaths:
    """`keys` are all that the file's kind has. They are matched without regard to case and punctuation."""

    def __init__(self, path: Path, entries: Mapping[Any, object], keys: Sequence[str]) -> None:
        self.path, self._entries = path, {plain(str(key)): value for key, value in entries.items()}
        absent = {plain(key): key for key in keys if plain(key) not in self._entries}
        for key in (key for key in entries if plain(str(key)) not in map(plain, keys)):
            if near := difflib.get_close_matches(plain(str(key)), absent, n=1, cutoff=0.8):
                log.warning(f"{path}: {key} is not read. Did you mean {absent[near[0]]}?")

    def given(self, key: str) -> object:
        return self._entries.get(plain(key))

    def find(self, key: str) -> Path | None:
        """From the working directory, as in the originals, or else from the file. It need not exist."""
        if (name := self.given(key)) in (None, ""):
            return None
        if not isinstance(name, str):
            raise UserError(f"{self.path}: {key} is {str(name)[:60]}. Give a path in quotation marks.")
        here, beside = named_path(name, Path.cwd()), named_path(name, self.path.absolute().parent)
        if not os.path.exists(here):  # noqa: PTH110 - unlike Path's, it is False for an impossible name
            return beside
        if beside.exists() and not here.samefile(beside):
            log.warning(f"{self.path}: {key} is taken to be {here}, not {beside}. For that one, give its full path.")
        return here

    def existing(self, key: str) -> Path | None:
        if (path := self.find(key)) and not os.path.exists(path):  # noqa: PTH110
            raise UserError(
                f"{self.path}: {key} is {self.given(key)}, which does not exist. "
                "Give a path from the working directory or from this file's folder."
            )
        return path
