"""Models that answer, in use: they give what their evaluation does."""

import json

import numpy as np
import pytest

import vlp_jax
from vlp_jax import cli
from vlp_jax.data.corpus import open_corpus
from vlp_jax.data.regions import Regions
from vlp_jax.data.store import Dataset
from vlp_jax.errors import UserError

EXEMPLARS = {"exemplars.share": 0.5}
CASES = {
    "uniter": ("uniter_vqa", EXEMPLARS | {"loss": "bce"}, False),
    "oscar": ("oscar_vqa", EXEMPLARS, False),
    "text": ("uniter_classify", EXEMPLARS | {"inputs": "text"}, True),
    "oscar_text": ("oscar_vqa", {"inputs": "text"}, False),
    "pictures": ("uniter_classify", EXEMPLARS | {"inputs": "pictures"}, False),
    "paired": ("uniter_classify", {"model.head": "paired"}, True),
    "paired_attention": ("uniter_classify", EXEMPLARS, True),
    "triplet": ("uniter_classify", EXEMPLARS | {"model.head": "triplet"}, True),
}


def regions_by_name(data, split="val"):
    stored = Dataset(open_corpus(data).root).split(split)
    return {listing.name: Regions.decode(stored.payload(n)) for n, listing in enumerate(stored.listings())}


@pytest.mark.parametrize(("recipe", "settings", "pairs"), CASES.values(), ids=CASES)
def test_an_example_alone_or_in_a_list_gets_the_answer_of_the_packed_evaluation(
    tiny_model, tiny_run, make_questions, tmp_path, capsys, recipe, settings, pairs
):
    settings = settings | {"data.path": make_questions(pairs), "keep.predictions": "all", "model.layers": 2}
    folder = tiny_model(recipe, settings)
    assert tiny_run(recipe, tmp_path, settings | {"init": folder}, "eval") == 0
    rows = [json.loads(line) for line in (tmp_path / "predictions/val.answers.jsonl").read_text().splitlines()]

    regions, inputs = regions_by_name(settings["data.path"]), settings.get("inputs", "both")
    texts = [] if inputs == "pictures" else [row["text"] for row in rows]
    sides = [] if inputs == "text" else [[regions[row["images"][side]] for row in rows] for side in range(1 + pairs)]
    model = vlp_jax.load(folder)
    answers = model.answer(texts, *sides) + model.answer(texts[-1:], *(side[-1:] for side in sides))
    for answer, row in zip(answers, rows + rows[-1:], strict=True):
        found = {one.text: one.probability for one in (answer, *answer.others)}
        assert found == pytest.approx({one["answer"]: one["probability"] for one in row["answers"]}, abs=2e-4)
    capsys.readouterr()
    assert cli.main(["predict", folder, settings["data.path"], "--split", "val", "--json"]) == 0
    for printed, row in zip(json.loads(capsys.readouterr().out), rows, strict=True):
        assert (printed["images"], printed["text"]) == (row["images"], row["text"])
        assert printed["probability"] == pytest.approx(row["answers"][0]["probability"], abs=2e-4)
    assert len({round(answer.probability, 4) for answer in answers}) > 4


@pytest.mark.parametrize("head", ["paired", "paired_attention", "triplet"])
def test_both_pictures_and_their_order_count(tiny_model, make_questions, head):
    data = make_questions(pairs=True)
    a, b, c = list(regions_by_name(data).values())[:3]
    model = vlp_jax.load(tiny_model("uniter_classify", {"data.path": data, "model.head": head}))
    first, *others = model.probabilities(["a red dog"], [a, b, a, c], [b, a, c, b])
    assert all(np.abs(other - first).max() > 1e-5 for other in others)


def write_npz(folder, data):
    for name, regions in list(regions_by_name(data).items())[:4]:
        np.savez(
            folder / f"{name}.npz", features=regions.features_RD, boxes=99 * regions.boxes_R4, image_w=99, image_h=99
        )
    return sorted(map(str, folder.glob("*.npz")))


@pytest.mark.parametrize("pairs", [False, True])
def test_the_command_answers_each_text_about_each_picture_or_pair(tiny_model, make_questions, tmp_path, capsys, pairs):
    data = make_questions(pairs)
    folder, files = tiny_model("uniter_classify", {"data.path": data}), write_npz(tmp_path, data)
    assert cli.main(["predict", folder, *files, "--text", "a dog", "--text", "red", "--top", "2", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    groups = [files[:2], files[2:]] if pairs else [[file] for file in files]
    assert [(row["images"], row["text"]) for row in rows] == [(g, text) for g in groups for text in ("a dog", "red")]
    (last,) = vlp_jax.load(folder).answer(["red"], *([file] for file in groups[-1]), top=2)
    assert (rows[-1]["answer"], rows[-1]["others"][0]["answer"]) == (last.text, last.others[0].text)

    assert cli.main(["predict", folder, *groups[-1], "--text", "red", "--top", "1"]) == 0
    assert capsys.readouterr().out == "\t".join([*groups[-1], "red", f"{last.probability:.3f}", last.text]) + "\n"


@pytest.mark.parametrize(
    ("inputs", "pairs", "files", "flags", "message"),
    [
        ("both", False, 1, [], "needs a text"),
        ("both", False, 0, ["--text", "a dog"], "No image is given"),
        ("both", False, 1, ["--text", "a dog", "--top", "0"], "leaves no answer"),
        ("both", True, 3, ["--text", "a dog"], "two pictures at a time"),
        ("text", False, 1, ["--text", "a dog"], "reads no picture"),
        ("pictures", False, 1, ["--text", "a dog"], "reads no text"),
    ],
)
def test_the_command_refuses_what_the_model_would_misread(
    tiny_model, make_questions, tmp_path, capsys, inputs, pairs, files, flags, message
):
    data = make_questions(pairs)
    folder = tiny_model("uniter_classify", {"data.path": data, "inputs": inputs})
    assert cli.main(["predict", folder, *write_npz(tmp_path, data)[:files], *flags]) == 2
    assert message in capsys.readouterr().err


def test_lists_must_go_together(tiny_model, make_questions):
    model = vlp_jax.load(tiny_model("uniter_vqa", {"data.path": make_questions()}))
    images = list(regions_by_name(make_questions()).values())
    assert model.answer([], []) == []
    for arguments, message in [
        ((["a", "a"], images[:3]), "2 texts and 3 images"),
        ((["a"], []), "1 texts and 0 images"),
        ((["a"], images[:1], images[:1]), "without second_images"),
    ]:
        with pytest.raises(UserError, match=message):
            model.answer(*arguments)
