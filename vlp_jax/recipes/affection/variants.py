"""The model's four options, and the original's names for 13 of their combinations."""

import dataclasses
from typing import Literal

Reader = Literal["max-pooling", "compose", "coattention", "coattention-full"]


@dataclasses.dataclass(frozen=True)
class Variant:
    reader: Reader = "max-pooling"
    masked: bool = False
    latent: bool = False
    gate: bool = False

    @property
    def needs_masked(self) -> bool:
        return self.latent or self.gate or self.reader.startswith("coattention")

    @property
    def name(self) -> str:
        reader = self.reader.removesuffix("-full")
        parts = {"-masked": self.masked, "-full": reader != self.reader, "-latent-idiom": self.latent}
        return reader + "".join(part for part, present in (parts | {"-with-gate": self.gate}).items() if present)


_MASKED = [(False, False), (True, False), (True, True)]  # latent and gate
VARIANTS = {
    variant.name: variant
    for variant in (
        Variant("max-pooling"),
        Variant("compose"),
        *(Variant("max-pooling", True, *options) for options in _MASKED),
        *(Variant("compose", True, *options) for options in _MASKED),
        *(Variant("coattention", True, *options) for options in _MASKED),
        *(Variant("coattention-full", True, *options) for options in _MASKED[:2]),
    )
}


def short_name(name: str) -> str:
    return name.strip().lower().replace("_", "-").removeprefix("affection-")
