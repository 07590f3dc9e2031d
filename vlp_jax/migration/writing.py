"""A draft as a config file that people can read and edit, and as a report."""

import collections
import json
import re
import shlex
import tempfile
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vlp_jax import files
from vlp_jax.errors import UserError
from vlp_jax.migration.draft import Beside, Draft, Setting
from vlp_jax.migration.table import Fate
from vlp_jax.train.config import check_settings, read_config
from vlp_jax.train.settings import Settings

FRESH_OPTIMISER = (
    "The original's optimiser state is not imported. From one of its checkpoints, training takes the weights alone, "
    "and starts at step 0 with fresh moments and the whole schedule."
)
_FASTER = ("precision", "auto", "The original ran in float32. This is bfloat16 on an accelerator:")
_WIDTH = 120


def write_config(draft: Draft, title: str, settings_type: type[Settings], out: Path) -> list[Path]:
    """Writes nothing unless the config loads and passes its checks. Gives the files, of which `out` is the first."""
    text = _config_text(draft, title, settings_type, out)
    _check(text, draft, settings_type)
    besides = {
        out.with_name(_file_name(one, out)): json.dumps(one.content, indent=2, ensure_ascii=not _is_plain(one.content))
        for setting in draft.settings.values()
        for one in _besides(setting.value)
    }
    for path, own in besides.items():  # A config that was renamed still reads its lists.
        if path.exists() and files.read_json(path) != json.loads(own):
            raise UserError(f"{path} already exists, with other contents. Choose another --out, or delete it first.")
    for path, own in besides.items():
        files.write_text(path, own + "\n")
    files.write_text(out, text)
    return [out, *besides]


def report(draft: Draft) -> Iterator[str]:
    """What became of each option that the user gave."""
    by_fate: dict[Fate, dict[str, list[str]]] = {fate: collections.defaultdict(list) for fate in Fate}
    for name in [*draft.given, *draft.further]:
        fate, why = draft.fate_of(name)
        by_fate[fate]["" if fate is Fate.MAPPED else f": {why}"].append(draft.script.label(name))
    for fate, by_reason in by_fate.items():
        if by_reason:
            yield f"{fate.value}:"
        for why, names in by_reason.items():
            yield f"  {', '.join(dict.fromkeys(names))}{why}"


def commands(draft: Draft, out: Path) -> list[str]:
    words = ["python", "-m", "vlp_jax.main", f"--config={out}", f"--workdir=runs/{out.stem}"]
    start = shlex.join([*words, *(f"--config.{key}={value}" for key, value in draft.wanted.items())])
    return [f"{start} --mode=check", start] if draft.script.trains else [f"{start} --mode=eval"]


def _check(text: str, draft: Draft, settings_type: type[Settings]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (trial := Path(folder) / "trial.py").write_text(text, encoding="utf-8")
        values = read_config(str(trial), {})
    try:
        check_settings(settings_type, values)
    except UserError as error:
        named = [s for key, s in draft.settings.items() if re.search(rf"\b{re.escape(key)}\b", str(error))]
        if not named:  # A check of several settings names their group, or their last parts.
            words = set(re.findall(r"\w+", str(error))) - {"config"}
            named = [setting for key, setting in draft.settings.items() if words.intersection(key.split("."))]
        sources = dict.fromkeys(draft.describe(name) for setting in named for name in setting.options)
        raise UserError(f"{', '.join(sources) or 'These options'} would give an impossible config: {error}") from error


def _config_text(draft: Draft, title: str, settings_type: type[Settings], out: Path) -> str:
    script, has_besides = draft.script, any(True for s in draft.settings.values() for _ in _besides(s.value))
    remarks = [FRESH_OPTIMISER, draft.batch] if script.trains else []
    lines = [f'"""The options of {title}\'s {script.file}, as `vlp-jax migrate` wrote them."""', ""]
    lines += [f"# {_printable(commands(draft, out)[-1])}"]
    for paragraph in (remarks, draft.notes, list(report(draft))):
        lines += ["#", *(line for text in paragraph for line in _comment(text))] if paragraph else []
    lines += [
        "",
        *(["from pathlib import Path", ""] if has_besides else []),
        "from ml_collections import ConfigDict",
        "",
    ]
    lines += [f"from {settings_type.__module__} import {settings_type.__name__}"]
    lines += ["from vlp_jax.train.config import preset_config"]
    lines += ["", "HERE = Path(__file__).resolve().parent"] if has_besides else []
    lines += ["", "", "def migrated(config: ConfigDict) -> None:"]
    groups = collections.defaultdict(list)
    for key, setting in draft.settings.items():
        groups[key.partition(".")[0] if "." in key else ""].append(_assignment(key, setting, draft, out))
    for name in sorted(groups, key=lambda name: (name != "data", name != "", name)):
        lines += [*groups[name], ""]
    values = {key: setting.value for key, setting in draft.settings.items()}
    for key, value, effect in [*[_FASTER] * (values.get("precision") == "float32"), *script.offers]:
        if key not in values or values[key] != value:
            lines += [*_comment(effect, "    "), f"    # config.{key} = {_literal(value, out)}", ""]
    lines += ["", 'def get_config(preset: str = "migrated") -> ConfigDict:']
    lines += [f'    return preset_config({settings_type.__name__}, "{script.recipe}", preset, migrated)', ""]
    return "\n".join(lines)


def _assignment(key: str, setting: Setting, draft: Draft, out: Path) -> str:
    given = [name for name in setting.options if name in draft.given]
    source = ", ".join(given) or (f"the default of {setting.options[0]}" if setting.options else "")
    remark, line = ": ".join(filter(None, (source, setting.why))), f"    config.{key} = {_literal(setting.value, out)}"
    if len(line) > _WIDTH and isinstance(setting.value, Mapping):
        items = (f"        {_literal(k, out)}: {_literal(value, out)}," for k, value in setting.value.items())
        line = "\n".join([f"    config.{key} = {{", *items, "    }"])
    if len(f"{line}  # {remark}") > _WIDTH:
        return "\n".join([*_comment(remark, "    "), line])
    return f"{line}  # {_printable(remark)}" if remark else line


def _literal(value: Any, out: Path) -> str:
    if isinstance(value, Beside):
        return f"str(HERE / {_literal(_file_name(value, out), out)})"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key, out)}: {_literal(item, out)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple):
        return "(" + ", ".join(_literal(item, out) for item in value) + "," * (len(value) == 1) + ")"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) and value.isprintable() else repr(value)


def _besides(value: Any) -> Iterator[Beside]:
    if isinstance(value, Beside):
        yield value
    elif isinstance(value, Mapping):
        yield from (beside for item in value.values() for beside in _besides(item))


def _file_name(beside: Beside, out: Path) -> str:
    return f"{out.stem}.{beside.name}.json"


def _is_plain(content: Any) -> bool:
    return json.dumps(content, ensure_ascii=False).isprintable()


def _comment(text: str, indent: str = "") -> list[str]:
    first, further = f"{indent}# ", f"{indent}# " + "    " * text.startswith(" ")
    return textwrap.TextWrapper(_WIDTH, first, further, break_long_words=False, break_on_hyphens=False).wrap(
        _printable(text)
    )


def _printable(text: str) -> str:
    """A line break in a user's value must not end a comment."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
