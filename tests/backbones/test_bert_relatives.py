"""RoBERTa, XLM-R and DistilBERT convert, export and start a run, and equal `transformers` all the way."""

import json

import numpy as np
import pytest

from tests.made_up_encoders import byte_level, encoder_folder, saved, unigram
from vlp_jax import cli
from vlp_jax.backbones.bert.model import BertConfig
from vlp_jax.backbones.bert.weights import BERT
from vlp_jax.errors import UserError
from vlp_jax.nn.parameters import variables
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.train.starting import MULTILINGUAL_ENCODER, open_start
from vlp_jax.weights.torch_files import read_tensors

TEXTS = [
    "A naïve Dog's frisbee-catching, 3.5m up!",
    "Ein Mädchen läuft .",
    "Собака бежит по снегу",
    "一只狗\uff0c在跑。",
]
TYPES = ["roberta", "xlm-roberta", "camembert", "distilbert"]


def states(config, weights, ids):
    def run(network):
        return network.trunk(np.array(ids), np.arange(len(ids)), np.ones((1, len(ids)), int))

    return np.asarray(BERT.build(config).apply(variables(weights), method=run))


def assert_equals_transformers(name, theirs, text):
    """Compare the start of a run, from the text on."""
    import torch
    import transformers

    start = open_start(name, [BERT])
    tokenizer = start.card.word_pieces
    ids = [tokenizer.cls_id, *tokenizer.encoder()([text])[0], tokenizer.sep_id]
    inputs = transformers.AutoTokenizer.from_pretrained(theirs)(text, return_tensors="pt")
    assert inputs["input_ids"].tolist() == [ids]
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(theirs)(**inputs).last_hidden_state[0].numpy()
    np.testing.assert_allclose(states(start.config_as(BERT), start.weights, ids), expected, atol=1e-4)


def torch_folder(folder, model_type, with_head=True):
    import torch
    import transformers

    tokenizer = saved((byte_level if model_type == "roberta" else unigram)(TEXTS), folder)
    tokenizer.save(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 66}
    if model_type == "distilbert":
        sizes |= {"hidden_dim": 24}
    else:
        sizes |= {"intermediate_size": 24, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **sizes)
    torch.manual_seed(0)
    model = (transformers.AutoModelForMaskedLM if with_head else transformers.AutoModel).from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return str(folder)


@pytest.mark.torch
@pytest.mark.parametrize("with_head", [True, False])
@pytest.mark.parametrize("model_type", TYPES)
def test_it_converts_verifies_and_exports(model_type, with_head, tmp_path):
    source, model = torch_folder(tmp_path / "source", model_type, with_head), str(tmp_path / "model")
    assert cli.main(["convert", source, model, "--verify"]) == 0
    for out, flags in {"exact": [], "by_table": ["--layout", "transformers"]}.items():
        assert cli.main(["export", model, "--out", str(tmp_path / out), *flags]) == 0
        assert_equals_transformers(model, str(tmp_path / out), TEXTS[0])
        before, after = (read_tensors(tmp_path / name / "model.safetensors") for name in ("source", out))
        assert all(np.array_equal(after[name], before[name]) for name in before)
        assert load_model(str(tmp_path / out), [BERT]).card.config == load_model(model, [BERT]).card.config


@pytest.mark.torch
@pytest.mark.parametrize("model_type", ["roberta", "distilbert"])
def test_the_head_predicts_the_same_words(model_type, tmp_path):
    import torch
    import transformers

    source, ids = torch_folder(tmp_path, model_type), [0, 9, 20, 7, 2]
    model = load_model(source, [BERT])
    config = BERT.config_of(model.card)
    inputs = states(config, model.weights, ids), model.weights["trunk/embeddings/words"]
    logits = BERT.build(config).apply(variables(model.weights), method=lambda network: network.mlm_head(*inputs))
    expected = transformers.AutoModelForMaskedLM.from_pretrained(source)(torch.tensor([ids])).logits[0]
    np.testing.assert_allclose(logits, expected.detach().numpy(), atol=1e-4)


@pytest.mark.torch
@pytest.mark.parametrize("model_type", ["roberta", "distilbert"])
def test_the_trunk_of_a_system_exports_to_transformers(model_type, tiny_model, tmp_path):
    source = torch_folder(tmp_path / "source", model_type)
    model = tiny_model("oscar_caption", {"init": source, "model.trim_vocabulary": True, "model.max_seq_length": 50})
    assert cli.main(["export", model, "--out", str(tmp_path / "out"), "--layout", "transformers"]) == 0
    assert_equals_transformers(str(tmp_path / "out"), str(tmp_path / "out"), "a red dog")


@pytest.mark.hub
@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "distilbert/distilbert-base-uncased",
        MULTILINGUAL_ENCODER,
    ],
)
def test_real_weights_equal_transformers(name, hub_model):
    assert_equals_transformers(hub_model(name), name, " ".join(TEXTS))


@pytest.mark.parametrize("model_type", ["roberta", "distilbert"])
def test_a_run_starts_from_a_plain_bert_that_computes_the_same(model_type, tmp_path):
    name = encoder_folder(tmp_path / "model", saved(unigram(TEXTS), tmp_path / "hub"), model_type)
    model, start, ids = load_model(name, [BERT]), open_start(name, [BERT]), [0, 9, 20, 7, 2]
    plain = start.config_as(BERT)
    assert (plain.model_type, plain.token_types, plain.padding_id) == ("bert", 2, model_type == "roberta")
    expected = states(BERT.config_of(model.card), model.weights, ids)
    np.testing.assert_allclose(states(plain, start.weights, ids), expected, atol=1e-6)


@pytest.mark.parametrize("model_type", ["roberta", "distilbert"])
def test_a_file_without_a_config_is_known_by_its_tensors(model_type, tmp_path):
    name, out = (
        encoder_folder(tmp_path / "model", saved(unigram(TEXTS), tmp_path / "hub"), model_type),
        tmp_path / "out",
    )
    assert cli.main(["export", name, "--out", str(out)]) == 0
    for file in ("config.json", "vlp_jax.json"):
        (out / file).unlink()
    assert load_model(str(out), [BERT]).card.config == load_model(name, [BERT]).card.config | {"heads": 1}


def test_another_architecture_is_refused(tmp_path):
    name, out = encoder_folder(tmp_path / "model", saved(unigram(TEXTS), tmp_path / "hub")), tmp_path / "out"
    assert cli.main(["export", name, "--out", str(out)]) == 0
    (out / "config.json").write_text(json.dumps({"model_type": "mpnet"}))
    with pytest.raises(UserError, match=r"is a mpnet model.*Choose a BERT, RoBERTa"):
        load_model(str(out), [BERT])


def test_an_index_still_knows_its_model_by_the_config():
    assert repr(BertConfig(9, 8, 1, 2, 4)).endswith("token_types=2, activation='gelu', norm_eps=1e-12, init_std=0.02)")
