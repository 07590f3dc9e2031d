"""Writing a draft out: as a config file that people can read and edit, and as a summary of its options."""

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
from vlp_jax.migration.draft import ConfigDraft, SideFile
from vlp_jax.migration.table import Suggestion, Treatment
from vlp_jax.train.config import check_settings, read_config
from vlp_jax.train.settings import Settings

FRESH_OPTIMISER = (
    "The original's optimiser state is not imported. From one of its checkpoints, training takes the weights alone, "
    "and starts at step 0 with fresh moments and the whole schedule."
)
_FASTER = Suggestion("precision", "auto", "The original ran in float32. This is bfloat16 where that is quick:")
_WIDTH = 120


def write_config(draft: ConfigDraft, title: str, settings_type: type[Settings], out: Path) -> list[Path]:
    """Write the config and its side files, and return their paths. `title` is the original's.

    Nothing is written unless the config loads and passes its checks.
    """
    text = _config_text(draft, title, settings_type, out)
    _check(text, draft, settings_type)
    side_texts = {out.with_name(_file_name(side, out)): _json_text(side.content) for side in _side_files(draft)}
    for path, side_text in side_texts.items():  # A config that was renamed still reads its side files.
        if path.exists() and files.read_json(path) != json.loads(side_text):
            raise UserError(f"{path} already exists, with other contents. Choose another --out, or delete it first.")
    for path, side_text in side_texts.items():
        files.write_text(path, side_text)
    files.write_text(out, text)
    return [out, *side_texts]


def option_summary(draft: ConfigDraft) -> Iterator[str]:
    """Yield lines that tell what became of each option that the user gave."""
    labels: dict[Treatment, dict[str, list[str]]] = {treatment: {} for treatment in Treatment}
    for name in [*draft.user_options, *draft.extra_options]:
        treatment, why = draft.treatment(name)
        reason = "" if treatment is Treatment.MAPPED else f": {why}"
        labels[treatment].setdefault(reason, []).append(draft.script.label(name))
    for treatment, by_reason in labels.items():
        if by_reason:
            yield f"{treatment.value}:"
        for reason, names in by_reason.items():
            yield f"  {', '.join(dict.fromkeys(names))}{reason}"


def next_commands(draft: ConfigDraft, out: Path) -> list[str]:
    """Return the commands that check and train the config, or the one that evaluates with it."""
    words = ["python", "-m", "vlp_jax.main", f"--config={out}", f"--workdir=runs/{out.stem}"]
    words += [f"--config.{key}={value}" for key, value in draft.placeholders.items()]
    command = shlex.join(words)
    return [f"{command} --mode=check", command] if draft.script.trains else [f"{command} --mode=eval"]


def _check(text: str, draft: ConfigDraft, settings_type: type[Settings]) -> None:
    """Load a config's text, and if its settings are impossible, refuse the options that they come from."""
    with tempfile.TemporaryDirectory() as folder:
        trial = Path(folder) / "trial.py"
        trial.write_text(text, encoding="utf-8")
        values = read_config(str(trial), {})
    try:
        check_settings(settings_type, values)
    except UserError as error:
        keys = [key for key in draft.settings if re.search(rf"\b{re.escape(key)}\b", str(error))]
        if not keys:  # A check of several settings names their group, or their last parts.
            words = set(re.findall(r"\w+", str(error))) - {"config"}
            keys = [key for key in draft.settings if words.intersection(key.split("."))]
        sources = dict.fromkeys(draft.describe(name) for key in keys for name in draft.settings[key].options)
        raise UserError(f"{', '.join(sources) or 'These options'} would give an impossible config: {error}") from error


# The config's text.


def _config_text(draft: ConfigDraft, title: str, settings_type: type[Settings], out: Path) -> str:
    lines = [
        *_header(draft, title, out),
        "",
        *_imports(draft, settings_type),
        "",
        "",
        "def migrated(config: ConfigDict) -> None:",
        *_assignments(draft, out),
        *_suggestions(draft, out),
        "",
        'def get_config(preset: str = "migrated") -> ConfigDict:',
        f'    return preset_config({settings_type.__name__}, "{draft.script.recipe}", preset, migrated)',
    ]
    return "\n".join(lines) + "\n"


def _header(draft: ConfigDraft, title: str, out: Path) -> Iterator[str]:
    """Yield the docstring, and comments with all that the user was told."""
    yield f'"""The options of {title}\'s {draft.script.file}, as `vlp-jax migrate` wrote them."""'
    yield ""
    yield f"# {_printable(next_commands(draft, out)[-1])}"
    remarks = [FRESH_OPTIMISER, draft.batch_summary] if draft.script.trains else []
    for paragraph in (remarks, draft.notes, list(option_summary(draft))):
        if paragraph:
            yield "#"
        for text in paragraph:
            yield from _comment(text)


def _imports(draft: ConfigDraft, settings_type: type[Settings]) -> list[str]:
    lines = [
        "from ml_collections import ConfigDict",
        "",
        f"from {settings_type.__module__} import {settings_type.__name__}",
        "from vlp_jax.train.config import preset_config",
    ]
    if _side_files(draft):
        return ["from pathlib import Path", "", *lines, "", "HERE = Path(__file__).resolve().parent"]
    return lines


def _assignments(draft: ConfigDraft, out: Path) -> Iterator[str]:
    """Yield a paragraph for each section of the settings: the data, the top level, and then the rest by name."""
    sections = collections.defaultdict(list)
    for key in draft.settings:
        sections[key.partition(".")[0] if "." in key else ""].append(key)
    for section in sorted(sections, key=lambda section: (section != "data", section)):
        yield from (_assignment(draft, key, out) for key in sections[section])
        yield ""


def _assignment(draft: ConfigDraft, key: str, out: Path) -> str:
    """Return the code that sets one setting, with a comment that names the options that it comes from."""
    setting = draft.settings[key]
    source = ", ".join(name for name in setting.options if name in draft.user_options)
    if setting.options and not source:
        source = f"the default of {setting.options[0]}"
    remark = ": ".join(part for part in (source, setting.why) if part)

    code = f"    config.{key} = {_literal(setting.value, out)}"
    if len(code) > _WIDTH and isinstance(setting.value, Mapping):
        items = (f"        {_literal(name, out)}: {_literal(value, out)}," for name, value in setting.value.items())
        code = "\n".join([f"    config.{key} = {{", *items, "    }"])
    if len(f"{code}  # {remark}") > _WIDTH:
        return "\n".join([*_comment(remark, "    "), code])
    return f"{code}  # {_printable(remark)}" if remark else code


def _suggestions(draft: ConfigDraft, out: Path) -> Iterator[str]:
    """Yield, commented out, each suggested setting that the config does not have already."""
    values = {key: setting.value for key, setting in draft.settings.items()}
    general = [_FASTER] if values.get("precision") == "float32" else []
    for key, value, comment in [*general, *draft.script.suggestions]:
        if key not in values or values[key] != value:
            yield from _comment(comment, "    ")
            yield f"    # config.{key} = {_literal(value, out)}"
            yield ""


def _literal(value: Any, out: Path) -> str:
    """Return the Python code for a value, with text in double quotes."""
    if isinstance(value, SideFile):
        return f"str(HERE / {_literal(_file_name(value, out), out)})"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key, out)}: {_literal(item, out)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple):
        items = ", ".join(_literal(item, out) for item in value)
        return f"({items},)" if len(value) == 1 else f"({items})"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) and value.isprintable() else repr(value)


def _comment(text: str, indent: str = "") -> list[str]:
    """Wrap a text into comment lines. One that is indented gets a hanging indent."""
    first = f"{indent}# "
    later = f"{first}    " if text.startswith(" ") else first
    wrapper = textwrap.TextWrapper(_WIDTH, first, later, break_long_words=False, break_on_hyphens=False)
    return wrapper.wrap(_printable(text))


def _printable(text: str) -> str:
    """Escape what cannot be printed, so that a line break in a user's value does not end a comment."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


# Side files.


def _side_files(draft: ConfigDraft) -> list[SideFile]:
    def within(value: Any) -> Iterator[SideFile]:
        if isinstance(value, SideFile):
            yield value
        elif isinstance(value, Mapping):
            for item in value.values():
                yield from within(item)

    return [side for setting in draft.settings.values() for side in within(setting.value)]


def _file_name(side: SideFile, out: Path) -> str:
    return f"{out.stem}.{side.name}.json"


def _json_text(content: Mapping[str, Any]) -> str:
    """Return JSON that escapes other alphabets only if something in it cannot be printed."""
    printable = json.dumps(content, ensure_ascii=False).isprintable()
    return json.dumps(content, indent=2, ensure_ascii=not printable) + "\n"
