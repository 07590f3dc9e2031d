"""One set of random images and captions, written in each form that training reads in place."""

import base64
import io
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import lmdb
import lz4.frame
import msgpack
import numpy as np

from benchmarks.flickr_like import CLASSIFIED, FEATURE_WIDTH, write_vocabulary
from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.data.store import DatasetWriter, StoredExample
from vlp_jax.weights.convert import load_tokenizer

REGIONS = 36
_CONTENTS = 32  # Images take turns with so many, which makes writing quick. Each still has a record of its own.
_SHARD = 256
_RULE = "th0.2_max100_min10"

T = TypeVar("T")


class StoredForms:
    """An image has one caption, so that no pack can read a record once for two examples."""

    def __init__(self, folder: Path, images: int) -> None:
        self.vocab, self._folder, rng = folder / "vocab", folder, np.random.default_rng(0)
        words = np.array(write_vocabulary(self.vocab, CLASSIFIED.vocab_size))
        self._tokenizer = load_tokenizer(str(self.vocab))
        self._contents = [_regions(tuple(rng.choice(words, REGIONS).tolist()), rng) for _ in range(_CONTENTS)]
        lengths = np.clip(np.round(rng.gamma(9, 12.5 / 9, images)), 2, 60).astype(int)  # Flickr8k's
        self._captions = {f"{n:06}.npz": " ".join(rng.choice(words, length)) for n, length in enumerate(lengths)}

    def store(self) -> Path:
        folder = self._folder / "store"
        writer = DatasetWriter(folder, FeatureInfo("random", FEATURE_WIDTH, CLASSIFIED.classes), "benchmark")
        images = [StoredExample(name, one, {name: self._captions[name]}) for name, one in self._named(self._contents)]
        starts = range(0, len(images), _SHARD)
        for number, start in enumerate(starts):
            writer.write_shard("train", number, images[start : start + _SHARD])
        writer.finish({"train": len(starts)})
        return folder

    def lmdb(self, compressed: bool) -> Path:
        folder = self._folder / ("compressed" if compressed else "plain")
        images = folder / "img_db" / "random_train"
        _write_lmdb(images / f"feat_{_RULE}{'_compressed' * compressed}", self._named(self.records(compressed)))
        (images / f"nbb_{_RULE}.json").write_text(json.dumps(dict.fromkeys(self._captions, REGIONS)))
        self._write_text_store(folder / "txt_db" / "random_train.db")
        return folder

    def tsv(self) -> Path:
        folder = self._folder / "tsv"
        folder.mkdir()
        columns = {
            "feature": [json.dumps({"num_boxes": REGIONS, "features": text.decode()}) for text in self.base64_texts()],
            "label": [json.dumps([{"class": tag} for tag in one.tags]) for one in self._contents],
        }
        for kind, column in columns.items():
            with (folder / f"train.{kind}.tsv").open("w") as file:
                file.writelines(f"{name}\t{value}\n" for name, value in self._named(column))
        captions = [{"image_id": name, "caption": text} for name, text in self._captions.items()]
        (folder / "captions.json").write_text(json.dumps(captions))
        (folder / "train.yaml").write_text("feature: train.feature.tsv\nlabel: train.label.tsv\ncaption: captions.json")
        return folder

    def records(self, compressed: bool) -> list[bytes]:
        """The values of an image store."""
        return [(_archived if compressed else _packed)(_arrays(one)) for one in self._contents]

    def base64_texts(self) -> list[bytes]:
        rows = (np.hstack([one.features_RD, one.geometry_R7[:, :6]], dtype="<f4") for one in self._contents)
        return [base64.b64encode(stored_RF.tobytes()) for stored_RF in rows]

    def _named(self, contents: Sequence[T]) -> Iterator[tuple[str, T]]:
        return zip(self._captions, itertools.cycle(contents))

    def _write_text_store(self, folder: Path) -> None:
        tokenizer, captions = self._tokenizer, self._captions
        pieces = dict(zip(captions, tokenizer.encoder()(list(captions.values())), strict=True))
        records = ({"raw": captions[name], "img_fname": name, "input_ids": ids} for name, ids in pieces.items())
        _write_lmdb(folder, zip(captions, (lz4.frame.compress(msgpack.packb(one)) for one in records), strict=True))
        lists = {
            "id2len": {name: len(ids) for name, ids in pieces.items()},
            "txt2img": {name: name for name in captions},
            "img2txts": {name: [name] for name in captions},
            "meta": {key: tokenizer.ids[f"[{key}]"] for key in ("CLS", "SEP", "MASK")}
            | {"v_range": [tokenizer.ordinary_ids.start, tokenizer.ordinary_ids.stop]},
        }
        for name, listed in lists.items():
            (folder / f"{name}.json").write_text(json.dumps(listed))


def _regions(tags: tuple[str, ...], rng: np.random.Generator) -> Regions:
    corners = np.sort(rng.random((REGIONS, 2, 2), np.float32), axis=1).reshape(REGIONS, 4)
    features = np.maximum(0, rng.standard_normal((REGIONS, FEATURE_WIDTH), np.float32)).astype(np.float16)
    return Regions(features, corners, rng.dirichlet(np.ones(CLASSIFIED.classes), REGIONS).astype(np.float16), tags)


def _arrays(regions: Regions) -> dict[str, Any]:
    return {
        "norm_bb": regions.geometry_R7[:, :6].astype(np.float16),
        "features": regions.features_RD,
        "conf": np.ones(REGIONS, np.float16),
        "soft_labels": regions.class_probs_RC,
    }


def _archived(arrays: dict[str, Any]) -> bytes:
    np.savez_compressed(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def _packed(arrays: dict[str, Any]) -> bytes:
    """In the layout of msgpack-numpy."""
    return msgpack.packb(
        {
            name: {b"nd": True, b"type": array.dtype.str, b"kind": b"", b"shape": array.shape, b"data": array.tobytes()}
            for name, array in arrays.items()
        }
    )


def _write_lmdb(folder: Path, records: Iterable[tuple[str, bytes]]) -> None:
    folder.mkdir(parents=True)
    with lmdb.open(str(folder), map_size=1 << 32, lock=False, sync=False) as store, store.begin(write=True) as writing:
        for key, value in records:
            writing.put(key.encode(), value)
