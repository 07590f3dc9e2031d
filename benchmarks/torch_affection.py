"""The baseline of `affection`: PyTorch on transformers' BERT, organised as the original is."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import BertConfig, BertModel

_CLASSES = {"fine_emotion": 21, "sentiment": 4}


class Affection(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        width, self.bert = config.hidden_size, BertModel(config)
        self.channel1_linear, self.channel2_linear = nn.Linear(width, width), nn.Linear(width, width)
        self.compose_linear = nn.Linear(2 * width, width)
        self.heads = nn.ModuleDict(
            {
                head: nn.Sequential(_normed(width, width), nn.ReLU(), nn.Dropout(0.1), _normed(width, classes))
                for head, classes in _CLASSES.items()
            }
        )
        for head, classes in _CLASSES.items():
            self.register_buffer(f"{head}_weights", torch.ones(classes))

    def forward(self, task: str, batch: dict[str, Any]) -> Any:
        states = self.bert(batch["ids"], batch["mask"]).last_hidden_state
        literal, masked = states.take_along_dim(batch["spans"][:, :, None], 1).max(1).values.chunk(2)
        channels = [self.channel1_linear(literal).tanh(), self.channel2_linear(masked).tanh()]
        state = self.compose_linear(torch.cat(channels, 1)).tanh()
        return sum(
            functional.cross_entropy(layers(state), batch[head], getattr(self, f"{head}_weights"), reduction="sum")
            for head, layers in self.heads.items()
        ) / len(state)


def _normed(inputs: int, outputs: int) -> nn.Module:
    return nn.utils.parametrizations.weight_norm(nn.Linear(inputs, outputs), dim=None)
