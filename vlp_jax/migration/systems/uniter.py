"""UNITER's pre-training and its two scripts for retrieval. The first also takes LightningDOT's copy's options."""

from vlp_jax.migration.draft import Draft
from vlp_jax.migration.systems import common, stores
from vlp_jax.migration.table import Count, Script, System, idle, ruled, to
from vlp_jax.recipes.uniter.settings import UniterTasks

_MODEL = {"checkpoint": ruled(None), "model_config": ruled(None)}
_NCE = "It belongs to the task mrm-nce."
_RETRIEVAL = {
    **common.loop_options("adam", weight_decay=0.01, grad_norm=0.25, warmup_steps=4000),
    **_MODEL,
    **stores.REGIONS,
    **stores.SPLITS,
    "max_txt_len": stores.caption_limit(60),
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


def _plain_batch(draft: Draft) -> None:
    common.set_summed_batch(draft, draft["train_batch_size"])


def _hard_batch(draft: Draft) -> None:
    """The original adds the means of both directions, so its loss is twice a pack's mean."""
    pairs, size = draft["train_batch_size"], 1 if draft["train_batch_size"] % 2 else 2
    packs, why = pairs * draft.gpus // size, f"{pairs} pairs x {draft.gpus} GPU(s), in small packs for their pools"
    draft.set_batch(size, packs, packs / 2, "train_batch_size", why=why)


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
    },
    rules=(stores.pretraining_data(UniterTasks), _model, _contrast, stores.constant_rate),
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
    },
    rules=(stores.retrieval_data, _model, _plain_batch, _validation),
    sign=lambda given: "train_txt_dbs" in given,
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
    rules=(stores.retrieval_data, _model, _hard_batch, _validation),
)
UNITER = System("UNITER", (_PRETRAIN, _PLAIN, _HARD), file_flag="config", mounts={"/src": "."})
