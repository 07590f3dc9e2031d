"""How to migrate UNITER's pre-training and retrieval, with the options that LightningDOT's copy of them adds."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from vlp_jax.migration.draft import ConfigDraft
from vlp_jax.migration.table import (
    EVALUATION_BATCH,
    UNREAD,
    Count,
    GpuSource,
    Original,
    Script,
    by_rule,
    dropped,
    maps_to,
    must_be,
    no_effect,
)
from vlp_jax.recipes.uniter.settings import UniterTasks
from vlp_jax.regiontext import migration as shared

_MODEL = {"checkpoint": by_rule(None), "model_config": by_rule(None)}
_NCE = "It belongs to the task mrm-nce."
_MINING = "Mining between steps is not implemented. Remove it, or migrate train_itm_hard_negatives.py."
_RETRIEVAL = {
    **shared.loop_options("adam", weight_decay=0.01, grad_norm=0.25, warmup_steps=4000),
    **_MODEL,
    **shared.REGIONS,
    **shared.SPLITS,
    "max_txt_len": shared.caption_limit(60),
    "decay": shared.DECAY,
    "margin": maps_to("margin", 0.2),
    "full_val": by_rule(False),
}


def _set_model(draft: ConfigDraft) -> None:
    weights = shared.checkpoint(draft, "checkpoint")
    draft.set("init", weights, "checkpoint")
    shared.set_sizes(draft, "model_config", "model", weights)


def _set_nce(draft: ConfigDraft) -> None:
    if "mrm_nce" in shared.trained_tasks(draft):
        for name in ("neg_size", "nce_temp"):
            draft.set(name, draft[name], name)


def _set_validation(draft: ConfigDraft) -> None:
    candidates = 0 if draft["full_val"] else draft["inf_minibatch_size"]
    draft.set("eval_candidates", candidates, "full_val", "inf_minibatch_size")


def _set_test_data(draft: ConfigDraft) -> None:
    draft.required("checkpoint")
    shared.set_stores(draft, {"test": ([draft.required("txt_db")], [draft.required("img_db")])}, "txt_db", "img_db")


def _set_plain_batch(draft: ConfigDraft) -> None:
    shared.set_accumulated_batch(draft, draft["train_batch_size"], summed=True)


def _set_hard_batch(draft: ConfigDraft) -> None:
    """Set the batch for hard negatives. The original adds both directions' means, so its loss is twice a pack's."""
    pairs = draft["train_batch_size"]
    size = 1 if pairs % 2 else 2
    packs = pairs * draft.gpus // size
    why = f"{pairs} pairs x {draft.gpus} GPU(s), in small packs for their pools"
    draft.set_batch(size, packs, packs / 2, "train_batch_size", why=why)


def _has_hard_negatives(options: Mapping[str, Any]) -> bool:
    return options.get("hard_neg_size", 0) not in (0, "0")


_PRETRAIN = Script(
    "pretrain.py",
    "uniter_pretrain",
    {
        **shared.PRETRAINING,
        **_MODEL,
        "itm_neg_prob": maps_to("itm_neg_prob", 0.5),
        "itm_ot_lambda": maps_to("itm_ot_lambda", 0.0),
        "ot_pos_only": maps_to("ot_pos_only", False),
        "neg_size": by_rule(128, if_unused=_NCE),
        "nce_temp": by_rule(1.0, if_unused=_NCE),
        **no_effect(UNREAD, from_scratch=bool, ans2label=str),  # left in some of that copy's configs
    },
    rules=(shared.pretraining_data(UniterTasks), _set_model, _set_nce, shared.constant_rate),
    fixed=shared.LONG_CAPTIONS,
)
_PLAIN = Script(
    "train_itm.py",
    "uniter_retrieval",
    {
        **_RETRIEVAL,
        "train_batch_size": by_rule(128, Count),
        "gradient_accumulation_steps": by_rule(16, Count),
        "negative_size": maps_to("negative_size", 1),
        "inf_minibatch_size": by_rule(400, Count),
        "hard_neg_size": must_be(0, _MINING),
        "steps_per_hard_neg": must_be(-1, _MINING),
        **no_effect("It acts only with steps_per_hard_neg.", hard_neg_pool_size=int),
    },
    rules=(shared.retrieval_data, _set_model, _set_plain_batch, _set_validation, shared.constant_rate),
    fixed=shared.LONG_CAPTIONS,
    matches=lambda options: "train_txt_dbs" in options and not _has_hard_negatives(options),
)
_HARD = Script(
    "train_itm_hard_negatives.py",
    "uniter_retrieval",
    {
        **_RETRIEVAL,
        "train_batch_size": by_rule(32, Count),
        "negative_size": maps_to("negative_size", 511),
        "hard_neg_size": maps_to("hard_neg_size", 31, Count),
        "inf_minibatch_size": by_rule(512, Count),
        **no_effect(UNREAD, gradient_accumulation_steps=int),
    },
    rules=(shared.retrieval_data, _set_model, _set_hard_batch, _set_validation, shared.constant_rate),
    fixed=shared.LONG_CAPTIONS,
    matches=_has_hard_negatives,
)
_INFERENCE = Script(
    "inf_itm.py",
    "uniter_retrieval",
    {
        **_MODEL,
        **shared.REGIONS,
        **{name: _RETRIEVAL[name] for name in ("fp16", "n_workers", "pin_mem", "output_dir")},
        "txt_db": by_rule(None),
        "img_db": by_rule(None),
        "train_config": must_be(None, "Give its conf_th, max_bb, min_bb and num_bb as flags instead."),
        **dropped(EVALUATION_BATCH, batch_size=int),
    },
    rules=(_set_test_data, _set_model),
    gpus=GpuSource.IRRELEVANT,
    trains=False,
)
ORIGINAL = Original(
    "UNITER",
    (_PRETRAIN, _PLAIN, _HARD, dataclasses.replace(_HARD, file="train_itm_v2.py", matches=None), _INFERENCE),
    file_flag="config",
    saved_as=shared.SAVED_OPTIONS,
    mounts={"/src": "."},
)
