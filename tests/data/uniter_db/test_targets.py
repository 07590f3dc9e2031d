"""The answers in UNITER's stores of VQA, SNLI-VE and NLVR2."""

import json
import pickle

import lz4.frame
import msgpack
import pytest

from tests.data.uniter_db.test_stores import (
    COCO,
    TOKENIZER,
    assert_regions,
    edit,
    train_pairs,
    write_images,
    write_lmdb,
    write_text,
)
from vlp_jax.data.corpus import open_corpus
from vlp_jax.data.questions.labels import Label
from vlp_jax.errors import UserError

ANSWERS = {"no": 2, "yes": 0, "2": 1, "": 3}


def write_questions(folder, fields):
    """Write a store with a text for each of `fields`, and without img2txts.json, as prepro.py does."""
    records = {f"{folder.stem}-{n}": {"input_ids": [6, 7], "img_fname": COCO[n]} | own for n, own in enumerate(fields)}
    write_lmdb(folder, {key: lz4.frame.compress(msgpack.packb(record)) for key, record in records.items()})
    sides = {
        "id2len": dict.fromkeys(records, 2),
        "txt2img": {key: record["img_fname"] for key, record in records.items()},
        "meta": {"CLS": 2, "SEP": 3, "MASK": 4, "v_range": [5, len(TOKENIZER)]},
    }
    for name, value in sides.items():
        (folder / f"{name}.json").write_text(json.dumps(value))


def target(scores):
    return {"target": {"labels": list(scores), "scores": list(scores.values())}}


@pytest.fixture
def root(tmp_path):
    write_images(tmp_path / "data" / "img_db", COCO)
    return tmp_path / "data"


@pytest.fixture
def vqa(root):
    """The five stores of the original's download."""
    write_questions(root / "txt_db/vqa_train.db", [target({2: 0.3, 0: 1}) | {"answer_type": "yes/no"}, target({})])
    write_questions(root / "txt_db/vqa_trainval.db", [target({1: 0.9})])
    write_questions(root / "txt_db/vqa_vg.db", [target({0: 1})])
    write_questions(root / "txt_db/vqa_devval.db", [target({3: 0.6})])
    write_questions(root / "txt_db/vqa_test.db", [{"question": "a dog"}])
    return root


def test_vqa_joins_its_training_stores_and_withholds_the_answers_of_test(vqa):
    (vqa / "ans2label.json").write_text(json.dumps(ANSWERS))
    corpus = open_corpus(str(vqa))
    assert corpus.has_labels and corpus.answer_list == ("yes", "2", "no", "")
    labels = {split: list(corpus.pairs(split, TOKENIZER, 100).labels()) for split in corpus.splits}
    assert labels == {
        "train": [Label({"no": 0.3, "yes": 1}, "yes/no"), Label({}), Label({"2": 0.9}), Label({"yes": 1})],
        "val": [Label({"": 0.6})],
        "test": [Label(None)],
    }
    test = open_corpus(str(vqa / "txt_db/vqa_test.db"))
    assert test.has_labels and list(test.pairs("test", TOKENIZER, 100).captions()) == [("vqa_test-0", "a dog")]


def test_without_a_list_the_answers_are_numbered_and_a_description_can_name_one(vqa):
    corpus = open_corpus(str(vqa))
    assert list(corpus.answer_list) == ["0", "1", "2", "3"]
    assert next(train_pairs(vqa).labels()).scores == {"2": 0.3, "0": 1}

    splits = {"train": {"text": "txt_db/vqa_train.db", "images": "img_db"}}
    (vqa / "stores.json").write_text(json.dumps({"splits": splits, "ans2label": "names.pkl"}))
    (vqa / "names.pkl").write_bytes(pickle.dumps(ANSWERS))
    named = train_pairs(vqa / "stores.json")
    assert next(pickle.loads(pickle.dumps(named)).labels()).scores == {"no": 0.3, "yes": 1}
    assert named.labels_fingerprint != train_pairs(vqa / "txt_db/vqa_train.db").labels_fingerprint

    (vqa / "names.pkl").write_bytes(pickle.dumps(["yes", "no"]))
    with pytest.raises(UserError, match=r"vqa_train\.db has an answer with the number 2, but the list .* only 2"):
        train_pairs(vqa / "stores.json")


def test_the_fingerprint_follows_the_answers_and_not_the_place(root):
    for name, score in (("a", 0.3), ("b", 0.3), ("c", 0.6)):
        write_questions(root / name / "q.db", [target({0: score})])
    a, b, c = (train_pairs(root / name / "q.db") for name in "abc")
    assert a.labels_fingerprint == b.labels_fingerprint != c.labels_fingerprint


def test_a_run_on_the_texts_alone_knows_a_store_whether_or_not_it_has_answers(root):
    for name, fields in (("a", target({0: 1})), ("b", {})):
        write_questions(root / name / "q.db", [fields] * 2)
        (root / name / "q.db/img2txts.json").write_text(json.dumps({COCO[1]: ["q-1"], COCO[0]: ["q-0"]}))
    assert train_pairs(root / "a/q.db").fingerprint == train_pairs(root / "b/q.db").fingerprint


@pytest.mark.parametrize(("name", "fields"), [("ve_train.db", {}), ("mine.db", {"gold_label": "neutral"})])
def test_snli_ve_has_its_fixed_classes(root, name, fields):
    write_questions(root / name, [target({2: 1}) | fields])
    assert open_corpus(str(root)).answer_list == ("contradiction", "entailment", "neutral")
    assert list(train_pairs(root).labels()) == [Label({"neutral": 1})]


def test_nlvr2_has_two_images_for_a_text_also_across_stores(root):
    shown = [[COCO[0], COCO[1]], [COCO[2], COCO[0]], [COCO[3], COCO[2]]]
    fields = [{"img_fname": images, "target": label} for images, label in zip(shown, (1, 0, None), strict=True)]
    write_questions(root / "a_train.db", fields[:2])
    write_questions(root / "b_train.db", fields[2:])
    pairs = train_pairs(root)
    names, labels = pairs.image_names(), list(pairs.labels())
    numbers = zip(pairs.caption_images, (label.second_image for label in labels), strict=True)
    assert [[names[first], names[second]] for first, second in numbers] == shown
    assert [label.scores for label in labels] == [{"True": 1}, {"False": 1}, None]
    assert_regions(pairs)

    edit(root / "a_train.db/txt2img.json", lambda images: images | {"a_train-1": COCO[0]})
    with pytest.raises(UserError, match=r"txt2img\.json gives the text a_train-1 .* each text of NLVR2 has 2"):
        train_pairs(root)


@pytest.mark.parametrize(
    "bad", ["yes", -1, {"labels": [1]}, {"labels": [1], "scores": []}, {"labels": [1], "scores": [3]}, 2**40]
)
def test_a_bad_target_is_named(root, bad):
    write_questions(root / "q.db", [target({0: 1}), {"target": bad}])
    with pytest.raises(UserError, match=r"q\.db: the target of q-1 is"):
        train_pairs(root)


def test_stores_of_different_tasks_are_not_joined_unasked(vqa):
    write_text(vqa / "txt_db/itm_train.db", COCO)
    with pytest.raises(UserError, match="for different tasks: VQA, captions"):
        open_corpus(str(vqa))
    splits = {"train": {"text": ["txt_db/vqa_train.db", "txt_db/itm_train.db"], "images": "img_db"}}
    (vqa / "stores.json").write_text(json.dumps({"splits": splits}))
    assert not open_corpus(str(vqa / "stores.json")).has_labels
    assert len(train_pairs(vqa / "stores.json").caption_images) == 10
