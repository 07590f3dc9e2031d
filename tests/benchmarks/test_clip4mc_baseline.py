"""The PyTorch baseline of CLIP4MC's benchmarks gives the original's loss, and the reward of its logits."""

import re

import numpy as np
import pytest

from tests.parity.recorded import Recording, close
from vlp_jax import catalogue
from vlp_jax.weights.convert import Hints, convert

pytestmark = pytest.mark.torch

RENAMED = {
    "image/stem/kernel": "patches/weight",
    "image/stem/first": "first",
    "image/stem/norm": "stem_norm",
    "text/stem/words": "words/weight",
    "head/projection": "projection/kernel",
    "(stem|head)/": "",
    r"(image|text)/layer_(\d+)": r"\1/blocks/\2",
    r"(blocks/\d+)/attention/output": r"\1/self_attn/out_proj",
    r"(blocks/\d+)/attention/(.)\w+": r"\1/self_attn/\2_proj",
    r"(blocks/\d+)/attention_norm": r"\1/layer_norm1",
    r"(blocks/\d+)/ffn_norm": r"\1/layer_norm2",
    r"(blocks/\d+)/ffn_in": r"\1/mlp/fc1",
    r"(blocks/\d+)/ffn_out": r"\1/mlp/fc2",
    "temporal/positions": "times",
    "temporal/norm": "temporal_norm",
    "temporal/layer_": "temporal/",
    "/attention/": "/",
    "video_adapter/residual": "residual",
    "video_adapter/linear_0": "adapter/0",
    "video_adapter/linear_1": "adapter/2",
}


def test_the_loss_and_the_reward(golden):
    import torch

    from benchmarks.torch_clip4mc import Clip4mc, Rewarder

    recorded, state = Recording(golden / "clip4mc" / "model"), {}
    for path, weight in convert(
        str(recorded.folder / "weights.safetensors"), catalogue.families(), Hints()
    ).weights.items():
        for ours, theirs in RENAMED.items():
            path = re.sub(ours, theirs, path)
        weight = weight.T if path.endswith("kernel") else weight.transpose(3, 2, 0, 1) if weight.ndim == 4 else weight
        state[re.sub("/(kernel|scale)$", "/weight", path).replace("/", ".")] = torch.tensor(weight)
    model = Clip4mc(recorded.meta["config"])
    model.load_state_dict(state)
    batch = {name.removeprefix("swap/"): torch.tensor(value) for name, value in recorded.case.items()}
    with torch.no_grad():
        close(model("", batch), batch["loss"])
        task = int(batch["logits"][0].argmax())
        rewarder = Rewarder(model, batch["text"].roll(-task, 0), batch["video"].shape[1])
        expected = (batch["logits"].softmax(1)[:, task] - 1 / len(batch["text"])).clamp(0)
        close(rewarder.whole(batch["video"]), expected)
        rewarder.whole(batch["video"].roll(1, 1))
        close(rewarder.cached(batch["video"][:, -1:]), expected)
    assert np.any(expected.numpy())
