"""Runs a baseline in a process of its own, which needs nothing of vlp_jax. Its argument is the sizes, as JSON.

Each line of its input is a JSON object, as `baseline.Baseline` writes it, and is answered by one.
"""

import functools
import json
import os
import sys
import time
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import BertConfig

from benchmarks import (
    torch_clip4mc,
    torch_compiling,
    torch_decoding,
    torch_mabsa,
    torch_models,
    torch_pointer_search,
    torch_siglip,
)
from benchmarks.memory import peak_resident_bytes, release_memory
from benchmarks.torch_affection import Affection
from benchmarks.torch_oscar import Oscar

_RATE, _BETA1 = 5e-5, 0.9


class AdamW:
    """The originals' update, a tensor at a time and in place."""

    def __init__(self, model: nn.Module, beta2: float = 0.98, decay: float = 0.01) -> None:
        self._parameters, self._beta2, self._decay = dict(model.named_parameters()), beta2, decay
        self._state: dict[str, list[Any]] = {}

    def step(self) -> None:
        with torch.no_grad():
            for name, p in self._parameters.items():
                if p.grad is None:
                    continue
                if name not in self._state:
                    self._state[name] = [0, torch.zeros_like(p), torch.zeros_like(p)]
                self._state[name][0] += 1
                count, first, second = self._state[name]
                self.update(p, p.grad, first, second, -_RATE * (1 - self._beta2**count) ** 0.5 / (1 - _BETA1**count))

    def update(self, p: Any, grad: Any, first: Any, second: Any, size: Any) -> None:
        first.mul_(_BETA1).add_(grad, alpha=1 - _BETA1)
        second.mul_(self._beta2).addcmul_(grad, grad, value=1 - self._beta2)
        p.addcdiv_(first, second.sqrt().add_(1e-6), value=size)
        if self._decay and p.ndim > 1:
            p.mul_(1 - _RATE * self._decay)


def _model(sizes: dict[str, Any]) -> Any:
    if sizes["model"] == "Clip4mc":
        return torch_clip4mc.Clip4mc(torch_clip4mc.base_sizes(sizes["layers"]))
    if sizes["model"] == "Siglip":
        return torch_siglip.Siglip(sizes["vocab_size"], sizes["layers"])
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


class Worker:
    def __init__(self, sizes: dict[str, Any]) -> None:
        self._device, dtype = torch.device(sizes["device"]), getattr(torch, sizes["dtype"])
        if self._device.type == "cuda":
            torch.set_float32_matmul_precision("high")  # TF32, which XLA uses too.
        self._model, self._dtype = _model(sizes).to(self._device), dtype
        # VLP-MABSA's pre-training has neither weight decay nor clipping, and BertAdam does its own.
        own: dict[str, Any] = {
            "Mabsa": functools.partial(AdamW, beta2=0.999, decay=0),
            "Clip4mc": torch_clip4mc.BertAdam,
        }
        self._optimizer, self._clips = own.get(sizes["model"], AdamW)(self._model), sizes["model"] not in own
        self._autocast = torch.autocast(self._device.type, dtype, enabled=dtype != torch.float32)
        self._regions = torch_compiling.Regions(self._model, self._optimizer) if sizes["compiled"] else None
        # On a GPU, a launch for each tensor would hold back the compiled side. Its users would take PyTorch's own.
        fusing = sizes["compiled"] and self._device.type == "cuda" and sizes["model"] != "Clip4mc"
        self._is_modern = sizes["model"] == "Siglip"  # It has no original, so both its sides take PyTorch's own.
        fusing = fusing or self._is_modern
        self._fused = torch.optim.AdamW(self._model.parameters(), _RATE, fused=True) if fusing else None
        self._compiled = False
        self._rewarder: torch_clip4mc.Rewarder | None = None

    def answer(self, task: str, paths: list[str], compiled: bool, repeats: int) -> dict[str, float]:
        """The device is awaited only after the last of the repeats."""
        batches = [{name: torch.from_numpy(a).to(self._device) for name, a in np.load(p).items()} for p in paths]
        self._compiled = compiled
        if self._regions:
            self._regions.switch(compiled)
        graphs, began = torch_compiling.graphs(), self._now()
        for _ in range(repeats):
            found = self._run(task, [dict(batch) for batch in batches])
        seconds = (self._now() - began) / repeats
        if compiled and not torch_compiling.graphs():
            raise RuntimeError("torch.compile compiled nothing. Unset TORCHDYNAMO_DISABLE, or give --no-compile.")
        on_cpu = self._device.type == "cpu"
        return {name: float(value) for name, value in found.items()} | {
            "seconds": seconds,
            "new_graphs": torch_compiling.graphs() - graphs,
            "compile_seconds": torch_compiling.seconds(),
            "cache_hits": torch_compiling.cache_hits(),
            "peak_bytes": peak_resident_bytes() if on_cpu else torch.cuda.max_memory_allocated(),
        }

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def _run(self, task: str, batches: list[dict[str, Any]]) -> dict[str, Any]:
        model = self._model
        if task == "release":
            release_memory()
            torch.cuda.empty_cache()  # Other cases may share the GPU until this one is timed.
            return {"result": 0.0}
        if task == "ceiling":
            return {"result": self._matmul_flops()}
        if task in ("retrieve", "beam_search", "pointer_search", "whole", "cached"):
            with torch.no_grad(), self._autocast:
                return self._infer(model.eval(), task, batches)
        if task == "scst":
            (batch,) = batches
            loss, fewest = torch_decoding.self_critical(model, batch, _endless_decoding(model, batch), self._autocast)
            began = self._now()
            self._update()
            return {"result": loss, "fewest_tokens": fewest, "update_seconds": self._now() - began}
        model.train()
        for batch in batches:  # Their gradients add up.
            with self._autocast:
                loss = model(task, batch)
            loss.backward()
        self._update()
        return {"result": loss.detach()}

    def _matmul_flops(self) -> float:
        """Return the best rate of the product that `flops.matmul_flops` times on our side."""
        size, queued = (4096, 1) if self._device.type == "cpu" else (8192, 10)
        matrix, times = torch.randn(size, size, dtype=self._dtype, device=self._device), []
        for _ in range(4):
            began = self._now()
            for _ in range(queued):
                matrix @ matrix
            times.append((self._now() - began) / queued)
        return 2 * len(matrix) ** 3 / min(times)

    def _infer(self, model: Any, task: str, batches: list[dict[str, Any]]) -> dict[str, Any]:
        if task == "retrieve":
            return {"result": model.retrieve(batches)}
        (batch,) = batches
        if task == "beam_search":
            best = torch_decoding.beam_search(model, batch, _endless_decoding(model, batch))
            return {"result": sum(score for score, _ in best), "fewest_tokens": min(len(ids) for _, ids in best) - 1}
        if task == "pointer_search":
            best = _endless_search(model, batch)
            return {"result": sum(score for score, _ in best), "fewest_tokens": min(len(ids) for _, ids in best)}
        self._rewarder = self._rewarder or torch_clip4mc.Rewarder(model, batch["text"], batch["video"].shape[1])
        return {"result": getattr(self._rewarder, task)(batch["video"]).sum()}

    def _update(self) -> None:
        if self._clips:
            nn.utils.clip_grad_norm_(self._model.parameters(), 5.0)
        if self._fused and (self._compiled or self._is_modern):
            self._fused.step()
            self._model.zero_grad()
        else:
            self._optimizer.step()
            self._model.zero_grad(set_to_none=False)  # The published recipes ran on PyTorch before 2.


def main() -> None:
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # What a compiler prints must not pass for an answer.
        worker = Worker(json.loads(sys.argv[1]))
        for line in sys.stdin:
            print(json.dumps(worker.answer(**json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main()
