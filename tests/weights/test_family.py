"""A config, a network and a key table are all that a new model family needs."""

import dataclasses
import json

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from vlp_jax import catalogue, cli
from vlp_jax.data.tokenizers.byte_pairs import learn_byte_pairs
from vlp_jax.data.tokenizers.clip_pairs import learn_clip_pairs
from vlp_jax.data.tokenizers.wordpiece import WordPiece, learn_word_pieces
from vlp_jax.errors import UserError
from vlp_jax.weights.convert import Hints, convert
from vlp_jax.weights.family import ModelFamily
from vlp_jax.weights.folder import Model, ModelCard, read_model, save_model
from vlp_jax.weights.tables import linear
from vlp_jax.weights.torch_files import read_tensors


@dataclasses.dataclass(frozen=True)
class ToyConfig:
    inputs: int
    classes: int = 2


class Toy(nn.Module):
    config: ToyConfig

    @nn.compact
    def __call__(self, x_BD):
        return nn.Dense(self.config.classes, name="output")(x_BD)

    def probe(self):
        return self(jnp.ones((1, self.config.inputs)))


TOY = ModelFamily("toy", ToyConfig, Toy, key_table=lambda config: linear("output", "fc"))

WEIGHTS = {"output/kernel": np.arange(6, dtype="f4").reshape(3, 2), "output/bias": np.ones(2, "f4")}
TENSORS = {"fc.weight": WEIGHTS["output/kernel"].T.copy(), "fc.bias": WEIGHTS["output/bias"]}


@pytest.fixture(autouse=True)
def in_the_catalogue(monkeypatch):
    families = [TOY, *catalogue.families()]
    monkeypatch.setattr(catalogue, "families", lambda: families)


def saved_toy(folder, tokenizer=None):
    save_model(Model(ModelCard("toy", {"inputs": 3, "classes": 2}, tokenizer, None), WEIGHTS), folder)
    return folder


@pytest.mark.parametrize("learn", [lambda words: None, learn_word_pieces, learn_byte_pairs, learn_clip_pairs])
def test_it_is_exported_and_converted_back_with_any_tokeniser_or_none(learn, export, tmp_path, capsys):
    folder = saved_toy(tmp_path / "model", learn(["red", "red", "dog"]))
    out = export(folder)
    np.testing.assert_equal(read_tensors(out / "pytorch_model.bin"), TENSORS)
    assert json.loads((out / "config.json").read_text()) == {"model_type": "toy", "inputs": 3, "classes": 2}

    assert cli.main(["convert", str(out), str(tmp_path / "again")]) == 0
    again = read_model(tmp_path / "again")
    assert again.card == read_model(folder).card
    np.testing.assert_equal(again.weights, WEIGHTS)
    np.testing.assert_equal(read_tensors(export(tmp_path / "again", out="twice") / "model.safetensors"), TENSORS)
    assert capsys.readouterr().err == ""


def test_another_programs_file_is_known_by_its_tensors_once_it_has_a_config(tmp_path):
    save_file(TENSORS, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="has no valid inputs"):
        convert(str(tmp_path), [TOY], Hints(kind="toy"))
    (tmp_path / "config.json").write_text('{"inputs": 3}')
    np.testing.assert_equal(convert(str(tmp_path), [TOY], Hints()).weights, WEIGHTS)

    save_file({"fc.weight": TENSORS["fc.weight"]}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"not a model of a known kind \(toy\)"):
        convert(str(tmp_path), [TOY], Hints())


def test_a_family_that_needs_a_tokeniser_takes_the_usual_one_for_its_size(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class TextConfig(ToyConfig):
        vocab_size: int = 100

    tokenizer = learn_word_pieces(["a dog"])
    tokenizer.save(tmp_path / "usual")
    usual = {99: str(tmp_path / "absent"), 100: str(tmp_path / "usual")}
    family = dataclasses.replace(TOY, config_type=TextConfig, tokenizer_type=WordPiece, usual_tokenizers=usual)
    save_file(TENSORS, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"inputs": 3}')
    assert convert(str(tmp_path), [family], Hints()).card.tokenizer == tokenizer

    (tmp_path / "config.json").write_text('{"inputs": 3, "vocab_size": 4}')
    with pytest.raises(UserError, match="but the model has only 4"):
        convert(str(tmp_path), [family], Hints(tokenizer=usual[100]))


@pytest.mark.parametrize(("layout", "reason"), [("transformers", "has no backbone"), ("other", "has only one layout")])
def test_a_layout_that_it_lacks_is_refused(layout, reason, export, tmp_path, capsys):
    export(saved_toy(tmp_path / "model"), "--layout", layout, status=2)
    assert reason in capsys.readouterr().err


def test_a_family_needs_a_key_table_or_its_hooks():
    with pytest.raises(TypeError, match="needs a key_table"):
        ModelFamily("toy", ToyConfig, Toy)
