"""The model's four options, and the original's names for 13 of their combinations."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import pydantic
from pydantic import Field

from vlp_jax.data.idioms.idiom import Project
from vlp_jax.errors import UserError, closest
from vlp_jax.train.settings import DataSettings, EncoderSettings, Section, Settings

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


class IdiomData(DataSettings):
    annotations: str = Field(
        "", description="For the original's stores, its raw files; if unset, `annotations` above them."
    )
    max_txt_len: int | None = Field(
        None, ge=6, description="Sets the window of a passage that is read; if unset, as the model was trained, or 128."
    )
    max_contexts: int | None = Field(None, ge=1, description="If set, the most passages of an idiom, in every split.")
    use_unlabeled: bool = Field(True, description="Whether the masked view also trains on unlabelled idioms' passages.")


class AffectionModelSettings(EncoderSettings):
    variant: str = Field("", description="One of the original's 13 names, which sets the next four options.")
    reader: Reader | None = Field(None, description="What makes one vector of the idiom's pieces.")
    masked: bool | None = Field(None, description="Whether a second view has the passage with the idiom masked.")
    latent: bool | None = Field(None, description="Whether the masked view also guesses among the training idioms.")
    gate: bool | None = Field(None, description="Whether a gate mixes the two views, in place of joining them.")
    use_context: bool | None = Field(None, description="Whether the idiom itself is read inside its passage.")

    @pydantic.field_validator("variant")
    @classmethod
    def _registered(cls, name: str) -> str:
        if name and short_name(name) not in VARIANTS:
            raise ValueError(f"config.model.variant={name} is unknown. {closest(short_name(name), VARIANTS)}")
        return short_name(name)

    def chosen(self, otherwise: Variant) -> Variant:
        """An option that is set outranks the name, and the name outranks `otherwise`."""
        given = {f.name: value for f in dataclasses.fields(Variant) if (value := getattr(self, f.name)) is not None}
        variant = dataclasses.replace(VARIANTS.get(self.variant, otherwise), **given)
        if variant.needs_masked and self.masked is False:
            raise UserError(
                "config.model.masked=False, but co-attention, the latent idiom and the gate need the masked view. "
                "Unset it, or choose max-pooling or compose as config.model.variant."
            )
        return dataclasses.replace(variant, masked=variant.masked or variant.needs_masked)


class Encoders(Section):
    chinese: str = Field("", description="The BERT to start from for Chinese idioms, if `init` is unset.")
    english: str = Field("", description="The same for English idioms.")


class AffectionSettings(Settings):
    may_change = (*Settings.may_change, "data.annotations")
    earlier_values: ClassVar[Mapping[str, Any]] = {**Settings.earlier_values, "class_weights": "original"}
    scoring_keys = ("model.use_context", "data.max_txt_len", "data.max_contexts")

    project: Project | None = Field(None, description="The data's own; needed only for a folder with stores of both.")
    tokenizer: str = Field(
        "", description="A vocab.txt, folder or hub name, if the starting weights bring none. Else one is learnt."
    )
    class_weights: Literal["none", "inverse", "original"] = Field(
        "none", description="A class weighs like all others, by the inverse of its count, or by its count."
    )
    use_focal: bool = Field(False, description="Whether the heads have the focal loss, which has no class weights.")
    encoders: Encoders = Encoders()
    data: IdiomData = IdiomData()
    model: AffectionModelSettings = AffectionModelSettings()
