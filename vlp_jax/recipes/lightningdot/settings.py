"""The settings of LightningDOT pre-training and fine-tuning."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field

from vlp_jax.regiontext.settings import (
    OWN_TEACHER,
    FurtherData,
    FurtherTasks,
    PairData,
    PairSettings,
    PretrainingSettings,
    ShortcutChoice,
    Tasks,
)
from vlp_jax.train.settings import CommaList, Section, reinit_field

Part = Literal["mlm_head", "mrfr_head", "mrc_head", "text_projection", "image_projection", "feature_projection"]


class TwoTowerTasks(Tasks):
    """The `tasks` section, which explains why it lacks the original's cross-encoder tasks."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _two_tower_tasks_only(cls, shares: Any) -> Any:
        for name in shares if isinstance(shares, dict) else ():
            if re.search("nce$|(^|_)ot($|_)", name):
                raise ValueError(
                    f"config.tasks.{name} needs a cross-encoder and has no two-tower form. "
                    "Remove it, or use --config=uniter_pretrain."
                )
        return shares


class TowerSettings(Section):
    """The section `model.text` or `model.image`."""

    init: str = Field("", description="This tower's starting weights, in any form that `init` takes.")
    layers: int = Field(12, ge=1, description="The depth of a tower without starting weights.")
    width: int | None = Field(None, ge=1, description="Its width; if unset, the other tower's, or 768.")
    heads: int | None = Field(
        None, ge=1, description="Its attention heads; if unset, the other tower's, or width / 64."
    )
    ffn_width: int | None = Field(None, ge=1, description="Its feed-forward width; if unset, 4 x width.")
    init_std: float = Field(0.02, gt=0, description="The deviation of its initial weights. Narrow towers need more.")


class ModelSettings(Section):
    """The `model` section."""

    text: TowerSettings = TowerSettings()
    image: TowerSettings = TowerSettings()
    project_dim: int | None = Field(
        None, ge=0, description="The width of new retrieval vectors, 768 if unset; 0 takes the towers' first states."
    )
    score: Literal["dot", "cosine"] | None = Field(
        None, description="How a caption and an image are compared; if unset, as the model was trained, or dot."
    )
    temperature: float | None = Field(
        None, gt=0, description="Scores are divided by this in the loss; if unset, as the model was trained, or 1."
    )
    shortcut: ShortcutChoice = False
    dropout: float = Field(0.1, ge=0, lt=1, description="The dropout rate of hidden states and attention weights.")
    reinit: Annotated[tuple[Part, ...], CommaList] = reinit_field(Part)

    @pydantic.model_validator(mode="after")
    def _shortcut_has_a_place(self) -> Self:
        if self.shortcut and self.project_dim == 0:
            raise ValueError("config.model.project_dim=0 has no place for a shortcut. Set model.shortcut=False.")
        return self


class FusedModelSettings(ModelSettings):
    """The `model` section in pre-training, where a masked slot also sees the other tower."""

    cls_concat: Literal["add", "multiply", "none"] = Field(
        "add", description="How the other tower's first state joins the masked positions."
    )

    @pydantic.field_validator("cls_concat", mode="before")
    @classmethod
    def _empty_is_none(cls, value: Any) -> Any:
        return value or "none"  # The original's spelling is "".


class Teacher(Section):
    """The `teacher` section: distillation from a UNITER or a dual encoder."""

    model: str = Field(
        "", description="A frozen UNITER or dual encoder to distil; auto is the one that made the regions."
    )
    temperature: float = Field(1.0, gt=0, description="Divides both models' outputs.")
    weight: float = Field(0.5, gt=0, description="Of the distillation term, beside the whole task loss.")
    imitation: float = Field(
        10.0, ge=0, description="Of the distance to a dual encoder's own vectors, if the shortcut was fitted to those."
    )
    mean: Literal["row", "element"] = Field(
        "row",
        description="Whether the KL term is a mean over rows, or over elements, which weakens it as in the original.",
    )


class RankingTeacher(Teacher):
    """The `teacher` section in fine-tuning, where the teacher ranks a pack's captions."""

    images: int = Field(10, ge=1, description="How many of a pack's images it scores against the pack's captions.")


class Rerank(Section):
    """The `rerank` section."""

    model: str = Field("", description="A cross-encoder that re-ranks the top candidates in final evaluations.")
    depths: Annotated[tuple[Annotated[int, Field(ge=1, le=1000)], ...], CommaList] = Field(
        (10, 20), min_length=1, description="How many candidates of each query it re-ranks; each is reported."
    )
    weight: float | None = Field(
        None, ge=0, le=1, description="Its share of the score that orders them; if unset, fitted on validation."
    )


class TwoTowerSettings(PairSettings):
    """The settings that pre-training and fine-tuning share."""

    may_change = (*PairSettings.may_change, "teacher.model", "rerank.*")
    earlier_values: ClassVar[Mapping[str, Any]] = {
        **PairSettings.earlier_values,
        "data.long_captions": "drop",
        "teacher.mean": "element",
    }
    scoring_keys = (*PairSettings.scoring_keys, "rerank.*")

    data: PairData[Any] = PairData[FurtherData]()
    negatives: Literal["pack", "step"] = Field(
        "pack", description="Whether a pair's negatives come from its own pack or from the whole step."
    )
    same_image_negatives: bool = Field(False, description="Whether captions of one image are each other's negatives.")
    model: ModelSettings = ModelSettings()
    teacher: Teacher = Teacher()
    rerank: Rerank = Rerank()

    @property
    def mines(self) -> bool:
        """Whether each pair brings mined negatives along."""
        return False

    def encoder_flags(self, encoder: str) -> str:
        """Return the flags that start the text tower from `encoder`, and unset all that is tied to another one."""
        tied = {
            "init=": self.init,
            "tokenizer=": self.tokenizer,
            "model.image.init=": self.model.image.init,
            "model.image.width=None": encoder and self.model.image.width,
            "teacher.model=": self.teacher.model not in ("", OWN_TEACHER),
        }
        flags = [f"model.text.init={encoder}", *(flag for flag, is_set in tied.items() if is_set)]
        return " ".join(f"--config.{flag}" for flag in flags)

    @pydantic.model_validator(mode="after")
    def _has_negatives(self) -> Self:
        pairs = self.examples_per_pack
        if self.negatives == "step":
            pairs = self.examples_per_step or pairs * self.packs_per_step
        if min(pairs, self.examples_per_step or pairs) < 2 and "itm" in self.objectives and not self.mines:
            key = "examples_per_step" if self.examples_per_step == 1 else "examples_per_pack"
            raise ValueError(f"config.{key}=1 leaves itm no negatives. Raise it.")
        return self


class PretrainSettings(TwoTowerSettings, PretrainingSettings):
    """The settings of the recipe that pre-trains the towers."""

    tasks: TwoTowerTasks = TwoTowerTasks(itm=16, mlm=8, mrfr=4, mrckl=4)
    data: PairData[FurtherTasks[TwoTowerTasks]] = PairData[FurtherTasks[TwoTowerTasks]]()
    model: FusedModelSettings = FusedModelSettings()


class Generated(Section):
    """The section `data.generated`: a captioning model's captions of each image."""

    path: str = Field("", description="A JSON file of generated captions: {image: {caption_multiple: [text]}}.")
    weight: float = Field(0.0, ge=0, le=1, description="Their share of each score in the loss.")


class RetrievalData(PairData[FurtherData]):
    """The `data` section in fine-tuning."""

    generated: Generated = Generated()


class RetrievalSettings(TwoTowerSettings):
    """The settings of the recipe that fine-tunes the towers for retrieval."""

    sole_objective = "itm"
    may_change = (*TwoTowerSettings.may_change, "data.generated.path")

    hard_negatives: int = Field(0, ge=0, le=100, description="Mined images, and as many captions, added to each pair.")
    data: RetrievalData = RetrievalData()
    teacher: RankingTeacher = RankingTeacher(weight=1.0)

    @property
    def mines(self) -> bool:
        return self.hard_negatives > 0

    @pydantic.model_validator(mode="after")
    def _generated_captions_exist(self) -> Self:
        if self.data.generated.weight and not self.data.generated.path:
            raise ValueError("config.data.generated.weight needs the captions. Set config.data.generated.path.")
        return self
