"""From options to settings: a config in the making, which knows the source of each setting."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from vlp_jax.errors import UserError, some
from vlp_jax.migration.reading import Invocation, joined_error
from vlp_jax.migration.table import Treatment
from vlp_jax.train.checkpoint.best import is_test_split


@dataclasses.dataclass(frozen=True)
class SideFile:
    """A JSON file that is written beside the config. As a setting's value, it stands for its own path."""

    name: str
    content: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class DraftSetting:
    """The value of one of our settings, with the options that it comes from and any further reason."""

    value: Any
    options: tuple[str, ...]
    why: str


class ConfigDraft:
    """A config in the making. A script's rules read an option as `draft[name]`, and write a setting with `set`."""

    def __init__(self, invocation: Invocation) -> None:
        self.script = invocation.script
        self.user_options = invocation.options  # those that the user gave, as against the defaults
        self.paths = invocation.paths
        self.gpus = invocation.gpus
        self._gpus_from = invocation.gpus_from
        self.notes = list(invocation.notes)  # warnings for the user
        self.settings: dict[str, DraftSetting] = {}
        self.placeholders: dict[str, str] = {}  # for settings that only the user knows, in the printed command
        self.extra_options: list[str] = []  # keys of another file of the user's, to report beside the options
        self.batch_summary = ""
        self._treatments: dict[str, tuple[Treatment, str]] = {}

    def __getitem__(self, name: str) -> Any:
        """Return an option's value: the user's, or else the original's default."""
        return self.user_options[name].value if name in self.user_options else self.script.options[name].default

    def required(self, name: str) -> Any:
        """Return the value of an option that must not be empty."""
        if not self[name]:
            raise UserError(f"{name} is not set, and {self.script.file} needs it. Add it to the flags or the file.")
        return self[name]

    def set(self, key: str, value: Any, *options: str, why: str = "") -> None:
        """Set our setting `key`, and mark the `options` that it comes from as mapped."""
        self.settings[key] = DraftSetting(value, options, why)
        self.mark_mapped(*options)

    def set_batch(self, examples: int, packs: int, divisor: float | None, *options: str, why: str) -> None:
        """Make a step of `packs` packs of `examples` each.

        `divisor` is what the original divided the sum of its micro-batches' mean losses by.
        """
        self.set("examples_per_pack", examples, *options)
        self.set("packs_per_step", packs, why=why)
        if divisor and (packs, divisor) != (1, 1):
            self.set("optimizer.pack_mean_divisor", divisor, why="what the sum of the packs' mean losses is divided by")
        size = f"{packs:,} x {examples:,} = {packs * examples:,}"
        self.batch_summary = f"A step is {size} examples, on any number of devices."
        if self._gpus_from:
            self.batch_summary += f" The original's GPUs: {self.gpus} ({self._gpus_from})."

    def mark_mapped(self, *options: str) -> None:
        """Record that the config honours these options, even if no setting names them."""
        self._treatments |= dict.fromkeys(options, (Treatment.MAPPED, ""))

    def mark_no_effect(self, why: str, *options: str) -> None:
        """Record that in this run of the original, these options did nothing."""
        self._treatments |= dict.fromkeys(options, (Treatment.NO_EFFECT, why))

    def mark_dropped(self, why: str, *options: str) -> None:
        """Record that these options are not carried over."""
        self._treatments |= dict.fromkeys(options, (Treatment.DROPPED, why))

    def treatment(self, name: str) -> tuple[Treatment, str]:
        """Return what became of an option, and why: as a rule marked it, or else as its table says."""
        option = self.script.option(name)
        if name in self._treatments or option is None:
            return self._treatments[name]
        return option.treatment, option.why

    def refusal(self, name: str, why: str) -> UserError:
        """Return the error with which a rule refuses an option's value."""
        return UserError(f"{self.describe(name)} is refused. {why}")

    def describe(self, name: str) -> str:
        """Name an option as the user wrote it, with its value unless that is a list."""
        if name not in self.user_options:
            return f"{name} ({self[name]!r}, the original's default)"
        source = self.user_options[name].source
        return source if isinstance(self[name], list) else f"{source} ({self[name]!r:.80})"


def make_draft(invocation: Invocation) -> ConfigDraft:
    """Apply a script's table, its fixed settings and its rules to the user's options. All refusals are told at once."""
    draft = ConfigDraft(invocation)
    faults = _apply_table(draft)
    for key, value in draft.script.fixed.items():
        draft.set(key, value, why=f"as {draft.script.file} does")
    for rule in draft.script.rules:
        try:
            rule(draft)
        except UserError as error:
            faults.append(str(error))
    if faults:
        raise joined_error(list(dict.fromkeys(faults)))

    if draft.script.trains:
        _keep_test_for_the_end(draft)
    if draft.paths.missing:
        draft.notes.append(
            f"Not found here: {some(draft.paths.missing, 3)}. Relative paths start from the working folder, and "
            "--mount THEIRS=OURS moves a folder, such as one of the original's container."
        )
    return draft


def _apply_table(draft: ConfigDraft) -> list[str]:
    """Set the plainly mapped options, and return a message for each value that the table refuses."""
    faults = []
    for name, option in draft.script.options.items():
        if option.allowed is not None and draft[name] not in option.allowed:
            faults.append(str(draft.refusal(name, option.why)))
        elif option.key:
            try:
                draft.set(option.key, option.convert(draft[name]) if option.convert else draft[name], name)
            except ValueError as error:
                faults.append(str(draft.refusal(name, str(error))))
    return faults


def _keep_test_for_the_end(draft: ConfigDraft) -> None:
    """Validate on `val` where the original validates on a test split, and score that split after training."""
    eval_split = draft.settings.get("eval_split")
    if not eval_split or not is_test_split(eval_split.value):
        return
    test = eval_split.value
    final = draft.settings.get("final_splits", DraftSetting((), (), ""))
    draft.set("eval_split", "val", why=f"and not {test}, which must not choose the best checkpoint")
    draft.set("final_splits", tuple(dict.fromkeys([test, *final.value])), *eval_split.options, *final.options)
    draft.notes.append(
        f"The original evaluates on {test} while it trains. Here the best checkpoint is chosen on val, which "
        f"is drawn from train if the data has none, and {test} is scored once, at the end."
    )
