"""The original's info files, which say where a data set's parts are."""

from pathlib import Path

from vlp_jax.errors import UserError


class InfoFile:
    def __init__(self, path: Path, entries: dict[str, object]) -> None:
        self.path, self._entries = path, entries

    def find(self, key: str) -> Path | None:
        """From the working directory, as in the original, or else from the info file. It need not exist."""
        if (value := self._entries.get(key)) in (None, ""):
            return None
        if not isinstance(value, str):
            raise UserError(f"{self.path}: {key} is {str(value)[:60]}. Give a path in quotation marks.")
        given = Path(value).expanduser()
        return given.absolute() if given.exists() else self.path.absolute().parent / given

    def existing(self, key: str) -> Path | None:
        if (path := self.find(key)) and not path.exists():
            raise UserError(
                f"{self.path}: {key} is {self._entries[key]}, which does not exist. "
                "Give a path from the working directory or from this file's folder."
            )
        return path
