"""Conversion detects a file's family, gives the original's model, and names any fault."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from vlp_jax import catalogue, cli
from vlp_jax.backbones.bert.model import Bert
from vlp_jax.backbones.bert.weights import BERT
from vlp_jax.backbones.uniter.model import UniterWithHeads
from vlp_jax.backbones.uniter.weights import UNITER
from vlp_jax.nn.parameters import variables
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.weights.convert import Hints, convert

ROOT = Path(__file__).parents[2]
GOLDEN = ROOT / "tests" / "golden"
QUERY = "uniter.encoder.layer.1.attention.self.query.weight"


@pytest.fixture
def tensors():
    return load_file(GOLDEN / "uniter" / "pretrain" / "weights.safetensors")


@pytest.fixture
def converted(tmp_path):
    def run(tensors, **hints):
        save_file(tensors, tmp_path / "in.safetensors")
        return convert(str(tmp_path / "in.safetensors"), catalogue.families(), Hints(**hints))

    return run


def test_the_tool_reports_and_writes_a_folder_without_torch(tmp_path):
    source = GOLDEN / "lightningdot" / "checkpoints" / "biencoder.last.pt"
    vocab = GOLDEN / "uniter" / "data" / "vocab.txt"
    code = "import runpy, sys; sys.modules['torch'] = None"
    code += "; runpy.run_path('tools/convert_torch_ckpt.py', run_name='__main__')"
    command = [sys.executable, "-c", code, source, tmp_path / "out", "--heads", "3", "--tokenizer", vocab]
    out = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    for line in (
        "a model of the kind lightningdot",
        "loaded: 101 tensors",
        "newly initialised: 18 tensors",
        "ignored: 0",
        "finite",
    ):
        assert line in out
    model = load_model(str(tmp_path / "out"), catalogue.families())
    assert (model.card.config["image"]["heads"], model.card.heads_assumed, len(model.card.tokenizer)) == (3, False, 150)
    jax.tree.map(np.testing.assert_array_equal, model.weights, load_model(str(source), catalogue.families()).weights)


def test_a_uniter_run_folder_gives_the_originals_hidden_states(tmp_path):
    meta = json.loads((GOLDEN / "uniter" / "pretrain" / "meta.json").read_text())
    case = load_file(GOLDEN / "uniter" / "pretrain" / "case.safetensors")
    (tmp_path / "ckpt").mkdir()
    (tmp_path / "log").mkdir()
    shutil.copy(GOLDEN / "uniter" / "checkpoints" / "model_step_10.pt", tmp_path / "ckpt")
    (tmp_path / "ckpt" / "model_step_9.pt").write_text("an earlier step")
    (tmp_path / "log" / "model.json").write_text(json.dumps(meta["config"]))
    model = load_model(str(tmp_path), catalogue.families())

    ids = case["batch.itm.input_ids"][0]
    ids = ids[ids > 0]
    length = case["batch.itm.attn_masks"][0].sum()
    regions = {"features": case["batch.itm.img_feat"][0], "geometry": case["batch.itm.img_pos_feat"][0]}

    def states(module):
        embedded = [module.trunk.embeddings(ids, np.arange(len(ids))), module.trunk.embed_regions(regions)]
        return module.trunk.encoder(jax.numpy.concatenate(embedded)[:length], np.ones((1, 1, length), bool))

    found = jax.jit(lambda w: UniterWithHeads(UNITER.config_of(model.card)).apply(variables(w), method=states))(
        model.weights
    )
    np.testing.assert_allclose(found, case["hidden.itm"][0, :length], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("prefix", ["bert.", "", "module.uniter."])
def test_every_prefix_gives_the_same_model(tensors, converted, prefix):
    renamed = {name.replace("uniter.", prefix): tensor for name, tensor in tensors.items()}
    jax.tree.map(np.testing.assert_array_equal, converted(renamed).weights, converted(tensors).weights)


def test_a_start_file_is_bert_and_a_retrieval_file_keeps_its_ranker(tensors, converted, messages):
    text_only = {name: t for name, t in tensors.items() if name.startswith(("uniter.", "cls.")) and "img_" not in name}
    assert converted(text_only | {"cls.seq_relationship.bias": np.zeros(2)}).card.kind == "bert"
    assert "ignored: 1 tensors (cls.seq_relationship.bias)" in messages.text
    ranker = {"rank_output.weight": tensors["itm_output.weight"][1:], "rank_output.bias": np.ones(1)}
    model = converted({name: t for name, t in tensors.items() if name.startswith(("uniter.", "itm_"))} | ranker)
    assert {path.split("/")[0] for path in model.weights} == {"trunk", "itm_head", "rank_head"}


def test_of_tied_copies_the_heads_wins(tensors, converted):
    tensors["cls.predictions.decoder.weight"] = tensors["cls.predictions.decoder.weight"] + 1
    np.testing.assert_array_equal(
        converted(tensors).weights["trunk/embeddings/words"], tensors["cls.predictions.decoder.weight"]
    )


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (lambda t: t.pop(QUERY), [], f"lacks {QUERY}"),
        (lambda t: t.pop("feat_regress.bias"), [], "lacks feat_regress.bias"),
        (
            lambda t: t.update({QUERY: t[QUERY][:5]}),
            [],
            f"{QUERY} has shape [5, 32], but the rest of the model implies",
        ),
        (lambda t: t.update({QUERY: t[QUERY] * np.nan}), [], f"{QUERY} holds NaN"),
        (lambda t: [t.pop(name) for name in list(t) if "encoder" in name], [], "not a model of a known kind"),
        (lambda t: None, ["--kind", "lightningdot"], "lacks txt_model.bert.embeddings.word_embeddings.weight"),
        (lambda t: None, ["--kind", "unitter"], "Did you mean uniter?"),
        (lambda t: None, ["--heads", "5"], "which 5 heads cannot share"),
    ],
)
def test_a_fault_is_named_and_nothing_is_written(tensors, change, flags, message, tmp_path, capsys):
    change(tensors)
    save_file(tensors, tmp_path / "in.safetensors")
    assert cli.main(["convert", str(tmp_path / "in.safetensors"), str(tmp_path / "out"), *flags]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["in.safetensors"]


def test_an_existing_folder_is_not_replaced(tmp_path, capsys):
    (tmp_path / "precious").touch()
    assert cli.main(["convert", str(GOLDEN / "uniter" / "checkpoints" / "model_step_10.pt"), str(tmp_path)]) == 2
    assert "already exists" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["precious"]


@pytest.mark.hub
def test_a_hub_name_brings_its_config_and_tokeniser(hub_model, tmp_path):
    assert cli.main(["convert", hub_model("google/bert_uncased_L-2_H-128_A-2"), str(tmp_path / "out")]) == 0
    card = load_model(str(tmp_path / "out"), catalogue.families()).card
    assert (card.kind, card.config["heads"], card.heads_assumed) == ("bert", 2, False)
    assert card.tokenizer.encoder()(["A dog"]) == [[1037, 3899]]


@pytest.mark.hub
@pytest.mark.torch
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-cased"])
def test_real_weights_give_the_states_of_transformers(hub_model, name):
    import torch
    import transformers

    model = load_model(hub_model(name), catalogue.families())
    ids = np.array([101, *model.card.tokenizer.encoder()(["A brown dog runs through the snow."])[0], 102])
    with torch.no_grad():
        expected = transformers.BertModel.from_pretrained(name)(torch.from_numpy(ids)[None]).last_hidden_state[0]
    trunk = {"params": variables(model.weights)["params"]["trunk"]}
    found = jax.jit(Bert(BERT.config_of(model.card)).apply)(trunk, ids, np.arange(len(ids)), np.ones((1, len(ids))))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
