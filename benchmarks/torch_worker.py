"""Runs a baseline in a process of its own, which needs nothing of vlp_jax. Its argument is the sizes, as JSON.

Each line of its input is a JSON list: a task, and the files of its batches. It answers with the seconds and a result.
"""

import functools
import json
import sys
import time
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import BertConfig

from benchmarks import torch_clip4mc, torch_decoding, torch_mabsa, torch_models, torch_pointer_search
from benchmarks.memory import release_memory
from benchmarks.torch_affection import Affection
from benchmarks.torch_oscar import Oscar


class AdamW:
    """The originals' update, a tensor at a time and in place."""

    def __init__(self, model: nn.Module, beta2: float = 0.98, decay: float = 0.01) -> None:
        self._parameters, self._beta2, self._decay = dict(model.named_parameters()), beta2, decay
        self._state: dict[str, list[Any]] = {}

    def step(self, rate: float = 5e-5, beta1: float = 0.9) -> None:
        beta2 = self._beta2
        with torch.no_grad():
            for name, p in self._parameters.items():
                if p.grad is None:
                    continue
                if name not in self._state:
                    self._state[name] = [0, torch.zeros_like(p), torch.zeros_like(p)]
                self._state[name][0] += 1
                count, first, second = self._state[name]
                first.mul_(beta1).add_(p.grad, alpha=1 - beta1)
                second.mul_(beta2).addcmul_(p.grad, p.grad, value=1 - beta2)
                p.addcdiv_(
                    first, second.sqrt().add_(1e-6), value=-rate * (1 - beta2**count) ** 0.5 / (1 - beta1**count)
                )
                if self._decay and p.ndim > 1:
                    p.mul_(1 - rate * self._decay)


def _model(sizes: dict[str, Any]) -> Any:
    if sizes["model"] == "Clip4mc":
        return torch_clip4mc.Clip4mc(torch_clip4mc.base_sizes(sizes["layers"]))
    if sizes["model"] == "Mabsa":
        bart = torch_mabsa.base_config(sizes["vocab_size"], sizes["layers"])
        return torch_mabsa.Mabsa(bart, sizes["feature_width"], sizes["classes"])
    config = BertConfig(vocab_size=sizes["vocab_size"], num_hidden_layers=sizes["layers"])
    if sizes["model"] == "Affection":
        return Affection(config)
    if sizes["model"] == "Oscar":
        return Oscar(config, sizes["feature_width"] + 6)  # A region's row ends with its box.
    return getattr(torch_models, sizes["model"])(config, sizes["feature_width"], sizes["classes"])


def _endless_decoding(model: Oscar, batch: dict[str, Any]) -> torch_decoding.Decoding:
    """Takes the settings out of the batch, and keeps the model from ending a caption early."""
    decoding = torch_decoding.Decoding(*batch.pop("decoding").tolist())
    model.decoder.bias.data[decoding.end] = -1e4
    return decoding


def _endless_search(model: torch_mabsa.Mabsa, batch: dict[str, Any]) -> list[torch_pointer_search.Hypothesis]:
    """Keeps the model from ending before the limit, in the way of `equal_lengths.never_close`."""
    model.bart.decoder.layers[-1].final_layer_norm.bias.fill_(1)
    model.bart.shared.weight[torch_mabsa.END] = -1
    beams, max_len = batch["search"].tolist()
    return torch_pointer_search.beam_search(model, batch, beams, max_len, max_len_a=0)


def main() -> None:
    sizes = json.loads(sys.argv[1])
    device, dtype = torch.device(sizes["device"]), getattr(torch, sizes["dtype"])
    model = _model(sizes).to(device)
    # VLP-MABSA's pre-training has neither weight decay nor clipping, and BertAdam does its own.
    own: dict[str, Any] = {"Mabsa": functools.partial(AdamW, beta2=0.999, decay=0), "Clip4mc": torch_clip4mc.BertAdam}
    optimizer, rewarders = own.get(sizes["model"], AdamW)(model), list[torch_clip4mc.Rewarder]()
    autocast = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)

    def update(loss: Any) -> dict[str, float]:
        if sizes["model"] not in own:
            nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        model.zero_grad(set_to_none=False)  # As before PyTorch 2, which is what the published recipes ran on.
        return {"result": loss.item()}  # Waits for the device.

    def run(task: str, batches: list[dict[str, Any]]) -> dict[str, float]:
        if task == "release":
            release_memory()
            return {"result": 0.0}
        if task == "retrieve":
            with torch.no_grad(), autocast:
                return {"result": model.eval().retrieve(batches).item()}
        (batch,) = batches
        if task == "beam_search":
            with torch.no_grad(), autocast:
                best = torch_decoding.beam_search(model.eval(), batch, _endless_decoding(model, batch))
            return {"result": sum(score for score, _ in best), "fewest_tokens": min(len(ids) for _, ids in best) - 1}
        if task == "pointer_search":
            with torch.no_grad(), autocast:
                best = _endless_search(model.eval(), batch)
            return {"result": sum(score for score, _ in best), "fewest_tokens": min(len(ids) for _, ids in best)}
        if task in ("whole", "cached"):
            with torch.no_grad(), autocast:
                if not rewarders:
                    rewarders.append(torch_clip4mc.Rewarder(model.eval(), batch["text"], batch["video"].shape[1]))
                return {"result": getattr(rewarders[0], task)(batch["video"]).sum().item()}
        if task == "scst":
            loss, fewest = torch_decoding.self_critical(model, batch, _endless_decoding(model, batch), autocast)
            return update(loss) | {"fewest_tokens": fewest}
        with autocast:
            loss = model.train()(task, batch)
        loss.backward()
        return update(loss)

    print(json.dumps({"torch": torch.__version__}), flush=True)
    for task, *paths in map(json.loads, sys.stdin):
        batches = [{name: torch.from_numpy(a).to(device) for name, a in np.load(path).items()} for path in paths]
        began = time.perf_counter()
        answer = run(task, batches)
        print(json.dumps({"seconds": time.perf_counter() - began} | answer), flush=True)


if __name__ == "__main__":
    main()
