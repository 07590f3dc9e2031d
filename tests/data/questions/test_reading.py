"""Questions and labels are read from tables and from the public data sets' files, or refused with the remedy."""

import csv
import io
import json
import random

import pytest

import vlp_jax
from vlp_jax.errors import UserError


@pytest.fixture
def save(tmp_path, picture):
    """Writes a text, JSON or a picture in a folder that has a.jpg, b.jpg and c.jpg."""

    def write(name, content=None):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            picture(len(list(tmp_path.rglob("*")))).save(path)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
        return path

    for name in "abc":
        write(f"{name}.jpg")
    return write


def preview(path, **options):
    return vlp_jax.prepare(path, dry_run=True, **{"val_fraction": 0, "test_fraction": 0} | options)


def summary(found, *keys):
    assert found["kind"] == "questions"
    return [tuple(row.get(key) for key in keys or ("name", "text", "answers")) for row in found["rows"]]


def printed(capsys):
    return " ".join("".join(capsys.readouterr()).split())


def lines(*records):
    return "\n".join(map(json.dumps, records))


@pytest.mark.parametrize(
    "content",
    [
        'image,question,answers\na.jpg,What?,"[""dog"", ""pup""]"',
        "image,question,answers\na.jpg,What?,['dog' 'pup']",
        "Image Name;Question;Answer 1;Answer 2;Answer 3\na.jpg;What?;dog;pup;",
        [{"image": "a.jpg", "question": "What?", "answers": [{"answer": "dog", "sure": 1}, {"answer": "pup"}]}],
        [{"image": "a.jpg", "qa": [{"question": "What?", "answer": ["dog", "pup", "pup"]}]}],
        {"a.jpg": [{"question": "What?", "answer": ["dog", "pup"]}]},
        {"7": {"image": "a.jpg", "question": "What?", "answer": ["dog", "pup"]}},
        "image,question,answer1,answer2,comment\na.jpg,What?,dog,pup,checked twice",
    ],
)
def test_a_few_answers_are_each_right(save, content):
    assert summary(preview(save("source.txt", content))) == [("a.jpg", "What?", {"dog": 1, "pup": 1})]


def test_answers_that_look_like_blanks_or_are_no_texts_survive(save):
    answers = ["no", "none", "NA", "N/A", "null", 0, 2.0, True, False, "A", "C++", "C", "2.0", "the"]
    rows = [{"image": "a.jpg", "question": "What?", "answer": answer} for answer in [*answers, None, " ", "#REF!"]]
    found = preview(save("source.json", rows))
    expected = ["no", "none", "NA", "N/A", "null", "0", "2", "true", "false", "A", "C++", "C", "2.0", "the"]
    assert summary(found, "answers") == [({answer: 1},) for answer in expected]
    assert [row["reason"] for row in found["skipped"]] == ["no answer"] * 3


def test_a_question_without_words_is_left_out_but_a_labelled_picture_is_not(save):
    for field, texts in {"answer": ["Hi"], "label": ["Hi", "", ""]}.items():
        rows = [{"image": "a.jpg", field: "x"} | text for text in ({"question": "Hi"}, {"question": "NA"}, {})]
        assert summary(preview(save("source.json", rows), kind="questions"), "text") == [(text,) for text in texts]


def test_a_data_frame_s_column_of_numbers_gives_whole_ones(save):
    path = save("source.csv", 'image,question,answer\na.jpg,How many?,2.0\nb.jpg,Long?,10.5\nc.jpg,Which?,"[10, 0]"')
    assert summary(preview(path), "answers") == [({"2": 1},), ({"10.5": 1},), ({"10": 1, "0": 1},)]


def test_ten_answers_are_votes(save):
    votes = ["Two", "2", "two.", "2", "3", "three", "3", "a pair", "pair", "many"]
    rows = [{"image": "a.jpg", "question": "How many?", "answers": votes, "answer_type": "Number "}]
    found = preview(save("source.json", rows))
    assert summary(found, "answers", "answer_type") == [({"2": 1, "3": 0.9, "pair": 0.6, "many": 0.3}, "number")]


def test_one_blank_among_ten_answers_leaves_them_votes(save):
    lists = (["yes"] * 8 + ["no", ""], ["yes", "no"] + [""] * 8)
    found = preview(save("source.json", [{"image": "a.jpg", "question": "Is it?", "answers": one} for one in lists]))
    assert [row["answers"]["no"] for row in found["rows"]] == [0.3, 1]


@pytest.mark.parametrize("seed", range(5))
def test_a_table_gives_back_what_was_written(save, seed):
    rng = random.Random(seed)
    words = ["no", "NA", "none", "0", "1,5", 'say "hi"', "a;b", "é", "左", "C++", "left", "answer"]
    rows = [(f"{rng.choice('abc')}.jpg", f"Is {rng.choice(words)} here?", rng.choice(words)) for _ in range(30)]
    table = io.StringIO()
    csv.writer(table, delimiter=rng.choice(",;\t")).writerows([("image", "question", "answer"), *rows])
    found = preview(save("source.csv", table.getvalue()))
    assert summary(found) == [(name, text, {answer: 1}) for name, text, answer in rows]
    assert len({row["id"] for row in found["rows"]}) == len(rows)


def test_ids_are_kept_unless_they_repeat(save):
    path = save("source.csv", "id,image,question,answer\n7.0,a.jpg,A?,x\n8,b.jpg,B?,x\n8,b.jpg,C?,x")
    assert summary(preview(path), "id") == [("7",), ("b.jpg#0",), ("b.jpg#1",)]


@pytest.mark.parametrize(
    ("header", "options"),
    [
        ("image1,image2", {}),
        ("img_0,img_1", {}),
        ("image,image 2", {}),
        ("left,right", {}),
        ("left_image,right_image", {}),
        ("before,after", {"image_column": "before", "second_image_column": "after"}),
    ],
)
def test_a_text_may_be_about_two_pictures(save, header, options):
    path = save("source.csv", f"{header},sentence,label\na.jpg,b.jpg,Alike,neutral\nb.jpg,gone.jpg,Alike,no")
    found = preview(path, **options)
    assert summary(found, "name", "second_image", "text", "answers") == [("a.jpg", "b.jpg", "Alike", {"neutral": 1})]
    assert found["skipped"] == [{"name": "gone.jpg", "reason": "file not found"}]


@pytest.mark.parametrize(
    ("table", "options", "kind"),
    [
        ("image,text,label\na.jpg,Hi,positive\nb.jpg,Ho,neutral", {}, "posts"),
        ("image,text,label\na.jpg,Hi,positive\nb.jpg,Ho,neutral", {"label_column": "label"}, "questions"),
        ("image,text,label\na.jpg,Hi,entailment\nb.jpg,Ho,neutral", {}, "questions"),
        ("image,text,label\na.jpg,Hi,0\nb.jpg,Ho,1\nc.jpg,Ha,#REF!", {}, "questions"),
        ("image,text,label\na.jpg,Hi,cat\nb.jpg,Ho,dog", {"kind": "questions"}, "questions"),
        ("image,text,topic\na.jpg,Hi,cat\nb.jpg,Ho,dog", {"label_column": "topic"}, "questions"),
        ("image,comment,label\na.jpg,Hi,cat\nb.jpg,Ho,dog", {"label_column": "label"}, "questions"),
        ("image,statement,label\na.jpg,Hi,cat\nb.jpg,Ho,dog", {}, "questions"),
        ("image,question,reply\na.jpg,Hi,cat\nb.jpg,Ho,dog", {"answer_column": "reply"}, "questions"),
        ("image,question,answer,left,right\na.jpg,Hi,cat,1,9\nb.jpg,Ho,dog,2,8", {}, "questions"),
        ("image,label\na.jpg,Hi\nb.jpg,Ho", {"caption_column": "label"}, "captions"),
    ],
)
def test_the_fields_and_options_tell_the_kind(save, table, options, kind, capsys):
    found = preview(save("source.csv", table), **options)
    assert found["kind"] == kind and sorted(row["text"] for row in found["rows"]) == ["Hi", "Ho"]
    assert "-column" not in printed(capsys)


@pytest.mark.parametrize(
    ("table", "options", "flag"),
    [
        ("image,text,label\na.jpg,Hi,cat", {}, "--label-column label"),
        ("image,caption,question,answer\na.jpg,Hi,What?,cat", {}, "--answer-column answer"),
        ("image,question,answer\na.jpg,Hi,cat", {"caption_column": "question"}, "--answer-column answer"),
    ],
)
def test_captions_beside_labels_stay_captions_and_the_flag_is_named(save, table, options, flag, capsys):
    found = preview(save("source.csv", table), **options)
    assert (found["kind"], found["rows"][0]["text"]) == ("captions", "Hi") and flag in printed(capsys)


def test_pictures_may_have_labels_alone(save):
    found = preview(save("source.csv", "image,label\na.jpg,cat\nb.jpg,dog"))
    assert summary(found) == [("a.jpg", "", {"cat": 1}), ("b.jpg", "", {"dog": 1})]


@pytest.mark.parametrize(("table", "name"), [("filename,species", "a.jpg"), ("id,label", "a")])
def test_a_table_without_texts_names_the_flag_that_reads_its_labels(save, table, name):
    path = save("source.csv", f"{table}\n{name},cat")
    with pytest.raises(UserError, match=r"--caption-column.*--label-column"):
        preview(path)
    assert summary(preview(path, label_column=table.split(",")[1])) == [(name, "", {"cat": 1})]


def test_a_title_and_a_description_are_one_text(save):
    path = save("source.csv", "image,description,title,category\na.jpg,It is red.,Mug,cups\nb.jpg,NA,Pan,pots")
    assert summary(preview(path, label_column="category"), "text") == [("Mug It is red.",), ("Pan",)]
    assert summary(preview(path, label_column="category", caption_column="title"), "text") == [("Mug",), ("Pan",)]


@pytest.mark.parametrize(
    ("labels", "answers"),
    [
        ((0, -1, -1), [None, None]),
        ((-1, -1, -1), [{"-1": 1}, {"-1": 1}]),
        ((0, -1, 0), [{"-1": 1}, {"0": 1}]),
    ],
)
def test_a_split_of_minus_ones_is_withheld_unless_that_is_a_class(save, labels, answers):
    path = save("source.csv", "image,label,split\na.jpg,{},train\nb.jpg,{},test\nc.jpg,{},test".format(*labels))
    assert [row["answers"] for row in preview(path)["rows"][1:]] == answers


@pytest.mark.parametrize(
    "pictures",
    [
        {"invalid/1.jpg": ("train", {"invalid": 1}), "valid/old/1.jpg": ("train", {"valid": 1})},
        {
            "train/cat/1.jpg": ("train", {"cat": 1}),
            "valid/dog/1.jpg": ("val", {"dog": 1}),
            "test/1.jpg": ("test", None),
        },
    ],
)
def test_a_folder_for_each_class(save, tmp_path, pictures):
    for name in pictures:
        save(f"sorted/{name}")
    has_split_folders = "test/1.jpg" in pictures  # Those are a sure sign.
    if not has_split_folders:
        with pytest.raises(UserError, match="--kind questions"):
            preview(tmp_path / "sorted")
    found = preview(tmp_path / "sorted", kind=None if has_split_folders else "questions")
    assert {row["name"]: (row["split"], row["answers"]) for row in found["rows"]} == pictures


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ("image,question,reply\na.jpg,What?,cat", {}, "found no answer among .*--answer-column"),
        ("image,question,reply,split\na.jpg,What?,cat,test\nb.jpg,What?,dog,train", {}, "found no answer among"),
        ("image,frage,answer\na.jpg,Was?,cat", {}, "found no caption among .*--caption-column"),
        ("image,spruch,label\na.jpg,Das ist gut,cat", {}, "'spruch' looks like texts.*--caption-column"),
        ("image,after,question,answer\na.jpg,b.jpg,What?,cat", {}, "--second-image-column"),
        ("image1,image2,image3,text,label\na.jpg,b.jpg,c.jpg,Hi,cat", {}, "'image3' looks like further pictures"),
        ("image1,image2,text,label\na.jpg,,Hi,cat", {}, "line 2: the second image's name is missing"),
        ("image1,image2,text,label\na.jpg,gone.jpg,Hi,cat", {}, "lacks a picture, such as gone.jpg"),
        ("image,question,choices,answer\na.jpg,What?,cat or dog,1", {}, "multiple-choice"),
        ("image,caption,label\na.jpg,Hi,0\nb.jpg,Ho,1", {}, "looks like flags.*--label-column"),
        ("image,text,label\na.jpg,Hi,cat", {"label_column": "topic"}, "found no label among"),
        ("image,text,label\na.jpg,Hi,cat", {"label_column": "label", "kind": "posts"}, "are for questions"),
        ("image,question,answer\na.jpg,What?,cat", {"detector": "none"}, "--detector none is for captions"),
        (f"image,question,answer\na.jpg,What?,{'x' * 1001}", {}, "the limit is 1,000"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(save, table, options, message):
    with pytest.raises(UserError, match=message):
        preview(save("source.csv", table), **options)


def test_answers_may_be_withheld_from_a_test_file(save, tmp_path):
    save("trainset.json", [{"image": "a.jpg", "question": "A?", "answer": "x"}])
    test = save("testset.json", [{"image": "a.jpg", "question": "B?"}])
    assert summary(preview(tmp_path), "split", "answers") == [("train", {"x": 1}), ("test", None)]
    assert summary(preview(test), "split", "answers") == [("test", None)]


def test_two_files_for_one_split_are_refused(save, tmp_path):
    for name in ("train_all_questions.json", "train_balanced_questions.json"):
        save(name, [{"image": "a.jpg", "question": "A?", "answer": "x"}])
    with pytest.raises(UserError, match="are both the train split"):
        preview(tmp_path)


def test_gqa(save, tmp_path):
    question = {"imageId": "a", "question": "Is it red?", "isBalanced": True}
    answered = question | {
        "semantic": [{"operation": "select", "argument": "cup"}],
        "annotations": {"answer": {}, "question": {"1": "7"}},
        "types": {"structural": "verify"},
        "answer": "no",
        "fullAnswer": "No, it is not.",
    }
    save("train_balanced_questions.json", {"0201": answered, "0202": answered | {"isBalanced": False}})
    save("testdev_balanced_questions.json", {"0203": question})
    assert summary(preview(tmp_path), "split", "id", "name", "answers", "answer_type") == [
        ("train", "0201", "a", {"no": 1}, "binary"),
        ("train", "0202", "a", {"no": 1}, "binary"),
        ("test-dev", "0203", "a", None, None),
    ]


def test_textvqa(save):
    record = {"question": "Brand?", "image_id": "a", "answers": ["dell"] * 10, "set_name": "val", "question_id": 3}
    path = save("TextVQA_0.5.1_val.json", {"dataset_type": "val", "data": [record | {"question_tokens": ["brand"]}]})
    assert summary(preview(path), "split", "id", "text", "answers") == [("val", "3", "Brand?", {"dell": 1})]


def test_snli_ve(save, tmp_path):
    for name, split, label in zip("abc", ("train", "dev", "test"), ("neutral", "entailment", "neutral"), strict=True):
        record = {"Flickr30K_ID": name, "annotator_labels": ["x"], "captionID": f"{name}.jpg#4", "gold_label": label}
        record |= {"pairID": f"{name}.jpg#4r1n", "sentence1": "A premise.", "sentence2": "A guess."}
        save(f"snli_ve_{split}.jsonl", lines(record))
    assert summary(preview(tmp_path), "split", "id", "text", "answers") == [
        ("train", "a.jpg#4r1n", "A guess.", {"neutral": 1}),
        ("val", "b.jpg#4r1n", "A guess.", {"entailment": 1}),
        ("test", "c.jpg#4r1n", "A guess.", {"neutral": 1}),
    ]


def test_nlvr2(save, tmp_path):
    for split, folder in {"train": "images/train/12", "dev": "dev", "test1": "test1"}.items():
        record = {"validation": {"61": "True"}, "sentence": "Two dogs.", "left_url": "http://example.org/1.jpg"}
        records = [record | {"identifier": f"{split}-8-0-{number}", "label": "False"} for number in range(2)]
        save(f"{split}.json", lines(*records))
        for side in "01":
            save(f"{folder}/{split}-8-0-img{side}.png")
    found = preview(tmp_path)
    assert found["splits"] == {"train": 2, "val": 2, "test1": 2}
    assert summary(found, "id", "name", "second_image", "answers")[3] == (
        "dev-8-0-1",
        "dev-8-0-img0.png",
        "dev-8-0-img1.png",
        {"False": 1},
    )


@pytest.fixture
def vqa(save):
    """VQA v2's files, with one question in each split. Returns the files of val."""
    votes = [{"answer": answer, "answer_id": n} for n, answer in enumerate(["yes"] * 8 + ["no"] * 2)]
    pictures = {"train2014": "train2014/COCO_train2014_", "test-dev2015": "COCO_test2015_", "val2014": "val2017/"}
    for number, (part, start) in enumerate(pictures.items(), 1):
        save(f"images/{start}{number:012d}.jpg")
        head = {"info": {"description": "VQA"}, "data_type": "mscoco", "data_subtype": part}
        ids = {"image_id": number, "question_id": 1000 * number}
        questions = {"questions": [ids | {"question": "Is it?"}]}
        paths = [save(f"v2_OpenEnded_mscoco_{part}_questions.json", head | questions)]
        if "test" not in part:
            annotation = ids | {"answers": votes, "answer_type": "yes/no", "question_type": "is it"}
            paths.append(save(f"v2_mscoco_{part}_annotations.json", head | {"annotations": [annotation]}))
    return paths


def test_vqa_s_folder_or_either_file_of_a_pair(vqa, tmp_path):
    keys = ("split", "id", "name", "answers", "answer_type")
    rows = summary(preview(tmp_path), *keys)
    assert rows == [
        ("train", "1000", "COCO_train2014_000000000001.jpg", {"yes": 1, "no": 0.6}, "yes/no"),
        ("val", "3000", "COCO_val2014_000000000003.jpg", {"yes": 1, "no": 0.6}, "yes/no"),
        ("test-dev", "2000", "COCO_test2015_000000000002.jpg", None, None),
    ]
    assert [summary(preview(path), *keys) for path in vqa] == [rows[1:2]] * 2


@pytest.mark.parametrize(("lost", "message"), [(0, "but no questions"), (1, "but no answers")])
def test_half_of_vqa_s_pair_is_refused(vqa, lost, message):
    vqa.pop(lost).unlink()
    with pytest.raises(UserError, match=message):
        preview(vqa[0])


def test_vqa_s_files_of_different_splits_are_refused(vqa):
    vqa[1].write_text(vqa[1].read_text().replace("3000", "3001"))
    with pytest.raises(UserError, match="lacks the question 3000"):
        preview(vqa[0])
