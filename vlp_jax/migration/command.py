"""Takes a pasted command apart: variables, launcher, script and flags. Nothing in it is run."""

import dataclasses
import itertools
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from vlp_jax.errors import UserError

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_END = re.compile(r"\d*>.*|&>.*|\|&?|&&?|\|\||;")
_BY_TORCH = (("--nproc_per_node", "--nproc-per-node"), ("--nnodes",))
_BY_MPI = (("-np", "--np", "-n", "--num-proc", "--ntasks"),)
# The flags whose product is the number of processes. Where one launcher starts another, the first here counts.
_LAUNCHERS = {
    **dict.fromkeys(("torchrun", "torch.distributed.launch", "torch.distributed.run"), _BY_TORCH),
    **dict.fromkeys(("horovodrun", "mpirun", "mpiexec", "srun"), _BY_MPI),
}


@dataclasses.dataclass(frozen=True)
class Command:
    variables: Mapping[str, str]
    launcher: Sequence[str]  # all before the script but the variables
    script: str  # a file's name without its folder; empty if there are only flags
    arguments: Sequence[str]  # between the script and its first flag
    flags: Sequence[tuple[str, Sequence[str]]]  # in order, without their dashes

    def processes(self) -> tuple[int, str] | None:
        """How many the launcher starts, and its name; None without a launcher."""
        words = [part for word in self.launcher for part in word.split("=", 1)]
        names = [PurePath(word).name for word in words]
        name = next((name for name in _LAUNCHERS if name in names), None)
        if name is None:
            return None
        values = dict(itertools.pairwise(words[names.index(name) :]))
        factors = [next((values[flag] for flag in flags if flag in values), None) for flags in _LAUNCHERS[name]]
        counts = [factor or ("1" if _LAUNCHERS[name] is _BY_TORCH else "") for factor in factors]
        if not all(re.fullmatch(r"0*[1-9][0-9]{0,5}", count) for count in counts):
            raise UserError(
                f"`{' '.join(self.launcher)}` does not state its number of processes. Give it with --gpus, before --."
            )
        return math.prod(map(int, counts)), name

    def visible_gpus(self) -> int | None:
        listed = self.variables.get("CUDA_VISIBLE_DEVICES", "")
        return listed.count(",") + 1 if re.fullmatch(r"(\d+|GPU-[\w-]+)(,(\d+|GPU-[\w-]+))*", listed) else None


def parse_command(words: Sequence[str]) -> Command:
    """`words` may also be one string with a whole command."""
    words = split_words(words[0]) if len(words) == 1 else [word for word in words if word.strip() not in ("\\", "`")]
    words = list(itertools.takewhile(lambda word: not _END.fullmatch(word), words))
    start = next((at for at, word in enumerate(words) if not _ASSIGNMENT.fullmatch(word)), len(words))
    before, script, rest = words[:start], "", words[start:]
    if rest and not rest[0].startswith("-"):
        at, script = _find_script(words, start)
        before, rest = words[:at], words[at + 1 :]

    arguments: list[str] = []
    flags: list[tuple[str, list[str]]] = []
    for word in rest:
        if word.startswith("--") and len(word) > 2:
            name, equals, value = word[2:].partition("=")
            flags.append((name, [value] if equals else []))
        else:
            (flags[-1][1] if flags else arguments).append(word)
    launcher = [word for word in before if not _ASSIGNMENT.fullmatch(word)]
    return Command(assignments(before), launcher, script, arguments, flags)


def split_words(text: str) -> list[str]:
    try:
        return shlex.split(re.sub(r"\\[ \t]*\r?\n|(?<!\S)#.*", " ", text))
    except ValueError as error:
        raise UserError(f"The command after -- cannot be read ({error}). Check its quotes.") from error


def assignments(words: Sequence[str]) -> dict[str, str]:
    return {found[1]: found[2] for word in words if (found := _ASSIGNMENT.fullmatch(word))}


def _find_script(words: Sequence[str], start: int) -> tuple[int, str]:
    for at in range(start, len(words)):
        word = words[at]
        if word.endswith((".py", ".sh")) and not word.startswith("-") and not _ASSIGNMENT.fullmatch(word):
            return at, re.split(r"[/\\]", word)[-1]
        if at and words[at - 1] == "-m" and word not in _LAUNCHERS:
            return at, f"{word.rpartition('.')[2]}.py"
    raise UserError(
        f"The command after -- begins with {words[start]!r} and names no script. "
        "Give the whole command, as in `python train.py --seed 1`, or only its flags."
    )
