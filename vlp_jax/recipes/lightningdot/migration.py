"""How to migrate LightningDOT's pre-training, fine-tuning and evaluation."""

import math
from typing import Any, Literal

from vlp_jax.migration.draft import ConfigDraft
from vlp_jax.migration.paths import exists
from vlp_jax.migration.table import (
    EVALUATION_BATCH,
    HALF_PRECISION,
    RECORDED,
    UNREAD,
    WORKDIR,
    Count,
    GpuSource,
    Original,
    Script,
    ScriptOption,
    Suggestion,
    by_rule,
    dropped,
    maps_to,
    must_be,
    no_effect,
    no_effect_here,
)
from vlp_jax.recipes.lightningdot.settings import TwoTowerTasks
from vlp_jax.regiontext import migration as shared

_OVERWRITTEN = "biencoder_checkpoint replaces both towers."
_NO_TEACHER = "It acts only with teacher_checkpoint and a kd_loss_weight above 0."
_SCORING = {"model.score": "dot", "model.temperature": 1.0}
_FIXED = {
    **_SCORING,
    **shared.LONG_CAPTIONS,
    "negatives": "pack",  # Neither script shares negatives between micro-batches or GPUs.
    "teacher.mean": "element",
    "rerank.weight": 1.0,
}
_SAME_IMAGE = Suggestion(
    "same_image_negatives", True, "The original also takes captions of one image as each other's negatives:"
)


def _tower_options(image_config: str) -> dict[str, ScriptOption]:
    return {
        "biencoder_checkpoint": by_rule(None),
        "txt_checkpoint": by_rule(None, if_unused=_OVERWRITTEN),
        "img_checkpoint": by_rule(None, if_unused=_OVERWRITTEN),
        "txt_model_config": by_rule("bert-base"),
        "img_model_config": by_rule(image_config),
        "txt_model_type": by_rule("bert-base", Literal["bert-base", "uniter-base"]),
        "img_model_type": must_be("uniter-base", "The original has no other image tower. Remove it."),
        "project_dim": maps_to("model.project_dim", 0),
    }


def _teacher_options(weight: float) -> dict[str, ScriptOption]:
    defaults = {"teacher_checkpoint": None, "T": 1.0, "kd_loss_weight": weight}
    return {name: by_rule(default, if_unused=_NO_TEACHER) for name, default in defaults.items()}


def _set_towers(draft: ConfigDraft) -> None:
    """Set each tower's start and sizes: from the checkpoint of both, from its own, or for text from a named BERT."""
    if not draft.script.trains:
        draft.required("biencoder_checkpoint")
    both = shared.checkpoint(draft, "biencoder_checkpoint")
    draft.set("init", both, "biencoder_checkpoint")
    draft.mark_mapped("txt_model_type")
    for tower, prefix in (("text", "txt"), ("image", "img")):
        config = f"{prefix}_model_config"
        weights = both or shared.checkpoint(draft, f"{prefix}_checkpoint")
        if not both:
            draft.set(f"model.{tower}.init", weights, f"{prefix}_checkpoint")
        if weights or tower == "image" or draft["txt_model_type"] != "bert-base":
            shared.set_sizes(draft, config, f"model.{tower}", weights)
        elif draft[config] == "bert-base":
            raise draft.refusal(config, "No model has that name. The published recipe has bert-base-cased.")
        else:
            draft.set("model.text.init", draft.paths.model(draft.required(config)), config, "txt_checkpoint")


def _set_teacher(draft: ConfigDraft) -> None:
    if draft["kd_loss_weight"] and (weights := shared.checkpoint(draft, "teacher_checkpoint")):
        draft.set("teacher.model", weights, "teacher_checkpoint")
        draft.set("teacher.temperature", draft["T"], "T")
        draft.set("teacher.weight", draft["kd_loss_weight"], "kd_loss_weight")


def _check_matching(draft: ConfigDraft) -> None:
    if "itm" in shared.trained_tasks(draft):
        if draft["itm_neg_prob"]:
            raise draft.refusal(
                "itm_neg_prob", "The contrastive loss would take wrong pairs for right ones. Add --itm_neg_prob 0."
            )
        draft.mark_mapped("itm_neg_prob")
    if not draft["cls_concat"]:
        draft.notes.append("cls_concat is empty, so the towers are not fused. For the paper's model, set it to add.")


def _warn_of_resuming(draft: ConfigDraft) -> None:
    folder = draft.paths.locate(draft["output_dir"] or "") / "ckpt"
    if draft["output_dir"] and exists(folder) and any(folder.glob("model_step_*.pt")):
        draft.notes.append(
            f"The original would resume from {folder}, and this config starts anew. "
            f"To start from the last weights there, add --config.init={folder.parent}."
        )


def _set_batch(draft: ConfigDraft) -> None:
    shared.set_accumulated_batch(draft, draft["train_batch_size"], summed=False)
    log_every = math.ceil(draft["log_result_step"] / draft["gradient_accumulation_steps"])
    draft.set("log_every", log_every, "log_result_step")
    if draft.gpus > 1:
        draft.notes.append("The original never combined its GPUs' gradients in fine-tuning. Here they are averaged.")


def _checked_epochs(epochs: int) -> int:
    if epochs < 1:
        raise ValueError("It would train nothing. Give it: the published recipes have 15 and 20.")
    return epochs


def _set_frozen_towers(draft: ConfigDraft) -> None:
    options = {"text": "fix_txt_encoder", "image": "fix_img_encoder"}
    frozen = tuple(tower for tower, option in options.items() if draft[option])
    if len(frozen) == len(options):
        raise draft.refusal("fix_img_encoder", "With fix_txt_encoder it leaves nothing to train. Remove one.")
    draft.set("optimizer.freeze", frozen, *options.values())
    if "text" in frozen:
        draft.notes.append("fix_txt_encoder stopped both towers in the original. Here it freezes the text tower.")


def _set_generated_captions(draft: ConfigDraft) -> None:
    draft.set("data.generated.weight", draft["caption_score_weight"], "caption_score_weight")
    if draft["caption_score_weight"]:
        draft.set("data.generated.path", draft.paths.needed(draft.required("itm_global_file")), "itm_global_file")


def _set_seed(draft: ConfigDraft) -> None:
    draft.set("seed", draft["seed"], "seed", why="the original never applied it")


_PRETRAIN = Script(
    "pretrain.py",
    "pretrain",
    {
        **shared.PRETRAINING,
        **_tower_options("uniter-base"),
        **_teacher_options(0.5),
        "cls_concat": maps_to(
            "model.cls_concat", "", Literal["", "add", "multiply"], convert=lambda fusion: fusion or "none"
        ),
        "itm_neg_prob": by_rule(0.5, if_unused="It belongs to the task itm."),
        "itm_ot_lambda": must_be(
            0.0, "Optimal transport needs a cross-encoder, and crashed the original. Set it to 0."
        ),
        **dropped("The heads take the towers' sizes.", model_config=str),
        **dropped("The teacher's sizes are read from its weights, with heads 64 wide.", teacher_config=str),
        **no_effect(UNREAD, checkpoint=str, neg_size=int, nce_temp=float, ot_pos_only=bool, project_name=str),
        **no_effect(UNREAD, normalized_logits=bool, fix_txt_encoder=bool, fix_img_encoder=bool),
        **no_effect(RECORDED, train_state=Any),
    },
    rules=(
        shared.pretraining_data(TwoTowerTasks),
        _set_towers,
        _set_teacher,
        _check_matching,
        _warn_of_resuming,
        shared.constant_rate,
    ),
    fixed=_FIXED,
    suggestions=[_SAME_IMAGE],
)
_RETRIEVAL = {
    **_tower_options("./config/img_base.json"),
    **shared.REGIONS,
    **shared.SPLITS,
    "fp16": HALF_PRECISION,
    "n_workers": maps_to("data.workers", 2),
    **dropped(WORKDIR, output_dir=str),
    **dropped(EVALUATION_BATCH, valid_batch_size=int),
    **dropped("Packs are always loaded ahead.", pin_mem=bool),
    **dropped("Evaluation searches exactly.", hnsw_index=bool),
    **no_effect("Training forces O2.", fp16_opt_level=str),
    **no_effect(
        "The warm-up is a tenth of the run, which num_train_epochs decides.", warmup_steps=int, num_train_steps=int
    ),
    **no_effect(UNREAD, valid_steps=int, negative_size=int, hard_negatives_sampling=str, steps_per_hard_neg=int),
    **no_effect(UNREAD, inf_minibatch_size=int, cls_concat=str, seperate_caption_encoder=bool, no_cuda=bool),
    **no_effect(UNREAD, local_rank=int, img_meta=str, txt_db_mapping=str, img_db_mapping=str, pretrain_mapping=str),
    **no_effect(UNREAD, project_name=str, expr_name_prefix=str, val_batch_size=int),
    **no_effect(RECORDED, config=str),
}
_FINE_TUNING = {
    **_teacher_options(1.0),
    "seed": by_rule(42),
    "max_txt_len": shared.caption_limit(64),
    "num_train_epochs": maps_to("epochs", 0, convert=_checked_epochs),
    "train_batch_size": by_rule(80, Count),
    "gradient_accumulation_steps": by_rule(1, Count),
    "log_result_step": by_rule(4, Count),
    "learning_rate": maps_to("optimizer.learning_rate", 1e-5),
    "max_grad_norm": maps_to("optimizer.clip_norm", 2.0, convert=lambda norm: max(norm, 0.0)),
    "num_hard_negatives": maps_to("hard_negatives", 0),
    "caption_score_weight": by_rule(0.0),
    "itm_global_file": by_rule(None, if_unused="Its captions count only with a caption_score_weight above 0."),
    "fix_txt_encoder": by_rule(False),
    "fix_img_encoder": by_rule(False),
    "retrieval_mode": must_be("both", "The original stops at any other mode too. Remove it."),
    **dropped("Hard negatives are always mined before the first epoch.", sample_init_hard_negatives=bool),
    **dropped("Set config.keep.every to the steps of an epoch, which --mode=check prints.", save_all_epochs=bool),
}
_FINE_TUNE = Script(
    "train_itm.py",
    "retrieval",
    _RETRIEVAL | _FINE_TUNING,
    rules=(
        shared.retrieval_data,
        _set_towers,
        _set_teacher,
        _set_batch,
        _set_frozen_towers,
        _set_generated_captions,
        _set_seed,
    ),
    fixed={
        **_FIXED,
        "eval_every_epochs": 1,
        "optimizer.betas": (0.9, 0.999),
        "optimizer.eps": 1e-8,
        "optimizer.weight_decay": 0.0,
        "optimizer.warmup_fraction": 0.1,
        "optimizer.count_from_zero": True,
    },
    suggestions=[_SAME_IMAGE],
    matches=lambda options: "train_txt_dbs" in options,
)
_EVALUATE = Script(
    "eval_itm.py",
    "retrieval",
    _RETRIEVAL | no_effect_here("Recall does not depend on it.", _FINE_TUNING),
    rules=(shared.retrieval_data, _set_towers),
    fixed=_SCORING,
    gpus=GpuSource.IRRELEVANT,
    matches=lambda options: "train_txt_dbs" not in options and "test_txt_db" in options,
    trains=False,
    positional=("biencoder_checkpoint",),
)
ORIGINAL = Original(
    "LightningDOT", (_PRETRAIN, _FINE_TUNE, _EVALUATE), file_flag="config", saved_as=shared.SAVED_OPTIONS
)
