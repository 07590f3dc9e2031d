"""What the name of an image store's folder says, and which of an image's boxes are used."""

import dataclasses
import re
from typing import Self

FIXED_COUNT = -1  # the conf_th by which the originals ask for the same number of boxes from every image
COMPRESSED = "_compressed"
_BY_THRESHOLD = re.compile(r"(?:feat|nbb)_th(\d+(?:\.\d+)?)_max(\d+)_min(\d+)(?:_compressed|\.json)?")
_BY_COUNT = re.compile(r"feat_numbb(\d+)(?:_compressed)?")


@dataclasses.dataclass(frozen=True)
class Rule:
    """The first boxes are kept: as many as are above `conf_th`, within the bounds. The defaults are the originals'."""

    conf_th: float = 0.2
    max_bb: int = 100
    min_bb: int = 10

    @classmethod
    def fixed(cls, count: int) -> Self:
        return cls(FIXED_COUNT, count, count)

    @classmethod
    def named_by(cls, name: str) -> Self | None:
        """The rule in the name of a store or of an nbb file."""
        if match := _BY_THRESHOLD.fullmatch(name):
            return cls(float(match[1]), int(match[2]), int(match[3]))
        return cls.fixed(int(match[1])) if (match := _BY_COUNT.fullmatch(name)) else None

    @property
    def is_fixed(self) -> bool:
        return self.conf_th == FIXED_COUNT

    def __str__(self) -> str:
        if self.is_fixed:
            return f"the first {self.max_bb} boxes"
        return f"{self.min_bb} to {self.max_bb} boxes, above {self.conf_th}"


@dataclasses.dataclass(frozen=True)
class Wanted:
    """The originals' options of these names. What is None is left to the stores that are there."""

    conf_th: float | None = None
    min_bb: int | None = None
    max_bb: int | None = None
    num_bb: int | None = None
    compressed_db: bool | None = None

    def rule(self, usual: Rule) -> Rule:
        """`usual`, changed as far as these options ask. As in the originals, a threshold makes `num_bb` idle."""
        bounds = {key: value for key in ("conf_th", "min_bb", "max_bb") if (value := getattr(self, key)) is not None}
        if self.conf_th == FIXED_COUNT or (self.conf_th is None and self.num_bb):
            return Rule.fixed(self.num_bb or (usual.max_bb if usual.is_fixed else 36))
        return dataclasses.replace(Rule() if bounds and usual.is_fixed else usual, **bounds)

    def allows(self, name: str) -> bool:
        """Whether the store of that name can serve. An untrimmed one serves any rule."""
        stated = Rule.named_by(name)
        return self.compressed_db in (None, name.endswith(COMPRESSED)) and (not stated or self.rule(stated) == stated)

    def __str__(self) -> str:
        return ", ".join(f"{key} {value}" for key, value in vars(self).items() if value is not None)
