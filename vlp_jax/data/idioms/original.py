"""The original's LMDB stores of passages, read in place.

They hold ids alone, so the idioms' texts and labels come from its `annotations` folder. A series is the stores that
were made together, one for each split, such as slide20_train.db and slide20_dev.db.
"""

import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from vlp_jax import files
from vlp_jax.data.cached import CachedArrays, stamp
from vlp_jax.data.formats.entries import split_name
from vlp_jax.data.idioms.idiom import UNLABELLED, Idiom, IdiomSet, Use, Uses, checked_span, use_arrays
from vlp_jax.data.idioms.inventory import SLIDE_LEXICON, read_inventory, read_list
from vlp_jax.data.store import require_known_split
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.data.uniter_db.database import COPY_AGAIN, DATA_FILE, Database, decode_caption
from vlp_jax.errors import UserError, some

_STORE_NAME = re.compile(r"(?P<series>(?:affection|slide)\d*)_(?P<split>\w+)\.db")
_LENGTHS_FILE = "id2len.json"  # Its keys are those of the store's records, in order.
_SPELLINGS_FILE = "span_idiom_mapping.json"  # how each of slide's passages spells its idiom


def find_stores(path: Path, project: str | None) -> dict[str, Path]:
    """Return the stores of one series by split, or nothing if there is none.

    `path` is any store of the series, or a folder that has only one series of the project.
    """
    if not path.is_dir():
        return {}
    named_store = _STORE_NAME.fullmatch(path.name)
    folder = path.parent if named_store else path
    stores_by_series: dict[str, dict[str, Path]] = {}
    for store in sorted(folder.glob("*.db")):
        match = _STORE_NAME.fullmatch(store.name)
        if not match:
            continue
        series = match["series"]
        is_meant = series == named_store["series"] if named_store else project in (None, _project_of(series))
        if is_meant:
            stores_by_series.setdefault(series, {})[split_name(match["split"])] = store
    if len(stores_by_series) > 1:
        example = next(iter(stores_by_series[min(stores_by_series)].values()))
        names = some(list(stores_by_series))
        raise UserError(f"{path} holds the stores of {names}. Name one of them, such as {example}.")
    return next(iter(stores_by_series.values()), {})


class StoredIdioms(IdiomSet):
    """The idioms and passages of one series of stores. If `annotations` is "", that folder is looked for above them."""

    def __init__(self, root: Path, stores: dict[str, Path], annotations: str) -> None:
        self.root = root
        self.splits = list(stores)
        self._stores = stores
        store = next(iter(stores.values()))
        self._annotations = _find_annotations(store, annotations)
        inventory = read_inventory(self._annotations)
        self.project = inventory.project
        if self.project != _project_of(store.name):
            raise UserError(
                f"{self._annotations} is of {self.project}, and {store} is not. Set config.data.annotations."
            )
        self._idioms = {idiom.number: idiom for idiom in inventory.idioms}
        self._members = functools.cache(self._read_members)

    def members(self, split: str) -> Sequence[Idiom]:
        return self._members(split)

    def uses(self, split: str, tokenizer: TextTokenizer) -> Uses:
        store = self._store(split)
        members = self.members(split)
        stamps = [
            stamp(store / name) for name in (DATA_FILE, _LENGTHS_FILE, _SPELLINGS_FILE) if (store / name).is_file()
        ]
        inputs = stamps, tokenizer.fingerprint, [(idiom.number, idiom.text) for idiom in members]
        return CachedArrays("idiom-store", inputs, lambda: use_arrays(self._read_uses(store, members, tokenizer)))

    def texts(self, split: str) -> Iterator[str]:
        raise UserError(f"The passages of {self.root} are word pieces already. Set config.init to the stores' BERT.")

    def _store(self, split: str) -> Path:
        require_known_split(self.root, split, self._stores)
        return self._stores[split]

    def _read_members(self, split: str) -> list[Idiom]:
        """Return the idioms in a store's own list, such as dev.json. Those of train come after the unlabelled ones."""
        store = self._store(split)
        stored_split = store.stem.partition("_")[2]
        labelled = self._read_id_list(store / f"{stored_split}.json")
        unlabelled = self._read_id_list(store / "unlabelled.json") if split == "train" else []
        members = {idiom.number: dataclasses.replace(idiom, labels={}, split=UNLABELLED) for idiom in unlabelled}
        members |= {idiom.number: dataclasses.replace(idiom, split=split) for idiom in labelled}
        return list(members.values())

    def _read_id_list(self, path: Path) -> list[Idiom]:
        """Return the idioms whose ids a file lists."""
        numbers = read_list(path)
        if numbers is None or not all(isinstance(number, int) for number in numbers):
            raise UserError(f"{path} is not a list of idioms' ids. {COPY_AGAIN}")
        if unknown := [number for number in numbers if number not in self._idioms]:
            raise UserError(
                f"{path} has the id {unknown[0]}, and the lists in {self._annotations} number only "
                f"{len(self._idioms):,} idioms. Set config.data.annotations to the folder that it was made from."
            )
        return [self._idioms[number] for number in numbers]

    def _read_uses(self, store: Path, members: Sequence[Idiom], tokenizer: TextTokenizer) -> Iterator[Use]:
        """Yield the store's passages about `members`. A record has one [MASK] for its idiom, which is put back."""
        database = Database(store)
        index_by_id = {idiom.number: index for index, idiom in enumerate(members)}
        spellings = files.read_json_object(store / _SPELLINGS_FILE, huge=True) if self.project == "slide" else {}
        encode = tokenizer.encoder()
        mask_id = tokenizer.mask_id

        @functools.cache
        def pieces_of(spelling: str) -> Sequence[int]:
            return checked_span(spelling, encode([spelling])[0] or [tokenizer.unk_id])

        for key in files.read_json_object(store / _LENGTHS_FILE, huge=True):
            record = database.read(key.encode(), decode_caption)
            ids = record["input_ids"]
            position = record.get("position")
            idiom_id = record.get("idiom")
            if not isinstance(idiom_id, int) or not isinstance(position, int) or not 0 <= position < len(ids):
                raise UserError(f"{store}: the record {key} has no idiom, or no place for it. {COPY_AGAIN}")
            if ids[position] != mask_id or ids.min() < 0 or ids.max() >= len(tokenizer):
                raise UserError(
                    f"{store}: the record {key} is of another tokeniser. Set config.init to the stores' BERT."
                )
            if idiom_id in index_by_id:
                index = index_by_id[idiom_id]
                spelling = str(spellings.get(key, members[index].text))
                yield Use(key, index, ids[:position], pieces_of(spelling), ids[position + 1 :])


def _project_of(store_name: str) -> str:
    return "slide" if store_name.startswith("slide") else "calo"


def _find_annotations(store: Path, annotations: str) -> Path:
    """Return the folder with the lexicon of a store's project. The original keeps /annotations beside /txt."""
    if annotations:
        root: Path | None = Path(annotations).expanduser()
    else:
        candidates = (parent / "annotations" for parent in store.resolve().parents)
        root = next(filter(Path.is_dir, candidates), None)
    if root is None or not root.is_dir():
        raise UserError(
            f"{store} has no labels of its own, and {root or 'the folder annotations'} was not found. "
            "Set config.data.annotations to the original's folder of lexicons and idiom lists."
        )
    if _project_of(store.name) == "slide" and not (root / SLIDE_LEXICON).is_file():
        return root / "slide"
    return root
