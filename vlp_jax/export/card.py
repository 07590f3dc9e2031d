"""The model card of an export: what the model started from, its data, its scores and its licence.

It says only what a run or a start's own card has recorded. Folders appear by their last name alone, so that a card can
be published without the paths of its machine.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from vlp_jax import __version__, files, hub
from vlp_jax.console import printable
from vlp_jax.data.kinds import stored_kind
from vlp_jax.data.store import Dataset, is_prepared
from vlp_jax.errors import UserError
from vlp_jax.report.runs import read_history
from vlp_jax.train.checkpoint.loading import split_checkpoint
from vlp_jax.train.config import flatten
from vlp_jax.train.starting import AUTO, automatic_encoders
from vlp_jax.train.workdir import contents
from vlp_jax.train.workdir.scores import ScoreFolder
from vlp_jax.weights.folder import Model

README = "README.md"
_MODEL_SETTINGS = (".init", ".teacher.model")  # how the settings end that name another model
_NOT_SPLITS = ("train/", contents.BEST, contents.START)


def write_card(folder: Path, name: str, model: Model, usage: str, library: str) -> None:
    """Write README.md for the model `name`. `usage` says how to run the files in `folder`."""
    settings = _settings(name)
    starts = _starts(name)
    if model.card.features and model.card.features.from_photos:
        starts = _starts(model.card.features.kind) | starts | {model.card.features.kind: "detector"}
    licences = {start: _licence(start) for start in starts if not _settings(start)}

    header: dict[str, Any] = {"library_name": library, "tags": ["vlp_jax", model.card.kind]}
    if published := [start.partition("@")[0] for start in starts if _is_on_hub(start)]:
        header["base_model"] = published
    if not settings and licences.get(name):  # The terms of a trained model depend on its data too.
        header["license"] = licences[name]
    sections = {
        "Use": usage,
        "Start": _start_text(settings, starts, model),
        "Data": _data_text(settings),
        "Scores": _scores_text(split_checkpoint(name)[0], model.step) if settings else "It has not been scored here.",
        "Licence": _licence_text(licences, is_trained=bool(settings)),
    }
    title = f"# {_shown(name)}\n\nA model of the kind `{model.card.kind}`, exported by vlp_jax {__version__}."
    body = [f"## {heading}\n\n{text}" for heading, text in sections.items()]
    files.write_text(folder / README, "\n\n".join([f"---\n{yaml.safe_dump(header)}---", title, *body]) + "\n")


def _settings(name: str) -> dict[str, Any]:
    """Return the settings of the run that `name` is a checkpoint of, by dotted key. Other models have none."""
    workdir = split_checkpoint(name)[0]
    is_run = (workdir / contents.MARK).exists() and (workdir / contents.CONFIG).is_file()
    return dict(flatten(files.read_json_object(workdir / contents.CONFIG))) if is_run else {}


def _starts(name: str) -> dict[str, str]:
    """Return every model that has gone into `name`, through earlier runs too, with the setting that named it."""
    if not _settings(name):
        return {name: ""}
    starts: dict[str, str] = {}
    waiting = [name]
    while waiting:
        run = waiting.pop()
        for key, value in _settings(run).items():
            if not f".{key}".endswith(_MODEL_SETTINGS) or not value:
                continue
            named = [value] if value != AUTO else _automatic_starts(run, key)
            for start in named:
                if start not in starts:
                    starts[start] = key if len(named) == 1 else f"perhaps, as {key}"
                    waiting.append(start)
    return starts


def _automatic_starts(run: str, key: str) -> list[str]:
    """Return what `auto` may have stood for. Only the log names an encoder, and a teacher is the detector."""
    if not key.endswith("init"):
        return []
    log = split_checkpoint(run)[0] / contents.LOG
    text = log.read_text(errors="replace") if log.is_file() else ""
    return automatic_encoders(text)


def _start_text(settings: Mapping[str, Any], starts: Mapping[str, str], model: Model) -> str:
    lines = [f"- {_shown(start)}" + (f" ({role})" if role else "") for start, role in starts.items()]
    if not settings:
        return "\n".join(
            ["These are the weights of what follows. How they were trained is not recorded here.", "", *lines]
        )
    run = f"These are the weights after {model.step:,} steps of the recipe `{settings.get('recipe')}`"
    return "\n".join([f"{run}, which built on:", "", *lines]) if lines else f"{run}, from random ones."


def _data_text(settings: Mapping[str, Any]) -> str:
    paths = [value for key, value in settings.items() if key.startswith("data.") and key.endswith(".path") and value]
    lines = []
    for path in paths:
        sizes = ""
        with contextlib.suppress(UserError):  # It may have been moved or deleted since.
            if is_prepared(Path(path)):
                dataset = Dataset(Path(path))
                lines_of = {name: stored_kind(dataset).split_line(split) for name, split in dataset.splits.items()}
                sizes = "".join(f"\n  - {name}: {' '.join(line.split())}" for name, line in lines_of.items())
        lines.append(f"- {_shown(path)}{sizes}")
    return "\n".join(["The run's data:", "", *lines]) if lines else "It is not recorded here."


def _scores_text(workdir: Path, step: int) -> str:
    rows = [f"| {place} | {metric} | {score:.4g} |" for place, metric, score in _scores(workdir, step)]
    if not rows:
        return "These very weights have not been scored."
    return "\n".join(["| Split | Metric | Score |", "|---|---|---|", *rows])


def _scores(workdir: Path, step: int) -> Iterator[tuple[str, str, float]]:
    """Yield the saved scores of one checkpoint, or else those that its run logged. Other steps' do not count."""
    found = {}
    for folder in (workdir, *sorted((workdir / contents.EVALUATIONS).glob("*"))):
        for split, (record, scores) in ScoreFolder(folder).entries().items():
            if record.step == step and record.model is None:
                place = f"{_shown(split, whole=True)} of {_shown(record.data)} ({record.size})"
                found[place if folder == workdir else f"{place}, in {_shown(folder.name)}"] = scores
    if not found and (workdir / contents.METRICS).is_file():
        for key, (step_N, value_N) in read_history(workdir / contents.METRICS).series.items():
            if "/" in key and not key.startswith(_NOT_SPLITS) and step in step_N:
                split, _, metric = key.partition("/")
                found.setdefault(_shown(split, whole=True), {})[metric] = value_N[step_N == step].item()
    for place, scores in found.items():
        yield from ((place, _shown(metric, whole=True), score) for metric, score in scores.items() if _is_number(score))


def _is_number(score: object) -> bool:
    return isinstance(score, int | float) and math.isfinite(score)


def _licence_text(licences: Mapping[str, str], *, is_trained: bool) -> str:
    lines = [f"- {_shown(start)}: {licence or 'not stated here'}" for start, licence in licences.items()]
    text = "vlp_jax is under the MIT licence, and puts no terms of its own on these weights."
    if is_trained:
        text += " The terms of their training data apply, and are not recorded here: add them before you publish."
    return "\n".join([f"{text} What they were made from keeps its licence:", "", *lines]) if lines else text


def _licence(start: str) -> str:
    """Return the licence that a model's own card names, or "" if that cannot be had."""
    with contextlib.suppress(UserError, OSError, yaml.YAMLError):
        card = hub.fetch(start, README) if _is_on_hub(start) else Path(start).expanduser() / README
        text = files.read_unicode(card) if card else ""
        header = yaml.safe_load(text.split("---")[1]) if text.startswith("---") else None
        if isinstance(header, dict):
            return printable(str(header.get("license_name") or header.get("license") or ""))
    return ""


def _is_on_hub(name: str) -> bool:
    """Tell whether a model came from the hub, by the cache. The hub must not hear of a run that has gone since."""
    if split_checkpoint(name)[0].exists() or not hub.is_name(name):
        return False
    return hub.Repository(name).pinned_name() is not None


def _shown(name: str, *, whole: bool = False) -> str:
    """Return a name as Markdown code that cannot break a table. Of a path, only its last part is kept."""
    if not whole and not _is_on_hub(name):
        name = ":".join(Path(part).name for part in name.split(":"))
    return "`" + printable(name).replace("`", "'").replace("|", "/") + "`"
