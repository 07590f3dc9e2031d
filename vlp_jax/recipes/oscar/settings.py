"""The settings of Oscar's recipes. Where the original has the same flag, its name is kept."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field

from vlp_jax.decoding.decoder import Shaping
from vlp_jax.recipes.oscar.model import MaskType
from vlp_jax.recipes.oscar.rewards import RewardStyle
from vlp_jax.regiontext.answering.settings import AnswerSettings
from vlp_jax.regiontext.settings import FurtherData, PairSettings, RankerSettings, RegionData, ShortcutChoice
from vlp_jax.train.settings import CommaList, EncoderSettings, Fraction, Section, reinit_field

Part = Literal["mlm_head", "contrast_head", "match_head", "answer_head", "feature_projection"]
HiddenScale = Annotated[
    int | None,
    Field(ge=0, description="The classifier's hidden layer, in widths; if unset, as trained, or 0, which is none."),
]
RepetitionPenalty = Annotated[float, Field(ge=1, description="Weakens the logit of each token that has been used.")]


class OscarModelSettings(EncoderSettings):
    """The `model` section. What is unset is taken from a starting model that was trained for the same task."""

    attention_dropout: Fraction | None = Field(None, description="If set, the rate of attention weights alone.")
    feature_dropout: Fraction = Field(
        0.0, description="The dropout rate of the regions' features, so that a few images are not learnt by heart."
    )
    reinit: Annotated[tuple[Part, ...], CommaList] = reinit_field(Part)
    use_img_layernorm: bool | None = Field(
        None, description="Whether regions have a norm; if unset, as in a starting Oscar, or else they do."
    )
    add_od_labels: bool | None = Field(
        None, description="Whether the model reads tags; if unset, as trained, or it does."
    )
    max_seq_length: int | None = Field(
        None, ge=3, description="Slots for the caption and the tags together; if unset, as trained, or 70."
    )
    standardise_features: bool = Field(
        False, description="Whether a new feature projection first takes out each feature's mean and deviation."
    )
    read_cells: bool = Field(
        True, description="If not, and `data.max_bb` is unset, a new model reads only the whole picture of a grid."
    )
    trim_vocabulary: bool = Field(
        False, description="Keeps only single characters and the word pieces of the training captions and tags."
    )


class CaptionModelSettings(OscarModelSettings):
    """The `model` section in captioning."""

    max_seq_a_length: int | None = Field(
        None, ge=3, description="Of those, the caption's, which is cut to fit; if unset, as trained, or 40."
    )
    tie_weights: bool | None = Field(
        None, description="Whether the head's matrix is the word table; if unset, as trained, or it is not."
    )
    no_repeat_ngram_size: int | None = Field(
        None, ge=0, le=16, description="A search repeats no run of so many pieces; if unset, as trained, or 0: any."
    )
    tag_bonus: float | None = Field(
        None, ge=0, description="A search adds this to the logits of unwritten tags; if unset, as trained, or 0."
    )
    rescoring_weight: float | None = Field(
        None, ge=0, description="Of a finished beam's match with the image in its score; if unset, as trained, or 0."
    )


class VqaModelSettings(OscarModelSettings):
    """The `model` section in question answering."""

    cls_hidden_scale: HiddenScale = None


class ShortcutModelSettings(OscarModelSettings):
    """The `model` section of a recipe that says whether texts and images match."""

    shortcut: ShortcutChoice = False


class MatchModelSettings(ShortcutModelSettings):
    """The `model` section in retrieval."""

    att_mask_type: MaskType | None = Field(
        None, description="Which of caption (C), tags (L) and regions (R) see each other; if unset, as trained, or CLR."
    )
    num_labels: int | None = Field(
        None, ge=1, le=2, description="2 for cross-entropy, or 1 for the squared error; if unset, as trained, or 2."
    )
    cls_hidden_scale: HiddenScale = None


class CaptionDecodingSettings(Section):
    """The `decoding` section: the search for an image's best captions."""

    num_beams: int = Field(1, ge=1, le=64, description="Beams; with 1, decoding is greedy.")
    num_keep_best: int = Field(1, ge=1, description="How many captions of an image beam search reports.")
    length_penalty: float = Field(
        1.0, ge=0, le=10, description="A beam's log-probability is divided by its length to this power."
    )
    repetition_penalty: RepetitionPenalty = 1.0
    images_per_pack: int = Field(32, ge=1, le=4096, description="Images that a device decodes at once.")

    @pydantic.model_validator(mode="after")
    def _enough_beams(self) -> Self:
        if self.num_keep_best > self.num_beams:
            raise ValueError(f"num_keep_best={self.num_keep_best} is above num_beams={self.num_beams}. Use more beams.")
        return self


class SamplingSettings(Section):
    """The `sampling` section: how captions are drawn at random."""

    repetition_penalty: RepetitionPenalty = 1.0
    temperature: float = Field(1.0, ge=0.001, description="Divides the logits.")
    top_k: int = Field(0, ge=0, description="If above 0, only so many of the likeliest tokens can be drawn.")
    top_p: float = Field(1.0, gt=0, le=1, description="Of those, only the likeliest that make up this probability.")

    @property
    def shaping(self) -> Shaping:
        return Shaping(self.repetition_penalty, self.temperature, self.top_k, self.top_p)


class OscarSettings(PairSettings):
    """The settings that all of Oscar's recipes share."""

    scoring_keys = (*PairSettings.scoring_keys, "model.add_od_labels", "model.max_seq*_length", "model.att_mask_type")

    model: OscarModelSettings = OscarModelSettings()
    data: RegionData[FurtherData] = RegionData[FurtherData]()


class FurtherCorpus(FurtherData):
    """An entry of `data.more` in pre-training."""

    textb_sample_mode: int | None = Field(None, ge=0, le=2, description="Its own `textb_sample_mode`, if set.")


class OscarPretrainSettings(OscarSettings):
    """The settings of pre-training."""

    sole_objective = "pretrain"
    scoring_keys = (*OscarSettings.scoring_keys, "texta_false_prob", "*textb_sample_mode", "mask_loss_for_unmatched")

    model: ShortcutModelSettings = ShortcutModelSettings()
    data: RegionData[FurtherCorpus] = RegionData[FurtherCorpus]()  # type: ignore[assignment]
    texta_false_prob: float = Field(
        0.25, ge=0, le=0.5, description="The share of examples with a wrong caption. The rest of a half has wrong tags."
    )
    textb_sample_mode: int = Field(
        1, ge=0, le=2, description="Wrong tags are another row's: 0 caption or tags, 1 tags or answer, 2 answer."
    )
    mask_loss_for_unmatched: bool = Field(
        True, description="Whether words are also masked and predicted in wrong tags."
    )
    pollute_with_equal_texts: bool = Field(
        False, description="Whether training may call another row's text wrong although it equals the true one."
    )


class OscarVqaSettings(OscarSettings, AnswerSettings):
    """The settings of question answering."""

    model: VqaModelSettings = VqaModelSettings()

    @pydantic.model_validator(mode="after")
    def _text_alone_has_no_tags(self) -> Self:
        if self.inputs == "text" and self.model.add_od_labels:
            raise ValueError("config.inputs=text reads nothing of the picture. Unset config.model.add_od_labels.")
        return self


class CaptioningSettings(OscarSettings):
    """The settings that both captioning recipes share."""

    may_change = (*OscarSettings.may_change, "decoding.*")
    scoring_keys = (
        *OscarSettings.scoring_keys,
        "decoding.*",
        "max_gen_length",
        "model.no_repeat*",
        "model.tag_bonus",
        "model.rescoring_weight",
    )

    model: CaptionModelSettings = CaptionModelSettings()
    max_gen_length: int | None = Field(
        None,
        ge=3,
        description="Slots of a generated caption and its two marks; if unset, as trained, or 20 or more as needed.",
    )
    freeze_embedding: bool = Field(False, description="Freezes the word table, and so a tied head's matrix.")
    decoding: CaptionDecodingSettings = CaptionDecodingSettings()


class CaptionSettings(CaptioningSettings):
    """The settings of captioning by cross-entropy."""

    sole_objective = "caption"
    earlier_values: ClassVar[Mapping[str, Any]] = {**CaptioningSettings.earlier_values, "spacing": "original"}

    spacing: Literal["learnt", "original"] = Field(
        "learnt",
        description="Whether captions get the training captions' spacing and spelling, or the original's rules.",
    )
    mask_prob: float = Field(0.15, gt=0, le=1, description="The share of a caption's slots that are masked.")
    max_masked_tokens: int = Field(3, ge=1, description="The most that are masked in one caption.")
    score_every_token: bool = Field(
        False, description="In place of masking, predicts each token at a [MASK] of its own, as decoding does."
    )
    label_smoothing: Fraction = Field(0.0, description="The share of a label that goes to the other word pieces.")
    drop_worst_ratio: Fraction = Field(0.0, description="The share of a pack's highest losses that is left out.")
    drop_worst_after: int = Field(0, ge=0, description="Steps before that begins.")


class ScstSettings(CaptioningSettings):
    """The settings of self-critical training."""

    sole_objective = "scst"

    sc_train_sample_n: int = Field(5, ge=1, le=64, description="Captions sampled for each image.")
    sc_baseline_type: Literal["greedy", "sample"] = Field(
        "greedy", description="What a sample has to beat: the greedy caption, or the image's other samples."
    )
    reward: RewardStyle = Field(
        "normalised", description="Compares captions as the CIDEr metric does, or as the release of that year did."
    )
    cider_cached_tokens: str = Field(
        "",
        description="A file of document frequencies, or none; if empty, the data's coco-train-words.p, if it has one.",
    )
    sampling: SamplingSettings = SamplingSettings()

    @pydantic.model_validator(mode="after")
    def _has_baseline(self) -> Self:
        if self.sc_baseline_type == "sample" and self.sc_train_sample_n == 1:
            raise ValueError("config.sc_baseline_type=sample needs other samples. Raise config.sc_train_sample_n.")
        return self


class MatchSettings(OscarSettings, RankerSettings):
    """The settings of retrieval."""

    sole_objective = "match"
    may_change = (
        *OscarSettings.may_change,
        "eval_img_keys_file",
        "eval_caption_index_file",
        "eval_shortlist",
        "teacher.model",
    )
    scoring_keys = (
        *OscarSettings.scoring_keys,
        "eval_img_keys_file",
        "eval_caption_index_file",
        "num_captions_per_img_val",
        "eval_shortlist",
    )

    model: MatchModelSettings = MatchModelSettings()
    num_captions_per_img_train: int | None = Field(
        None, ge=1, description="If set, only an image's first so many captions are trained on."
    )
    num_captions_per_img_val: int | None = Field(None, ge=1, description="Likewise in evaluation.")
    eval_img_keys_file: str = Field("", description="The images of `eval_split` to evaluate, one key on each line.")
    eval_caption_index_file: str = Field(
        "",
        description="The captions to rank for each image of `eval_split`; `num_captions_per_img_val` cuts the lists.",
    )

    @pydantic.model_validator(mode="after")
    def _mines_from_all_captions(self) -> Self:
        if self.mined_negatives and self.num_captions_per_img_train:
            raise ValueError("config.mined_negatives trains on all captions. Unset config.num_captions_per_img_train.")
        return self
