"""Reads the commands and programs of the README and the docs."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
# A shell expands loops and variables. Our commands only print their arguments, and it can find no other program.
_SHELL = """
PATH=/nonexistent
command_not_found_handle() { :; }
record() { printf '%s\\037' "$@"; printf '\\036'; }
python() { if [ "$2" = vlp_jax.main ]; then shift 2; record main "$@"; fi; }
vlp-jax() { record "$@"; }
srun() { shift; "$@"; }
source() { :; }
"""


class Block(NamedTuple):
    commands: list[list[str]]  # each begins with `main`, or with a subcommand of vlp-jax
    program: str = ""


def blocks(page, shell="sh"):
    found = re.findall(rf"^```({shell}|python)\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)
    variables = "".join(re.findall(r"^run=.*\n", PAGES[page].read_text(), re.MULTILINE)[:1])
    return [Block(_commands(variables + text)) if kind == shell else Block([], text) for kind, text in found]


def _commands(text):
    with tempfile.TemporaryDirectory() as folder:
        script = _SHELL + text.replace(".venv/bin/", "")
        out = subprocess.run(["bash", "-c", script], capture_output=True, text=True, cwd=folder, check=True).stdout
    commands = [line.split("\037")[:-1] for line in out.split("\036")[:-1]]
    return [words for words in commands if not any(word == "..." or word.startswith("[") for word in words)]


def headings(path):
    """As the anchors of links."""
    text = re.sub(r"^```.*?^```", "", path.read_text(), flags=re.MULTILINE | re.DOTALL)
    return {
        re.sub(r"[^\w\- ]", "", line).lower().replace(" ", "-") for line in re.findall(r"^#+ (.*)", text, re.MULTILINE)
    }
