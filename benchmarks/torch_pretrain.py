"""The baseline: LightningDOT pre-training in eager PyTorch, on transformers' layers, organised as the original is.

It runs as its own process, with the sizes as JSON in its argument, and needs nothing of vlp_jax. For each line
"TASK BATCH.npz" on its input it takes a step, and answers with the seconds and the loss.
"""

import json
import sys
import time
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from transformers import BertConfig, BertModel


def _mlp(width: int, inner: int, *tail: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Linear(width, inner), nn.GELU(), nn.LayerNorm(inner, eps=1e-12), *tail)


class Towers(nn.Module):
    def __init__(self, config: BertConfig, feature_width: int, classes: int) -> None:
        super().__init__()
        width = config.hidden_size
        self.text, self.image = BertModel(config), BertModel(config)
        self.features, self.geometry = nn.Linear(feature_width, width), nn.Linear(7, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width, eps=1e-12) for _ in range(3))
        self.mask = nn.Embedding(2, feature_width, padding_idx=0)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.projections = nn.ModuleList(_mlp(width, 2 * width, nn.Linear(2 * width, width)) for _ in range(2))
        self.mlm, self.mlm_bias = _mlp(width, width), nn.Parameter(torch.zeros(config.vocab_size))
        self.mrfr, self.mrfr_bias = _mlp(width, width), nn.Parameter(torch.zeros(feature_width))
        self.mrc = _mlp(width, width, nn.Linear(width, classes))

    def forward(self, task: str, batch: dict[str, Any]) -> Any:
        text = self.text(input_ids=batch["ids"], attention_mask=batch["text_mask"]).last_hidden_state
        image = self._image(batch)
        text_vector, image_vector = self.projections[0](text[:, 0]), self.projections[1](image[:, 0])
        if task == "itm":
            scores, own = text_vector @ image_vector.T, torch.arange(len(text), device=text.device)
            return (functional.cross_entropy(scores, own) + functional.cross_entropy(scores.T, own)) / 2
        if task == "mlm":
            scored = batch["labels"] >= 0
            states = self.mlm((text + image[:, :1])[scored])
            logits = functional.linear(states, self.image.embeddings.word_embeddings.weight, self.mlm_bias)
            return functional.cross_entropy(logits, batch["labels"][scored])
        states = (image + text[:, :1])[:, 1:][batch["hidden"]]
        if task == "mrfr":
            return functional.mse_loss(self.mrfr(states) @ self.features.weight + self.mrfr_bias, batch["targets"])
        return functional.kl_div(self.mrc(states).log_softmax(-1), batch["targets"], reduction="none").mean()

    def _image(self, batch: dict[str, Any]) -> Any:
        features = batch["features"] + self.mask(batch["hidden"].long()) if "hidden" in batch else batch["features"]
        regions = self.norms[0](self.features(features)) + self.norms[1](self.geometry(batch["geometry"]))
        regions = self.dropout(self.norms[2](regions + self.image.embeddings.token_type_embeddings.weight[1]))
        token = self.image.embeddings(input_ids=batch["ids"][:, :1])
        mask = (1.0 - batch["region_mask"][:, None, None].float()) * -10000
        return self.image.encoder(torch.cat([token, regions], 1), attention_mask=mask).last_hidden_state


class AdamW:
    """The originals' update, a tensor at a time and in place."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = dict(model.named_parameters())
        self._state: dict[str, list[Any]] = {}

    def step(self, rate: float = 5e-5, beta1: float = 0.9, beta2: float = 0.98) -> None:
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
                if p.ndim > 1:
                    p.mul_(1 - rate * 0.01)


def main() -> None:
    sizes = json.loads(sys.argv[1])
    device, dtype = torch.device(sizes["device"]), getattr(torch, sizes["dtype"])
    config = BertConfig(vocab_size=sizes["vocab_size"], num_hidden_layers=sizes["layers"])
    model = Towers(config, sizes["feature_width"], sizes["classes"]).to(device).train()
    optimizer = AdamW(model)
    print(json.dumps({"torch": torch.__version__}), flush=True)
    for line in sys.stdin:
        task, path = line.rstrip("\n").split(" ", 1)
        batch = {name: torch.from_numpy(array).to(device) for name, array in np.load(path).items()}
        began = time.perf_counter()
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = model(task, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        model.zero_grad(set_to_none=False)  # As before PyTorch 2, which is what the published recipe ran on.
        value = loss.item()  # Waits for the device.
        print(json.dumps({"seconds": time.perf_counter() - began, "loss": value}), flush=True)


if __name__ == "__main__":
    main()
