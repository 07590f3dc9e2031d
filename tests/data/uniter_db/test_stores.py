"""The originals' LMDB stores: finding them, reading them in place, and naming what is wrong with them."""

import dataclasses
import io
import json
import multiprocessing
import operator
import os
import pickle
import re
import shutil
import zlib
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import lmdb
import lz4.frame
import msgpack
import numpy as np
import pytest

from vlp_jax.data.corpus import check_same_tokenizer, open_corpus
from vlp_jax.data.tokenizers.wordpiece import WordPiece
from vlp_jax.data.uniter_db import text_store
from vlp_jax.errors import UserError

WORDS = ("!", "a", "dog", "cat", "runs", "##s", "red", "ball")
TOKENIZER = WordPiece(("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS), lowercase=False)
TEXTS = ("a dog runs", "red balls", "a cat", "cats")
TRIMMED, NBB = "feat_th0.2_max100_min10", "nbb_th0.2_max100_min10.json"
COCO, FLICKR = [f"coco_{n}.npz" for n in (3, 1, 20, 4)], [f"flickr30k_{n:012}.npz" for n in (7, 5)]


def arrays_of(name, width=6, classes=3, seed=0):
    """Fourteen boxes, of which 11 to 13 are confident."""
    rng, confident = np.random.default_rng([seed, zlib.crc32(name.encode())]), 11 + zlib.crc32(name.encode()) % 3
    arrays = {"features": rng.normal(size=(14, width)), "norm_bb": rng.random((14, 6))}
    arrays |= {"conf": np.where(np.arange(14) < confident, 0.9, 0.1)}
    arrays |= {"soft_labels": rng.random((14, classes))} if classes else {}
    return {key: array.astype(np.float16) for key, array in arrays.items()}, confident


def write_lmdb(folder, records):
    folder.mkdir(parents=True)
    with lmdb.open(str(folder), lock=False) as environment, environment.begin(write=True) as transaction:
        for key, value in records.items():
            transaction.put(key.encode(), value)


def encode_arrays(arrays, compressed):
    if compressed:
        np.savez_compressed(buffer := io.BytesIO(), **arrays)
        return buffer.getvalue()
    layouts = {
        key: {b"nd": True, b"type": array.dtype.str, b"kind": b"", b"shape": array.shape, b"data": array.tobytes()}
        for key, array in arrays.items()
    }
    return msgpack.packb(layouts)


def write_images(folder, names, variant=TRIMMED, replaced=(), **options):
    records, counts = {"__keys__": json.dumps(names).encode()}, {}
    for name in names:
        arrays, counts[name] = arrays_of(name, **options)
        rows = counts[name] if variant.startswith("feat_th") else None
        records[name] = encode_arrays({k: array[:rows] for k, array in arrays.items()}, variant.endswith("compressed"))
    write_lmdb(folder / variant, records | dict(replaced))
    if variant.startswith("feat_th"):
        (folder / f"nbb{variant[4:].removesuffix('_compressed')}.json").write_text(json.dumps(counts))


def write_text(folder, images, raw=True, meta=(("bert", "tiny-cased"),)):
    """Two captions for each image, in the opposite order to the images."""
    image_of = {f"{folder.stem}-{n}": images[-1 - n // 2] for n in range(2 * len(images))}
    texts = {key: TEXTS[n % len(TEXTS)] for n, key in enumerate(image_of)}
    pieces = dict(zip(texts, TOKENIZER.encoder()(texts.values()), strict=True))
    records = {
        k: {"input_ids": pieces[k], "img_fname": image_of[k]} | ({"raw": texts[k]} if raw else {}) for k in texts
    }
    write_lmdb(folder, {key: lz4.frame.compress(msgpack.packb(record)) for key, record in records.items()})
    sides = {
        "id2len": {key: len(ids) for key, ids in pieces.items()},
        "txt2img": image_of,
        "img2txts": {image: [key for key in image_of if image_of[key] == image] for image in images},
        "meta": {"UNK": 1, "CLS": 2, "SEP": 3, "MASK": 4, "v_range": [5, len(TOKENIZER)]} | dict(meta),
    }
    for name, value in sides.items():
        (folder / f"{name}.json").write_text(json.dumps(value))


def edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def train_pairs(path, tokenizer=TOKENIZER, max_regions=100):
    return open_corpus(str(path)).pairs("train", tokenizer, max_regions)


def assert_regions(pairs, count=None):
    for number, name in enumerate(pairs.image_names()):
        (arrays, confident), regions = arrays_of(name), pairs.regions(number)
        kept = slice(count or confident)
        assert pairs.region_counts[number] == len(regions)
        np.testing.assert_array_equal(regions.features_RD, arrays["features"][kept], strict=True)
        np.testing.assert_array_equal(regions.geometry_R7[:, :6], arrays["norm_bb"][kept])
        np.testing.assert_array_equal(regions.class_probs_RC, arrays["soft_labels"][kept])


@pytest.fixture
def root(tmp_path):
    """Deep enough that the search near a text store meets no other test's files."""
    return tmp_path / "data"


@pytest.fixture
def lone(root):
    write_text(root / "captions.db", COCO)
    write_images(root / "images", COCO)
    return root


@pytest.fixture
def download(root):
    """As the originals' download scripts leave it. One image is in both training stores."""
    write_text(root / "txt_db" / "itm_coco_train.db", COCO[:2])
    write_text(root / "txt_db" / "itm_coco_restval.db", COCO[1:3])
    write_text(root / "txt_db" / "itm_coco_val_base-cased.db", COCO[3:])
    write_text(root / "txt_db" / "itm_flickr30k_test.db", FLICKR)
    write_images(root / "img_db" / "coco_train2014", COCO[:2])
    write_images(root / "img_db" / "coco_val2014", COCO[2:], f"{TRIMMED}_compressed")
    write_images(root / "img_db" / "flickr30k", FLICKR, "all")
    return root


def test_a_download_folder_joins_stores_and_shares_their_images(download, messages):
    corpus = open_corpus(str(download))
    assert (corpus.splits, corpus.tokenizer_name, corpus.pictures) == (["train", "val", "test"], "tiny-cased", None)
    assert "test: itm_flickr30k_test.db with img_db/flickr30k/all (10 to 100 boxes, above 0.2)" in messages.text
    pairs = corpus.pairs("train", TOKENIZER, 100)
    assert pairs.image_names() == [COCO[1], COCO[2], COCO[0]]
    assert pairs.caption_images.tolist() == [1, 1, 0, 0, 0, 0, 2, 2]
    ids = [f"itm_coco_{store}-{n}" for store in ("restval", "train") for n in range(4)]
    assert list(pairs.captions()) == list(zip(ids, 2 * TEXTS, strict=True))
    assert [pairs.pieces(n).tolist() for n in range(8)] == TOKENIZER.encoder()(2 * TEXTS)
    assert pairs.caption_lengths.tolist() == [3, 3, 2, 2] * 2
    for split in corpus.splits:
        assert_regions(corpus.pairs(split, TOKENIZER, 100))
    assert_regions(corpus.pairs("train", TOKENIZER, 5), count=5)
    with pytest.raises(UserError, match="Did you mean train"):
        corpus.pairs("trian", TOKENIZER, 5)
    with pytest.raises(UserError, match=r"config\.tokenizer to the stores' tokeniser \(tiny-cased\)"):
        corpus.texts("train")


@pytest.mark.parametrize("suffix", ["", "_compressed"])
@pytest.mark.parametrize(
    ("variant", "count"), [(TRIMMED, None), ("all", None), ("feat_numbb12", 12), ("feat_numbb36", 14)]
)
def test_every_variant_of_image_store(root, variant, count, suffix):
    write_text(root / "captions.db", COCO)
    write_images(root / "images", COCO, variant + suffix)
    pairs = train_pairs(root)
    assert_regions(pairs, count)
    assert pairs.regions(0, class_probs=False).class_probs_RC is None


def test_records_without_text_or_class_probabilities(root):
    write_text(root / "captions.db", COCO[:2], raw=False, meta={"toker": "org/tiny", "tokenizer": "org/tiny"})
    write_images(root / "images", COCO, classes=0)
    corpus = open_corpus(str(root))
    assert (corpus.features.classes, corpus.tokenizer_name) == (0, "org/tiny")
    pairs = corpus.pairs("train", TOKENIZER, 100)
    assert (tuple(text for _, text in pairs.captions()), pairs.regions(0).class_probs_RC) == (TEXTS, None)


def test_one_text_store_finds_its_images_or_is_told(download, tmp_path, monkeypatch):
    corpus = open_corpus(str(download / "txt_db" / "itm_flickr30k_test.db"))
    assert (corpus.splits, corpus.pairs("test", TOKENIZER, 100).image_names()) == (["test"], FLICKR)
    far = tmp_path / "on" / "another" / "disk"
    shutil.move(download / "img_db", far)
    with pytest.raises(UserError, match=r"No image store near .* such as coco_3\.npz.*train\.db:IMAGES"):
        open_corpus(str(download / "txt_db" / "itm_coco_train.db"))
    monkeypatch.setenv("HOME", str(tmp_path))
    for images in ("", "/coco_train2014", f"/coco_train2014/{TRIMMED}"):
        assert_regions(train_pairs(f"~/data/txt_db/itm_coco_train.db:~/on/another/disk{images}"))
    (download / "linked").symlink_to(far)
    (download / "loop").symlink_to(download)
    assert_regions(train_pairs(download))


def test_equivalent_variants_are_no_doubt_and_share_a_fingerprint(lone):
    fingerprint = train_pairs(lone).fingerprint
    for variant in (f"{TRIMMED}_compressed", "all", "feat_numbb12"):
        write_images(lone / "images", COCO, variant)
    assert_regions(train_pairs(lone))
    paths = {variant.name: f"{lone}/captions.db:{variant}" for variant in (lone / "images").glob("[fa]*")}
    assert [name for name, path in paths.items() if train_pairs(path).fingerprint != fingerprint] == ["feat_numbb12"]


@pytest.mark.parametrize(
    ("add", "doubt"),
    [
        (lambda root: write_images(root / "other", COCO[:1], seed=1), "both hold coco_3.npz, with different features"),
        (
            lambda root: write_images(root / "img_db" / "coco_train2014", COCO[:2], "feat_th0.5_max36_min10"),
            "with different boxes kept",
        ),
        (lambda root: write_text(root / "txt_db" / "vg_val.db", COCO[:1]), "several val stores"),
        (lambda root: write_text(root / "txt_db" / "extra.db", COCO[:1]), "extra.db does not tell its split"),
    ],
)
def test_doubt_prints_a_description_that_works(download, tmp_path, add, doubt):
    add(download)
    with pytest.raises(UserError, match=doubt) as caught:
        open_corpus(str(download))
    (tmp_path / "stores.json").write_text(str(caught.value).partition("\n")[2])
    assert sorted(train_pairs(tmp_path / "stores.json").image_names()) == sorted(COCO[:3])


def test_a_description_has_relative_paths_and_the_originals_options(lone):
    write_images(lone / "images", COCO, "all_compressed")
    splits = {"Training": {"text": "captions.db", "images": [".\\images\\"]}}
    for options, count in [({}, None), ({"conf_th": -1, "num_bb": 3}, 3), ({"conf_th": 0.95, "num_bb": 36}, 10)]:
        (lone / "stores.json").write_text(json.dumps({"splits": splits} | options), encoding="utf-16")
        assert_regions(train_pairs(lone / "stores.json"), count)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"splits": {"train": SPLIT}, "max_bbs": 3}', "max_bbs is not a key of this file. Did you mean max_bb?"),
        ('{"splits": {"train": {"text": "captions.db"}}}', "splits.train.images is missing"),
        ('{"splits": {"train": SPLIT, "train": SPLIT}}', '"train" is given twice'),
        ('{"splits": {"train": SPLIT, "restval": SPLIT}}', "captions.db twice"),
        ('{"splits": {"train": {"text": "caption.db", "images": "images"}}}', "caption.db, which is not a folder"),
        ('{"splits": {"train": {"text": "captions.db", "images": "captions.db"}}}', "holds no image store"),
        ('{"splits": {"train": SPLIT}, "conf_th": 20}', "conf_th is 20"),
        ('{"splits": {"train": SPLIT}, "compressed_db": true}', f"no store for compressed_db True, only {TRIMMED}"),
        ('{"images": []}', "use `vlp-jax prepare`"),
    ],
)
def test_faults_in_a_description_are_named(lone, text, message):
    (lone / "stores.json").write_text(text.replace("SPLIT", '{"text": "captions.db", "images": "images"}'))
    with pytest.raises(UserError, match=re.escape(message)):
        open_corpus(str(lone / "stores.json"))


def test_workers_and_threads_read_and_nothing_is_written_beside_the_data(download):
    def listing():
        return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in [download, *download.rglob("*")]}

    before, pairs = listing(), train_pairs(download)
    assert_regions(pairs)
    calls = [operator.methodcaller(name, n) for name in ("regions", "pieces") for n in range(3)]
    copies = [pickle.loads(pickle.dumps(pairs)) for _ in calls]
    assert b"numpy" not in pickle.dumps(pairs)
    for pool in (ThreadPoolExecutor(3), ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))):
        with pool:
            for call, found in zip(calls, pool.map(operator.call, calls, copies), strict=True):
                np.testing.assert_equal(*(getattr(part, "__dict__", part) for part in (found, call(pairs))))
    assert listing() == before


def test_the_index_is_built_once_and_the_fingerprint_follows_the_data(lone, tmp_path, monkeypatch):
    fingerprint = train_pairs(lone).fingerprint
    with monkeypatch.context() as patch:
        patch.delattr(text_store, "read_counts")
        assert train_pairs(lone).fingerprint == fingerprint
    moved = lone.rename(tmp_path / "moved")
    assert train_pairs(moved).fingerprint == fingerprint
    edit(moved / "captions.db" / "id2len.json", lambda lengths: dict(list(lengths.items())[1:]))
    shorter = train_pairs(moved)
    assert (len(shorter.caption_lengths), shorter.fingerprint == fingerprint) == (7, False)
    shutil.rmtree(moved / "images")
    write_images(moved / "images", COCO, seed=1)
    assert train_pairs(moved).fingerprint != shorter.fingerprint


SIDE_FILES = [f"captions.db/{name}.json" for name in ("id2len", "txt2img", "img2txts", "meta")] + [f"images/{NBB}"]


@pytest.mark.parametrize("name", [*SIDE_FILES, "captions.db/data.mdb", f"images/{TRIMMED}/data.mdb"])
@pytest.mark.parametrize("share", [None, 0, 0.1, 0.9])
def test_a_missing_or_truncated_file_is_named(lone, name, share):
    path = lone / name
    if share is None:
        path.unlink()
    else:
        os.truncate(path, int(share * path.stat().st_size))
    with pytest.raises(UserError, match=rf"{path.parent.name}.*{path.name}"):
        train_pairs(lone)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("captions.db/id2len.json", {"new": 2}, "lists the caption new, which the store lacks"),
        ("captions.db/id2len.json", {"captions-1": 9}, "the caption captions-1 9 word pieces, but it has 3"),
        ("captions.db/id2len.json", {"captions-1": None}, "captions-1 has None, not a whole number"),
        ("captions.db/txt2img.json", {"captions-1": "x.npz"}, "img2txts.json lacks x.npz"),
        ("captions.db/txt2img.json", {"captions-1": COCO[:2]}, "several images"),
        ("captions.db/meta.json", {"v_range": 5}, '"v_range" must be'),
        (f"images/{NBB}", {COCO[0]: 50}, f"{NBB} gives coco_3.npz 50 regions"),
    ],
)
def test_side_files_that_contradict_the_store_are_named(lone, name, change, message):
    edit(lone / name, lambda document: document | change)
    with pytest.raises(UserError, match=message):
        train_pairs(lone)


def test_a_caption_whose_image_is_absent_stops_only_its_split(download):
    shutil.rmtree(download / "img_db" / "coco_train2014")
    corpus = open_corpus(str(download))
    assert_regions(corpus.pairs("val", TOKENIZER, 100))
    with pytest.raises(UserError, match=r"caption itm_coco_restval-2 of .* shows coco_1\.npz.*absent: 2 of 3"):
        corpus.pairs("train", TOKENIZER, 100)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"width": 8}, "has 6-wide features, and .*flickr30k/all has 8-wide"), ({"classes": 5}, "all has 5 classes")],
)
def test_stores_of_different_detectors_are_refused(download, options, message):
    shutil.rmtree(download / "img_db" / "flickr30k")
    write_images(download / "img_db" / "flickr30k", FLICKR, "all", **options)
    with pytest.raises(UserError, match=message):
        open_corpus(str(download))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (encode_arrays(arrays_of(COCO[3], width=7)[0], False), "coco_4.npz has 7-wide features"),
        (encode_arrays({"features": np.zeros((14, 6))}, False), "it has no norm_bb"),
        (encode_arrays({"features": np.array([print] * 14)}, True), "record coco_4.npz cannot be used"),
        (encode_arrays(arrays_of(COCO[3])[0], True)[:-40], "record coco_4.npz cannot be used"),
        (pickle.dumps(arrays_of(COCO[3])[0]), "record coco_4.npz cannot be used"),
    ],
    ids=["wider", "no boxes", "objects", "cut", "pickle"],
)
def test_a_bad_record_is_named(root, record, message):
    write_text(root / "captions.db", COCO)
    write_images(root / "images", COCO, replaced={COCO[3]: record})
    with pytest.raises(UserError, match=message):
        train_pairs(root)


@pytest.mark.parametrize(
    ("vocab", "message"),
    [
        (("[unused]", *TOKENIZER.vocab), r"its \[CLS\] is 3, and the store's is 2"),
        ((*TOKENIZER.vocab, "more"), "ids 5 to 13, not 5 to 12"),
        ((*TOKENIZER.vocab[:6], *reversed(WORDS[1:])), "'a dog runs', as 'ball red runs'"),
    ],
)
def test_a_tokeniser_that_does_not_fit_is_refused(lone, vocab, message):
    with pytest.raises(UserError, match=rf"{message}\. Set config\.tokenizer to the store's \(tiny-cased\)"):
        train_pairs(lone, dataclasses.replace(TOKENIZER, vocab=vocab))


def test_stores_of_different_tokenisers_are_refused(download, make_dataset):
    texts = download / "txt_db"
    edit(texts / "itm_coco_train.db" / "meta.json", lambda meta: meta | {"bert": "owner/tiny-cased"})
    check_same_tokenizer([open_corpus(str(path)) for path in (download, make_dataset(), *texts.iterdir())])
    edit(texts / "itm_coco_train.db" / "meta.json", lambda meta: meta | {"bert": "tiny-uncased"})
    with pytest.raises(UserError, match=r"train\.db with tiny-uncased"):
        open_corpus(str(download))
    with pytest.raises(UserError, match=r"train\.db with tiny-uncased"):
        check_same_tokenizer([open_corpus(str(path)) for path in sorted(texts.iterdir())])


def test_half_of_the_data_or_none_is_explained(download, tmp_path):
    for folder, message in [("txt_db", "no image store"), ("img_db", "no text store"), ("absent", "not a data set")]:
        with pytest.raises(UserError, match=message):
            open_corpus(str(download / folder))
