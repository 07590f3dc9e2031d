"""The PyTorch baseline of VLP-MABSA's benchmarks, on batches that the benchmarks pad, gives the original's values."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from benchmarks.mabsa_batches import for_decoding, for_training
from tests.parity.test_mabsa import PREFIXES, PRETRAINING, Case

pytestmark = pytest.mark.torch

RENAMED = {
    "encoder.embed_images.linear.": "regions.",
    "encoder.": "bart.encoder.",
    "mlm_decoder.decoder.": "bart.decoder.",
    "mlm_decoder.final_logits_bias": "mlm_bias",
    "anp_generate_decoder.final_logits_bias": "anp_bias",
    "span_decoder.encoder_mlp.": "pointer_head.",
    "mrm_decoder.mrm_head.dense.": "mrm_head.0.",
    "mrm_decoder.mrm_head.out_proj.": "mrm_head.2.",
    "senti_decoder.senti_head.dense.": "sentiment_head.0.",
    "senti_decoder.senti_head.out_proj.": "sentiment_head.2.",
}


@pytest.fixture(scope="module")
def case(golden, tmp_path_factory):
    return Case(golden / "mabsa", tmp_path_factory.mktemp("mabsa"))


@pytest.fixture
def model(case):
    from transformers import BartConfig

    from benchmarks.torch_mabsa import Mabsa

    config, weights = case.meta["config"], {}
    for name, weight in tensors(load_file(case.folder / "weights.safetensors")).items():
        theirs = next(prefix for prefix in RENAMED if name.startswith(prefix))
        weights[name.replace(theirs, RENAMED[theirs], 1)] = weight.squeeze(0)
    for tied in ("bart.shared.weight", "bart.decoder.embed_tokens.weight"):
        weights[tied] = weights["bart.encoder.embed_tokens.weight"]
    sizes = BartConfig(**config, vocab_size=config["embedding_rows"])
    model = Mabsa(sizes, config["image_feature_size"], config["num_labels"])
    model.load_state_dict(weights)
    return model.eval()


def tensors(arrays):
    import torch

    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def test_base_size_is_the_originals():
    import torch

    from benchmarks import tweet_like
    from benchmarks.torch_mabsa import Mabsa, base_config

    with torch.device("meta"):
        model = Mabsa(base_config(tweet_like.CONTENT.vocab_size, tweet_like.LAYERS), 2048, tweet_like.CONTENT.classes)
    assert sum(parameter.numel() for parameter in model.parameters()) == 144_608_324


@pytest.mark.parametrize("name", PRETRAINING)
def test_batches_losses_and_gradients(case, model, name):
    task = case.task(case.recipe(name), name)
    batch, recorded = for_training(task, np.arange(len(task)), np.random.default_rng(0)), task.recorded
    np.testing.assert_array_equal(batch["ids"], recorded["input_ids"])
    if name in PREFIXES:
        np.testing.assert_array_equal(batch["fed"], recorded[f"{PREFIXES[name]}_decoder_input_ids"])
    else:
        assert batch["fed"].shape == recorded["labels"][:, :-1].shape

    loss = model(task.objective, tensors(batch))
    loss.backward()
    assert loss.item() == pytest.approx(case.case[f"{name}.loss"], abs=1e-4)
    norms = dict(zip(case.meta["pretrain_param_names"], case.case[f"{name}.grad_norms"], strict=True))
    assert model.bart.shared.weight.grad.norm().item() == pytest.approx(norms["encoder.embed_tokens.weight"], rel=1e-3)


@pytest.mark.parametrize(
    ("key", "setting", "sharpness"),
    [("aesc", "beam4", 1), ("aesc", "beam4_short", 1), ("flat25", "beam2", 0.25), ("flat10", "beam4", 0.1)],
)
def test_beam_search(case, model, key, setting, sharpness):
    from benchmarks.torch_pointer_search import beam_search

    for parameter in model.requires_grad_(False).bart.decoder.layers[-1].final_layer_norm.parameters():
        parameter *= sharpness
    inputs, options = case.recipe("aesc").inputs("train"), case.meta["generation_settings"][setting]
    for number in (0, 1):
        batch = tensors(for_decoding(inputs, case.posts("aesc", number)))
        best = beam_search(model, batch, options["num_beams"], options["max_len"], options["max_len_a"])
        assert [classes for _, classes in best] == case.bodies(f"{key}.b{number}.pred_{setting}")
