"""The settings that every recipe has. Each is declared once, with its default, its limits and its meaning."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, get_args

import pydantic
from pydantic import Field


def _listed(value: Any) -> Any:
    """Read a list as a command line writes it: a,b."""
    if not isinstance(value, str):
        return value
    items = [part.strip(" '\"") for part in value.strip("[]()").split(",")]
    return [item for item in items if item]


CommaList = pydantic.BeforeValidator(_listed)
AnyCase = pydantic.BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Fraction = Annotated[float, Field(ge=0, lt=1)]


class Section(pydantic.BaseModel):
    """A group of settings, which cannot be changed and refuses unknown keys."""

    # A process uses few of the many classes of settings, so each builds its validator when it is first used.
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class DataSettings(Section):
    """The settings under `config.data`, to which recipes add their own."""

    path: str = Field("", description="The data set.")
    workers: int = Field(0, ge=0, description="Processes that load packs; with 0, a thread does.")
    held_out: float = Field(
        0.05, ge=0, le=0.5, description="The share of `train` that serves as `val`, if there is none."
    )


class OptimizerSettings(Section):
    """The settings under `config.optimizer`: the update rule, its schedule, clipping and freezing."""

    name: Literal["adamw", "adam", "adamax", "bertadam"] = Field("adamw", description="The update rule.")
    learning_rate: float = Field(5e-5, gt=0, description="The peak rate.")
    warmup_steps: int = Field(0, ge=0, description="Steps over which the rate rises to its peak.")
    warmup_fraction: float | None = Field(None, ge=0, le=1, description="If set, decides `warmup_steps` from `steps`.")
    whole_warmup: bool = Field(True, description="Whether `warmup_fraction` is rounded down to whole steps.")
    count_from_zero: bool = Field(False, description="Whether the schedule numbers updates from 0, and not from 1.")
    decay: Literal["linear", "cosine", "whole_cosine", "invsqrt", "constant"] = Field(
        "linear", description="The rate after warm-up."
    )
    betas: Annotated[tuple[Fraction, Fraction], CommaList] = Field((0.9, 0.98), description="Decay of the moments.")
    eps: float | None = Field(None, gt=0, description="If unset, 1e-6 for adamw and bertadam, and 1e-8 for the others.")
    weight_decay: float = Field(
        0.01, ge=0, description="Decoupled for adamw and bertadam; added to the gradient for the others."
    )
    clip_norm: float = Field(5.0, ge=0, description="The largest global gradient norm; 0 turns clipping off.")
    clip_tensor_norm: float = Field(0.0, ge=0, description="If above 0, the largest norm of each tensor's gradient.")
    clip_value: float = Field(0.0, ge=0, description="If above 0, the largest size of each element of the gradient.")
    skip_unreached: bool = Field(
        False, description="Whether a step leaves alone the tensors that its loss does not reach, as PyTorch 2 does."
    )
    layer_decay: float = Field(1.0, gt=0, le=1, description="Each layer's rate, relative to the layer above it.")
    freeze_below: int = Field(0, ge=0, description="Freezes layers below this one: 1 the embeddings, 2 also a block.")
    freeze: Annotated[tuple[str, ...], CommaList] = Field((), description="Parameter paths to freeze, with `*`.")
    pack_mean_divisor: float | None = Field(
        None, gt=0, description="If set, a step's loss is the sum of its packs' means over this, not the step's mean."
    )


class StabilitySettings(Section):
    """The settings under `config.stability`, for steps that are not finite."""

    loss_scale: float = Field(2.0**16, ge=1, description="The first loss scale, in float16.")
    growth_interval: int = Field(2000, ge=1, description="Finite steps in a row after which a loss scale doubles.")
    max_skipped: int = Field(100, ge=1, description="Non-finite steps in a row that stop the run.")


class KeepSettings(Section):
    """The settings under `config.keep`: which checkpoints and predictions a workdir keeps."""

    last: int = Field(3, ge=1, description="How many of the latest checkpoints to keep. The best is kept too.")
    every: int = Field(0, ge=0, description="Also saves and keeps a milestone at multiples of this step.")
    predictions: Literal["sample", "all", "none"] = Field(
        "sample", description="Of which examples each evaluation saves the predictions."
    )


class BestSettings(Section):
    """The settings under `config.best`: how the best checkpoint is picked, and when training stops early."""

    metric: str = Field(
        "", description="The figure of `eval_split` that picks the best checkpoint, if not the recipe's."
    )
    lowest: bool | None = Field(None, description="Whether less is better; if unset, only for a loss.")
    patience: int | None = Field(
        None, ge=1, description="If set, training stops at an evaluation that is more steps than this after the best."
    )
    patience_fraction: float | None = Field(None, gt=0, description="If set, decides `best.patience` from `steps`.")
    from_start: bool = Field(False, description="Whether the starting model is scored at step 0, and may be the best.")


def _name_of(function: Any) -> str:
    """Return the name under which a workdir records a user's function or class. It is never looked up by that."""
    return getattr(function, "__name__", None) or _name_of(getattr(function, "func", type(function)))


class ExtraLoss(Section):
    """One entry of `config.extra_losses`."""

    function: Annotated[Callable[..., Any], pydantic.PlainSerializer(_name_of, when_used="json")] = Field(
        description="A Python function of a pack's forward pass, whose mean is added to the loss."
    )
    weight: float = Field(1.0, description="Multiplies it. With 0, it is only logged.")
    objectives: Annotated[tuple[str, ...], CommaList] = Field((), description="Those it is added to; if empty, all.")


class Settings(Section):
    """The settings of a run. Each recipe's settings are a subclass."""

    # Patterns of the keys that a resumed run may change. They leave what a step does to the weights as it is, apart
    # from stretching the schedule. Data and other models may move, since they are known by their fingerprints.
    may_change: ClassVar[tuple[str, ...]] = (
        *("steps", "epochs", "min_steps", "log_every", "eval_every*", "checkpoint_every", "eval_split"),
        *("final_splits", "final_checkpoint", "fsdp", "remat", "attention", "peak_tflops", "wandb_project"),
        *("packs_at_once", "keep.*", "best.*", "stability.*", "data.workers", "data.path"),
    )
    # The values with which older checkpoints were trained, for settings that are new or have a new default.
    earlier_values: ClassVar[Mapping[str, Any]] = {"data.held_out": 0.0, "start_share": 0.0}
    # Patterns of the keys that change the scores of given weights on a given split, as a wider beam does.
    scoring_keys: ClassVar[tuple[str, ...]] = ()

    recipe: str = Field(description="What to train.")
    seed: int = Field(0, ge=0, lt=2**31, description="Fixes every random choice.")
    steps: int = Field(1000, ge=1, description="Optimiser steps.")
    epochs: float | None = Field(None, gt=0, description="If set, decides `steps`: passes over the training examples.")
    min_steps: int | None = Field(
        None, ge=1, description="If set, `epochs` gives at least so many steps, since few examples need more passes."
    )
    init: str = Field(
        "", description="A model folder, PyTorch file, hub name[@REVISION], or workdir[@best, @last or @STEP]."
    )
    start_share: Fraction = Field(
        0.0,
        description="The share of the starting weights in an average with the trained ones, which is scored and used.",
    )
    examples_per_pack: int = Field(64, ge=1, le=4096, description="The mean size of a micro-batch.")
    packs_per_step: int = Field(1, ge=1, description="Micro-batches in a step, over all devices.")
    examples_per_step: int | None = Field(None, ge=1, description="If set, decides `packs_per_step`.")
    precision: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="The activations' type; auto is bfloat16 where the hardware has it, and else float32."
    )
    packs_at_once: int = Field(
        0, ge=0, description="The most packs that a device runs together; with 0, as many as fit a GPU, and else 1."
    )
    fsdp: bool = Field(False, description="Whether each device keeps only a slice of the weights and their moments.")
    remat: bool = Field(False, description="Whether the backward pass computes each block again, to save memory.")
    attention: Literal["auto", "xla", "fused"] = Field(
        "auto", description="The kernel for training on a GPU; auto is fused in 16 bits, and xla in float32."
    )
    peak_tflops: float = Field(0, ge=0, description="Of one device, for `train/utilisation`; with 0, by its name.")
    log_every: int = Field(10, ge=1, description="Steps between entries in the logs.")
    wandb_project: str = Field("", description="If set, the entries also go to this project of Weights & Biases.")
    eval_every: int = Field(1000, ge=0, description="Steps between evaluations; with 0, only at the end.")
    eval_every_epochs: float | None = Field(None, gt=0, description="If set, decides `eval_every`.")
    checkpoint_every: int = Field(1000, ge=0, description="Steps between checkpoints; with 0, only the best and last.")
    eval_split: str = Field(
        "val", description="The split that is evaluated. Unless it is a test split, it picks the best checkpoint."
    )
    final_splits: Annotated[tuple[str, ...], CommaList] = Field(
        ("test",), description="Also evaluated at the end, where the data has them; `all` for every one but `train`."
    )
    final_checkpoint: Literal["last", "best"] = Field(
        "best", description="The checkpoint that a run scores at its end, and recommends."
    )
    extra_losses: dict[str, ExtraLoss] = {}
    data: DataSettings = DataSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    stability: StabilitySettings = StabilitySettings()
    keep: KeepSettings = KeepSettings()
    best: BestSettings = BestSettings()


def reinit_field(parts: Any) -> Any:
    """Return the declaration of `model.reinit`. `parts` is the `Literal` of the names that it takes."""
    return Field((), description=f"Parts that ignore the starting weights, of: {', '.join(get_args(parts))}.")


class EncoderSettings(Section):
    """The sizes of a BERT-like encoder, for the recipes that have one."""

    layers: int | None = Field(
        None, ge=1, description="The depth: so many of the starting weights' first blocks; if unset, all, or 12."
    )
    width: int | None = Field(None, ge=1, description="The width without starting weights; if unset, 768.")
    heads: int | None = Field(
        None, ge=1, description="Attention heads, unless the starting weights state them; if unset, width / 64."
    )
    ffn_width: int | None = Field(None, ge=1, description="The feed-forward width likewise; if unset, 4 x width.")
    init_std: float | None = Field(None, gt=0, description="The deviation of new weights; if unset, BERT's 0.02.")
    dropout: float = Field(0.1, ge=0, lt=1, description="The dropout rate of hidden states and attention weights.")
