"""Reads shell text into commands, with the variables whose values it states. Nothing in it is run."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence

from vlp_jax.errors import UserError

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
