"""UNITER's pre-training and its scripts for retrieval, with the options that LightningDOT's copy of them adds."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from vlp_jax.migration import common, stores
from vlp_jax.migration.draft import Draft
from vlp_jax.migration.table import Count, Gpus, Original, Script, dropped, idle, only, ruled, to
from vlp_jax.recipes.uniter.settings import UniterTasks

_MODEL = {"checkpoint": ruled(None), "model_config": ruled(None)}
_NCE = "It belongs to the task mrm-nce."
_MINING = "Mining between steps is not implemented. Remove it, or migrate train_itm_hard_negatives.py."
_RETRIEVAL = {
    **common.loop_options("adam", weight_decay=0.01, grad_norm=0.25, warmup_steps=4000),
    **_MODEL,
    **stores.REGIONS,
    **stores.SPLITS,
    "max_txt_len": stores.caption_limit(60),
    "decay": stores.DECAY,
    "margin": to("margin", 0.2),
    "full_val": ruled(False),
}


def _model(draft: Draft) -> None:
    draft.set("init", weights := stores.checkpoint(draft, "checkpoint"), "checkpoint")
    stores.set_sizes(draft, "model_config", "model", weights)


def _contrast(draft: Draft) -> None:
    if "mrm_nce" in stores.trained_tasks(draft):
        for name in ("neg_size", "nce_temp"):
            draft.set(name, draft[name], name)


def _validation(draft: Draft) -> None:
    draft.set(
        "eval_candidates", 0 if draft["full_val"] else draft["inf_minibatch_size"], "full_val", "inf_minibatch_size"
    )


def _scored(draft: Draft) -> None:
    draft.required("checkpoint")
    stores.set_stores(draft, {"test": ([draft.required("txt_db")], [draft.required("img_db")])}, "txt_db", "img_db")


def _plain_batch(draft: Draft) -> None:
    common.set_summed_batch(draft, draft["train_batch_size"])


def _hard_batch(draft: Draft) -> None:
    """The original adds the means of both directions, so its loss is twice a pack's mean."""
    pairs, size = draft["train_batch_size"], 1 if draft["train_batch_size"] % 2 else 2
    packs, why = pairs * draft.gpus // size, f"{pairs} pairs x {draft.gpus} GPU(s), in small packs for their pools"
    draft.set_batch(size, packs, packs / 2, "train_batch_size", why=why)


def _is_hard(given: Mapping[str, Any]) -> bool:
    return given.get("hard_neg_size", 0) not in (0, "0")


_PRETRAIN = Script(
    "pretrain.py",
    "uniter_pretrain",
    {
        **stores.PRETRAINING,
        **_MODEL,
        "itm_neg_prob": to("itm_neg_prob", 0.5),
        "itm_ot_lambda": to("itm_ot_lambda", 0.0),
        "ot_pos_only": to("ot_pos_only", False),
        "neg_size": ruled(128, otherwise=_NCE),
        "nce_temp": ruled(1.0, otherwise=_NCE),
        **idle(common.UNREAD, from_scratch=bool, ans2label=str),  # left in some of that copy's configs
    },
    rules=(stores.pretraining_data(UniterTasks), _model, _contrast, stores.constant_rate),
    fixed=stores.LONG_CAPTIONS,
)
_PLAIN = Script(
    "train_itm.py",
    "uniter_retrieval",
    {
        **_RETRIEVAL,
        "train_batch_size": ruled(128, Count),
        "gradient_accumulation_steps": ruled(16, Count),
        "negative_size": to("negative_size", 1),
        "inf_minibatch_size": ruled(400, Count),
        "hard_neg_size": only(0, _MINING),
        "steps_per_hard_neg": only(-1, _MINING),
        **idle("It acts only with steps_per_hard_neg.", hard_neg_pool_size=int),
    },
    rules=(stores.retrieval_data, _model, _plain_batch, _validation, stores.constant_rate),
    fixed=stores.LONG_CAPTIONS,
    sign=lambda given: "train_txt_dbs" in given and not _is_hard(given),
)
_HARD = Script(
    "train_itm_hard_negatives.py",
    "uniter_retrieval",
    {
        **_RETRIEVAL,
        "train_batch_size": ruled(32, Count),
        "negative_size": to("negative_size", 511),
        "hard_neg_size": to("hard_neg_size", 31, Count),
        "inf_minibatch_size": ruled(512, Count),
        **idle(common.UNREAD, gradient_accumulation_steps=int),
    },
    rules=(stores.retrieval_data, _model, _hard_batch, _validation, stores.constant_rate),
    fixed=stores.LONG_CAPTIONS,
    sign=_is_hard,
)
_INFERENCE = Script(
    "inf_itm.py",
    "uniter_retrieval",
    {
        **_MODEL,
        **stores.REGIONS,
        **{name: _RETRIEVAL[name] for name in ("fp16", "n_workers", "pin_mem", "output_dir")},
        "txt_db": ruled(None),
        "img_db": ruled(None),
        "train_config": only(None, "Give its conf_th, max_bb, min_bb and num_bb as flags instead."),
        **dropped(common.EVALUATION_BATCH, batch_size=int),
    },
    rules=(_scored, _model),
    gpus=Gpus.IRRELEVANT,
    trains=False,
)
ORIGINAL = Original(
    "UNITER",
    (_PRETRAIN, _PLAIN, _HARD, dataclasses.replace(_HARD, file="train_itm_v2.py", sign=None), _INFERENCE),
    file_flag="config",
    saved_as=common.HPS,
    mounts={"/src": "."},
)
