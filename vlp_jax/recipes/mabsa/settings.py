"""The settings of VLP-MABSA's recipes. Where the original has the same flag, its name is kept."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field

from vlp_jax.recipes.mabsa.tokens import FinetuneTask
from vlp_jax.train.settings import (
    AnyCase,
    CommaList,
    DataSettings,
    EncoderSettings,
    Fraction,
    Section,
    Settings,
    reinit_field,
)

MabsaPart = Literal["feature_projection", "pointer_head", "mrm_head", "sentiment_head"]


class PostData(DataSettings):
    """The `data` section, for posts."""

    max_txt_len: int = Field(256, ge=1, description="A post is cut to so many pieces.")
    held_out_with_copies: bool = Field(True, description="Whether a held-out post takes its copies with it.")


class MabsaModelSettings(EncoderSettings):
    """The `model` section."""

    layers: int | None = Field(
        None, ge=1, description="So many of the first blocks of the encoder and of the decoder; if unset, all, or 6."
    )
    attention_dropout: Fraction | None = Field(None, description="If set, the rate of attention weights alone.")
    activation_dropout: Fraction | None = Field(None, description="If set, the rate inside feed-forward layers alone.")
    pointer_dropout: Fraction = Field(0.1, description="The rate of the vectors that the pointer head multiplies.")
    pointer_mlp_dropout: Fraction = Field(0.3, description="The rate inside the pointer head's two layers.")
    classif_dropout: Fraction = Field(0.0, description="The rate in the heads of sentiment and masked regions.")
    overwrite_pieces: bool = Field(
        False, description="Whether a new token's row also replaces that of its name's first piece, as in the original."
    )
    reinit: Annotated[tuple[MabsaPart, ...], CommaList] = reinit_field(MabsaPart)


class MabsaSettings(Settings):
    """The settings that pre-training and fine-tuning share."""

    earlier_values: ClassVar[Mapping[str, Any]] = {"data.held_out_with_copies": False}
    scoring_keys: ClassVar[tuple[str, ...]] = ("text_only", "data.max_txt_len")

    tokenizer: str = Field("", description="BART's folder or hub name, if the starting weights bring no tokeniser.")
    text_only: bool = Field(False, description="Leaves out the images, as on a data set that has none.")
    data: PostData = PostData()
    model: MabsaModelSettings = MabsaModelSettings()


class MabsaTaskSwitches(Section):
    """The `tasks` section: which objectives pre-training has."""

    mlm: bool = Field(True, description="Whether to train on restoring a post with masked words.")
    mrm: bool = Field(True, description="Whether to train on the detector's classes for masked regions.")
    sentiment: bool = Field(True, description="Whether to train on the sentiment of the whole post.")
    anp: bool = Field(True, description="Whether to train on writing the image's adjective-noun pair.")
    ae_oe: bool = Field(True, description="Whether to train on pointing at aspects and opinions.")

    @property
    def on(self) -> list[str]:
        """The objectives that are switched on, in the order in which they take turns."""
        return [name for name, on in self.model_dump().items() if on]


class PretrainSettings(MabsaSettings):
    """The settings of `mabsa_pretrain`."""

    tasks: MabsaTaskSwitches = MabsaTaskSwitches()
    mlm_probability: float = Field(0.15, ge=0, le=1, description="The chance that a piece is picked for masking.")
    mrm_probability: float = Field(0.15, ge=0, le=1, description="The chance that a region is masked.")

    @pydantic.model_validator(mode="after")
    def _has_a_task(self) -> Self:
        if not self.tasks.on:
            raise ValueError("config.tasks are all off. Switch one on, as in --config.tasks.mlm=True.")
        return self


class AspectDecodingSettings(Section):
    """The `decoding` section."""

    num_beams: int = Field(4, ge=1, le=64, description="Beams; with 1, decoding is greedy.")
    max_len: int = Field(28, ge=0, le=1024, description="The most classes decoded, with the prefix of 3 and the end.")
    max_len_a: float = Field(0.6, ge=0, le=10, description="So many more for each slot that the encoder reads.")
    constrained: bool = Field(True, description="Whether only well-formed, disjoint spans of words can be decoded.")
    posts_per_pack: int = Field(32, ge=1, le=4096, description="Posts that a device decodes at once.")


class FinetuneSettings(MabsaSettings):
    """The settings of `mabsa_finetune`."""

    may_change = (*MabsaSettings.may_change, "decoding.*")
    scoring_keys = (*MabsaSettings.scoring_keys, "decoding.*")

    task: Annotated[FinetuneTask, AnyCase] = Field(
        "jmasa", description="Spans with their polarities, spans alone, or polarities of given spans."
    )
    decoding: AspectDecodingSettings = AspectDecodingSettings()
