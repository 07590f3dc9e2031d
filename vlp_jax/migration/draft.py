"""A config in the making: its settings, where each comes from, and what became of every option."""

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vlp_jax import hub
from vlp_jax.errors import UserError, some
from vlp_jax.migration.reading import Invocation, listed
from vlp_jax.migration.table import Fate


@dataclasses.dataclass(frozen=True)
class Beside:
    """Stands for the path of a JSON file that is written beside the config."""

    name: str
    content: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Setting:
    value: Any
    options: tuple[str, ...]
    why: str


class PathResolver:
    """Turns the original's paths into ours, which hold from any working folder."""

    def __init__(self, mounts: Mapping[str, str], usual: Mapping[str, str]) -> None:
        """`usual` are the mounts of the original's own container, which count only where they find something."""
        self._mounts, self._usual = mounts, usual
        self.absent: dict[str, None] = {}

    def locate(self, text: str) -> Path:
        path = _mounted(text, self._mounts) or _absolute(text)
        other = _mounted(text, self._usual)
        return other if other and not exists(path) and exists(other) else path

    def path(self, text: str) -> str:
        """As `locate`, for something that the run needs."""
        if not exists(path := self.locate(text)):
            self.absent[str(path)] = None
        return str(path)

    def model(self, text: str) -> str:
        """A path, or a name on the hub."""
        if exists(self.locate(text)) or _mounted(text, self._mounts) or not hub.is_name(text):
            return self.path(text)
        return f"google-bert/{text}" if re.match("bert-(base|large)-", text) else text


def exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 - unlike Path's, it is False inside a folder that we may not enter


def _absolute(text: str) -> Path:
    """Links stay as they are, because their names tell splits and variants."""
    return Path(os.path.abspath(os.path.expanduser(text)))  # noqa: PTH100, PTH111


def _mounted(text: str, mounts: Mapping[str, str]) -> Path | None:
    inside = [theirs for theirs in mounts if Path(text).is_relative_to(theirs)]
    deepest = max(inside, key=lambda theirs: len(Path(theirs).parts), default=None)
    return None if deepest is None else _absolute(str(Path(mounts[deepest]) / Path(text).relative_to(deepest)))


class Draft:
    """What a rule reads and writes. `draft[name]` is an option's value, or the original's default."""

    def __init__(self, reading: Invocation, places: PathResolver) -> None:
        self.script, self.given, self.places = reading.script, reading.values, places
        self.gpus, self._gpus_from = reading.gpus, reading.gpus_from
        self.settings: dict[str, Setting] = {}
        self.fates: dict[str, tuple[Fate, str]] = {}
        self.further: list[str] = []  # keys of another file of the user's, to report beside the options
        self.notes = list(reading.notes)
        self.wanted: dict[str, str] = {}  # settings that only the user knows, each with a placeholder
        self.batch = ""

    def __getitem__(self, name: str) -> Any:
        return self.given[name].value if name in self.given else self.script.options[name].default

    def required(self, name: str) -> Any:
        if not self[name]:
            raise UserError(f"{name} is not set, and {self.script.file} needs it. Add it to the flags or the file.")
        return self[name]

    def set(self, key: str, value: Any, *options: str, why: str = "") -> None:
        self.settings[key] = Setting(value, options, why)
        self.account(Fate.MAPPED, "", *options)

    def set_batch(self, examples: int, packs: int, divisor: float | None, *options: str, why: str) -> None:
        """`divisor` is what the original divided the sum of its micro-batches' mean losses by."""
        self.set("examples_per_pack", examples, *options)
        self.set("packs_per_step", packs, why=why)
        if divisor and (packs, divisor) != (1, 1):
            self.set("optimizer.pack_mean_divisor", divisor, why="what the sum of the packs' mean losses is divided by")
        gpus = f" The original's GPUs: {self.gpus} ({self._gpus_from})." if self._gpus_from else ""
        self.batch = (
            f"A step is {packs:,} x {examples:,} = {packs * examples:,} examples, on any number of devices.{gpus}"
        )

    def account(self, fate: Fate, why: str, *options: str) -> None:
        self.fates |= dict.fromkeys(options, (fate, why))

    def refusal(self, name: str, why: str) -> UserError:
        return UserError(f"{self.describe(name)} is refused. {why}")

    def describe(self, name: str) -> str:
        if name in self.given:
            return self.given[name].place + ("" if isinstance(self[name], list) else f" ({self[name]!r:.80})")
        return f"{name} ({self[name]!r}, the original's default)"

    def fate_of(self, name: str) -> tuple[Fate, str]:
        option = self.script.option(name)
        return self.fates[name] if name in self.fates or option is None else (option.fate, option.why)


def _keep_test_for_the_end(draft: Draft) -> None:
    """Where the original validates on a test split, validate on `val` and score that split once, after training."""
    chosen, final = draft.settings.get("eval_split"), draft.settings.get("final_splits")
    if not chosen or not chosen.value.startswith("test"):
        return
    splits = tuple(dict.fromkeys([chosen.value, *(final.value if final else ())]))
    draft.set("eval_split", "val", why=f"and not {chosen.value}, which must not choose the best checkpoint")
    draft.set("final_splits", splits, *chosen.options, *(final.options if final else ()))
    draft.notes.append(
        f"The original evaluates on {chosen.value} while it trains. Here the best checkpoint is chosen on val, which "
        f"is drawn from train if the data has none, and {chosen.value} is scored once, at the end."
    )


def translate(reading: Invocation, places: PathResolver) -> Draft:
    """Every refusal is told at once."""
    draft, faults = Draft(reading, places), []
    for name, option in draft.script.options.items():
        try:
            if option.allowed is not None and draft[name] not in option.allowed:
                raise ValueError(option.why)
            if option.key:
                draft.set(option.key, option.convert(draft[name]) if option.convert else draft[name], name)
        except ValueError as error:
            faults.append(str(draft.refusal(name, str(error))))
    for key, value in draft.script.fixed.items():
        draft.set(key, value, why=f"as {draft.script.file} does")
    for rule in draft.script.rules:
        try:
            rule(draft)
        except UserError as error:
            faults.append(str(error))
    if faults:
        raise UserError(listed(list(dict.fromkeys(faults))))
    if draft.script.trains:
        _keep_test_for_the_end(draft)
    if places.absent:
        draft.notes.append(
            f"Not found here: {some(list(places.absent), 3)}. Relative paths start from the working folder, and "
            "--mount THEIRS=OURS moves a folder, such as one of the original's container."
        )
    return draft
