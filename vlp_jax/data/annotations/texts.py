"""Reads sentences or posts that come by themselves: one on each line, or the texts of a table or of JSON."""

import os
from pathlib import Path

from vlp_jax.data.annotations.entries import is_text
from vlp_jax.data.annotations.formats import read_file
from vlp_jax.errors import UserError


def read_sentences(path: Path, encoding: str | None = None) -> list[str]:
    return [" ".join(text.split()) for text in read_texts(path, encoding).values()]


def read_texts(path: Path, encoding: str | None = None) -> dict[int, str]:
    """Returns the texts that are not blank: lines by their number, and other texts by their place from 1."""
    if not os.path.isfile(path := path.expanduser()):  # noqa: PTH113 - unlike Path's, it is False for an impossible name
        raise UserError(f"The captions {path} are not a file. Give a text file, or in Python a list of sentences.")
    source = read_file(path, encoding=encoding, lines_of="text")
    if source.format == "lines":
        return {int(record.place.rpartition(" ")[2]): record.values["text"] for record in source.records}
    texts = source.read("texts", lambda fields: fields.texts())
    source.warn_of_skipped()
    if not any(map(is_text, texts)):
        raise UserError(f"{path} holds no texts. Write one on each line, or put them in a column called text.")
    return {number: text for number, text in enumerate(texts, 1) if is_text(text)}
