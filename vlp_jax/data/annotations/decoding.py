"""The text of a file, in whichever encoding it was saved."""

import codecs
import json
import re
from pathlib import Path

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.errors import UserError

_BINARY = {
    b"\xd0\xcf\x11\xe0": "an old or a locked Office file. Save it as xlsx without a password, or as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it",
    b"\xff\xd8\xff": "an image. Give the file of captions, and the images' folder with --images",
    b"PAR1": "a Parquet file. Export it as CSV or JSON Lines",
}
# Western words have accents here and there; other scripts have little else.
_NOT_WESTERN = re.compile(rb"[\xa1-\xff]{4}|[\x81\x8d\x8f\x90\x9d]|(?:[\x81-\x83].){2}")
_HAN = re.compile("[\\u3400-\\u9fff]{2}")
_GLANCE = 65_536  # bytes
_FENCE = re.compile(r"^```\w*$", re.MULTILINE)  # left around text that was copied from Markdown


def read_text(path: Path, encoding: str | None, eastern: str | None = None) -> str:
    """The text without a byte order mark, and with "\\n" for every line ending.

    `eastern` is the encoding to take for a file that is neither Unicode nor Western.
    """
    data = path.read_bytes()
    for signature, advice in _BINARY.items():
        if data.startswith(signature):
            raise UserError(f"{path} is {advice}.")
    try:
        text = data.decode(encoding or json.detect_encoding(data))  # which tells UTF-8, 16 and 32 apart in any text
    except LookupError as error:
        raise UserError(f"--encoding is {encoding}, which is unknown. Give a name such as cp1251 or gbk.") from error
    except UnicodeDecodeError as error:
        if encoding or error.encoding != "utf-8":
            raise UserError(
                f"{path}, byte {error.start}: not {error.encoding} text. Save it as UTF-8, or give its --encoding."
            ) from error
        # Whole lines of Chinese in UTF-8 before the fault mean two encodings. A little GBK may pass for other scripts.
        if eastern and _NOT_WESTERN.search(data) and not _HAN.search(data[: error.start].rpartition(b"\n")[0].decode()):
            log.info(f"{path} is not Unicode, so it is read as {eastern}.")
            return read_text(path, eastern)
        text = _decode_western(data.removeprefix(codecs.BOM_UTF8), path)
    text = text.replace("\ufeff", "").replace("\0", "").rstrip("\x1a")
    return _FENCE.sub("", files.with_newlines(text))


def read_start(path: Path, encoding: str | None) -> str:
    """Whatever is wrong with the file is for its reader to say."""
    try:
        with path.open("rb") as file:
            data = file.read(_GLANCE)
        head = data.decode(encoding or json.detect_encoding(data), "replace")
    except (OSError, LookupError):
        return ""
    return files.with_newlines(re.sub(r"[\ufeff\0]|```\w*", "", head))


def _decode_western(data: bytes, path: Path) -> str:
    """Line by line, because rows added in another editor leave a file with two encodings."""
    lines, guessed = [], []
    for number, line in enumerate(data.splitlines(keepends=True), start=1):
        try:
            lines.append(line.decode())
        except UnicodeDecodeError as error:
            if _NOT_WESTERN.search(line):
                raise UserError(
                    f"{path}, line {number}: this is neither UTF-8 nor Windows-1252 text. "
                    "Save it as UTF-8, or tell `prepare` or `predict` its encoding, as in --encoding gbk."
                ) from error
            lines.append(line.decode("cp1252"))
            guessed.append(number)
    log.warning(
        "%s is not UTF-8, so it is read as Windows-1252. If line %d looks wrong, give --encoding: %s",
        path,
        guessed[0],
        lines[guessed[0] - 1].strip()[:200],
    )
    return "".join(lines)
