"""Takes a pasted command apart: variables, launcher, script and flags."""

import dataclasses
import itertools
import math
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath

from vlp_jax.errors import UserError

SHELL_SCRIPTS = (".sh", ".slurm", ".sbatch")
PASTED = "The command after --"
_SHELLS = ("bash", "sh", "zsh")
_MOST_BYTES = 100_000  # of a shell script
_END = re.compile(r"\d*>.*|&>.*|\|&?|&&?|\|\||;")
_BY_TORCH = (("--nproc_per_node", "--nproc-per-node"), ("--nnodes",))
_BY_COUNT = (("-np", "--np", "-n", "--num-proc", "--ntasks", "--num_processes", "--num_gpus"),)
# The flags whose product is the number of processes. Where one launcher starts another, the first here counts.
_LAUNCHERS = {
    **dict.fromkeys(("torchrun", "torch.distributed.launch", "torch.distributed.run", "launch.py"), _BY_TORCH),
    **dict.fromkeys(("accelerate", "deepspeed", "horovodrun", "mpirun", "mpiexec", "srun"), _BY_COUNT),
}


@dataclasses.dataclass(frozen=True)
class Command:
    variables: Mapping[str, str]
    launcher: Sequence[str]  # all before the script but the variables
    script: str  # a file's name without its folder; empty if there are only flags
    arguments: Sequence[str]  # between the script and its first flag
    flags: Sequence[tuple[str, Sequence[str]]]  # in order, without their dashes

    def processes(self) -> tuple[int, str] | None:
        """How many the launcher starts, or 0 if it does not say, and its name. None without a launcher."""
        words = [part for word in self.launcher for part in word.split("=", 1)]
        names = [PurePath(word).name for word in words]
        name = next((name for name in _LAUNCHERS if name in names), None)
        if name is None:
            return None
        values = dict(itertools.pairwise([*words[names.index(name) :], ""]))
        usual = "1" if _LAUNCHERS[name] is _BY_TORCH else ""
        counts = [next((values[flag] for flag in flags if flag in values), usual) for flags in _LAUNCHERS[name]]
        return math.prod(int(count) if re.fullmatch(r"[0-9]{1,6}", count) else 0 for count in counts), name

    def visible_gpus(self) -> int | None:
        listed = self.variables.get("CUDA_VISIBLE_DEVICES", "")
        return listed.count(",") + 1 if re.fullmatch(r"(\d+|GPU-[\w-]+)(,(\d+|GPU-[\w-]+))*", listed) else None


def parse_command(words: Sequence[str], scripts: Collection[str], environment: Mapping[str, str]) -> Command:
    """`words` may also be one string with a whole command. `scripts` are the names of the files to look for."""
    if len(words) == 1:
        words = _chosen(commands(words[0], PASTED, environment), scripts, PASTED)
    else:  # Line breaks that were pasted from another shell leave words behind.
        words = [word for word in words if not word or word.strip() not in ("", "\\", "`")]
        words = list(itertools.takewhile(lambda word: not _END.fullmatch(word), words))
    words = _looked_into(words, scripts, environment)
    start = next((at for at, word in enumerate(words) if not ASSIGNMENT.fullmatch(word)), len(words))
    before, script, rest = words[:start], "", words[start:]
    if rest and not rest[0].startswith("-"):
        if not (named := _named_scripts(words)):
            raise UserError(
                f"{PASTED} begins with {rest[0]!r} and names no script. "
                "Give the whole command, as in `python train.py --seed 1`, or only its flags."
            )
        at = next((at for at in named if named[at] in scripts), min(named))
        before, script, rest = words[:at], named[at], words[at + 1 :]

    arguments: list[str] = []
    flags: list[tuple[str, list[str]]] = []
    for word in rest:
        if word.startswith("--") and len(word) > 2:
            name, equals, value = word[2:].partition("=")
            flags.append((name, [value] if equals else []))
        else:
            (flags[-1][1] if flags else arguments).append(word)
    launcher = [word for word in before if not ASSIGNMENT.fullmatch(word)]
    return Command(assignments(before), launcher, script, arguments, flags)


def _named_scripts(words: Sequence[str]) -> dict[int, str]:
    """By their places in `words`."""
    named = {}
    for at, word in enumerate(words):
        if word.lower().endswith((".py", *SHELL_SCRIPTS)) and word[0] != "-" and not ASSIGNMENT.fullmatch(word):
            named[at] = re.split(r"[/\\]", word)[-1]
        elif at and words[at - 1] == "-m" and word not in _LAUNCHERS:
            named[at] = f"{word.rpartition('.')[2]}.py"
    return named


def _runs_one_of(words: Sequence[str], scripts: Collection[str]) -> bool:
    return any(name in scripts for name in _named_scripts(words).values())


def _chosen(commands: Iterable[list[str]], scripts: Collection[str], origin: str) -> list[str]:
    """The command that runs one of `scripts`, or else the last."""
    every = list(commands)
    found = [words for words in every if _runs_one_of(words, scripts)]
    if len(found) > 1:
        raise UserError(f"{origin} starts {len(found)} runs. Paste the command of one of them after --.")
    return (found or every or [[]])[-1]


def _looked_into(words: Sequence[str], scripts: Collection[str], environment: Mapping[str, str]) -> Sequence[str]:
    """Puts the command inside `bash -c TEXT`, or inside a shell script, in its place."""
    shells = (at for at in range(2, len(words)) if words[at - 1] == "-c" and PurePath(words[at - 2]).name in _SHELLS)
    if at := next(shells, 0):
        given = {**environment, **assignments(words[:at])}
        words = [*words[:at], *_chosen(commands(words[at], PASTED, given), scripts, PASTED)]
    files = [at for at, name in _named_scripts(words).items() if name.lower().endswith(SHELL_SCRIPTS)]
    if not files or _runs_one_of(words, scripts) or words[0].startswith("-"):
        return words
    before, (file, *arguments) = words[: files[0]], words[files[0] :]
    given = {**environment, **assignments(before)}
    inner = _chosen(commands(_script_text(Path(file)), file, given, arguments), scripts, file)
    if not _runs_one_of(inner, scripts):
        raise UserError(f"{file} has no line that runs one of {', '.join(scripts)}. Paste that command after --.")
    return [*before, *inner]


def _script_text(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path, or paste its command.") from error
    if len(content) > _MOST_BYTES:
        raise UserError(f"{path} has more than {_MOST_BYTES:,} bytes. Paste its command after --.")
    return content.decode("utf-8-sig", errors="surrogateescape")


ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
UNRESOLVED = re.compile(r"\$(?:\w+|\{[^}]*\}|\(\.\.\.\))")  # what `commands` leaves of a value that it cannot know
_VARIABLE = r"\$(\w+)|\$\{(\w+)(?::?-([^{}\n]{0,200}))?\}|\$\([^\n)]{0,200}\)+|`[^\n`]{0,200}`"
_PIECE = re.compile(
    r"(?P<blank>\xa0|\\[ \t]*\n|\n(?=[ \t]*--)|(?<!\S)(?<!\\ )#[^\n]*|(?:(?<!\S)\d|&)?[<>]+&?[ \t]*[^\s;|&]*)"
    r'|(?P<end>[\n;|&])|(?P<arguments>"\$@"|\$[@*])'
    rf"""|(?P<literal>'[^']*'|\\.)|"(?:\\.|[^"\\])*"|{_VARIABLE}|.""",
    re.DOTALL,
)
_NESTING = {"if": 1, "case": 1, "fi": -1, "esac": -1}
_LEADING = ("then", "else", "do", "{", "(")


def assignments(words: Sequence[str]) -> dict[str, str]:
    return {found[1]: found[2] for word in words if (found := ASSIGNMENT.fullmatch(word))}


def commands(text: str, origin: str, given: Mapping[str, str], arguments: Sequence[str] = ()) -> Iterator[list[str]]:
    """Each begins with the variables that were exported before it.

    A variable that is set in a branch, or in a loop over several values, can only have the value that is `given`.
    """
    variables = {**given, **{str(number): word for number, word in enumerate(arguments, 1)}}
    exported: list[str] = []
    depth = 0
    for pieces in _statements(text):
        try:
            words = shlex.split("".join(_expanded(piece, variables, arguments) for piece in pieces))
        except ValueError as error:
            raise UserError(f"{origin} cannot be read ({error}). Check its quotes.") from error
        while words and words[0] in _LEADING:
            del words[0]
        if not words:
            continue
        depth += _NESTING.get(words[0], 0)
        if words[0] == "for" and words[2:3] == ["in"]:
            variables[words[1]] = words[3] if len(words) == 4 else given.get(words[1], f"${words[1]}")
        elif words[0] == "export" or all(map(ASSIGNMENT.fullmatch, words)):
            for name, value in assignments(words).items():
                variables[name] = given.get(name, f"${name}") if depth else value
            exported += [word.partition("=")[0] for word in words[1:]] if words[0] == "export" else []
        if words[0] not in ("echo", "export"):
            yield [*(f"{name}={variables[name]}" for name in exported if name in variables), *words]


def _statements(text: str) -> Iterator[list[re.Match[str]]]:
    pieces: list[re.Match[str]] = []
    for piece in _PIECE.finditer(re.sub(r"\r\n?", "\n", text)):
        if piece["end"]:
            yield pieces
            pieces = []
        else:
            pieces.append(piece)
    yield pieces


def _expanded(piece: re.Match[str], variables: Mapping[str, str], arguments: Sequence[str]) -> str:
    def value(found: re.Match[str]) -> str:
        if not (name := found[1] or found[2]):
            return "$(...)"
        stated = variables.get(name, f"${name}") if found[3] is None else variables.get(name) or found[3]
        return re.sub(r'["\\]' if piece[0].startswith('"') else r"""['"\\]""", r"\\\g<0>", stated)

    if piece["blank"]:
        return " "
    if piece["arguments"]:
        return shlex.join(arguments)
    return piece[0] if piece["literal"] else re.sub(_VARIABLE, value, piece[0])
