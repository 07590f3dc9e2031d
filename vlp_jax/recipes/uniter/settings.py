"""The settings of UNITER pre-training and fine-tuning."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field

from vlp_jax.regiontext.answering.settings import AnswerSettings
from vlp_jax.regiontext.settings import (
    FurtherData,
    FurtherTasks,
    PairData,
    PairSettings,
    PretrainingSettings,
    RankerSettings,
    ShortcutChoice,
    Tasks,
)
from vlp_jax.train.settings import CommaList, EncoderSettings, reinit_field

Part = Literal["mlm_head", "mrfr_head", "mrc_head", "itm_head", "feature_projection"]
AnswerPart = Literal["answer_head", "feature_projection"]


class UniterTasks(Tasks):
    """The `tasks` section, which also takes the original's spellings."""

    mrm_nce: float = Field(0, ge=0, description="Share of steps: telling masked regions from others by contrast.")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _either_spelling(cls, shares: Any) -> Any:
        spellings = {"mrm-nce": "mrm_nce", "mrc-kl": "mrckl"}
        if not isinstance(shares, dict):
            return shares
        return {spellings.get(name, name): share for name, share in shares.items()}


class UniterModelSettings(EncoderSettings):
    """The `model` section."""

    reinit: Annotated[tuple[Part, ...], CommaList] = reinit_field(Part)
    shortcut: ShortcutChoice = False


class UniterSettings(PairSettings):
    """The settings that pre-training and fine-tuning share."""

    earlier_values: ClassVar[Mapping[str, Any]] = {**PairSettings.earlier_values, "data.long_captions": "drop"}

    model: UniterModelSettings = UniterModelSettings()


class UniterPretrainSettings(UniterSettings, PretrainingSettings):
    """The settings of the recipe that pre-trains UNITER."""

    itm_neg_prob: float = Field(0.5, ge=0, le=1, description="The chance that itm shows a caption with a wrong image.")
    itm_ot_lambda: float = Field(0.1, ge=0, description="The weight of the optimal-transport loss in itm.")
    ot_pos_only: bool = Field(False, description="Whether that loss leaves out the mismatched pairs.")
    nce_temp: float = Field(1.0, gt=0, description="Divides the logits of mrm_nce.")
    neg_size: int = Field(128, ge=0, le=4096, description="Images from outside a pack that give mrm_nce negatives.")
    tasks: UniterTasks = UniterTasks(itm=2, mlm=2, mrfr=1, mrckl=1)
    data: PairData[FurtherTasks[UniterTasks]] = PairData[FurtherTasks[UniterTasks]]()


class UniterRetrievalSettings(UniterSettings, RankerSettings):
    """The settings of the recipe that fine-tunes UNITER as a ranker."""

    sole_objective = "rank"
    scoring_keys = (*UniterSettings.scoring_keys, "eval_candidates", "eval_shortlist")
    may_change = (*UniterSettings.may_change, "teacher.model", "eval_shortlist")

    negative_size: int = Field(
        1, ge=1, le=1023, description="Random wrong images, and as many wrong captions, drawn for each pair."
    )
    hard_neg_size: int = Field(0, ge=0, description="If above 0, only so many of each, the best-scoring, are trained.")
    margin: float = Field(0.2, gt=0, le=1, description="By how much a pair's sigmoid should exceed its negatives'.")
    data: PairData[FurtherData] = PairData[FurtherData]()

    @pydantic.model_validator(mode="after")
    def _hard_among_drawn(self) -> Self:
        if self.hard_neg_size > self.negative_size:
            raise ValueError(
                f"config.hard_neg_size={self.hard_neg_size} are picked from config.negative_size={self.negative_size}. "
                "Raise config.negative_size."
            )
        if self.hard_neg_size and self.mined_negatives:
            raise ValueError("config.hard_neg_size and config.mined_negatives both choose the negatives. Set one to 0.")
        return self


class UniterAnswerModel(EncoderSettings):
    """The `model` section of question answering."""

    reinit: Annotated[tuple[AnswerPart, ...], CommaList] = reinit_field(AnswerPart)


class UniterClassifierModel(UniterAnswerModel):
    """The `model` section of classification."""

    head: Literal["auto", "mlp", "paired", "paired_attention", "triplet"] = Field(
        "auto", description="The head: mlp reads one picture, the others two. For two, auto is paired_attention."
    )
    picture_types: bool = Field(True, description="Whether a second picture's regions get a token type of their own.")


class UniterVqaSettings(AnswerSettings):
    """The settings of the recipe that fine-tunes UNITER to answer questions."""

    model: UniterAnswerModel = UniterAnswerModel()
    data: PairData[FurtherData] = PairData[FurtherData]()


class UniterClassifySettings(UniterVqaSettings):
    """The settings of the recipe that fine-tunes UNITER as a classifier."""

    model: UniterClassifierModel = UniterClassifierModel()
