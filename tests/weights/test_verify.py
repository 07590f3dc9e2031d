"""`convert --verify` passes a sound conversion, and catches what a round trip alone would not."""

import dataclasses
import sys

import numpy as np
import pytest

from vlp_jax import catalogue, cli
from vlp_jax.backbones.bart import weights as bart
from vlp_jax.backbones.bert import weights as bert
from vlp_jax.backbones.clip import tables as clip
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.weights import origin
from vlp_jax.weights.family import family_named
from vlp_jax.weights.verify import TOLERANCE, differences

UNITER, BART = "uniter/checkpoints/model_step_10.pt", "mabsa/bart/model.safetensors"
OPEN_CLIP, CLIP4MC = "clip4mc/clip_open_clip/epoch_1.pt", "clip4mc/model/pytorch_model.bin.0"
BACKBONES = [UNITER, *(pytest.param(name, marks=pytest.mark.slow) for name in (BART, OPEN_CLIP))]
PARTIAL = ["--layout", "transformers", "--partial"]
REST = [
    "affection/run-calo/ckpt/model_step_4.pt",
    "clip4mc/clip_hf/model.safetensors",
    "clip4mc/clip_openai/ViT-tiny.pt",
    "clip4mc/mineclip_official/attn.pth",
    CLIP4MC,
    "lightningdot/checkpoints/bert_gamma_beta.pt",
    "lightningdot/checkpoints/biencoder.last.pt",
    "mabsa/checkpoint/pytorch_model.bin.gz",
    "oscar/caption/checkpoint-0-10/pytorch_model.bin",
]


def swapped(table, one, other):
    """Two of our parameters take each other's tensors, which have one shape."""
    return [
        dataclasses.replace(e, ours=e.ours.replace(one, other) if one in e.ours else e.ours.replace(other, one))
        for e in table
    ]


def test_without_the_extra_it_says_so_first(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert cli.main(["convert", "absent.pt", str(tmp_path / "out"), "--verify"]) == 2
    assert "--verify needs the bench extra" in capsys.readouterr().err


@pytest.mark.torch
@pytest.mark.parametrize("name", BACKBONES + [pytest.param(name, marks=pytest.mark.slow) for name in REST])
def test_a_sound_conversion_passes(name, checkpoint, tmp_path, capsys):
    assert cli.main(["convert", str(checkpoint(name)), str(tmp_path / "out"), "--verify"]) == 0
    out = capsys.readouterr().out
    assert "tensors equal the file's" in out
    assert out.count("gives the outputs of transformers") == (2 if "biencoder" in name else 1)
    assert ("our reading of it" in out) == ("ViT-tiny" in name)


@pytest.mark.torch
@pytest.mark.parametrize("name", BACKBONES)
def test_a_corrupted_table_fails(name, golden, tmp_path, monkeypatch, capsys):
    """Such a table still gives the file back exactly."""
    for module in (bert, clip):
        monkeypatch.setattr(module, "_BLOCK", swapped(module._BLOCK, "query", "key"))
    attention_table = bart.attention_table
    monkeypatch.setattr(bart, "attention_table", lambda *names: swapped(attention_table(*names), "query", "key"))
    assert cli.main(["convert", str(golden / name), str(tmp_path / "out"), "--verify"]) == 2
    printed = capsys.readouterr()
    assert "tensors equal the file's" in printed.out and "other outputs here than in transformers" in printed.err
    assert not (tmp_path / "out").exists()


@pytest.mark.torch
@pytest.mark.slow
def test_heads_that_contradict_a_transformers_config_fail(golden, tmp_path, capsys):
    assert cli.main(["convert", str(golden / BART), str(tmp_path / "out"), "--verify", "--heads", "2"]) == 2
    assert "other outputs here than in transformers" in capsys.readouterr().err


@pytest.mark.torch
def test_an_export_that_differs_from_the_file_fails(golden, tmp_path, monkeypatch, capsys):
    def wrong(weights, table, real=origin.export_tensors):
        return real(weights, table) | {"itm_output.bias": np.ones(2, np.float32)}

    monkeypatch.setattr(origin, "export_tensors", wrong)
    assert cli.main(["convert", str(golden / UNITER), str(tmp_path / "out"), "--verify"]) == 2
    assert "does not give back itm_output.bias" in capsys.readouterr().err


@pytest.mark.torch
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("lightningdot/checkpoints/bert_gamma_beta.pt", []),
        (BART, []),
        (OPEN_CLIP, ["--layout", "transformers"]),
        pytest.param("clip4mc/clip_hf/model.safetensors", [], marks=pytest.mark.slow),
        pytest.param("oscar_caption", [], marks=pytest.mark.slow),
        pytest.param("pretrain", PARTIAL, marks=pytest.mark.slow),
        pytest.param("mabsa_finetune", PARTIAL, marks=pytest.mark.slow),
        pytest.param("clip4mc", PARTIAL, marks=pytest.mark.slow),
    ],
)
def test_an_exported_backbone_gives_our_outputs_in_transformers(name, flags, golden, shared_model, export):
    import transformers

    source = shared_model(name) if name in catalogue.recipes() else str(golden / name)
    model, out = load_model(source, catalogue.families()), export(source, *flags)
    family = family_named(model.card.kind, catalogue.families())
    backbone = family.backbones(family.config_of(model.card))[0]
    for use_safetensors in (True, False):
        theirs, info = transformers.AutoModel.from_pretrained(
            out, use_safetensors=use_safetensors, output_loading_info=True
        )
        assert not info["missing_keys"] and not (flags and info["unexpected_keys"])
        assert max(differences(backbone, model.weights, theirs).values()) < TOLERANCE

    if tokenizer := model.card.tokenizer:
        text, card = "the red dog runs near a tree", model.card
        if card.clip_pairs:
            ours = tokenizer.encode([text], 77)[0][1:-1]
        else:
            ours = tokenizer.encode(text) if card.byte_pairs else tokenizer.encoder()([text])[0]
        assert transformers.AutoTokenizer.from_pretrained(out)(text, add_special_tokens=False).input_ids == ours
