"""What one run of a case against PyTorch was asked for."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from benchmarks.ours import BaseModel


@dataclasses.dataclass(frozen=True)
class Trial:
    case: str
    rounds: int
    layers: int
    torch_python: str
    scratch: Path
    compiled: bool = True  # whether torch.compile takes part
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # of our config
    gate: Path | None = None  # made once both sides are prepared; the timing waits until it is removed
    compile_only: bool = False  # whether the sides only compile, one after the other

    def model(self, name: str, data: Path, vocab: Path, /, **further: Any) -> BaseModel:
        return BaseModel(name, data, vocab, self.layers, **further | dict(self.overrides))


def accelerated() -> bool:
    return jax.default_backend() != "cpu"


def step_repeats() -> int:
    """On an accelerator a step takes milliseconds, so each side queues several, as its training does."""
    return 8 if accelerated() else 1
