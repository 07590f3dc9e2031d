"""Turns a file's bytes into text."""

import json
import re
from pathlib import Path

import chardet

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
# The encodings that are read unasked, each with a weight for chardet's confidence in it.
_ACCEPTED = {"cp1252": 3.0, "gb18030": 1.0, "big5hkscs": 1.0, "cp932": 1.0}
# These compete, so that a file in one of them is refused and not taken for one of the above.
_RIVALS = dict.fromkeys(("cp1250", "cp1254", "cp949", "euc_jis_2004", "mac-roman"), 1.0)
_RIVALS |= dict.fromkeys(("cp1251", "koi8-r", "cp1253", "cp1255", "cp1256", "cp1257", "cp874"), 0.4)
_MARGIN = 2  # The winner must be this many times as likely as any other reading.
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
    except UnicodeError as error:
        if encoding or json.detect_encoding(data) != "utf-8":
            raise UserError(f"{path} cannot be decoded: {error}. Save it as UTF-8, or give its --encoding.") from error
        return read_text(path, _legacy_encoding(data, path))
    text = text.replace("\ufeff", "").replace("\0", "").rstrip("\x1a")
    return _FENCE.sub("", files.with_newlines(text))


def _legacy_encoding(data: bytes, path: Path) -> str:
    """Returns the encoding of a file that is not Unicode, if chardet is clear about it."""
    lines = [line for line in data.splitlines() if not line.isascii()]  # ASCII lines only blur the evidence.
    sample, weights = b"\n".join(lines[:2000]), _ACCEPTED | _RIVALS
    guesses = chardet.detect_all(
        sample, ignore_threshold=True, include_encodings=weights, compat_names=False, no_match_encoding=None
    )
    scores = {str(one["encoding"]): one["confidence"] * weights.get(str(one["encoding"]), 0) for one in guesses}
    best = max(scores, key=scores.__getitem__)
    readings = {name: sample.decode(name, "replace") for name in scores if name in weights}
    has_few_signs = len(re.findall(rb"[\x80-\xff]", sample)) < 8
    noise = 0.03 if has_few_signs and best != "cp1252" else 0.002  # Wrong guesses reach such confidences.
    runner_up = max(noise, *(scores[name] for name in readings if readings[name] != readings.get(best)), 0)
    # A little Chinese may pass for UTF-8 by chance, but a Western line does not.
    mixed = sum(map(_is_utf8, lines)) > (0 if best == "cp1252" else len(lines) / 2)
    if best in _ACCEPTED and scores[best] >= _MARGIN * runner_up and not mixed:
        log.info(f"{path} is read as {best}, as in: {readings[best].splitlines()[0][:80]}")
        return best
    number = next(number for number, line in enumerate(data.splitlines(), 1) if not _is_utf8(line))
    if mixed:
        raise UserError(f"{path}, line {number}: this is not UTF-8, though other lines are. Type that line again.")
    raise UserError(
        f"{path}, line {number}: this is not Unicode, and its encoding is not certain. "
        f"Save the file as UTF-8, or name the encoding, as in --encoding {best if best in weights else 'gbk'}."
    )


def _is_utf8(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data
