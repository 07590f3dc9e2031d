"""What a resumed run must share with the one that was saved."""

import dataclasses
import fnmatch
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vlp_jax.data.streams import Source
from vlp_jax.errors import UserError, some
from vlp_jax.train.config import flatten, with_setting
from vlp_jax.train.settings import Settings
from vlp_jax.weights.tables import Weights

_FIXED = "fixed_weights"


def fixed_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings that a resumed run must share, by dotted key."""
    flat = flatten(settings.model_dump(mode="json"))
    free = {key for pattern in settings.may_change for key in fnmatch.filter(flat, pattern)}
    return {key: value for key, value in flat.items() if key not in free}


def weights_digest(weights: Weights) -> str:
    """Return a digest of the weights' values."""
    summary = hashlib.sha256()
    for path in sorted(weights):
        summary.update(np.ascontiguousarray(weights[path]).data)
    return summary.hexdigest()


def describe_data(sources: Sequence[Source], fixed: Weights) -> dict[str, Any]:
    """Describe what each source's cursor points into, and the weights that training reads but does not save."""
    described = {
        source.name: {
            "examples": len(source.task),
            "fingerprint": source.task.fingerprint,
            "shape": dataclasses.asdict(source.task.shape),
        }
        for source in sources
    }
    return described | {_FIXED: weights_digest(fixed)}


def with_earlier_values(settings: Settings, saved: Mapping[str, Any]) -> Settings:
    """Return the settings with which a saved run goes on.

    A setting takes its earlier value if it is newer than the run, or if only its default has changed since.
    """
    defaults = fixed_settings(type(settings)(recipe=settings.recipe))
    now = fixed_settings(settings)
    for key, value in settings.earlier_values.items():
        if key not in saved or (saved[key] == value and now[key] == defaults[key]):
            settings = with_setting(settings, key, value)
    return settings


def check_same_settings(workdir: Path, saved: Mapping[str, Any], settings: Settings) -> None:
    """Refuse to resume with settings that would make it another run."""
    # A setting that the saved run lacks came with a later release.
    defaults = fixed_settings(with_earlier_values(type(settings)(recipe=settings.recipe), saved))
    before, now = defaults | dict(saved), defaults | fixed_settings(settings)
    changed = [key for key in before | now if before.get(key) != now.get(key)]
    _refuse(workdir, [f"config.{k} was {before.get(k, 'unset')} and is now {now.get(k, 'unset')}" for k in changed])


def check_same_data(workdir: Path, saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Refuse to resume unless two results of `describe_data` agree."""
    if saved[_FIXED] != now[_FIXED]:  # That changes the packs too, which would only confuse.
        _refuse(workdir, ["the weights of the other model that training reads have changed"])
    changed = [name for name in {**saved, **now} if saved.get(name) != now.get(name)]
    changes = [f"the data of {name} has changed ({_data_change(saved.get(name), now.get(name))})" for name in changed]
    _refuse(workdir, changes)


def _data_change(saved: Any, now: Any) -> str:
    before, after = (described["examples"] if described else 0 for described in (saved, now))
    if before != after:
        return f"it had {before:,} examples, and has {after:,}"
    if saved["fingerprint"] != now["fingerprint"]:
        return f"it still has {after:,} examples, but other ones or in another order"
    return "its examples have other lengths"


def _refuse(workdir: Path, changes: Sequence[str]) -> None:
    if changes:
        raise UserError(
            f"{workdir} holds a different run: {some(changes, 3)}. Repeat its settings to continue it, or give "
            f"another --workdir (with --config.init={workdir} to start from its weights)."
        )
