"""Taking a pasted command or a shell script apart into variables, launcher, script and flags. Nothing is ever run."""

import dataclasses
import itertools
import math
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from vlp_jax.errors import UserError

SHELL_SCRIPTS = (".sh", ".slurm", ".sbatch")
_SHELLS = ("bash", "sh", "zsh")
_MOST_BYTES = 100_000  # of a shell script
_PASTED = "The command after --"

# A launcher's number of processes is a product of flags, each of which has several spellings.
_TORCH_FLAGS = (("--nproc_per_node", "--nproc-per-node"), ("--nnodes",))
_COUNT_FLAGS = (("-np", "--np", "-n", "--num-proc", "--ntasks", "--num_processes", "--num_gpus"),)
_LAUNCHERS = {  # Where one launcher starts another, the first here counts.
    **dict.fromkeys(("torchrun", "torch.distributed.launch", "torch.distributed.run", "launch.py"), _TORCH_FLAGS),
    **dict.fromkeys(("accelerate", "deepspeed", "horovodrun", "mpirun", "mpiexec", "srun"), _COUNT_FLAGS),
}

# As much of the shell's syntax as launch scripts use.
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_END_OF_COMMAND = re.compile(r"\d*>.*|&>.*|\|&?|&&?|\|\||;")
_EXPANSION = r"\$(\w+)|\$\{(\w+)(?::?-([^{}\n]{0,200}))?\}|\$\([^\n)]{0,200}\)+|`[^\n`]{0,200}`"
_UNRESOLVED = re.compile(r"\$(?:\w+|\{[^}]*\}|\(\.\.\.\))")  # what is left of an expansion whose value is not known
_TOKEN = re.compile(
    # A blank is a no-break space, a line that is continued or goes on with a flag, a comment, or a redirection.
    r"(?P<blank>\xa0|\\[ \t]*\n|\n(?=[ \t]*--)|(?<!\S)(?<!\\ )#[^\n]*|(?:(?<!\S)\d|&)?[<>]+&?[ \t]*[^\s;|&]*)"
    r'|(?P<end>[\n;|&])|(?P<arguments>"\$@"|\$[@*])'
    rf"""|(?P<literal>'[^']*'|\\.)|"(?:\\.|[^"\\])*"|{_EXPANSION}|.""",
    re.DOTALL,
)
_NESTING = {"if": 1, "case": 1, "fi": -1, "esac": -1}
_LEADING_KEYWORDS = ("then", "else", "do", "{", "(")


@dataclasses.dataclass(frozen=True)
class ShellCommand:
    """A command in its parts: `VARIABLE=1 launcher script.py argument --flag value`."""

    variables: Mapping[str, str]
    launcher: Sequence[str]  # all before the script but the variables
    script: str  # a file's name without its folder; empty if there are only flags
    arguments: Sequence[str]  # between the script and its first flag
    flags: Sequence[tuple[str, Sequence[str]]]  # in order, without their dashes

    def processes(self) -> tuple[int, str] | None:
        """Return how many processes the launcher starts (0 if it does not say) and its name, or None without one."""
        words = [part for word in self.launcher for part in word.split("=", 1)]
        names = [PurePath(word).name for word in words]
        name = next((name for name in _LAUNCHERS if name in names), None)
        if name is None:
            return None
        following = dict(itertools.pairwise([*words[names.index(name) :], ""]))
        default = "1" if _LAUNCHERS[name] is _TORCH_FLAGS else ""
        counts = []
        for spellings in _LAUNCHERS[name]:
            count = next((following[flag] for flag in spellings if flag in following), default)
            counts.append(int(count) if re.fullmatch(r"[0-9]{1,6}", count) else 0)
        return math.prod(counts), name

    def visible_gpus(self) -> int | None:
        """Return how many GPUs the command's CUDA_VISIBLE_DEVICES lists, if it lists any."""
        listed = self.variables.get("CUDA_VISIBLE_DEVICES", "")
        return listed.count(",") + 1 if re.fullmatch(r"(\d+|GPU-[\w-]+)(,(\d+|GPU-[\w-]+))*", listed) else None


def parse_command(
    words: Sequence[str], scripts: Collection[str], environment: Mapping[str, str], short_flags: Mapping[str, str]
) -> ShellCommand:
    """Parse the words of a command, or one string that holds it all.

    `scripts` are the file names to look for, and `short_flags` gives the long form of flags such as -j.
    """
    if len(words) == 1:
        words = _find_command(words[0], _PASTED, scripts, environment)
    else:  # Line breaks that were pasted from another shell leave words behind.
        words = [word for word in words if not word or word.strip() not in ("", "\\", "`")]
        words = list(itertools.takewhile(lambda word: not _END_OF_COMMAND.fullmatch(word), words))
    words = _unwrap_bash_c(words, scripts, environment)
    words = _unwrap_shell_script(words, scripts, environment)
    before, script, after = _split_at_script(words, scripts)

    arguments: list[str] = []
    flags: list[tuple[str, list[str]]] = []
    for word in after:
        if word[:2] in short_flags:
            flags.append((short_flags[word[:2]], [word[2:]] if word[2:] else []))
        elif word.startswith("--") and len(word) > 2:
            name, equals, value = word[2:].partition("=")
            flags.append((name, [value] if equals else []))
        elif flags:
            flags[-1][1].append(word)
        else:
            arguments.append(word)
    launcher = [word for word in before if not _ASSIGNMENT.fullmatch(word)]
    return ShellCommand(assignments(before), launcher, script, arguments, flags)


def assignments(words: Sequence[str]) -> dict[str, str]:
    """Return the variables that the words of the form NAME=VALUE set."""
    matches = map(_ASSIGNMENT.fullmatch, words)
    return {match[1]: match[2] for match in matches if match}


def unresolved_variable(words: Sequence[Any]) -> str:
    """Return the end of a message about the first shell variable that is left in `words`, or "" if there is none."""
    match = _UNRESOLVED.search(" ".join(map(str, words)))
    if not match:
        return ""
    name = match[0][1:]
    remedy = f", or put {name}=VALUE before vlp-jax" if name.isidentifier() else ""
    return f"uses {match[0]}, whose value is not known. Write the value in its place{remedy}."


# Finding the script.


def _split_at_script(words: Sequence[str], scripts: Collection[str]) -> tuple[Sequence[str], str, Sequence[str]]:
    """Return the words before the script, its name, and those after it. With only variables and flags, it has none."""
    start = next((at for at, word in enumerate(words) if not _ASSIGNMENT.fullmatch(word)), len(words))
    if start == len(words) or words[start].startswith("-"):
        return words[:start], "", words[start:]
    named = _named_scripts(words)
    if not named:
        raise UserError(
            f"{_PASTED} begins with {words[start]!r} and names no script. "
            "Give the whole command, as in `python train.py --seed 1`, or only its flags."
        )
    at = next((at for at in named if named[at] in scripts), min(named))
    return words[:at], named[at], words[at + 1 :]


def _named_scripts(words: Sequence[str]) -> dict[int, str]:
    """Return the file names of the Python and shell scripts in `words`, by their places."""
    named = {}
    for at, word in enumerate(words):
        if word.lower().endswith((".py", *SHELL_SCRIPTS)) and word[0] != "-" and not _ASSIGNMENT.fullmatch(word):
            named[at] = re.split(r"[/\\]", word)[-1]
        elif at and words[at - 1] == "-m" and word not in _LAUNCHERS:
            named[at] = f"{word.rpartition('.')[2]}.py"
    return named


def _runs_one_of(words: Sequence[str], scripts: Collection[str]) -> bool:
    return any(name in scripts for name in _named_scripts(words).values())


def _find_command(
    text: str, origin: str, scripts: Collection[str], environment: Mapping[str, str], arguments: Sequence[str] = ()
) -> list[str]:
    """Return the words of the command in `text` that runs one of `scripts`, or else those of its last command."""
    commands = list(split_commands(text, origin, environment, arguments))
    runs = [words for words in commands if _runs_one_of(words, scripts)]
    if len(runs) > 1:
        raise UserError(f"{origin} starts {len(runs)} runs. Paste the command of one of them after --.")
    if runs:
        return runs[0]
    return commands[-1] if commands else []


def _unwrap_bash_c(words: Sequence[str], scripts: Collection[str], environment: Mapping[str, str]) -> Sequence[str]:
    """Put the command inside `bash -c TEXT` in the place of TEXT."""
    for at in range(2, len(words)):
        if words[at - 1] == "-c" and PurePath(words[at - 2]).name in _SHELLS:
            return [
                *words[:at],
                *_find_command(words[at], _PASTED, scripts, {**environment, **assignments(words[:at])}),
            ]
    return words


def _unwrap_shell_script(
    words: Sequence[str], scripts: Collection[str], environment: Mapping[str, str]
) -> Sequence[str]:
    """Put the command inside a shell script in the place of that script and its arguments."""
    places = [at for at, name in _named_scripts(words).items() if name.lower().endswith(SHELL_SCRIPTS)]
    if not places or _runs_one_of(words, scripts) or words[0].startswith("-"):
        return words
    before = words[: places[0]]
    file, *arguments = words[places[0] :]
    inner = _find_command(_read_script(Path(file)), file, scripts, {**environment, **assignments(before)}, arguments)
    if not _runs_one_of(inner, scripts):
        raise UserError(f"{file} has no line that runs one of {', '.join(scripts)}. Paste that command after --.")
    return [*before, *inner]


def _read_script(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path, or paste its command.") from error
    if len(content) > _MOST_BYTES:
        raise UserError(f"{path} has more than {_MOST_BYTES:,} bytes. Paste its command after --.")
    return content.decode("utf-8-sig", errors="surrogateescape")


# Reading shell text.


def split_commands(
    text: str, origin: str, environment: Mapping[str, str], arguments: Sequence[str] = ()
) -> Iterator[list[str]]:
    """Yield the words of each command in shell text, led by the variables that were exported before it.

    Variables are expanded. One that is set in a branch, or in a loop over several values, can only have the value that
    `environment` gives it. `origin` names the text in messages.
    """
    variables = {**environment, **{str(number): word for number, word in enumerate(arguments, 1)}}
    exported: list[str] = []
    depth = 0
    for tokens in _statements(text):
        try:
            words = shlex.split("".join(_expand(token, variables, arguments) for token in tokens))
        except ValueError as error:
            raise UserError(f"{origin} cannot be read ({error}). Check its quotes.") from error
        while words and words[0] in _LEADING_KEYWORDS:
            del words[0]
        if not words:
            continue
        depth += _NESTING.get(words[0], 0)
        if words[0] == "for" and words[2:3] == ["in"]:
            variables[words[1]] = words[3] if len(words) == 4 else environment.get(words[1], f"${words[1]}")
        elif words[0] == "export" or all(map(_ASSIGNMENT.fullmatch, words)):
            for name, value in assignments(words).items():
                variables[name] = environment.get(name, f"${name}") if depth else value
        if words[0] == "export":
            exported += [word.partition("=")[0] for word in words[1:]]
        elif words[0] != "echo":
            yield [*(f"{name}={variables[name]}" for name in exported if name in variables), *words]


def _statements(text: str) -> Iterator[list[re.Match[str]]]:
    tokens: list[re.Match[str]] = []
    for token in _TOKEN.finditer(re.sub(r"\r\n?", "\n", text)):
        if token["end"]:
            yield tokens
            tokens = []
        else:
            tokens.append(token)
    yield tokens


def _expand(token: re.Match[str], variables: Mapping[str, str], arguments: Sequence[str]) -> str:
    """Return a token with its variables replaced by their values, escaped so that `shlex` keeps their quotes."""
    special = r'["\\]' if token[0].startswith('"') else r"""['"\\]"""

    def value_of(expansion: re.Match[str]) -> str:
        bare_name, braced_name, default = expansion.groups()
        name = bare_name or braced_name
        if not name:
            return "$(...)"
        value = variables.get(name, f"${name}") if default is None else variables.get(name) or default
        return re.sub(special, r"\\\g<0>", value)

    if token["blank"]:
        return " "
    if token["arguments"]:
        return shlex.join(arguments)
    return token[0] if token["literal"] else re.sub(_EXPANSION, value_of, token[0])
