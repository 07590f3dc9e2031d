"""The PyTorch baseline of Oscar's benchmarks, on batches that the benchmarks pad, gives the original's values."""

import json
import types

import numpy as np
import pytest
from safetensors.numpy import load_file

from benchmarks.oscar_batches import padded
from vlp_jax.data.regions import Regions
from vlp_jax.recipes.oscar.tasks import Lengths
from vlp_jax.regiontext.packs import Example

pytestmark = pytest.mark.torch

RENAMED = {
    "bert.img_embedding.": "regions.",
    "bert.LayerNorm.": "region_norm.",
    "cls.predictions.bias": "decoder.bias",
    "cls.predictions.": "",
}


@pytest.fixture
def original(golden):
    import torch
    from transformers import BertConfig

    from benchmarks.torch_decoding import Decoding
    from benchmarks.torch_oscar import Oscar

    folder = golden / "oscar" / "caption"
    meta, case = json.loads((folder / "meta.json").read_text()), load_file(folder / "case.safetensors")
    config, sizes, weights = meta["config"], meta["lengths"], {}
    for name, weight in load_file(folder / "weights.safetensors").items():
        for theirs, ours in RENAMED.items():
            name = name.replace(theirs, ours)
        if "pooler" not in name:
            weights[name] = torch.from_numpy(weight)
    model = Oscar(BertConfig(**config), config["img_feature_dim"], config["img_layer_norm_eps"])
    model.load_state_dict(weights)
    lengths = Lengths(sizes["max_seq_length"], sizes["max_seq_a_length"], sizes["max_gen_length"])
    symbols = [meta["special_ids"][name] for name in ("[CLS]", "[SEP]", "[MASK]")]

    def batch(name):
        arrays = padded(list(examples(case, name)), lengths, sizes["max_img_seq_length"])
        np.testing.assert_array_equal(arrays["mask"], case[f"{name}/attention_mask"])
        return {key: torch.from_numpy(array) for key, array in arrays.items()}

    def decoding(lanes):
        return Decoding(lanes, lengths.generated, max(lengths.caption, lengths.generated), *symbols)

    return types.SimpleNamespace(model=model, case=case, batch=batch, decoding=decoding)


def examples(case, name):
    for row, ids in enumerate(case[f"{name}/input_ids"]):
        real = case[f"{name}/attention_mask"][row].diagonal() == 1
        text, features = real[: len(ids)], case[f"{name}/img_feats"][row][real[len(ids) :]]
        regions = Regions(features[:, :-6], features[:, -6:-2], sizes_R2=features[:, -2:])
        scored = labels = None
        if f"{name}/masked_ids" in case:
            scored = np.flatnonzero(case[f"{name}/masked_pos"][row])
            labels = case[f"{name}/masked_ids"][row][: len(scored)]
        yield Example(row, ids[text], regions, scored, labels, parts=case[f"{name}/token_type_ids"][row][text])


def test_cross_entropy(original):
    loss = original.model("caption", original.batch("batch0"))
    assert loss.item() == pytest.approx(original.case["xe/loss"], abs=1e-4)


def test_beam_search(original):
    from benchmarks.torch_decoding import beam_search

    scores, ids = zip(*beam_search(original.model, original.batch("gen"), original.decoding(5)), strict=True)
    assert list(ids) == [np.trim_zeros(row, "b").tolist() for row in original.case["beam5/ids"][:, 0]]
    np.testing.assert_allclose(scores, original.case["beam5/logprob"][:, 0], atol=1e-4)


def test_self_critical_step_over_history_states(original, monkeypatch):
    import torch

    from benchmarks import torch_decoding

    case, batch = original.case, original.batch("gen")
    drawn, images = torch.from_numpy(case["scst/drawn_ids"]), len(batch["ids"])
    decoding = original.decoding(len(drawn) // images)
    log_prob, _ = torch_decoding.draw(original.model, batch, decoding, lambda _, position: drawn[:, position])
    np.testing.assert_allclose(log_prob.detach(), case["scst/logprob"], atol=1e-4)

    chunks = []

    def recorded(logits, position):
        if position == 1:
            first = sum(map(len, chunks))
            chunks.append(drawn[first : first + len(logits)])
        return chunks[-1][:, position]

    monkeypatch.setattr(torch_decoding, "_at_random", recorded)
    batch["advantage"] = torch.from_numpy(case["scst/reward"].reshape(images, -1) - case["scst/greedy_reward"][:, None])
    loss, _ = torch_decoding.self_critical(original.model, batch, decoding, torch.autocast("cpu", enabled=False))
    assert loss.item() == pytest.approx(case["scst_greedy/loss"], abs=1e-4)
    gradient = original.model.regions.weight.grad
    np.testing.assert_allclose(gradient, case["scst_greedy/grad/bert.img_embedding.weight"], atol=1e-4)
