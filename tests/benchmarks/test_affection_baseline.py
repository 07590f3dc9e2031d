"""The PyTorch baseline of the `affection` benchmark, on a batch that the benchmark pads, gives the original's loss."""

import json
import re

import pytest

from benchmarks.affection import collate
from tests.parity.recorded import close
from tests.parity.test_affection import Case, examples_of

pytestmark = pytest.mark.torch

RENAMED = {
    r"classifier\.(\w+)_classifier\.main": r"heads.\1",
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
    r"loss_fct\.(\w+)_loss_fct\.weight": r"\1_weights",
}


def test_the_baseline_gives_the_originals_loss(golden):
    import torch
    from transformers import BertConfig

    from benchmarks.torch_affection import Affection

    case, weights = Case(golden / "affection", "max-pooling-masked"), {}
    for name, tensor in case.tensors.items():
        for theirs, ours in RENAMED.items():
            name = re.sub(theirs, ours, name)
        weights[name] = torch.from_numpy(tensor)
    weights.pop("bert.embeddings.position_ids", None)
    model = Affection(BertConfig(**json.loads((golden / "affection/backbone/meta.json").read_text())["config"])).eval()
    model.load_state_dict(weights)
    expected = case.case["solo/fine_emotion_loss"] + case.case["solo/sentiment_loss"]
    for row, example in enumerate(examples_of(case.config, case.under("in/"), case.widths)):
        if expected[row]:
            batch = {name: torch.from_numpy(array) for name, array in collate([example] * 2).items()}
            close(model("affection", batch).item(), expected[row])
