"""Our side of a benchmark: a `base` preset's own recipe, with random weights."""

from pathlib import Path
from typing import Any

from vlp_jax import catalogue
from vlp_jax.nn import parameters
from vlp_jax.train import config
from vlp_jax.train.distributed import mesh


class BaseModel:
    def __init__(self, name: str, data: Path, vocab: Path, layers: int, **further: Any) -> None:
        overrides: dict[str, Any] = {"data.path": str(data), "tokenizer": str(vocab), "packs_per_step": 1, "init": ""}
        towers = {"model.text.init": "", "model.text.layers": layers, "model.image.layers": layers}
        overrides |= towers if name in ("pretrain", "retrieval") else {"model.layers": layers}
        overrides |= {"data.held_out": 0} | further
        kind = catalogue.recipes()[name]
        self.settings = config.check_settings(kind.settings_type, config.read_config(f"{name}:base", overrides))
        self.card = kind.starting_model(self.settings).card
        self.recipe: Any = kind(self.settings, self.card)
        self.mesh = mesh.make_mesh(1)
        self.params = parameters.complete(self.recipe.model, {}, self.settings.seed, mesh.replicated(self.mesh))
