"""The original's LMDB stores, read in place. They hold ids alone, so texts and labels come from its annotations."""

import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from vlp_jax import files
from vlp_jax.data.cached import CachedArrays, stamp
from vlp_jax.data.formats.entries import split_name
from vlp_jax.data.idioms.idiom import UNLABELLED, Idiom, IdiomSet, Use, Uses, checked_span, use_arrays
from vlp_jax.data.idioms.inventory import SLIDE, list_in, read_inventory
from vlp_jax.data.store import require_known_split
from vlp_jax.data.tokenizers.wordpiece import WordPiece
from vlp_jax.data.uniter_db.database import AGAIN, DATA, Database, decode_caption
from vlp_jax.errors import UserError, some

_NAME = re.compile(r"((?:affection|slide)\d*)_(\w+)\.db")  # a family, such as slide20, and a split
_ORDER, _SPANS = "id2len.json", "span_idiom_mapping.json"


def find_stores(path: Path, project: str | None) -> dict[str, Path]:
    """By split. `path` is any one store of a family, or a folder with one family of the project."""
    named = _NAME.fullmatch(path.name)
    families: dict[str, dict[str, Path]] = {}
    for store in sorted((path.parent if named else path).glob("*.db")) if path.is_dir() else ():
        found = _NAME.fullmatch(store.name)
        if found and (found[1] == named[1] if named else project in (None, _project(found[1]))):
            families.setdefault(found[1], {})[split_name(found[2])] = store
    if len(families) > 1:
        example = next(iter(families[min(families)].values()))
        raise UserError(f"{path} holds the stores of {some(list(families))}. Name one of them, such as {example}.")
    return next(iter(families.values()), {})


def _project(name: str) -> str:
    return "slide" if name.startswith("slide") else "calo"


class StoredIdioms(IdiomSet):
    def __init__(self, root: Path, stores: dict[str, Path], annotations: str) -> None:
        self.root, self._stores, self.splits = root, stores, list(stores)
        store = next(iter(stores.values()))
        self._annotations = _find_annotations(store, annotations)
        inventory = read_inventory(self._annotations)
        self.project, self._idioms = inventory.project, {idiom.number: idiom for idiom in inventory.idioms}
        if self.project != _project(store.name):
            raise UserError(
                f"{self._annotations} is of {self.project}, and {store} is not. Set config.data.annotations."
            )
        self._members = functools.cache(self._read_members)

    def members(self, split: str) -> Sequence[Idiom]:
        return self._members(split)

    def uses(self, split: str, tokenizer: WordPiece) -> Uses:
        store, members = self._store(split), self.members(split)
        stamps = [stamp(store / name) for name in (DATA, _ORDER, _SPANS) if (store / name).is_file()]
        inputs = stamps, tokenizer.fingerprint, [(idiom.number, idiom.text) for idiom in members]
        return CachedArrays("idiom-store", inputs, lambda: use_arrays(self._read_uses(store, members, tokenizer)))

    def texts(self, split: str) -> Iterator[str]:
        raise UserError(f"The passages of {self.root} are word pieces already. Set config.init to the stores' BERT.")

    def _store(self, split: str) -> Path:
        require_known_split(self.root, split, self._stores)
        return self._stores[split]

    def _read_members(self, split: str) -> list[Idiom]:
        store = self._store(split)
        own = self._listed(store / f"{store.stem.partition('_')[2]}.json")
        others = self._listed(store / "unlabelled.json") if split == "train" else {}
        unlabelled = {n: dataclasses.replace(idiom, labels={}, split=UNLABELLED) for n, idiom in others.items()}
        return list((unlabelled | {n: dataclasses.replace(idiom, split=split) for n, idiom in own.items()}).values())

    def _listed(self, path: Path) -> dict[int, Idiom]:
        numbers = list_in(path)
        if numbers is None or not all(isinstance(number, int) for number in numbers):
            raise UserError(f"{path} is not a list of idioms' ids. {AGAIN}")
        if unknown := [number for number in numbers if number not in self._idioms]:
            raise UserError(
                f"{path} has the id {unknown[0]}, and the lists in {self._annotations} number only "
                f"{len(self._idioms):,} idioms. Set config.data.annotations to the folder that it was made from."
            )
        return {number: self._idioms[number] for number in numbers}

    def _read_uses(self, store: Path, members: Sequence[Idiom], tokenizer: WordPiece) -> Iterator[Use]:
        database, places = Database(store), {idiom.number: place for place, idiom in enumerate(members)}
        spans = files.read_json_object(store / _SPANS, huge=True) if self.project == "slide" else {}
        encode, mask = tokenizer.encoder(), tokenizer.ids["[MASK]"]
        pieces = functools.cache(lambda text: checked_span(text, encode([text])[0] or [tokenizer.ids["[UNK]"]]))
        for key in files.read_json_object(store / _ORDER, huge=True):
            record = database.read(key.encode(), decode_caption)
            ids, at = record["input_ids"], record.get("position")
            if not isinstance(at, int) or not isinstance(record.get("idiom"), int) or not 0 <= at < len(ids):
                raise UserError(f"{store}: the record {key} has no idiom, or no place for it. {AGAIN}")
            if ids[at] != mask or ids.min() < 0 or ids.max() >= len(tokenizer):
                raise UserError(
                    f"{store}: the record {key} is of another tokeniser. Set config.init to the stores' BERT."
                )
            if (place := places.get(record["idiom"])) is not None:
                yield Use(key, place, ids[:at], pieces(str(spans.get(key, members[place].text))), ids[at + 1 :])


def _find_annotations(store: Path, named: str) -> Path:
    """The original keeps /annotations beside /txt."""
    near = (parent / "annotations" for parent in store.resolve().parents)
    root = Path(named).expanduser() if named else next(filter(Path.is_dir, near), None)
    if root is None or not root.is_dir():
        raise UserError(
            f"{store} has no labels of its own, and {root or 'the folder annotations'} was not found. "
            "Set config.data.annotations to the original's folder of lexicons and idiom lists."
        )
    return root / "slide" if _project(store.name) == "slide" and not (root / SLIDE).is_file() else root
