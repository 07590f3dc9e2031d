"""UNITER's fine-tuned checkpoints of VQA, SNLI-VE and NLVR2, as its scripts saved them: converting and exporting."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from vlp_jax import catalogue, cli
from vlp_jax.backbones.uniter.weights import UNITER
from vlp_jax.errors import UserError
from vlp_jax.weights.convert import Hints, convert
from vlp_jax.weights.export import export_to_folder
from vlp_jax.weights.folder import Model, read_model
from vlp_jax.weights.sources import open_checkpoint

RUNS = Path(__file__).parents[1] / "golden" / "uniter" / "answering"
VQA_ANSWERS = ("net", "yes", "no", "2", "", "0", "black and white")
TRUTH = ("False", "True")
TYPES = "uniter.embeddings.token_type_embeddings.weight"


def converted(source, **hints):
    model = convert(str(source), catalogue.families(), Hints(**hints))
    return model, UNITER.config_of(model.card)


def exported(model, out, **changes):
    """Export a model as if it had been trained here, with some changes to its `answering`."""
    config = model.card.config | {"answering": model.card.config["answering"] | changes}
    trained = Model(dataclasses.replace(model.card, config=config), model.weights)
    export_to_folder("it", trained, out, catalogue.families(), layout=None)
    return open_checkpoint(str(out)).tensors


@pytest.mark.parametrize(
    ("run", "head", "picture_types", "answering"),
    [
        ("vqa", "mlp", False, (VQA_ANSWERS, "vqa", "bce")),
        ("ve", "mlp", False, (("contradiction", "entailment", "neutral"), "classify", "bce")),
        ("paired", "paired", False, (TRUTH, "classify", "softmax")),
        ("paired_attention", "paired_attention", True, (TRUTH, "classify", "softmax")),
        ("triplet", "triplet", True, (TRUTH, "classify", "softmax")),
    ],
)
def test_a_run_converts_whole_and_exports_to_the_same_tensors(tmp_path, run, head, picture_types, answering):
    model, config = converted(RUNS / run)
    assert (config.answer_head, config.picture_types) == (head, picture_types)
    assert dataclasses.astuple(config.answering)[:3] == answering
    assert model.weights.keys() == UNITER.shapes(config).keys() and not model.origin.unused

    np.testing.assert_equal(exported(model, tmp_path / "out"), open_checkpoint(str(RUNS / run)).tensors)
    assert converted(tmp_path / "out")[1] == config
    (tmp_path / "out" / "vlp_jax.json").unlink()  # The original's own files say as much.
    assert converted(tmp_path / "out")[1] == config


def test_a_bare_checkpoint_has_numbered_answers_until_it_is_given_their_names(tmp_path, messages, capsys):
    file = shutil.copy(RUNS / "vqa/ckpt/model_step_5.pt", tmp_path)
    assert converted(file)[1].answering.answers == tuple("0123456")
    assert "--answers" in messages.text

    command = ["convert", file, str(tmp_path / "out"), "--heads=2", "--answers"]
    assert cli.main([*command, str(RUNS / "ve/ckpt/ans2label.pkl")]) == 2
    assert "has 3 answers, but" in capsys.readouterr().err
    assert cli.main([*command, str(RUNS / "vqa/ckpt/ans2label.json")]) == 0
    assert UNITER.config_of(read_model(tmp_path / "out").card).answering.answers == VQA_ANSWERS
    with pytest.raises(UserError, match="has no head that picks answers"):
        converted(RUNS / "trunk.safetensors", answers=RUNS / "vqa/ckpt/ans2label.json")


def test_export_puts_the_classes_in_the_originals_order_and_adds_its_third_type(tmp_path):
    model, _ = converted(RUNS / "paired")
    model.card.config["trunk"]["token_types"] = 2
    types = model.weights["trunk/embeddings/types"] = model.weights["trunk/embeddings/types"][:2]
    tensors = exported(model, tmp_path / "out", answers=("true", "false"))
    np.testing.assert_array_equal(tensors[TYPES], types[[0, 1, 1]])
    np.testing.assert_array_equal(tensors["nlvr2_output.weight"], model.weights["answer_head/output/kernel"].T[::-1])
    assert json.loads((tmp_path / "out/ans2label.json").read_text()) == {"false": 0, "true": 1}


@pytest.mark.parametrize(
    ("changes", "message"), [({"inputs": "text"}, "reads only the text"), ({"answers": tuple("abc")}, "two classes")]
)
def test_export_refuses_what_the_original_cannot_run(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        exported(converted(RUNS / "triplet")[0], tmp_path / "out", **changes)


def test_an_export_whose_card_does_not_know_its_head_still_opens(tmp_path):
    model, config = converted(RUNS / "vqa")
    exported(model, tmp_path / "out")
    card = json.loads((tmp_path / "out/vlp_jax.json").read_text())
    del card["config"]["answering"]
    (tmp_path / "out/vlp_jax.json").write_text(json.dumps(card))
    assert converted(tmp_path / "out")[1] == config
