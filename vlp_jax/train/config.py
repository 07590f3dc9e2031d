"""From a config file and command-line overrides to checked settings."""

import ast
import codecs
import copy
import difflib
import os
import re
import runpy
import traceback
import typing
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import ml_collections
import pydantic

from vlp_jax.console import log
from vlp_jax.errors import UserError, closest
from vlp_jax.train.settings import Section, Settings

S = TypeVar("S", bound=Section)
T = TypeVar("T", bound=Settings)
# What other trainers call some of our settings.
_USUAL_NAMES = {"lr": "learning_rate", "batch_size": "examples_per_step", "num_workers": "workers", "fp16": "precision"}
# For each of these settings, the one that decides it when both are set.
_DECIDERS = {
    "steps": "epochs",
    "epochs": "min_steps",
    "eval_every": "eval_every_epochs",
    "packs_per_step": "examples_per_step",
    "optimizer.warmup_steps": "optimizer.warmup_fraction",
    "best.patience": "best.patience_fraction",
}
_PACKAGE = Path(__file__).parent.parent
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def preset_config(
    settings_type: type[Settings], recipe: str, preset: str, *presets: Callable[[ml_collections.ConfigDict], None]
) -> ml_collections.ConfigDict:
    """Return the defaults, as changed by the one of `presets` that is named `preset`.

    The values are checked later, by `check_settings`.
    """
    by_name = {function.__name__: function for function in presets}
    if preset not in by_name:
        raise UserError(f"The {recipe} config has no preset {preset!r}. {closest(preset, by_name)}")
    config = ml_collections.ConfigDict(settings_type(recipe=recipe).model_dump(), type_safe=False)
    by_name[preset](config)
    return config


def split_preset(spec: str) -> tuple[str, str | None]:
    """Split FILE[:PRESET] into its two parts."""
    match = re.fullmatch(r"(.+):([\w-]+)", spec)
    return (match[1], match[2]) if match else (spec, None)


def read_config(
    spec: str | Mapping[str, Any] | ml_collections.ConfigDict, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a config's values with the overrides applied, which have dotted keys.

    `spec` is FILE[:PRESET], NAME[:PRESET] or the settings themselves.
    """
    if isinstance(spec, str):
        config = _from_file(spec)
    else:
        config = {}
        values = spec.to_dict() if isinstance(spec, ml_collections.ConfigDict) else spec
        for key, value in flatten(values).items():
            _override(config, key, value)
    # A flag for a setting also unsets the preset's value of the setting that would decide it.
    outranked = {decider: None for key, decider in _DECIDERS.items() if key in overrides and decider not in overrides}
    for key, value in (outranked | dict(overrides)).items():
        _override(config, key, value)
    return config


def check_settings(settings_type: type[T], config: Mapping[str, Any]) -> T:
    """Turn a config's values into settings, or refuse them with a sentence for each fault."""
    try:
        return settings_type.model_validate(config)
    except pydantic.ValidationError as error:
        raise UserError(" ".join(_explain(fault, settings_type) for fault in error.errors())) from error


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested values as one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def with_setting(section: S, key: str, value: Any) -> S:
    """Return a copy of `section` with another value at the dotted `key`."""
    name, _, rest = key.partition(".")
    if rest:
        value = with_setting(getattr(section, name), rest, value)
    return section.model_copy(update={name: value})


def declared(section: type[Section], prefix: str = "") -> Iterator[tuple[str, pydantic.fields.FieldInfo]]:
    """Yield every setting's dotted key and its declaration. NAME stands for a key of the user's choice."""
    for name, field in section.model_fields.items():
        options = (field.annotation, *typing.get_args(field.annotation))
        inner = next((t for t in options if isinstance(t, type) and issubclass(t, Section)), None)
        if inner is None:
            yield prefix + name, field
        elif typing.get_origin(field.annotation) is dict:
            yield from declared(inner, f"{prefix}{name}.NAME.")
        else:
            yield from declared(inner, f"{prefix}{name}.")


def _from_file(spec: str) -> dict[str, Any]:
    """Run a config file, and return the values of its preset."""
    name, preset = split_preset(spec)
    path = _config_file(name)
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        if get_config is None:
            raise UserError(f"{path} defines no get_config(preset). Start from a copy of one in {_SHIPPED}.")
        return ml_collections.ConfigDict(get_config(preset) if preset else get_config()).to_dict()
    except UserError:
        raise
    except Exception as error:  # A config is the user's own program, and may raise anything.
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"{place}: {type(error).__name__}: {error}. Correct the config file.") from error


def _config_file(name: str) -> Path:
    """Return the file that `--config` names: the user's own, or else a shipped one."""
    path = Path(name).expanduser()
    if path.is_file():
        if path.suffix.lower() in (".json", ".yaml", ".yml"):
            raise UserError(f"--config={name} is not Python. Of an original's config, `vlp-jax migrate` makes one.")
        if path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise UserError(f"{path} is UTF-16, which Python cannot run. Save it as UTF-8.")
        return path
    shipped = {file.stem: file for file in _SHIPPED.glob("*.py")}
    if path.stem in shipped and path == Path("configs", f"{path.stem}.py"):
        log.info(f"There is no {name} in this folder, so the config is the one that comes with vlp-jax.")
        return shipped[path.stem]
    if name not in shipped:
        raise UserError(f"--config={name} is neither a file nor a shipped config. {closest(path.stem, shipped)}")
    return shipped[name]


def _override(config: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key in place. Text that spells None or a dict becomes that."""
    *sections, name = key.split(".")
    for section in sections:
        if config.get(section) is None:
            config[section] = {}
        config = config[section]
        if not isinstance(config, dict):
            raise UserError(f"config.{key} is not a setting: {section} has no keys of its own. Remove that flag.")
    if isinstance(value, str) and value.startswith("{"):
        try:
            value = ast.literal_eval(value)
        except (SyntaxError, ValueError) as error:
            raise UserError(f"config.{key}={value} is not a dict. Write it as {{'key': value}}.") from error
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, dict):
        value = copy.copy(value)
    config[name] = None if value == "None" else value


def _explain(fault: Any, settings_type: type[Settings]) -> str:
    """Return a sentence for one of pydantic's faults."""
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        return f"config.{key} is not a setting. {_advice(key, fault['input'], settings_type)}"
    if fault["type"] == "value_error":  # Our own validators name their keys.
        return str(fault["ctx"]["error"])
    if fault["type"] == "missing":
        return f"config.{key} is missing. Set it."
    if fault["type"] == "model_type":
        return f"config.{key} is a group of settings. Set one of them, as in --config.{key}.KEY=VALUE."
    return f"config.{key}={fault['input']!r} is not allowed. {fault['msg'].replace('Input', 'It', 1)}."


def _advice(key: str, value: Any, settings_type: type[Settings]) -> str:
    """Return a sentence that offers the setting which an unknown key may have meant."""
    keys = [known for known, _ in declared(settings_type)]
    last = key.rpartition(".")[2]
    moved = [known for known in keys if f".{known}".endswith(f".{_USUAL_NAMES.get(last, last)}")]
    typed = next(iter(flatten({key: value})), key)
    near = moved or difflib.get_close_matches(typed, keys, n=1)
    return f"Did you mean {near[0]}?" if near else "docs/config.md lists the settings."
