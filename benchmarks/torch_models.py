"""The baselines: LightningDOT and UNITER in PyTorch, on transformers' layers, organised as the originals are."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import BertConfig, BertModel


def _mlp(width: int, inner: int, *tail: nn.Module) -> nn.Module:
    return nn.Sequential(nn.Linear(width, inner), nn.GELU(), nn.LayerNorm(inner, eps=1e-12), *tail)


class _RegionReader(nn.Module):
    """A BERT with region embeddings, and the heads that are tied to it."""

    COMPILED: tuple[str, ...] = ("word_loss",)

    def __init__(self, config: BertConfig, feature_width: int, classes: int) -> None:
        super().__init__()
        width, self.bert = config.hidden_size, BertModel(config)
        self.features, self.geometry = nn.Linear(feature_width, width), nn.Linear(7, width)
        self.norms = nn.ModuleList(nn.LayerNorm(width, eps=1e-12) for _ in range(3))
        self.mask = nn.Embedding(2, feature_width, padding_idx=0)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.mlm, self.mlm_bias = _mlp(width, width), nn.Parameter(torch.zeros(config.vocab_size))
        self.mrfr, self.mrfr_bias = _mlp(width, width), nn.Parameter(torch.zeros(feature_width))
        self.mrc = _mlp(width, width, nn.Linear(width, classes))

    def embed(self, ids: Any, batch: dict[str, Any]) -> Any:
        """The padded text, and after it the padded regions."""
        features = batch["features"] + self.mask(batch["hidden"].long()) if "hidden" in batch else batch["features"]
        regions = self.norms[0](self.features(features)) + self.norms[1](self.geometry(batch["geometry"]))
        regions = self.dropout(self.norms[2](regions + self.bert.embeddings.token_type_embeddings.weight[1]))
        return torch.cat([self.bert.embeddings(input_ids=ids), regions], 1)

    def encode(self, states: Any, mask: Any) -> Any:
        return self.bert.encoder(states, attention_mask=(1.0 - mask[:, None, None].float()) * -10000).last_hidden_state

    def masked_loss(self, task: str, states: Any, batch: dict[str, Any]) -> Any:
        if task == "mlm":
            return self.word_loss(states, batch["labels"][batch["labels"] >= 0])
        if task == "mrfr":
            return functional.mse_loss(self.mrfr(states) @ self.features.weight + self.mrfr_bias, batch["targets"])
        return functional.kl_div(self.mrc(states).log_softmax(-1), batch["targets"], reduction="none").mean()

    def word_loss(self, states: Any, labels: Any) -> Any:
        logits = functional.linear(self.mlm(states), self.bert.embeddings.word_embeddings.weight, self.mlm_bias)
        return functional.cross_entropy(logits, labels)


class Towers(_RegionReader):
    def __init__(self, config: BertConfig, feature_width: int, classes: int) -> None:
        super().__init__(config, feature_width, classes)
        width, self.text = config.hidden_size, BertModel(config)
        self.projections = nn.ModuleList(_mlp(width, 2 * width, nn.Linear(2 * width, width)) for _ in range(2))

    def both(self, batch: dict[str, Any]) -> tuple[Any, Any, Any, Any]:
        """Both towers' states and vectors."""
        text = self.text(input_ids=batch["ids"], attention_mask=batch["text_mask"]).last_hidden_state
        image = self.encode(
            self.embed(batch["ids"][:, :1], batch), functional.pad(batch["region_mask"], (1, 0), value=1)
        )
        return text, image, self.projections[0](text[:, 0]), self.projections[1](image[:, 0])

    def forward(self, task: str, batch: dict[str, Any]) -> Any:
        text, image, text_vector, image_vector = self.both(batch)
        if task == "itm":
            scores, own = text_vector @ image_vector.T, torch.arange(len(text), device=text.device)
            return (functional.cross_entropy(scores, own) + functional.cross_entropy(scores.T, own)) / 2
        if task == "mlm":
            return self.masked_loss(task, (text + image[:, :1])[batch["labels"] >= 0], batch)
        return self.masked_loss(task, (image + text[:, :1])[:, 1:][batch["hidden"]], batch)

    def retrieve(self, batches: list[dict[str, Any]]) -> Any:
        """Every caption is encoded with its own copy of its image. Returns the share of captions that find it first."""
        text, images = (torch.cat(part) for part in zip(*(self.both(batch)[2:] for batch in batches), strict=True))
        owner = torch.cat([batch["image"] for batch in batches])
        distinct = images.new_zeros(int(owner.max()) + 1, images.shape[1]).index_copy(0, owner, images)
        (images @ text.T).topk(min(100, len(text)))
        return ((text @ distinct.T).topk(min(100, len(distinct))).indices[:, 0] == owner).float().mean()


class Uniter(_RegionReader):
    COMPILED = ("word_loss", "transport_step")

    def __init__(self, config: BertConfig, feature_width: int, classes: int) -> None:
        super().__init__(config, feature_width, classes)
        self.itm = nn.Linear(config.hidden_size, 2)

    def forward(self, task: str, batch: dict[str, Any]) -> Any:
        """The real tokens are gathered to the front, so that a batch is as wide as its longest pair."""
        padded, real = self.embed(batch["ids"], batch), torch.cat([batch["text_mask"], batch["region_mask"]], 1)
        order = (1 - real).argsort(dim=1, stable=True)[:, : int(real.sum(1).max())]
        index = order[..., None].expand(-1, -1, padded.shape[2])
        states, words = self.encode(padded.gather(1, index), real.gather(1, order)), batch["ids"].shape[1]
        if task == "mlm":
            return self.masked_loss(task, states[:, :words][batch["labels"] >= 0], batch)
        if task != "itm":
            return self.masked_loss(task, states[functional.pad(batch["hidden"], (words, 0)).gather(1, order)], batch)
        apart = torch.zeros_like(padded, dtype=states.dtype).scatter(1, index, states).float()
        distance = self._transport(apart[:, :words], apart[:, words:], batch["text_mask"], batch["region_mask"])
        matching = functional.cross_entropy(self.itm(self.bert.pooler(states)), batch["match"])
        return matching + 0.1 * (distance * (2 * batch["match"] - 1)).mean()

    def _transport(self, words: Any, regions: Any, word_mask: Any, region_mask: Any) -> Any:
        real = word_mask[:, :, None] * region_mask[:, None]
        words, regions = (functional.normalize(states, dim=2, eps=1e-5) for states in (words, regions))
        cost = (1 - words @ regions.mT) * real
        with torch.no_grad():
            kernel, plan, sigma = torch.exp(-2 * cost) * real, real.float(), word_mask / word_mask.sum(1, keepdim=True)
            for _ in range(50):
                plan, sigma = self.transport_step(plan, sigma, kernel, word_mask, region_mask)
        return (cost * plan).sum((1, 2))

    def transport_step(self, plan: Any, sigma: Any, kernel: Any, word_mask: Any, region_mask: Any) -> tuple[Any, Any]:
        plan = plan * kernel
        delta = 1 / (region_mask.sum(1, keepdim=True) * (sigma[:, None] @ plan)[:, 0] + 1e4 * (1 - region_mask))
        sigma = 1 / (word_mask.sum(1, keepdim=True) * (plan @ delta[..., None])[..., 0] + 1e4 * (1 - word_mask))
        return sigma[..., None] * plan * delta[:, None], sigma
