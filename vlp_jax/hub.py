"""Downloads from the Hugging Face hub."""

import logging
import re
from pathlib import Path

from vlp_jax import files
from vlp_jax.errors import UserError, first_line

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_ENDINGS = (".pt", ".pth", ".bin", ".safetensors", ".ckpt", ".txt", ".json")


def is_name(source: str) -> bool:
    """Whether `source`, which is not on disk, could be a hub name rather than a mistyped path."""
    if not _NAME.fullmatch(source) or source.lower().endswith(_FILE_ENDINGS):
        return False
    return "/" not in source or not Path(source).parent.is_dir()


def fetch(name: str, filename: str) -> Path | None:
    """The local copy of one file of a hub model, or None if that model has no such file."""
    import huggingface_hub
    from huggingface_hub import errors

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    known = huggingface_hub.try_to_load_from_cache(name, filename)
    if known is not None:  # A cached answer, present or absent, needs no network.
        return Path(known) if isinstance(known, str) else None
    absent = files.cache_dir("hub") / f"{name}/{filename}.absent".replace("/", "--")
    if absent.exists():
        return None
    try:
        return Path(huggingface_hub.hf_hub_download(name, filename))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # The client raises its HTTP library's errors, and that library varies by release.
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
            # A mirror's answer lacks the hub's own error code, so the client does not keep it for an offline node.
            if isinstance(huggingface_hub.try_to_load_from_cache(name, "config.json"), str):
                absent.touch()
            return None
        raise UserError(
            f"{name} is not a file or folder here, and its {filename} did not download from the Hugging Face hub "
            f"({first_line(error)}). Check the name and the network, or give the path of a local copy."
        ) from error
