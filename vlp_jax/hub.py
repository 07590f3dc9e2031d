"""Downloads from the Hugging Face hub, by NAME or NAME@REVISION.

All files of a model come from one commit. A failed request is an error, and never counts as an absent file. A model
that we, `transformers` or `hf download` have cached loads offline. So does one that another program cached without
recording which files it lacks, after a wait for the hub. An incomplete download is refused.
"""

import logging
import re
from collections.abc import Callable
from pathlib import Path

from vlp_jax import files
from vlp_jax.errors import UserError, first_line

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_CHECKPOINTS = ("best", "last")  # After an @, these name a workdir's checkpoint.
_FILE_ENDINGS = (".pt", ".pth", ".bin", ".safetensors", ".ckpt", ".txt", ".json")
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"

Finder = Callable[[str], Path | None]  # Finds one of a model's files by name, on disk or on the hub.


class UnreachableError(UserError):
    """A file is not cached, and the hub gave no answer about it. It may well exist."""


def is_name(source: str) -> bool:
    """Say whether `source`, which is not on disk, could be a hub name rather than a mistyped path."""
    name, pinned, revision = source.partition("@")
    if not _NAME.fullmatch(name) or name.lower().endswith(_FILE_ENDINGS):
        return False
    if _COMMIT.fullmatch(revision):  # An index's model must load whatever the working folder holds.
        return True
    if pinned and (revision in _CHECKPOINTS or not _REVISION.fullmatch(revision) or Path(name).exists()):
        return False
    return "/" not in name or not Path(name).parent.is_dir()


def fetch(source: str, filename: str) -> Path | None:
    """Return the local copy of one file of a hub model, or None if that model has no such file."""
    return Repository(source).fetch(filename)


class Repository:
    """The files of one commit of a hub model.

    That commit is the one that the cache has for the revision, or else the one that the first download comes from.
    What the cache knows, of a file or of its absence, needs no network.
    """

    def __init__(self, source: str) -> None:
        from huggingface_hub import constants

        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        self._source = source
        self._name, _, revision = source.partition("@")
        self._revision = revision or "main"
        self._cache = Path(constants.HF_HUB_CACHE) / f"models--{self._name}".replace("/", "--")
        self._commit = self._cached_commit()
        self._absent: set[str] = set()
        self._is_offline = constants.HF_HUB_OFFLINE

    def pinned_name(self) -> str | None:
        """Return NAME@COMMIT, which names these files for good, or None if nothing has been fetched yet."""
        return f"{self._name}@{self._commit}" if self._commit else None

    def cached(self, filename: str) -> Path | None:
        """Return the file if it is in the cache."""
        if self._commit is None:
            return None
        path = self._cache / "snapshots" / self._commit / filename
        return path if path.is_file() else None

    def fetch(self, filename: str) -> Path | None:
        """Return the file, or None if the model has no such file. A network fault does not pass for that."""
        if path := self.cached(filename):
            return path
        if self._is_absent(filename):
            return None
        try:
            path = self._download(filename)
        except UnreachableError:
            if self._is_foreign_copy() and not self._hub_answers():
                self._is_offline = True
                if self._is_absent(filename):
                    return None
            raise
        if path is None:
            self._absent.add(filename)
        self._commit = self._commit or self._cached_commit()
        self._write_notes()
        return path

    def _cached_commit(self) -> str | None:
        if _COMMIT.fullmatch(self._revision):
            return self._revision
        reference = self._cache / "refs" / self._revision
        commit = reference.read_text().strip() if reference.is_file() else ""
        return commit or None

    def _is_absent(self, filename: str) -> bool:
        """Say whether it is known, without asking the hub, that the model has no such file."""
        if self._commit is None:
            return False
        if (self._cache / ".no_exist" / self._commit / filename).exists() or self._note(filename).exists():
            return True
        listing = self._cache / "trees" / f"{self._commit}.json"  # `hf download` leaves it.
        listed = files.read_json_object(listing).get("files") if listing.is_file() else None
        if listed:
            return filename not in listed
        return self._is_offline and self._is_foreign_copy()

    def _is_foreign_copy(self) -> bool:
        """Say whether another program cached this commit. Offline, that counts as complete, as in transformers.

        Of our own downloads we note every absence, so there a file without a note is one that we did not reach.
        """
        if self._commit is None:
            return False
        return (self._cache / "snapshots" / self._commit).is_dir() and not self._notes().is_dir()

    def _hub_answers(self) -> bool:
        """Tell a machine without a network from a request that failed."""
        import huggingface_hub

        try:
            huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(self._name, "config.json"))
        except Exception as error:  # The client raises its HTTP library's errors.
            return _status(error) is not None
        return True

    def _notes(self) -> Path:
        """Return the folder of our notes on the files that this commit lacks. The client notes none for a mirror."""
        return files.cache_dir("hub") / f"{self._cache.name}@{self._commit}"

    def _note(self, filename: str) -> Path:
        return self._notes() / f"{filename}.absent".replace("/", "--")

    def _write_notes(self) -> None:
        if self._commit is None:
            return
        self._notes().mkdir(exist_ok=True)
        for filename in self._absent:
            self._note(filename).touch()

    def _download(self, filename: str) -> Path | None:
        """Return the downloaded file, or None if the model has none. Turn the client's errors into a user's."""
        import huggingface_hub
        from huggingface_hub import errors

        try:
            return Path(huggingface_hub.hf_hub_download(self._name, filename, revision=self._commit or self._revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError as error:
            raise UserError(
                f"{self._name} is a gated model. Accept its terms on its page at the Hugging Face hub, then {_LOG_IN}."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise UserError(
                f"{self._name} has no revision {self._commit or self._revision} on the Hugging Face hub. "
                "After the @, give one of its branches, tags or commits."
            ) from error
        except Exception as error:  # The client raises its HTTP library's errors, and that library varies by release.
            status = _status(error) or _status(error.__cause__)
            if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403):
                raise UserError(
                    f"{self._source} is not a file or folder here, and the Hugging Face hub has no model of that name "
                    f"that you may read. Check the name. If the model is private or gated, {_LOG_IN}."
                ) from error
            if status == 404:  # A mirror's answer lacks the hub's own error code.
                return None
            raise self._unreachable(filename, error) from error

    def _unreachable(self, filename: str, error: Exception) -> UnreachableError:
        from huggingface_hub import constants

        if constants.HF_HUB_OFFLINE:
            return UnreachableError(
                f"{self._source} is not a file or folder here, its {filename} is not in the Hugging Face cache, and "
                "HF_HUB_OFFLINE is set. Run this once with a network, or give the path of a local copy."
            )
        return UnreachableError(
            f"{self._source} is not a file or folder here, and its {filename} did not download from the Hugging Face "
            f"hub ({first_line(error.__cause__ or error)}). Check the name and the network, or give a local copy."
        )


def _status(error: BaseException | None) -> int | None:
    """Return the HTTP status that caused an error, if any did."""
    return getattr(getattr(error, "response", None), "status_code", None)
