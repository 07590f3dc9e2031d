"""The recipe's settings, and the variants of the model: the original's names for 13 combinations of four options."""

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
    """The four options that tell the original's model classes apart."""

    reader: Reader = "max-pooling"
    masked: bool = False
    latent: bool = False
    gate: bool = False

    @property
    def needs_masked(self) -> bool:
        return self.latent or self.gate or self.reader.startswith("coattention")

    @property
    def name(self) -> str:
        """The original's name for this variant."""
        suffixes = {
            "-masked": self.masked,
            "-full": self.reader.endswith("-full"),
            "-latent-idiom": self.latent,
            "-with-gate": self.gate,
        }
        return self.reader.removesuffix("-full") + "".join(suffix for suffix, present in suffixes.items() if present)


_MASKED = [(True, False, False), (True, True, False), (True, True, True)]  # masked, latent and gate
VARIANTS = {
    variant.name: variant
    for variant in (
        Variant("max-pooling"),
        Variant("compose"),
        *(Variant("max-pooling", *options) for options in _MASKED),
        *(Variant("compose", *options) for options in _MASKED),
        *(Variant("coattention", *options) for options in _MASKED),
        *(Variant("coattention-full", *options) for options in _MASKED[:2]),
    )
}


def short_name(name: str) -> str:
    """Return a variant's name as `VARIANTS` spells it."""
    return name.strip().lower().replace("_", "-").removeprefix("affection-")


class IdiomData(DataSettings):
    """The `data` section, for idioms."""

    annotations: str = Field(
        "", description="For the original's stores, its raw files; if unset, `annotations` above them."
    )
    max_txt_len: int | None = Field(
        None, ge=6, description="Sets the window of a passage that is read; if unset, as the model was trained, or 128."
    )
    max_contexts: int | None = Field(None, ge=1, description="If set, the most passages of an idiom, in every split.")
    use_unlabeled: bool = Field(True, description="Whether the masked view also trains on unlabelled idioms' passages.")


class AffectionModelSettings(EncoderSettings):
    """The `model` section."""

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
        """Return the variant to use. An option that is set outranks the name, and the name outranks `otherwise`."""
        options = self.model_dump(include={field.name for field in dataclasses.fields(Variant)}, exclude_none=True)
        variant = dataclasses.replace(VARIANTS.get(self.variant, otherwise), **options)
        if variant.needs_masked and self.masked is False:
            raise UserError(
                "config.model.masked=False, but co-attention, the latent idiom and the gate need the masked view. "
                "Unset it, or choose max-pooling or compose as config.model.variant."
            )
        return dataclasses.replace(variant, masked=variant.masked or variant.needs_masked)


class StartingEncoders(Section):
    """The `encoders` section: a BERT for each language."""

    chinese: str = Field("", description="The BERT to start from for Chinese idioms, if `init` is unset.")
    english: str = Field("", description="The same for English idioms.")


class AffectionSettings(Settings):
    """The settings of `affection`."""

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
    encoders: StartingEncoders = StartingEncoders()
    data: IdiomData = IdiomData()
    model: AffectionModelSettings = AffectionModelSettings()
