"""The baseline of Oscar's cases: the 2021 release's captioning model in PyTorch, on transformers' layers."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import BertConfig, BertModel
from transformers.models.bert.modeling_bert import BertPredictionHeadTransform


class Oscar(nn.Module):
    COMPILED = ("layer_after", "head")

    def __init__(self, config: BertConfig, region_width: int, region_norm_eps: float = 1e-12) -> None:
        super().__init__()
        width, self.bert = config.hidden_size, BertModel(config, add_pooling_layer=False)
        self.regions, self.region_norm = nn.Linear(region_width, width), nn.LayerNorm(width, eps=region_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.transform, self.decoder = BertPredictionHeadTransform(config), nn.Linear(width, config.vocab_size)

    def forward(self, task: str, batch: dict[str, Any]) -> Any:
        states = self.encode(self.embed(batch["ids"], batch["types"], None, batch["regions"]), batch["mask"])
        scored = batch["labels"] >= 0
        return functional.cross_entropy(self.head(states[:, : scored.shape[1]][scored]), batch["labels"][scored])

    def embed(self, ids: Any, types: Any, positions: Any, regions: Any = None) -> Any:
        text = self.bert.embeddings(input_ids=ids, token_type_ids=types, position_ids=positions)
        return text if regions is None else torch.cat([text, self.dropout(self.region_norm(self.regions(regions)))], 1)

    def encode(self, states: Any, mask: Any) -> Any:
        return self.bert.encoder(states, attention_mask=_additive(mask)).last_hidden_state

    def encode_after(self, history: list[Any], states: Any, mask: Any) -> tuple[Any, list[Any]]:
        """Also returns each layer's input. `history` has those of earlier slots, and may be empty."""
        inputs, bias = [], _additive(mask)
        for number, layer in enumerate(self.bert.encoder.layer):
            inputs.append(states)
            states = self.layer_after(layer, history[number] if history else None, states, bias)
        return states, inputs

    def layer_after(self, layer: Any, earlier: Any, states: Any, bias: Any) -> Any:
        seen = states if earlier is None else torch.cat([earlier, states], 1)
        states = layer.attention.output(_attend(layer.attention.self, states, seen, bias), states)
        return layer.feed_forward_chunk(states)

    def head(self, states: Any) -> Any:
        return self.decoder(self.transform(states))


def _additive(mask: Any) -> Any:
    return (1.0 - mask[:, None].float()) * -10000


def _attend(attention: Any, states: Any, seen: Any, bias: Any) -> Any:
    """transformers' layer caches keys and values. The original projects them again from all that is `seen`."""
    query, key, value = (
        projected.unflatten(2, (attention.num_attention_heads, -1)).transpose(1, 2)
        for projected in (attention.query(states), attention.key(seen), attention.value(seen))
    )
    weights = attention.dropout((query @ key.mT / query.shape[3] ** 0.5 + bias).softmax(-1))
    return (weights @ value).transpose(1, 2).flatten(2)
