"""`vlp-jax predict` and `vlp_jax.load` with aspect models."""

import json

import numpy as np
import pytest

import vlp_jax
from vlp_jax.cli import main
from vlp_jax.data.posts.opening import open_posts
from vlp_jax.data.posts.reading import read_posts
from vlp_jax.errors import UserError

TEXT = "  The dog\truns,  near the 😡 tree </s> dog"


@pytest.fixture(scope="module")
def folders(tiny_model):
    return {task: tiny_model("mabsa_finetune", {"task": task}) for task in ("jmasa", "mate", "masc")}


@pytest.fixture(scope="module")
def model(folders):
    return vlp_jax.load(folders["jmasa"])


@pytest.fixture
def predict(capsys):
    def run(*arguments):
        assert main(["predict", *map(str, arguments)]) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in arguments else [line.split("\t") for line in out.splitlines()]

    return run


def test_offsets_count_in_the_given_text_and_other_posts_change_nothing(model, messages):
    texts = [TEXT, "", "a red ball", " ", "the cat sits under a blue tree near the dog"]
    found = model.extract(texts, num_beams=1)
    assert "with their images, and these texts come without" in messages.text
    assert found[1] == found[3] == [] and any(found) and model.extract([]) == []
    for text, aspects in zip(texts, found, strict=True):
        assert all(one.term == text[one.start : one.end] == one.term.strip() != "" for one in aspects)
    assert [model.extract([text], num_beams=1)[0] for text in texts] == found


def test_given_aspects_come_back_with_a_polarity(folders, predict):
    (found,) = vlp_jax.load(folders["masc"]).classify([TEXT], [["DOG", "dog runs", (2, 5)]])
    assert [(one.term, one.start) for one in found] == [("The", 2), ("dog", 6), ("dog\truns", 6), ("dog", 38)]
    assert {one.polarity for one in found} <= {"POS", "NEU", "NEG"}
    assert vlp_jax.load(folders["masc"]).classify([TEXT], [found[::-1]]) == [found]
    lines = predict(folders["masc"], "--text", TEXT, "--aspect", "The dog", "--aspect", "tree")
    assert [(*line[:3], line[4]) for line in lines] == [("1", "2", "9", "The dog"), ("1", "28", "32", "tree")]


@pytest.mark.slow
def test_a_data_set_is_predicted_as_evaluation_does_it(folders, make_posts, predict, tiny_run, tmp_path, capsys):
    options = {"init": folders["mate"], "task": "mate", "decoding.constrained": True, "decoding.max_len": 28}
    assert tiny_run("mabsa_finetune", tmp_path, options, "eval") == 0
    capsys.readouterr()
    kept = read_posts(tmp_path / "predictions" / "val.json")
    expected = [[" ".join(post.words[span.start : span.end]) for span in post.aspects] for post in kept]
    rows = predict(folders["mate"], make_posts(), "--split", "dev", "--json")
    assert [[one["term"] for one in row["aspects"]] for row in rows] == expected and any(expected)
    assert [row["id"] for row in rows] == [post.name for post in kept]


def test_the_image_is_read(model, folders, make_posts, predict, tmp_path):
    posts = open_posts(make_posts()).split("train")
    numbers = np.flatnonzero(posts.region_counts)[:8].tolist()
    texts, images = [" ".join(posts.post(n).words) for n in numbers], [posts.regions(n) for n in numbers]
    seen = model.extract(texts, images, num_beams=1)
    changed = next(i for i, blind in enumerate(model.extract(texts, num_beams=1)) if blind != seen[i])
    own = images[changed]
    (tmp_path / "_att").mkdir()
    np.savez(tmp_path / "_att" / "1.npz", feat=own.features_RD)
    np.savez(tmp_path / "one.npz", features=own.features_RD, norm_bb=own.boxes_R4)
    for name, image in (("original", "1.jpg"), ("own", "one.npz")):
        (tmp_path / f"{name}.csv").write_text(f"text,image\n{texts[changed]},{image}\n")
    for arguments in (
        ["--text", texts[changed], "--image", tmp_path / "one.npz"],
        [tmp_path / "original.csv", "--images", tmp_path],
        [tmp_path / "own.csv"],
    ):
        (row,) = predict(folders["jmasa"], "--num-beams", 1, "--json", *arguments)
        assert row["aspects"] == [vars(aspect) for aspect in seen[changed]]
    assert predict(folders["jmasa"], "--num-beams", 1, "--json", "--no-images", tmp_path / "own.csv") != [row]


def test_lines_keep_their_numbers_and_spaces_and_a_files_aspects_can_be_judged(folders, predict, tmp_path):
    (tmp_path / "lines.txt").write_bytes(b"\r\n\r\n  a   red dog\r\n")
    lines = predict(folders["jmasa"], "--texts", tmp_path / "lines.txt", "--aspect", "dog")
    assert lines[0][:3] == ["3", "10", "13"]
    (tmp_path / "posts.jsonl").write_text('{"text": "a @film_director", "words": 2, "label": 4, "aspects": ["film"]}')
    assert predict(folders["jmasa"], tmp_path / "posts.jsonl", "--given-aspects", "--no-images")[0][:3] == [
        "1",
        "3",
        "7",
    ]


def test_a_file_of_posts_gives_what_python_gives(model, folders, tmp_path, capsys):
    (tmp_path / "posts.csv").write_text(
        "\ufeffID;Text;Image\r\n7;a red  ball, near;gone.jpg\r\n\r\n9;the cat sits;\r\n"
    )
    command = ["predict", folders["jmasa"], str(tmp_path / "posts.csv"), "--json", "--num-beams", "1"]
    assert main(command) == 2
    assert "--no-images" in capsys.readouterr().err
    assert main([*command, "--no-images"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [(row["id"], row["text"]) for row in rows] == [("7", "a red  ball, near"), ("9", "the cat sits")]
    expected = model.extract([row["text"] for row in rows], [None, None], num_beams=1)
    assert [row["aspects"] for row in rows] == [[vars(one) for one in aspects] for aspects in expected]


@pytest.mark.parametrize(
    ("task", "arguments", "message"),
    [
        ("jmasa", [], "Give --text"),
        ("jmasa", ["photo.jpg"], "--image photo.jpg"),
        ("jmasa", ["--text", "a", "--text", "b", "--image", "a.jpg"], "one for each --text"),
        ("jmasa", ["--text", "a", "--sample", "2"], "--sample is for a caption model"),
        ("jmasa", ["--text", "a", "--num-beams", "0"], "num_beams=0 is not allowed"),
        ("jmasa", ["--text", "a dog", "--aspect", "do"], "not whole words"),
        ("jmasa", ["--text", "z" * 3000], "Cut it to 984"),
        ("mate", ["--text", "a dog", "--aspect", "dog"], "knows no polarities"),
        ("masc", ["--text", "a dog"], "Name them with --aspect"),
    ],
)
def test_a_fault_is_one_message_and_status_2(folders, capsys, task, arguments, message):
    assert main(["predict", folders[task], *arguments]) == 2
    said = capsys.readouterr()
    assert message in said.err and not said.out


def test_faults_in_python_are_named(model, tiny_model):
    for call, message in [
        (lambda: model.extract("a dog"), "Give a list"),
        (lambda: model.extract(["a"], [None, None]), "1 texts and 2 images"),
        (lambda: model.classify(["a dog"], ["dog"]), "a list for each text"),
        (lambda: vlp_jax.load(tiny_model("mabsa_pretrain")), "Train with it first"),
    ]:
        with pytest.raises(UserError, match=message):
            call()
