"""The JSON file that lists the stores of each split."""

import collections
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import Field

from vlp_jax import files
from vlp_jax.data.formats.entries import split_name
from vlp_jax.data.formats.named_paths import named_path
from vlp_jax.data.uniter_db.image_store import FIXED_COUNT, Rule, Wanted
from vlp_jax.errors import UserError, closest

_EXAMPLE = '{"splits": {"train": {"text": ["txt_db/train.db"], "images": ["img_db/coco"]}}}'
_Paths = Annotated[
    list[Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]],
    pydantic.BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    Field(min_length=1),
]


@dataclasses.dataclass
class StorePaths:
    """Where one split is."""

    text: list[Path] = dataclasses.field(default_factory=list)
    images: list[Path] = dataclasses.field(default_factory=list)


class _Split(pydantic.BaseModel, extra="forbid"):
    text: _Paths
    images: _Paths


class _Description(pydantic.BaseModel, extra="forbid", allow_inf_nan=False):
    splits: dict[str, _Split] = Field(min_length=1)
    conf_th: float | None = None
    min_bb: int | None = Field(None, ge=0)
    max_bb: int | None = Field(None, ge=1)
    num_bb: int | None = Field(None, ge=1)
    compressed_db: bool | None = None


def read_description(path: Path) -> tuple[dict[str, StorePaths], Wanted]:
    document = files.read_json_object(path)
    if "splits" not in document or "format" in document:
        raise UserError(
            f"{path} is neither a data set's folder nor a list of stores, such as {_EXAMPLE}. "
            "To make a data set from captions, use `vlp-jax prepare`."
        )
    files.read_json(path, lambda pairs: _refuse_repeats(pairs, path))
    try:
        description = _Description.model_validate(document)
    except pydantic.ValidationError as error:
        raise UserError(f"{path}: {' '.join(map(_explain, error.errors()))}") from error
    wanted = Wanted(**description.model_dump(exclude={"splits"}))
    if wanted.conf_th not in (None, FIXED_COUNT) and not 0 <= (wanted.conf_th or 0) <= 1:
        raise UserError(f"{path}: conf_th is {wanted.conf_th}. Give a probability, or -1 for a fixed num_bb.")
    if wanted.max_bb and (wanted.min_bb or 0) > wanted.max_bb and not wanted.rule(Rule()).is_fixed:
        raise UserError(f"{path}: min_bb is {wanted.min_bb} and max_bb is {wanted.max_bb}. Give min_bb <= max_bb.")

    splits: dict[str, StorePaths] = collections.defaultdict(StorePaths)
    for name, split in description.splits.items():
        places = splits[split_name(name)]
        places.text += [_folder(entry, path, f"splits.{name}.text") for entry in split.text]
        places.images += [_folder(entry, path, f"splits.{name}.images") for entry in split.images]
    return dict(splits), wanted


def description_text(splits: Mapping[str, StorePaths]) -> str:
    """With absolute paths, so that it can be saved anywhere: the data's own folder may be read-only."""
    listed = {name: dataclasses.asdict(places) for name, places in splits.items()}
    return json.dumps({"splits": listed}, indent=2, ensure_ascii=False, default=str)


def _folder(entry: str, file: Path, key: str) -> Path:
    folder = named_path(entry, file.parent)
    if not folder.is_dir():
        raise UserError(f"{file}: {key} names {folder}, which is not a folder. Give a path from the file's own folder.")
    return folder


def _refuse_repeats(pairs: list[tuple[str, Any]], path: Path) -> None:
    """Even with one value: that is a line which was copied, and meant to name other stores."""
    if repeated := [key for key, count in collections.Counter(key for key, _ in pairs).items() if count > 1]:
        raise UserError(f'{path}: "{repeated[0]}" is given twice. Give it once; several stores go in one list.')


def _explain(fault: Any) -> str:
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        known = (_Split if len(fault["loc"]) > 1 else _Description).model_fields
        return f"{key} is not a key of this file. {closest(fault['loc'][-1], known)}"
    if fault["type"] == "missing":
        return f"{key} is missing. Add it."
    if fault["type"] in ("model_type", "dict_type"):
        return f"{key} must be an object, as in {_EXAMPLE}."
    return f"{key} is {fault['input']!r:.60}. {fault['msg'].replace('Input', 'It', 1)}."
