"""Turns a file's bytes into text."""

import contextlib
import json
import re
from pathlib import Path

import chardetng_py

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.errors import UserError

MAX_FILE_BYTES = 2 * 2**30
_BINARY = {
    b"\xd0\xcf\x11\xe0": "an old or a locked Office file. Save it as xlsx without a password, or as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it",
    b"\xff\xd8\xff": "an image. Give the file of captions, and the images' folder with --images",
    b"PAR1": "a Parquet file. Export it as CSV or JSON Lines, or give its rows to vlp_jax.prepare",
}
# The guesses that are taken, and Python's codec for each. On a short file, any other is too often wrong.
_TRUSTED = {"windows-1252": "cp1252", "gb18030": "gb18030", "Big5": "big5hkscs", "Shift_JIS": "cp932"}
_GARBLED = re.compile(r"[a-z][À-ÖØ-ÞŠŽŸ]|[A-Z][ŠŸ][a-z]|â€|\W”\w")  # as in cafÃ©, or from a Mac, cafŽ
_FENCE = re.compile(r"^```\w*$", re.MULTILINE)  # left around text that was copied from Markdown


def read_text(path: Path, encoding: str | None) -> str:
    """Returns the text without a byte order mark, and with "\\n" for every line ending."""
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise UserError(f"{path} has {size / 2**30:.1f} GiB, and the limit is 2 GiB. Keep fewer rows or fields in it.")
    data = path.read_bytes()
    for signature, advice in _BINARY.items():
        if data.startswith(signature):
            raise UserError(f"{path} is {advice}.")
    try:
        text = data.decode(encoding or json.detect_encoding(data))  # which tells UTF-8, 16 and 32 apart in any text
    except LookupError as error:
        raise UserError(f"--encoding is {encoding}, which is unknown. Give a name such as cp1251 or gbk.") from error
    except UnicodeDecodeError as error:
        if encoding or json.detect_encoding(data) != "utf-8":
            raise UserError(f"{path} cannot be decoded: {error}. Save it as UTF-8, or give its --encoding.") from error
        text = data.decode(_legacy_encoding(data, path, line=1 + data.count(b"\n", 0, error.start)))
    text = text.replace("\ufeff", "").replace("\0", "").rstrip("\x1a")
    return _FENCE.sub("", files.with_newlines(text))


def _legacy_encoding(data: bytes, path: Path, line: int) -> str:
    """Returns the encoding of a file that stops being UTF-8 at `line`, or refuses a guess that may be wrong."""
    guess, lines = chardetng_py.detect(data), [one for one in data.splitlines() if not one.isascii()]
    in_utf8 = sum(one.decode(errors="ignore").encode() == one for one in lines)
    if in_utf8 > (0 if guess == "windows-1252" else len(lines) / 2):  # A little Chinese may be valid UTF-8 by chance.
        raise UserError(
            f"{path}, line {line}: this is not UTF-8, though other lines are. Type it again, or give the --encoding."
        )
    text = data.decode(_TRUSTED.get(guess, "ascii"), errors="replace")
    if "\ufffd" in text or _GARBLED.search(text):
        advice = "Save it as UTF-8, or name its encoding with --encoding."
        with contextlib.suppress(LookupError, UnicodeDecodeError):
            if guess not in _TRUSTED and data.decode(guess):
                advice = f"Save it as UTF-8, or try --encoding {guess} and check the texts."
        raise UserError(f"{path}, line {line}: this is not UTF-8, and the file's encoding is not certain. {advice}")
    shown = next(one for one in text.split("\n") if not one.isascii()).strip()
    log.info(f"{path} is read as {_TRUSTED[guess]}, as in: {shown[:80]}")
    return _TRUSTED[guess]
