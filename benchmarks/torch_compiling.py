"""The torch.compile side of a baseline: regional compilation, on the same model as the eager side."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._dynamo import config, utils
from torch.fx.experimental import _config as shapes
from transformers.models.bart.modeling_bart import BartDecoderLayer, BartEncoderLayer
from transformers.models.bert.modeling_bert import BertLayer
from transformers.models.clip.modeling_clip import CLIPEncoderLayer
from transformers.models.siglip.modeling_siglip import SiglipEncoderLayer

from benchmarks.torch_clip4mc import TemporalBlock

_BLOCKS = (BertLayer, BartEncoderLayer, BartDecoderLayer, CLIPEncoderLayer, SiglipEncoderLayer, TemporalBlock)


class Regions:
    """The repeated blocks, the methods that the model lists as `COMPILED`, and the optimiser's update of a tensor."""

    def __init__(self, model: nn.Module, optimizer: Any, backend: str = "inductor") -> None:
        config.suppress_errors, config.recompile_limit = False, 64
        config.specialize_float = True  # Rates of dropout and epsilons are constants.
        shapes.use_duck_shape = False  # Sizes that are equal by chance would be assumed to stay so.
        # With `fullgraph`, a graph break or the limit on recompilation is an error, and not a return to eager.
        compiled = functools.partial(torch.compile, dynamic=True, fullgraph=True, backend=backend)
        places = [(module, "forward") for module in model.modules() if isinstance(module, _BLOCKS)]
        places += [(model, name) for name in getattr(model, "COMPILED", ())]
        self._methods = [(owner, name, compiled(getattr(owner, name))) for owner, name in places]
        self._methods.append((optimizer, "update", _for_any_size(compiled(optimizer.update))))

    def switch(self, compiled: bool) -> None:
        """The `force_eager` stance would leave a wrapper around each call, and slow an eager side bound by launches."""
        for owner, name, method in self._methods:
            if compiled:
                setattr(owner, name, method)
            elif name in vars(owner):
                delattr(owner, name)


def _for_any_size(update: Callable[..., None]) -> Callable[..., None]:
    """The compiler would specialise on a parameter's shape, and on the value of a number."""
    return lambda p, grad, first, second, *size: update(p.detach(), grad, first, second, *map(torch.tensor, size))


def graphs() -> int:
    return utils.counters["stats"]["unique_graphs"]


def seconds() -> float:
    """Of all compilation so far, forward and backward."""
    return sum(utils.cumulative_time_spent_ns.get(f"entire_{part}_compile", 0) for part in ("frame", "backward")) / 1e9


def cache_hits() -> int:
    return utils.counters["inductor"]["fxgraph_cache_hit"]
