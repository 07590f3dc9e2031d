"""`vlp-jax predict` and `vlp_jax.load` with the original's captioner and matcher."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import vlp_jax
from vlp_jax import cli
from vlp_jax.data.corpus import open_corpus
from vlp_jax.errors import UserError

GOLDEN = Path(__file__).parents[2] / "golden" / "oscar"
CAPTIONER, MATCHER = (str(GOLDEN / case / "checkpoint-0-10") for case in ("caption", "retrieval"))
CAPTION_DATA, MATCH_DATA = str(GOLDEN / "data/coco_caption/test.yaml"), str(GOLDEN / "data/coco_ir")
RECORDED = json.loads((GOLDEN / "caption" / "meta.json").read_text())["generation"]


def predicted(capsys, *arguments):
    assert cli.main(["predict", *map(str, arguments)]) == 0
    return capsys.readouterr().out


@pytest.fixture(scope="module")
def captioner():
    model = vlp_jax.load(CAPTIONER)
    return model, [regions for _, regions in model.stored_images(open_corpus(CAPTION_DATA), "test").read_from(0)]


def test_a_data_set_gets_the_original_s_captions(capsys):
    rows = json.loads(predicted(capsys, CAPTIONER, CAPTION_DATA, "--json", "--num-beams=3", "--num-keep-best=3"))
    assert [beam["caption"] for row in rows for beam in (row, *row["others"])] == RECORDED["beam_nbest"]["captions"]
    scores = load_file(GOLDEN / "caption" / "case.safetensors")["beam_nbest/logprob"]
    np.testing.assert_allclose([row["conf"] for row in rows], np.exp(scores[:, 0]), rtol=1e-4)
    lines = predicted(capsys, CAPTIONER, CAPTION_DATA, "--num-beams=3", "--num-keep-best=3").splitlines()
    assert lines[::3] == [f"{row['image_id']}\t{row['caption']}" for row in rows]


def test_python_gives_five_beams_by_default(captioner):
    model, images = captioner
    assert list(map(str, model.caption(images))) == RECORDED["beam5"]["captions"]
    assert model.caption([]) == []


def test_samples_depend_on_the_seed_and_not_on_the_other_images(captioner):
    model, images = captioner

    def texts(images, seed):
        return [[one.text for one in (first, *first.others)] for first in model.sample(images, count=3, seed=seed)]

    assert texts(images, 1) == texts(images[::-1], 1)[::-1] != texts(images, 2)
    assert len(set(texts(images, 1)[0])) > 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beams": 2}, "Did you mean num_beams"),
        ({"num_beams": 0}, "num_beams=0 is not"),
        ({"num_keep_best": 6}, "above"),
    ],
)
def test_a_wrong_option_is_named(captioner, options, message):
    with pytest.raises(UserError, match=message):
        captioner[0].caption(captioner[1], **options)


def test_sentences_get_the_original_s_probabilities(capsys, tmp_path):
    texts = list(open_corpus(MATCH_DATA).texts("test"))
    (tmp_path / "more.txt").write_bytes("\ufeff".encode() + "\r\n\r\n".join(texts[1:]).encode())
    flags = ["--split=test", "--json", "--text", texts[0], "--texts", tmp_path / "more.txt"]
    rows = json.loads(predicted(capsys, MATCHER, MATCH_DATA, *flags))
    expected = load_file(GOLDEN / "retrieval" / "case.safetensors")["cross/scores"]
    np.testing.assert_allclose([row["score"] for row in rows], -np.sort(-expected).ravel(), atol=1e-4)
    assert [row["text"] for row in rows[:: len(texts)]] == [texts[best] for best in expected.argmax(1)]
    lines = predicted(capsys, MATCHER, MATCH_DATA, "--split=test", "--text", texts[0]).splitlines()
    first_rows = [row for row in rows if row["text"] == texts[0]]
    assert lines == [f"{row['image_id']}\t{row['score']:.4f}\t{texts[0]}" for row in first_rows]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([CAPTIONER, CAPTION_DATA, "--text=a"], "is a caption model. Remove it."),
        ([MATCHER, MATCH_DATA, "--text=a", "--num-beams=2"], "--num-beams is for a caption model or an aspect model"),
        ([CAPTIONER], "No image is given"),
        ([CAPTIONER, CAPTION_DATA, "--sample=65"], "Give 1 to 64"),
        ([MATCHER, MATCH_DATA], "Give --text"),
        ([CAPTIONER, CAPTION_DATA, "--top-k=3"], "--top-k does nothing without --sample"),
        ([CAPTIONER, CAPTION_DATA, "--sample=2", "--num-beams=3"], "--num-beams does nothing with --sample"),
        ([CAPTIONER, CAPTION_DATA, "--split=tset"], "Did you mean test?"),
        ([CAPTIONER, CAPTION_DATA, "absent.jpg"], "absent.jpg does not exist"),
        ([CAPTIONER, str(GOLDEN / "data/coco_caption/train.feature.tsv")], "one part of a data set"),
        ([CAPTIONER, __file__], "cannot be made from photos"),
        ([CAPTIONER, str(Path(__file__).parent)], "holds no pictures"),
    ],
)
def test_a_fault_is_named_and_nothing_is_printed(capsys, arguments, message):
    assert cli.main(["predict", *arguments]) == 2
    said = capsys.readouterr()
    assert message in said.err and not said.out
