import json
import pickle
import random

import pytest

from tests.data.oscar_files.conftest import EXPECTED, SAMPLES, open_pairs, region_summary
from vlp_jax.data.corpus import open_corpus
from vlp_jax.data.oscar_files import tables
from vlp_jax.errors import UserError

VQA, GQA = "vqa/2k", "GQA/0.4true"
TRAIN = "train2014_qla_mrcnn.json"


def examples(path, split):
    """Return a split's questions as they were recorded, with answers as the numbers of their logits."""
    answers, pairs = open_corpus(str(path)).answer_list, pickle.loads(pickle.dumps(open_pairs(path, split)))
    rows = []
    for question, ((name, _), label) in enumerate(zip(pairs.captions(), pairs.labels(), strict=True)):
        withheld = label.scores is None
        rows.append(
            {
                "pieces": pairs.pieces(question).tolist(),
                "tags": pairs.tags(pairs.caption_images[question]).tolist(),
                "regions": region_summary(pairs, question),
                "logits": None if withheld else {str(answers.index(a)): s for a, s in label.scores.items()},
                "id": int(name) if withheld else None,
            }
        )
    return rows


def write_list(folder, **fields):
    questions = [TRAIN, "val2014_qla_mrcnn.json"]
    train = {"questions": questions, "features": ["val_img_frcnn_feats.tsv", "train_img_frcnn_feats.pt"]}
    test = {"questions": "test2015_qla_mrcnn.json", "features": "test2015_img_frcnn_feats.pt"}
    listing = {"splits": {"train": train, "test": test}, "answers": "../cache/trainval_ans2label.pkl"}
    (folder / "list.json").write_text(json.dumps(listing | fields))
    return folder / "list.json"


def change_question(folder, **fields):
    entries = json.loads((folder / TRAIN).read_text())
    entries[2] = {key: value for key, value in (entries[2] | fields).items() if value is not None}
    (folder / TRAIN).write_text(json.dumps(entries))


@pytest.mark.parametrize(
    ("folder", "splits"), [(VQA, ["train", "val", "test"]), (GQA, ["train", "val", "test-dev", "test"])]
)
def test_a_folder_reads_as_in_the_original_but_keeps_unanswered_questions(folder, splits):
    corpus = open_corpus(str(SAMPLES / folder))
    assert (corpus.splits, corpus.has_labels, corpus.features.width) == (splits, True, 16)
    for split in splits:
        found = examples(SAMPLES / folder, split)
        assert [row for row in found if row["logits"] != {}] == EXPECTED[f"{folder} {split}"]
        assert len(found) - len(EXPECTED[f"{folder} {split}"]) == (split != "test")


def test_the_answers_are_in_the_order_of_the_originals_logits_and_not_of_their_numbers():
    assert list(open_corpus(str(SAMPLES / VQA)).answer_list) == EXPECTED["vqa/2k answers"]


def test_question_ids_keep_their_leading_zeros():
    entries = json.loads((SAMPLES / GQA / "gqa_all_qla_submission.json").read_text())
    assert list(open_pairs(SAMPLES / GQA, "test").captions()) == [(entry["q_id"], entry["q"]) for entry in entries]


def test_a_list_joins_files_and_may_skip_unanswered_questions(copied):
    path = write_list(copied / VQA, skip_unanswered=True)
    assert examples(path, "train") == EXPECTED["vqa/2k train"] + EXPECTED["vqa/2k val"]
    assert examples(path, "test") == EXPECTED["vqa/2k test"]


def test_without_their_file_the_answers_are_numbers(copied, messages):
    named = open_pairs(copied / VQA)
    (copied / "vqa/cache/trainval_ans2label.pkl").unlink()
    assert open_corpus(str(copied / VQA)).answer_list == ("0", "1", "2", "3", "4")
    assert "known only by their numbers" in messages.text
    entries, numbered = json.loads((copied / VQA / TRAIN).read_text()), open_pairs(copied / VQA)
    assert [list(label.scores) for label in numbered.labels()] == [list(map(str, entry["an"])) for entry in entries]
    assert numbered.fingerprint != named.fingerprint

    (copied / "vqa/cache/trainval_label2ans.pkl").write_bytes(pickle.dumps(["red", "dog", "two", "", "not"]))
    assert list(open_pairs(copied / VQA).labels()) == list(named.labels())


def test_the_fingerprint_follows_the_scores_and_not_the_place(copied):
    assert open_pairs(copied / VQA).fingerprint == open_pairs(SAMPLES / VQA).fingerprint
    change_question(copied / VQA, an=[1], s=[0.6])
    before = open_pairs(copied / VQA).fingerprint
    change_question(copied / VQA, an=[1], s=[0.75])
    assert open_pairs(copied / VQA).fingerprint != before


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"q": None}, "entry 3: q is missing"),
        ({"an": ["dog"], "s": [1]}, r"entry 3: an\.0 should be a valid integer"),
        ({"an": [1], "s": [3]}, r"entry 3: s\.0 should be less than or equal to 1"),
        ({"an": [1, 2], "s": [1]}, 'entry 3: "an" and "s" differ in length'),
        ({"img_id": 8}, r"entry 3: the image 8 is not in \S+train_img_frcnn_feats\.pt"),
        ({"an": [5], "s": [1], "q_id": 77}, "question 77 of .* has the answer number 5, but .* has only 5 answers"),
    ],
)
def test_a_bad_question_is_named(copied, fields, message):
    change_question(copied / VQA, **fields)
    with pytest.raises(UserError, match=message):
        open_pairs(copied / VQA)


def test_missing_files_are_named(copied):
    (copied / VQA / "test2015_img_frcnn_feats.pt").unlink()
    assert open_corpus(str(copied / VQA)).splits == ["train", "val"]
    with pytest.raises(UserError, match=r"but not test2015_img_frcnn_feats\.pt"):
        open_pairs(copied / VQA, "test")
    with pytest.raises(UserError, match=r"list\.json names \S+absent\.pkl"):
        open_pairs(write_list(copied / VQA, answers="absent.pkl"))
    with pytest.raises(UserError, match=r"list\.json: answer is not a known key"):
        open_pairs(write_list(copied / VQA, answer="a.pkl"))


@pytest.mark.parametrize("seed", range(20))
def test_a_list_of_objects_reads_alike_in_pieces_of_any_size_and_no_cut_goes_unseen(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(tables, "_CHUNK", rng.randint(1, 40))
    objects = [{"q": "".join(rng.choices('é"{}[],\\ 猫\n', k=9)), "an": [{"n": n}]} for n in range(seed % 5)]
    text = json.dumps(objects, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 2]))
    path = tmp_path / "list.json"
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
    path.write_text(f" {text}\n", encoding=encoding, newline=rng.choice(["\n", "\r\n"]))
    assert list(tables.json_objects(path)) == objects
    for damaged in (text[: rng.randrange(len(text))], text + text, json.dumps([*objects, 1])):
        path.write_text(damaged, encoding=encoding)
        with pytest.raises(UserError, match="cut off or not valid"):
            list(tables.json_objects(path))
