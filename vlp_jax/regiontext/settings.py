"""The settings of every recipe that reads captions and regions."""

from typing import Annotated, Any, ClassVar, Generic, Literal, Self, TypeVar

import pydantic
from pydantic import Field

from vlp_jax.data import MAX_REGIONS
from vlp_jax.train.settings import DataSettings, Section, Settings

Name = Annotated[str, Field(pattern=r"^[\w-]+$")]
OWN_TEACHER = "auto"  # As `teacher.model`, it names the CLIP or SigLIP that made the regions, if one did.
EvalCandidates = Annotated[
    int, Field(ge=0, description="If above 0, selection ranks only so many images for each caption, and not all.")
]


ShortcutChoice = Annotated[
    bool, Field(description="Whether a new model's matching starts from a linear fit of its features to its texts.")
]


class DualTeacherSettings(Section):
    """The `teacher` section of a cross-encoder that learns to rank."""

    model: str = Field(
        "",
        description="A dual encoder that mines and scores the lists; auto is the one that made the regions.",
    )
    temperature: float = Field(1.0, gt=0, description="Divides both models' outputs.")
    weight: float = Field(1.0, gt=0, description="Of the distillation term, beside the whole task loss.")


class Tasks(Section):
    """The shares of the steps that the objectives of pre-training get."""

    itm: float = Field(0, ge=0, description="Share of steps: matching captions with images.")
    mlm: float = Field(0, ge=0, description="Share of steps: masked words.")
    mrfr: float = Field(0, ge=0, description="Share of steps: the features of masked regions.")
    mrc: float = Field(0, ge=0, description="Share of steps: the detector's best class for masked regions.")
    mrckl: float = Field(0, ge=0, description="Share of steps: the detector's class distribution for masked regions.")
    mlm_blind: float = Field(0, ge=0, description="Share of steps: mlm without the image.")
    mrfr_only_i: float = Field(0, ge=0, description="Share of steps: mrfr without a caption, once per image.")
    mrc_only_i: float = Field(0, ge=0, description="Share of steps: mrc without a caption, once per image.")
    mrckl_only_i: float = Field(0, ge=0, description="Share of steps: mrckl without a caption, once per image.")

    @property
    def shares(self) -> dict[str, float]:
        return {name: share for name, share in self.model_dump().items() if share}


T = TypeVar("T", bound=Tasks)


class FurtherData(Section):
    """An entry of `data.more`."""

    path: str = Field(description="Another data set to mix in.")
    weight: float = Field(1.0, gt=0, description="Multiplies its share of the steps.")


class FurtherTasks(FurtherData, Generic[T]):
    """An entry of `data.more` in pre-training, where each data set may have its own objectives."""

    tasks: T | None = Field(None, description="Its own shares, in place of `tasks`.")


F = TypeVar("F", bound=FurtherData)


class RegionData(DataSettings, Generic[F]):
    """The `data` section: one or more data sets of captions and regions."""

    name: Name = Field("main", description="What the logs call the data set at `data.path`.")
    more: dict[Name, F] = Field(default_factory=dict)
    max_bb: int | None = Field(
        None,
        ge=1,
        le=MAX_REGIONS,
        description="The most regions read, but of a grid 1 or all; if unset, as trained, or 100 (Oscar: 50).",
    )

    @property
    def caption_limit(self) -> int | None:
        """The most word pieces of a training caption. With None, the model's own room is the limit."""
        return None

    @property
    def cuts_captions(self) -> bool:
        """Whether a longer caption is cut to the limit, and not left out."""
        return True


class PairData(RegionData[F], Generic[F]):
    """The `data` section of LightningDOT and UNITER, which also limits a caption's length."""

    max_txt_len: int = Field(60, ge=1, description="The most word pieces of a training caption.")
    long_captions: Literal["cut", "drop"] = Field(
        "cut", description="Whether a longer one is cut to that length, or left out as in the originals."
    )

    @property
    def cuts_captions(self) -> bool:
        return self.long_captions == "cut"

    @property
    def caption_limit(self) -> int | None:
        return self.max_txt_len


class PairSettings(Settings):
    """The settings that LightningDOT, UNITER and Oscar share."""

    may_change = (*Settings.may_change, "data.more.*.path")
    scoring_keys: ClassVar[tuple[str, ...]] = ("data.max_bb",)
    sole_objective: ClassVar[str]  # of a recipe that has no `tasks` to share its steps

    tokenizer: str = Field(
        "", description="A vocab.txt, folder or hub name, if the starting weights bring none. Else one is learnt."
    )
    data: RegionData[Any] = RegionData[FurtherData]()

    def shares(self, further: Any = None) -> dict[str, float]:
        """Return the objectives' shares on the data set at `data.path`, or on a further one."""
        return {self.sole_objective: 1.0}

    def encoder_flags(self, encoder: str) -> str:
        """Return the flags that start this run from a pretrained encoder, or with "" from a learnt vocabulary."""
        return f"--config.init={encoder}" + (" --config.tokenizer=" if self.tokenizer else "")

    @property
    def mixture(self) -> dict[str, tuple[str, dict[str, float]]]:
        """Each data set's path and its objectives' shares, by name. The first is the one at `data.path`."""
        mixture = {self.data.name: (self.data.path, self.shares())}
        for name, data in self.data.more.items():
            mixture[name] = (data.path, {task: data.weight * share for task, share in self.shares(data).items()})
        return mixture

    @property
    def objectives(self) -> list[str]:
        return list(dict.fromkeys(name for _, shares in self.mixture.values() for name in shares))

    @property
    def classifies(self) -> bool:
        return any(name.startswith("mrc") for name in self.objectives)

    @pydantic.model_validator(mode="after")
    def _mixable(self) -> Self:
        if self.data.name in self.data.more:
            raise ValueError(f"config.data.more.{self.data.name} repeats config.data.name. Choose another name.")
        if not self.objectives:
            raise ValueError("config.tasks are all 0. Give at least one a share, as in --config.tasks.itm=1.")
        return self


class RankerSettings(PairSettings):
    """The settings of a recipe that trains a cross-encoder for retrieval."""

    mined_negatives: int = Field(
        0,
        ge=0,
        le=100,
        description="If above 0, the loss is a softmax over so many hard images, and one over as many hard captions.",
    )
    teacher: DualTeacherSettings = DualTeacherSettings()
    eval_candidates: EvalCandidates = 0
    eval_shortlist: int = Field(
        0, ge=0, description="If above 0, a model with a shortcut scores only so many of a query's best in full."
    )

    @pydantic.model_validator(mode="after")
    def _teacher_has_lists(self) -> Self:
        if self.teacher.model not in ("", OWN_TEACHER) and not self.mined_negatives:
            raise ValueError("config.teacher.model teaches on mined lists. Set config.mined_negatives, such as to 3.")
        return self


class PretrainingSettings(PairSettings):
    """The settings of a recipe that shares its steps among several objectives."""

    mrm_prob: float = Field(0.15, ge=0, le=1, description="The chance that a region is masked.")
    tasks: Tasks = Tasks()

    def shares(self, further: Any = None) -> dict[str, float]:
        return further.tasks.shares if further and further.tasks else self.tasks.shares
