"""A module for sentence-transformers: the linear shortcut that a LightningDOT of vlp_jax adds to a text's vector.

It reads which common word pieces a text has, the sum of its word vectors, and the sum of its last states.
vlp_jax wrote this file, which is under the MIT licence.
"""

import shutil
from pathlib import Path
from typing import Any, ClassVar

import torch
from sentence_transformers.base.modules import Module


class Shortcut(Module):
    """The shortcut, which follows the projection and comes before any normalisation."""

    config_keys: ClassVar[list[str]] = ["pieces", "vocab_size", "state_width", "width", "part_length"]

    def __init__(self, pieces: list[int], vocab_size: int, state_width: int, width: int, part_length: float) -> None:
        super().__init__()
        self.pieces = pieces
        self.vocab_size = vocab_size
        self.state_width = state_width
        self.width = width
        self.part_length = part_length
        self.words = torch.nn.Embedding(vocab_size, state_width)
        self.linear = torch.nn.Linear(len(pieces) + 2 * state_width, width)

    def forward(self, features: dict[str, Any], **options: Any) -> dict[str, Any]:
        ids, states = features["input_ids"], features["token_embeddings"]
        mask = features["attention_mask"][..., None]
        is_piece = (ids[..., None] == ids.new_tensor(self.pieces)).to(states.dtype)
        has_piece, words, states = ((part * mask).sum(1) for part in (is_piece, self.words(ids), states))
        parts = [torch.nn.functional.normalize(part) for part in (has_piece.clamp(max=1), words, states)]
        features["sentence_embedding"] = features["sentence_embedding"] + self.linear(
            self.part_length * torch.cat(parts, 1)
        )
        return features

    def save(self, output_path: str, *arguments: Any, safe_serialization: bool = True, **options: Any) -> None:
        self.save_config(output_path)
        self.save_torch_weights(output_path, safe_serialization=safe_serialization)
        shutil.copy(__file__, Path(output_path).parent)  # The library looks for this file at the model's top.

    @classmethod
    def load(cls, model_name_or_path: str, subfolder: str = "", **options: Any) -> "Shortcut":
        hub = {name: options[name] for name in ("token", "cache_folder", "revision", "local_files_only")}
        module = cls(**cls.load_config(model_name_or_path, subfolder=subfolder, **hub))
        return cls.load_torch_weights(model_name_or_path, subfolder=subfolder, model=module, **hub)
