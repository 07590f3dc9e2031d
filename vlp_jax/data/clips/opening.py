"""Opens what `data.path` names for a recipe that reads clips."""

from pathlib import Path

from vlp_jax.console import log
from vlp_jax.data.clips import demo
from vlp_jax.data.clips.clip_set import ClipSet
from vlp_jax.data.clips.held_out import HeldOutClipSet
from vlp_jax.data.clips.pickled import Channels, PickledClipSet
from vlp_jax.data.clips.prepared import PreparedClipSet
from vlp_jax.data.held_out import needs_validation
from vlp_jax.data.store import MANIFEST, Dataset, is_prepared, partial_folder
from vlp_jax.errors import UserError

_LOG = "log.json"
_FORMS = f"Give a folder made by `vlp-jax prepare` from videos, CLIP4MC's log file, or {demo.CLIPS}."


def names_clip_set(path: str) -> bool:
    """Whether `path` is meant as a data set, and not as videos."""
    root = Path(path).expanduser()
    return path == demo.CLIPS or is_prepared(root) or root.suffix.lower() == ".json" or (root / _LOG).is_file()


def open_clips(
    path: str, channels: Channels | None, option: str = "--config.data.channels=", held_out: float = 0.0
) -> ClipSet:
    """Open a data set of clips. If it has no validation split, the share `held_out` of train serves as one."""
    data = _open(path, channels, option)
    return HeldOutClipSet(data, held_out) if needs_validation(data.splits, held_out) else data


def _open(path: str, channels: Channels | None, option: str) -> ClipSet:
    if not path:
        raise UserError(f"config.data.path is not set. {_FORMS}")
    root = demo.clips_dataset() if path == demo.CLIPS else Path(path).expanduser()
    if (root / MANIFEST).is_file() or partial_folder(root).exists():
        if channels == "bgr":
            log.warning(f"{option}bgr is for CLIP4MC's pickles, and does nothing to {root}.")
        return PreparedClipSet(Dataset(root))
    file = root / _LOG if root.is_dir() else root
    if not file.is_file() or file.suffix.lower() in (".csv", ".tsv", ".vtt", ".srt", ".mp4"):
        raise UserError(f"{root} {'is not a data set of clips' if root.exists() else 'does not exist'}. {_FORMS}")
    return PickledClipSet(file, channels, option)
