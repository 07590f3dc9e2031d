import json
import pickle
import shutil

import pytest

from tests.data.oscar_files.conftest import EXPECTED, SAMPLES, TOKENIZER, open_pairs, region_summary, replace_in
from vlp_jax.data.corpus import open_corpus
from vlp_jax.data.oscar_files import columns, pretraining
from vlp_jax.errors import UserError


def rows(pairs):
    names = pairs.image_names()
    assert pairs.second_text_lengths.tolist() == [len(pairs.second_text(n)) for n in range(len(pairs.caption_images))]
    return [
        [names[pairs.caption_images[n]], text, pairs.second_text(n).tolist(), region_summary(pairs, n)]
        for n, (_, text) in enumerate(pairs.captions())
    ]


def expected(name="corpus"):
    encode = TOKENIZER.encoder()
    return [[row["image"], row["text"], encode([row["second"]])[0], row["regions"]] for row in EXPECTED[name]]


@pytest.mark.parametrize("path", ["corpus", "corpus/corpus.yaml"])
def test_the_corpus_reads_as_in_the_original(copied, monkeypatch, path):
    monkeypatch.setattr(pretraining, "_BLOCK", 3)
    monkeypatch.setattr(columns, "_BLOCK", 4)
    assert rows(pickle.loads(pickle.dumps(open_pairs(copied / path)))) == expected()
    assert open_pairs(copied / path).fingerprint == open_pairs(SAMPLES / path).fingerprint


def test_the_originals_flags_choose_the_tags_the_chunks_and_the_features_folder(copied):
    (copied / "big").mkdir()
    shutil.move(copied / "corpus/features", copied / "big")
    options = {"dataset_file": "corpus/corpus.yaml", "data_dir": "big", "use_gtlabels": False, "chunks": [1]}
    (copied / "options.json").write_text(json.dumps(options))
    assert rows(open_pairs(copied / "options.json")) == expected("corpus detected chunk 1")


def test_the_files_of_row_numbers_may_be_missing_and_outrank_keys_of_another_kind(copied):
    replace_in(copied / "corpus/features/gqa/features.tsv", "9\t", "nine.jpg\t")
    for path in copied.glob("corpus/**/*2idx.json"):
        if path.parent != copied / "corpus/features/gqa":
            path.unlink()
    assert rows(open_pairs(copied / "corpus")) == expected()


def test_a_drawn_validation_split_keeps_the_answers():
    corpus = open_corpus(str(SAMPLES / "corpus"), held_out=0.3)
    train, val = (rows(corpus.pairs(split, TOKENIZER, 4)) for split in ("train", "val"))
    assert val and sorted(row[:3] for row in train + val) == sorted(row[:3] for row in expected())


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("coco_9\tcoco_9", r"corpus\.tsv, row 17: the columns are not like"),
        ("coco_9\tcoco_25\ta dog", "row 17: coco_25 is not about the image coco_9"),
        ("coco_8\tcoco_8\ta dog", r"coco/imageid2idx\.json lacks 1 of the keys .* such as 8\."),
        ("coco_9\tcoco_qa_9_5\tis it?", r"QA_fileB\.tsv lacks 1 of the keys .* such as 5\."),
        ("cc_0_5\tcc_qa_5_1\tis it?", r"answers belong in \S+googlecc/QA_fileB\.tsv"),
        ("cc_2_5\tcc_2_5\ta dog", r"has the image cc_2_5, but \S+ has no 2/features\.tsv"),
    ],
)
def test_a_bad_row_is_named(copied, row, message):
    with (copied / "corpus/corpus.tsv").open("a") as file:
        print(row, file=file)
    with pytest.raises(UserError, match=message):
        open_pairs(copied / "corpus")


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("corpus.yaml", "coco_gqa", "coco_sbu", r"features/sbu, which has no features\.tsv"),
        ("corpus.yaml", "coco_gqa", "coco_oi", "the source oi needs an image_label_path"),
        ("corpus.yaml", "labels/gqa", "labels", r"labels, which has no predictions_gt\.tsv"),
        ("corpus.yaml", "corpus: ", "sources: ", "corpus is missing"),
        ("features/coco/imageid2idx.json", '"9": 0', '"9": 1', "has the row 1 for the image 9"),
        ("features/coco/imageid2idx.json", '"9": 0', '"9": 3', "gives rows that .* lacks, which has 3"),
        ("labels/gqa/predictions_gt.tsv", "2354\t", "2355\t", r"predictions_gt\.tsv lacks 1 of .* such as 2354"),
        ("labels/gqa/QA_fileB.tsv", "labels", "answer", r"QA_fileB\.tsv, row 1: the answer is not like"),
    ],
)
def test_a_bad_file_is_named(copied, file, old, new, message):
    replace_in(copied / "corpus" / file, old, new)
    with pytest.raises(UserError, match=message):
        open_pairs(copied / "corpus")


def test_a_folder_of_several_corpora_asks_for_one(copied):
    shutil.copy(copied / "corpus/corpus.yaml", copied / "corpus/small.yaml")
    with pytest.raises(UserError, match=r"several corpora: corpus\.yaml, small\.yaml"):
        open_corpus(str(copied / "corpus"))
