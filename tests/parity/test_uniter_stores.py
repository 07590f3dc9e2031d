"""The stores that UNITER's own preprocessing wrote, against what its readers return."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from vlp_jax import cli
from vlp_jax.data.corpus import open_corpus
from vlp_jax.data.tokenizer import read_tokenizer
from vlp_jax.errors import UserError

UNLIMITED = 10_000


class StoreGolden:
    def __init__(self, root):
        self.root, self.case = root, load_file(root / "case.safetensors")
        self.meta = json.loads((root / "meta.json").read_text())
        self.rule = {key: self.meta[key] for key in ("conf_th", "min_bb", "max_bb")}
        self.tokenizer = read_tokenizer(lambda name: None, root / "vocab.txt")

    def described(self, folder, images, **options):
        splits = {"train": {"text": [str(self.root / "txt.db")], "images": [str(images)]}}
        (folder / "stores.json").write_text(json.dumps({"splits": splits} | options))
        return str(folder / "stores.json")

    def pairs(self, path):
        corpus = open_corpus(path)
        assert (corpus.features.width, corpus.features.classes) == (self.meta["img_dim"], self.meta["img_label_dim"])
        assert corpus.features.kind == "bottom-up-attention"
        return corpus.pairs("train", self.tokenizer, UNLIMITED)

    def check_images(self, pairs, prefix="img"):
        assert pairs.image_names() == self.meta["img_ids"]
        for number, name in enumerate(self.meta["img_ids"]):
            regions = pairs.regions(number)
            assert (regions.features_RD.dtype, pairs.region_counts[number]) == (np.float16, len(regions))
            np.testing.assert_array_equal(regions.features_RD, self.case[f"{prefix}.{name}.feat"])
            np.testing.assert_array_equal(regions.geometry_R7, self.case[f"{prefix}.{name}.pos"])
            if prefix == "img":
                np.testing.assert_array_equal(regions.class_probs_RC, self.case[f"img.{name}.soft_labels"])


@pytest.fixture(scope="module")
def stores(golden):
    return StoreGolden(golden / "uniter" / "data")


@pytest.mark.parametrize("form", ["{}", "{}/txt.db", "{0}/txt.db:{0}/img"])
def test_captions_and_lengths_with_each_form_of_path(stores, form):
    pairs, ids = stores.pairs(form.format(stores.root)), stores.meta["txt_ids"]
    assert [caption_id for caption_id, _ in pairs.captions()] == ids
    first, last = stores.tokenizer.ids["[CLS]"], stores.tokenizer.ids["[SEP]"]
    for number, caption_id in enumerate(ids):
        assert [first, *pairs.pieces(number), last] == stores.case[f"txt.{caption_id}"].tolist()
    lengths = pairs.caption_lengths + pairs.region_counts[pairs.caption_images]
    np.testing.assert_array_equal(lengths, stores.case["lens"])
    short = np.flatnonzero(pairs.caption_lengths <= stores.meta["filter"]["max_txt_len"])
    assert [ids[number] for number in short] == stores.meta["filter"]["kept_ids"]
    stores.check_images(pairs)


@pytest.mark.parametrize(("folder", "compressed"), [("img", False), ("img", True), ("img_all", False)])
def test_stores_by_threshold(stores, tmp_path, folder, compressed):
    path = stores.described(tmp_path, stores.root / folder, compressed_db=compressed, **stores.rule)
    stores.check_images(stores.pairs(path))


@pytest.mark.parametrize("folder", ["img", "img_all"])
def test_stores_with_a_fixed_count(stores, tmp_path, folder):
    path = stores.described(tmp_path, stores.root / folder, conf_th=-1, num_bb=stores.meta["num_bb"])
    stores.check_images(stores.pairs(path), prefix="fixed")


def test_without_the_nbb_file_the_untrimmed_store_gives_the_same(stores, tmp_path):
    shutil.copytree(stores.root, tmp_path / "copy", ignore=shutil.ignore_patterns("nbb_*"))
    pairs = stores.pairs(str(tmp_path / "copy"))
    stores.check_images(pairs)
    assert pairs.fingerprint == stores.pairs(str(stores.root)).fingerprint


def test_the_records_pieces_expose_another_vocabulary_of_the_same_size(stores):
    vocab, words = stores.tokenizer.vocab, stores.tokenizer.ordinary_ids.start + 1
    other = dataclasses.replace(stores.tokenizer, vocab=(*vocab[:words], *reversed(vocab[words:])))
    with pytest.raises(UserError, match="it reads the caption"):
        open_corpus(str(stores.root)).pairs("train", other, UNLIMITED)


def test_the_npz_files_prepare_to_what_the_stores_hold(stores, tmp_path):
    options = [f"--{key.replace('_', '-')}={value}" for key, value in stores.rule.items()]
    paths = [stores.root / "flickr_annotations.json", "--features", stores.root / "npz", "--out", tmp_path / "out"]
    assert cli.main(["prepare", *map(str, paths), *options, "--val-fraction=0", "--test-fraction=0"]) == 0
    pairs = stores.pairs(str(tmp_path / "out"))
    assert len(pairs.image_names()) == len(stores.meta["img_ids"])
    for number, picture in enumerate(pairs.image_names()):
        (name,) = [name for name in stores.meta["img_ids"] if name.endswith(f"_{int(picture[:-4]):012}.npz")]
        regions = pairs.regions(number)
        np.testing.assert_array_equal(regions.features_RD, stores.case[f"img.{name}.feat"])
        np.testing.assert_array_equal(regions.class_probs_RC, stores.case[f"img.{name}.soft_labels"])
        # The stores round boxes to float16, and we keep float32.
        np.testing.assert_allclose(regions.geometry_R7, stores.case[f"img.{name}.pos"], atol=1e-3)
    for number, (caption_id, _) in enumerate(pairs.captions()):
        assert pairs.pieces(number).tolist() == stores.case[f"txt.{caption_id}"][1:-1].tolist()
