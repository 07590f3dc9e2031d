"""Options and reasons that several originals share. Three of them descend from UNITER's training loop."""

from typing import Literal

import numpy as np

from vlp_jax.migration.draft import Draft
from vlp_jax.migration.table import Count, Option, dropped, idle, ruled, to

UNREAD = "Not used by the script."
RECORDED = "A run records it; it is no option."
WORKDIR = "A run lives in its --workdir, which keeps the last three checkpoints and the best."
EVALUATION_BATCH = "Evaluation sizes its own packs."
DEVICES = "JAX finds the devices; JAX_PLATFORMS=cpu keeps it on the CPU."
HPS = "log/hps.json"
_BUCKET, _GROUP = 8192, 8
SAMPLED = 16 * _BUCKET  # examples whose lengths are looked at


def precision(sixteen_bits: bool) -> str:
    return "auto" if sixteen_bits else "float32"


def _clip_norm(norm: float) -> float:
    if norm <= 0 and norm != -1:
        raise ValueError("Give a norm above 0, or -1 for no clipping.")
    return max(norm, 0.0)


def loop_options(optim: str, weight_decay: float, grad_norm: float, warmup_steps: int) -> dict[str, Option]:
    """The arguments are the defaults in which the scripts differ."""
    return {
        "seed": to("seed", 42),
        "num_train_steps": to("steps", 100_000),
        "valid_steps": to("eval_every", 1000, Count),
        "optim": to("optimizer.name", optim, Literal["adam", "adamax", "adamw"]),
        "learning_rate": to("optimizer.learning_rate", 3e-5),
        "warmup_steps": to("optimizer.warmup_steps", warmup_steps),
        "betas": to("optimizer.betas", (0.9, 0.98), tuple[float, float]),
        "weight_decay": to("optimizer.weight_decay", weight_decay),
        "grad_norm": to("optimizer.clip_norm", grad_norm, convert=_clip_norm),
        "dropout": to("model.dropout", 0.1),
        "n_workers": to("data.workers", 4),
        "fp16": to("precision", False, convert=precision),
        "n_gpu": ruled(None, Count, otherwise=RECORDED),
        **dropped(WORKDIR, output_dir=str),
        **dropped("Packs are always loaded ahead.", pin_mem=bool),
        **idle(RECORDED, rank=int, config=str),
    }


TOKEN_BUDGET = {
    "train_batch_size": ruled(4096, Count),
    "gradient_accumulation_steps": ruled(16, Count),
    **dropped(EVALUATION_BATCH, val_batch_size=int),
}


def examples_in_budget(draft: Draft, lengths: np.ndarray) -> float:
    """The mean size of the original's micro-batches, for examples of these lengths in random order.

    It cuts each bucket of examples into equal batches: the most groups of eight that would fit the budget if all were
    as long as the bucket's longest.
    """
    buckets = np.split(lengths, range(_BUCKET, len(lengths), _BUCKET))
    sizes = [_GROUP * (draft["train_batch_size"] // (_GROUP * max(1, int(bucket.max())))) for bucket in buckets]
    if not all(sizes):
        raise draft.refusal(
            "train_batch_size",
            f"It counts tokens, and must hold {_GROUP} examples of {lengths.max()}, as in the original. Raise it.",
        )
    return len(lengths) / sum(len(bucket) / size for bucket, size in zip(buckets, sizes, strict=True))


def set_summed_batch(draft: Draft, examples: float) -> None:
    """This loop sums the gradients of its micro-batches, and averages those of its GPUs."""
    accumulation = draft["gradient_accumulation_steps"]
    options, why = ("train_batch_size", "gradient_accumulation_steps"), f"{accumulation} x {draft.gpus} GPU(s)"
    draft.set_batch(round(examples), accumulation * draft.gpus, draft.gpus, *options, why=why)
