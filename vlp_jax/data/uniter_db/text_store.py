"""A text store: tokenised captions or questions in LMDB, and the JSON files that list them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vlp_jax import files
from vlp_jax.console import log
from vlp_jax.data.cached import CachedArrays, byte_strings, digest, evenly_spaced, in_sorted, stamp
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.data.uniter_db.database import COPY_AGAIN, Database, decode_caption
from vlp_jax.data.uniter_db.targets import StoreTask, target_arrays, task_of
from vlp_jax.errors import UserError

_LENGTHS = "id2len.json"
_IMAGE_OF = "txt2img.json"
_IMAGES = "img2txts.json"
LISTS = (_LENGTHS, _IMAGE_OF, _IMAGES)
_META = "meta.json"
_TOKENIZER_KEYS = ("bert", "toker", "tokenizer")
_TEXT_KEYS = ("raw", "caption", "sentence", "text", "question", "sentence2")
_WORTH_A_MESSAGE = 1_000_000  # bytes of id2len.json, or some 80,000 captions


class TextStore:
    """One text store. Captions are numbered in the order of id2len.json, and images in that of img2txts.json.

    A store of questions needs no img2txts.json. Its images are then numbered in the order in which they occur.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._database = Database(folder)
        self.task = self._read_task()
        self._lists_images = self.task == "captions" or (self.task != "NLVR2" and (folder / _IMAGES).is_file())
        lists = LISTS if self._lists_images else (_LENGTHS, _IMAGE_OF)
        if missing := [name for name in (*lists, _META) if not (folder / name).is_file()]:
            raise UserError(f"The text store {folder} lacks {', '.join(missing)}. {COPY_AGAIN}")
        self.tokenizer_name, self._special_ids, self._ordinary_ids = _read_meta(folder / _META)
        stamps = [stamp(self._database.file), *(stamp(folder / name) for name in lists)]
        self.index = CachedArrays("text", stamps, self._build_index)

    def __len__(self) -> int:
        return len(self.index["ids"])

    @property
    def image_columns(self) -> tuple[str, ...]:
        """The columns of `index` that have the numbers of each text's images."""
        return ("caption_images", "second_images") if self.task == "NLVR2" else ("caption_images",)

    @functools.cached_property
    def targets(self) -> CachedArrays:
        """The answers of all texts, as `target_arrays` gives them. The first use reads every record."""
        return CachedArrays("targets", self.index.name, self._build_targets)

    def caption_id(self, caption: int) -> str:
        return self.index["ids"][caption].decode()

    def pieces(self, caption: int) -> np.ndarray:
        return self._record(caption)["input_ids"]

    def text(self, caption: int, tokenizer: TextTokenizer) -> str:
        """Return a caption as it was written, or else as its pieces spell it."""
        record = self._record(caption)
        return _raw_text(record) or tokenizer.decode(record["input_ids"])

    def check_tokenizer(self, tokenizer: TextTokenizer) -> None:
        """Refuse a tokeniser that is not the one that made this store."""
        if reason := self._misfit(tokenizer):
            raise UserError(
                f"The tokeniser is not the one that {self.folder} was made with: {reason}. Set config.tokenizer to "
                f"the store's ({self.tokenizer_name or 'which it does not name'}), or start from a model that has it."
            )

    def _misfit(self, tokenizer: TextTokenizer) -> str | None:
        """Say how a tokeniser contradicts meta.json or a sample of the captions, or return None if it does not."""
        for name, number in self._special_ids.items():
            if tokenizer.ids.get(name) != number:
                return f"its {name} is {tokenizer.ids.get(name, 'missing')}, and the store's is {number}"
        ids, stored_ids = tokenizer.ordinary_ids, self._ordinary_ids
        if ids != stored_ids:
            return (
                f"its words have the ids {ids.start} to {ids.stop - 1}, not {stored_ids.start} to {stored_ids.stop - 1}"
            )
        records = {self.caption_id(caption): self._record(caption) for caption in evenly_spaced(len(self))}
        for caption_id, record in records.items():
            if ((record["input_ids"] < 0) | (record["input_ids"] >= len(tokenizer))).any():
                return f"the caption {caption_id} has ids that it does not know"
        encode = tokenizer.encoder()
        verdicts = {caption_id: _agrees(record, tokenizer, encode) for caption_id, record in records.items()}
        wrong = [caption_id for caption_id, verdict in verdicts.items() if verdict is False]
        # A few may differ: the originals' tokeniser treats rare characters in its own way.
        if len(wrong) > sum(verdict is True for verdict in verdicts.values()):
            record = records[wrong[0]]
            stated = _raw_text(record) or " ".join(map(str, record["toked_caption"]))
            return f"it reads the caption {wrong[0]}, {stated!r}, as {tokenizer.decode(record['input_ids'])!r}"
        return None

    def _record(self, caption: int) -> dict[str, Any]:
        record = self._database.read(self.index["ids"][caption], decode_caption)
        length, listed = len(record["input_ids"]), self.index["lengths"][caption]
        if length != listed:
            raise UserError(
                f"{self.folder / _LENGTHS} gives the caption {self.caption_id(caption)} {listed} word pieces, "
                f"but it has {length}. {COPY_AGAIN}"
            )
        return record

    def _read_task(self) -> StoreTask:
        key = next(self._database.keys(), None)
        return task_of(self._database.read(key, decode_caption), self.folder) if key else "captions"

    def _announce(self, work: str) -> None:
        if (self.folder / _LENGTHS).stat().st_size > _WORTH_A_MESSAGE:
            log.info("%s %s, which happens once.", work, self.folder)

    def _build_targets(self) -> dict[str, np.ndarray]:
        self._announce("Reading the answers in")
        records = ((self.caption_id(caption), self._record(caption)) for caption in range(len(self)))
        return target_arrays(records, self.folder)

    def _build_index(self) -> dict[str, np.ndarray]:
        self._announce("Indexing")
        lengths = read_counts(self.folder / _LENGTHS, least=0)
        ids = byte_strings(lengths)
        stored = in_sorted(ids, np.array(list(self._database.keys()), "S"))
        if not stored.all():
            absent = ids[stored.argmin()].decode()
            raise UserError(f"{self.folder / _LENGTHS} lists the caption {absent}, which the store lacks. {COPY_AGAIN}")
        columns = {"ids": ids, "lengths": np.fromiter(lengths.values(), np.int32)}
        if self._lists_images:
            images = {name: n for n, name in enumerate(files.read_json_object(self.folder / _IMAGES, huge=True))}
            columns["caption_images"] = self._caption_images(list(lengths), images)
            columns["image_names"] = byte_strings(images)
        else:
            columns |= self._question_images(list(lengths))
        samples = [
            self._database.read(ids[caption], decode_caption)["input_ids"] for caption in evenly_spaced(len(ids))
        ]
        return columns | {"digest": digest([*columns.values(), *samples])}

    def _question_images(self, ids: Sequence[str]) -> dict[str, np.ndarray]:
        """Return the images' names, the number of each text's image, and for NLVR2 that of its second one."""
        path = self.folder / _IMAGE_OF
        images_of = files.read_json_object(path, huge=True)
        columns = self.image_columns
        images: dict[str, int] = {}
        numbers = []
        for text_id in ids:
            listed = images_of.get(text_id)
            names = listed if isinstance(listed, list) else [listed]
            if len(names) != len(columns) or not all(isinstance(name, str) for name in names):
                raise UserError(
                    f"{path} gives the text {text_id} {listed!r:.80}, but each text of {self.task} has "
                    f"{len(columns)} image(s). {COPY_AGAIN}"
                )
            numbers.append([images.setdefault(str(name), len(images)) for name in names])
        return dict(zip(columns, np.array(numbers, np.int32).T, strict=True)) | {"image_names": byte_strings(images)}

    def _caption_images(self, ids: Sequence[str], images: Mapping[str, int]) -> np.ndarray:
        """Return the number of each caption's image. Refuse a caption that has none, or several."""
        path = self.folder / _IMAGE_OF
        image_of = files.read_json_object(path, huge=True)
        names = map(image_of.get, ids)
        numbers = np.fromiter((images.get(name, -1) if isinstance(name, str) else -1 for name in names), np.int32)
        if numbers.min() >= 0:
            return numbers
        caption_id = ids[int(numbers.argmin())]
        name = image_of.get(caption_id)
        if isinstance(name, str):
            raise UserError(
                f"{self.folder / _IMAGES} lacks {name}, the image of the caption {caption_id}. {COPY_AGAIN}"
            )
        if isinstance(name, list):
            raise UserError(f"{path} gives the caption {caption_id} several images. Use a store of image-text pairs.")
        raise UserError(f"{path} names no image for the caption {caption_id}. {COPY_AGAIN}")


def read_counts(path: Path, least: int) -> dict[str, int]:
    """Read a JSON file that maps names to numbers of word pieces or of regions."""
    counts = files.read_json_object(path, huge=True)
    if not counts:
        raise UserError(f"{path} lists nothing. {COPY_AGAIN}")
    for name, count in counts.items():
        if type(count) not in (int, float) or not least <= count < 2**31 or count % 1:
            raise UserError(f"{path}: {name} has {count!r:.40}, not a whole number of at least {least}. {COPY_AGAIN}")
    return counts


def require_one_tokenizer(names: Mapping[Path, str | None]) -> None:
    """Refuse data that different tokenisers made.

    `names` gives each place's tokeniser, if it is known. A hub name may come with or without its owner.
    """
    places = {name.rstrip("/").rpartition("/")[2]: (place, name) for place, name in names.items() if name}
    if len(places) > 1:
        (first, first_name), (second, second_name), *_ = places.values()
        raise UserError(
            f"{first} was tokenised with {first_name}, and {second} with {second_name}. "
            "Use stores of one tokeniser in a run."
        )


def _read_meta(path: Path) -> tuple[str | None, dict[str, int], range]:
    """Return what meta.json says of the tokeniser: its name, its special ids, and the ids of its words."""
    meta = files.read_json_object(path)
    specials = ["CLS", "SEP", "MASK", "UNK"] if "UNK" in meta else ["CLS", "SEP", "MASK"]
    if faulty := [key for key in specials if not isinstance(meta.get(key), int)]:
        raise UserError(f'{path}: "{faulty[0]}" must be the id of that token. {COPY_AGAIN}')
    match meta.get("v_range"):
        case [int(start), int(stop)]:
            name = next((meta[key].strip() for key in _TOKENIZER_KEYS if isinstance(meta.get(key), str)), None)
            return name, {f"[{key}]": meta[key] for key in specials}, range(start, stop)
    raise UserError(f'{path}: "v_range" must be two ids, as in [106, 28996]. {COPY_AGAIN}')


def _raw_text(record: Mapping[str, Any]) -> str | None:
    return next((record[key] for key in _TEXT_KEYS if isinstance(record.get(key), str)), None)


def _agrees(
    record: Mapping[str, Any], tokenizer: TextTokenizer, encode: Callable[[Sequence[str]], list[list[int]]]
) -> bool | None:
    """Return whether the tokeniser gives a record's ids, or None if the record holds nothing to tell that by."""
    ids = record["input_ids"].tolist()
    pieces = record.get("toked_caption")
    if isinstance(pieces, list) and len(pieces) == len(ids):
        # UNITER's prepro.py puts @@ before every piece of a word but the first.
        return [str(piece).removeprefix("@@") for piece in pieces] == [tokenizer.vocab[i] for i in ids]
    text = _raw_text(record)
    return ids in encode([text, text.lower()]) if text else None
