"""The baseline of CLIP4MC's cases: PyTorch on transformers' CLIP layers, organised as the original is."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import CLIPVisionConfig
from transformers.models.clip.modeling_clip import CLIPEncoderLayer

_HEAD_WIDTH = 64


def base_sizes(layers: int) -> dict[str, Any]:
    towers = {"vision_width": 768, "vision_heads": 12, "text_width": 512, "text_heads": 8}
    inputs = {"image_size": (160, 256), "patch_size": 16, "context_length": 77, "vocab_size": 49408}
    rest = {"embed_dim": 512, "temporal_depth": 2, "temporal_heads": 8, "temporal_max_len": 32}
    return towers | inputs | rest | {"vision_layers": layers, "text_layers": layers}


class _Tower(nn.Module):
    def __init__(self, width: int, layers: int, heads: int, positions: int, out: int) -> None:
        super().__init__()
        config = CLIPVisionConfig(
            hidden_size=width, intermediate_size=4 * width, num_attention_heads=heads, attn_implementation="sdpa"
        )
        self.positions = nn.Parameter(0.01 * torch.randn(positions, width))
        self.blocks = nn.ModuleList(CLIPEncoderLayer(config) for _ in range(layers))
        self.norm, self.projection = nn.LayerNorm(width), nn.Linear(width, out, bias=False)

    def forward(self, x: Any, mask: Any = None) -> Any:
        for block in self.blocks:
            x = block(x, mask)
        return x


class TemporalBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention_norm, self.ffn_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value = (nn.Linear(width, heads * _HEAD_WIDTH, bias=False) for _ in range(3))
        self.output = nn.Linear(heads * _HEAD_WIDTH, width, bias=False)
        self.ffn_in, self.ffn_out = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)

    def forward(self, x: Any) -> Any:
        y = self.attention_norm(x)
        parts = (f(y).unflatten(2, (-1, _HEAD_WIDTH)).transpose(1, 2) for f in (self.query, self.key, self.value))
        x = x + self.output(functional.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2))
        values, gates = self.ffn_in(self.ffn_norm(x)).chunk(2, -1)
        return x + self.ffn_out(values * functional.silu(gates))


class Clip4mc(nn.Module):
    def __init__(self, s: Mapping[str, Any]) -> None:
        super().__init__()
        wide, out, patch = s["vision_width"], s["embed_dim"], s["patch_size"]
        self.patches, self.first = nn.Conv2d(3, wide, patch, patch, bias=False), nn.Parameter(0.03 * torch.randn(wide))
        self.stem_norm, self.words = nn.LayerNorm(wide), nn.Embedding(s["vocab_size"], s["text_width"])
        self.image = _Tower(
            wide, s["vision_layers"], s["vision_heads"], 1 + math.prod(s["image_size"]) // patch**2, out
        )
        self.text = _Tower(s["text_width"], s["text_layers"], s["text_heads"], s["context_length"], out)
        self.times, self.temporal_norm = nn.Parameter(torch.randn(s["temporal_max_len"], out)), nn.LayerNorm(out)
        self.temporal = nn.Sequential(*(TemporalBlock(out, s["temporal_heads"]) for _ in range(s["temporal_depth"])))
        self.adapter = nn.Sequential(nn.Linear(out, out), nn.ReLU(), nn.Linear(out, out))
        self.residual, self.logit_scale = (nn.Parameter(torch.tensor(value)) for value in (4.0, math.log(1 / 0.07)))
        for frozen in (self.patches, self.first, self.stem_norm, self.words):
            frozen.requires_grad_(False)
        for tower in (self.image, self.text):
            tower.positions.requires_grad_(False)
            tower.blocks[:-2].requires_grad_(False)

    def forward(self, task: str, batch: dict[str, Any]) -> Any:
        """The swap loss. The draws come with the batch."""
        logits = self.videos(self.frames(batch["video"])) @ self.texts(batch["text"]).T
        keep = 1 - 0.5 * functional.relu(1 - batch["size"].amax(1) / 0.02)
        losses = [
            -torch.log(row[0 if draw > kept else own] + 1e-8)
            for scores, draws in zip((logits, logits.T), batch["uniform"], strict=True)
            for own, (row, draw, kept) in enumerate(zip(scores.softmax(1), draws, keep, strict=True))
        ]
        return torch.stack(losses).mean()

    def frames(self, video: Any) -> Any:
        x = self.patches(video.flatten(0, 1)).flatten(2).transpose(1, 2)
        x = self.image(self.stem_norm(torch.cat([self.first.expand(len(x), 1, -1), x], 1) + self.image.positions))
        return self.image.projection(self.image.norm(x[:, 0])).unflatten(0, video.shape[:2])

    def videos(self, features: Any) -> Any:
        """With the logit scale."""
        x = self.temporal(features + self.times[: features.shape[1]] * features.shape[2] ** -0.5)
        x, kept = self.temporal_norm(x).mean(1), self.residual.sigmoid()
        return self.logit_scale.exp() * functional.normalize(kept * x + (1 - kept) * self.adapter(x))

    def texts(self, ids: Any) -> Any:
        causal = torch.ones(1, 1, ids.shape[1], ids.shape[1], dtype=torch.bool, device=ids.device).tril()
        x = self.text.projection(self.text.norm(self.text(self.words(ids) + self.text.positions, causal)))
        return functional.normalize(x[torch.arange(len(x)), ids.argmax(1)])


class BertAdam:
    """With both of the original's clippings, a tensor at a time."""

    def __init__(self, model: Clip4mc) -> None:
        self._model = model
        self._state = {p: (torch.zeros_like(p), torch.zeros_like(p)) for p in model.parameters() if p.requires_grad}

    def step(self) -> None:
        nn.utils.clip_grad_norm_(list(self._state), 1.0)
        with torch.no_grad():
            for p, (first, second) in self._state.items():
                nn.utils.clip_grad_norm_(p, 1.0)
                self.update(p, p.grad, first, second)
            self._model.logit_scale.clamp_(-math.log(100), math.log(100))

    def update(self, p: Any, grad: Any, first: Any, second: Any) -> None:
        first.mul_(0.9).add_(grad, alpha=0.1)
        second.mul_(0.98).addcmul_(grad, grad, value=0.02)
        p.sub_(first / (second.sqrt() + 1e-6) + 0.2 * p, alpha=1e-5)


class Rewarder:
    """The prompts are embedded once. The first of them is the task."""

    def __init__(self, model: Clip4mc, ids: Any, frames: int) -> None:
        self._model, self._prompts, self._frames, self._recent = model, model.texts(ids), frames, None

    def whole(self, video: Any) -> Any:
        """Of each environment's latest frames, all of which it encodes."""
        self._recent = self._model.frames(video)
        return self._reward(self._recent)

    def cached(self, video: Any) -> Any:
        """Of one new frame for each environment, after a call of `whole`."""
        self._recent = torch.cat([self._recent, self._model.frames(video)], 1)[:, -self._frames :]
        return self._reward(self._recent)

    def _reward(self, features: Any) -> Any:
        chances = (self._model.videos(features) @ self._prompts.T).softmax(1)
        return functional.relu(chances[:, 0] - 1 / len(self._prompts))
