"""The settings of LightningDOT pre-training."""

import re
from typing import Annotated, Any, Literal, Self, get_args

import pydantic
from pydantic import Field

from vlp_jax.train.settings import CommaList, DataSettings, Section, Settings

Part = Literal["mlm_head", "mrfr_head", "mrc_head", "text_projection", "image_projection", "feature_projection"]
Name = Annotated[str, Field(pattern=r"^[\w-]+$")]


class Tasks(Section):
    itm: float = Field(0, ge=0, description="Share of steps: contrastive matching within each pack.")
    mlm: float = Field(0, ge=0, description="Share of steps: masked words.")
    mrfr: float = Field(0, ge=0, description="Share of steps: the features of masked regions.")
    mrc: float = Field(0, ge=0, description="Share of steps: the detector's best class for masked regions.")
    mrckl: float = Field(0, ge=0, description="Share of steps: the detector's class distribution for masked regions.")
    mlm_blind: float = Field(0, ge=0, description="Share of steps: mlm without the image.")
    mrfr_only_i: float = Field(0, ge=0, description="Share of steps: mrfr without a caption, once per image.")
    mrc_only_i: float = Field(0, ge=0, description="Share of steps: mrc without a caption, once per image.")
    mrckl_only_i: float = Field(0, ge=0, description="Share of steps: mrckl without a caption, once per image.")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _two_tower_tasks_only(cls, given: Any) -> Any:
        if isinstance(given, dict) and (refused := [name for name in given if re.search("nce$|(^|_)ot($|_)", name)]):
            raise ValueError(f"config.tasks.{refused[0]} needs a cross-encoder and has no two-tower form. Remove it.")
        return given

    @property
    def shares(self) -> dict[str, float]:
        return {name: share for name, share in self.model_dump().items() if share}


class FurtherData(Section):
    path: str = Field(description="Another data set to mix in.")
    weight: float = Field(1.0, gt=0, description="Multiplies its tasks' shares.")
    tasks: Tasks | None = Field(None, description="Its own shares, in place of `tasks`.")


class PairData(DataSettings):
    name: Name = Field("main", description="What the logs call the data set at `data.path`.")
    more: dict[Name, FurtherData] = Field(default_factory=dict)
    max_txt_len: int = Field(60, ge=1, description="Training leaves out captions with more word pieces.")
    max_bb: int | None = Field(
        None,
        ge=1,
        le=1000,
        description="The most regions read of an image; if unset, as the model was trained, or 100.",
    )


class Tower(Section):
    init: str = Field("", description="This tower's starting weights, in any form that `init` takes.")
    layers: int = Field(12, ge=1, description="The depth of a tower without starting weights.")
    width: int | None = Field(None, ge=1, description="Its width; if unset, the other tower's, or 768.")
    heads: int | None = Field(
        None, ge=1, description="Its attention heads; if unset, the other tower's, or width / 64."
    )
    ffn_width: int | None = Field(None, ge=1, description="Its feed-forward width; if unset, 4 x width.")
    init_std: float = Field(0.02, gt=0, description="The deviation of its initial weights. Narrow towers need more.")


class ModelSettings(Section):
    text: Tower = Tower()
    image: Tower = Tower()
    project_dim: int = Field(
        768, ge=0, description="The width of new retrieval vectors; 0 takes the towers' first states."
    )
    cls_concat: Literal["add", "multiply", "none"] = Field(
        "add", description="How the other tower's first state joins the masked positions."
    )
    score: Literal["dot", "cosine"] = Field("dot", description="How a caption and an image are compared.")
    temperature: float = Field(1.0, gt=0, description="Scores are divided by this in the loss.")
    dropout: float = Field(0.1, ge=0, lt=1, description="The dropout rate of hidden states and attention weights.")
    reinit: Annotated[tuple[Part, ...], CommaList] = Field(
        (), description=f"Parts that ignore the starting weights, of: {', '.join(get_args(Part))}."
    )

    @pydantic.field_validator("cls_concat", mode="before")
    @classmethod
    def _empty_is_none(cls, value: Any) -> Any:
        return value or "none"  # The original's spelling is "".


class PretrainSettings(Settings):
    tokenizer: str = Field(
        "", description="A vocab.txt, folder or hub name, if the text tower brings none. Else one is learnt."
    )
    mrm_prob: float = Field(0.15, ge=0, le=1, description="The chance that a region is masked.")
    same_image_negatives: bool = Field(False, description="Whether captions of one image are each other's negatives.")
    tasks: Tasks = Tasks(itm=16, mlm=8, mrfr=4, mrckl=4)
    data: PairData = PairData()
    model: ModelSettings = ModelSettings()

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.data.name in self.data.more:
            raise ValueError(f"config.data.more.{self.data.name} repeats config.data.name. Choose another name.")
        if not any(tasks for _, tasks in self.mixture.values()):
            raise ValueError("config.tasks are all 0. Give at least one a share, as in --config.tasks.itm=1.")
        if self.examples_per_pack < 2 and any("itm" in tasks for _, tasks in self.mixture.values()):
            raise ValueError("config.examples_per_pack=1 leaves itm no negatives. Raise it.")
        return self

    @property
    def mixture(self) -> dict[str, tuple[str, dict[str, float]]]:
        """Each data set's path and its tasks' shares, by name. The first is the one at `data.path`."""
        further = {
            name: (data.path, {task: data.weight * share for task, share in (data.tasks or self.tasks).shares.items()})
            for name, data in self.data.more.items()
        }
        return {self.data.name: (self.data.path, self.tasks.shares)} | further
