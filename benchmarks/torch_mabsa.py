"""The baseline of VLP-MABSA's cases: PyTorch on transformers' BART, organised as the original is."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import BartConfig, BartModel

PAD, END, TEXT_START = 1, 2, 38


def base_config(vocab_size: int, layers: int) -> BartConfig:
    stack = {"layers": layers, "attention_heads": 12, "ffn_dim": 3072}
    stacks = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in stack.items()}
    rates = dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), 0.1)
    return BartConfig(vocab_size=vocab_size, d_model=768, **stacks, **rates)


class Mabsa(nn.Module):
    COMPILED = ("word_loss", "point")

    def __init__(self, config: BartConfig, feature_width: int, classes: int) -> None:
        super().__init__()
        width, self.bart = config.d_model, BartModel(config)
        self.regions, self.pointer_dropout = nn.Linear(feature_width, width), nn.Dropout(0.1)
        self.pointer_head = nn.Sequential(nn.Linear(width, width), nn.Dropout(0.3), nn.ReLU(), nn.Linear(width, width))
        self.mrm_head, self.sentiment_head = (
            nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, outputs)) for outputs in (classes, 3)
        )
        for task in ("mlm", "anp"):
            self.register_buffer(f"{task}_bias", torch.zeros(config.vocab_size))

    def forward(self, task: str, batch: dict[str, Any]) -> Any:
        if task == "ae_oe":
            self.encode(batch)  # The original encodes for every task, and this task's decoder then does so again.
        ids, encoded = batch["ids"], self.encode(batch)
        states = self.decode(batch["fed"], ids, encoded, causal=task != "sentiment")
        if task == "mrm":
            log_probs = self.mrm_head(states[:, 2:][batch["hidden"]]).log_softmax(-1)
            return functional.kl_div(log_probs.double(), batch["targets"].double(), reduction="batchmean")
        if task == "sentiment":
            return functional.cross_entropy(self.sentiment_head(states[:, 1]), batch["labels"][:, 1])
        if task == "ae_oe":
            logits = self.point(states, ids, encoded, batch["class_tokens"])
            return functional.cross_entropy(logits.flatten(0, 1), batch["labels"].ravel())
        return self.word_loss(states, getattr(self, f"{task}_bias"), batch["labels"])

    def word_loss(self, states: Any, bias: Any, labels: Any) -> Any:
        logits = functional.linear(states[:, 1:], self.bart.shared.weight, bias)
        return functional.cross_entropy(logits.flatten(0, 1), labels[:, 1:].ravel())

    def encode(self, batch: dict[str, Any]) -> Any:
        words = self.bart.shared(batch["ids"])
        words[:, 1 : TEXT_START - 1] = self.regions(batch["features"])
        return self.bart.encoder(inputs_embeds=words, attention_mask=batch["ids"] != PAD).last_hidden_state

    def decode(self, fed: Any, ids: Any, encoded: Any, causal: bool = True) -> Any:
        """transformers makes a mask of two axes causal, and takes one of four as it is."""
        visible = fed != PAD if causal else encoded.new_zeros(len(fed), 1, fed.shape[1], fed.shape[1])
        memory = {"encoder_hidden_states": encoded, "encoder_attention_mask": ids != PAD}
        words = self.bart.shared(fed)
        return self.bart.decoder(inputs_embeds=words, attention_mask=visible, **memory, use_cache=False)[0]

    def point(self, states: Any, ids: Any, encoded: Any, class_tokens: Any) -> Any:
        """At every position, the logits of the start, the end, the tags, and a pointer to each token of the text."""
        drop, text, states = self.pointer_dropout, ids[:, TEXT_START:], self.pointer_dropout(states)
        tags = functional.linear(states, drop(self.bart.shared(class_tokens[1:])))
        by_state = states @ self.pointer_head(encoded)[:, TEXT_START:].mT
        pointers = (by_state + states @ drop(self.bart.shared(text)).mT).float() / 2
        pointers = pointers.masked_fill((text == END).cumsum(1)[:, None] > 0, -1e32)
        return torch.cat([functional.pad(tags.float(), (1, 0), value=-1e24), pointers], 2)
