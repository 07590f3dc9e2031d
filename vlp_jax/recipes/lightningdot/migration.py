"""LightningDOT's pre-training, fine-tuning and evaluation."""

from typing import Any, Literal

from vlp_jax.migration import common, stores
from vlp_jax.migration.draft import Draft, exists
from vlp_jax.migration.table import Count, Fate, Gpus, Option, Original, Script, dropped, idle, idled, only, ruled, to
from vlp_jax.recipes.lightningdot.settings import TwoTowerTasks

_OVERWRITTEN = "biencoder_checkpoint replaces both towers."
_NO_TEACHER = "It acts only with teacher_checkpoint and a kd_loss_weight above 0."
_SCORING = {"model.score": "dot", "model.temperature": 1.0}
_TRAINING = {
    **_SCORING,
    **stores.LONG_CAPTIONS,
    "negatives": "pack",  # Neither script shares negatives between micro-batches or GPUs.
    "teacher.mean": "element",
}
_SAME_IMAGE = ("same_image_negatives", True, "The original also takes captions of one image as each other's negatives:")


def _towers(image_config: str) -> dict[str, Option]:
    return {
        "biencoder_checkpoint": ruled(None),
        "txt_checkpoint": ruled(None, otherwise=_OVERWRITTEN),
        "img_checkpoint": ruled(None, otherwise=_OVERWRITTEN),
        "txt_model_config": ruled("bert-base"),
        "img_model_config": ruled(image_config),
        "txt_model_type": ruled("bert-base", Literal["bert-base", "uniter-base"]),
        "img_model_type": only("uniter-base", "The original has no other image tower. Remove it."),
        "project_dim": to("model.project_dim", 0),
    }


def _teaching(weight: float) -> dict[str, Option]:
    defaults = {"teacher_checkpoint": None, "T": 1.0, "kd_loss_weight": weight}
    return {name: ruled(default, otherwise=_NO_TEACHER) for name, default in defaults.items()}


def _model(draft: Draft) -> None:
    if not draft.script.trains:
        draft.required("biencoder_checkpoint")
    draft.set("init", both := stores.checkpoint(draft, "biencoder_checkpoint"), "biencoder_checkpoint")
    draft.account(Fate.MAPPED, "", "txt_model_type")
    for tower, short in (("text", "txt"), ("image", "img")):
        own, config = "" if both else stores.checkpoint(draft, f"{short}_checkpoint"), f"{short}_model_config"
        if not both:
            draft.set(f"model.{tower}.init", own, f"{short}_checkpoint")
        if both or own or tower == "image" or draft["txt_model_type"] != "bert-base":
            stores.set_sizes(draft, config, f"model.{tower}", both or own)
        elif draft[config] == "bert-base":
            raise draft.refusal(config, "No model has that name. The published recipe has bert-base-cased.")
        else:
            draft.set("model.text.init", draft.places.model(draft.required(config)), config, "txt_checkpoint")


def _teacher(draft: Draft) -> None:
    if draft["kd_loss_weight"] and (weights := stores.checkpoint(draft, "teacher_checkpoint")):
        draft.set("teacher.model", weights, "teacher_checkpoint")
        draft.set("teacher.temperature", draft["T"], "T")
        draft.set("teacher.weight", draft["kd_loss_weight"], "kd_loss_weight")


def _matching(draft: Draft) -> None:
    if "itm" in stores.trained_tasks(draft):
        if draft["itm_neg_prob"]:
            raise draft.refusal(
                "itm_neg_prob", "The contrastive loss would take wrong pairs for right ones. Add --itm_neg_prob 0."
            )
        draft.account(Fate.MAPPED, "", "itm_neg_prob")
    if not draft["cls_concat"]:
        draft.notes.append("cls_concat is empty, so the towers are not fused. For the paper's model, set it to add.")


def _resuming(draft: Draft) -> None:
    folder = draft.places.locate(draft["output_dir"] or "") / "ckpt"
    if draft["output_dir"] and exists(folder) and any(folder.glob("model_step_*.pt")):
        draft.notes.append(
            f"The original would resume from {folder}, and this config starts anew. "
            f"To start from the last weights there, add --config.init={folder.parent}."
        )


def _batch(draft: Draft) -> None:
    accumulation = draft["gradient_accumulation_steps"]
    packs, options = accumulation * draft.gpus, ("train_batch_size", "gradient_accumulation_steps")
    draft.set_batch(draft["train_batch_size"], packs, packs, *options, why=f"{accumulation} x {draft.gpus} GPU(s)")
    draft.set("log_every", -(-draft["log_result_step"] // accumulation), "log_result_step")
    if draft.gpus > 1:
        draft.notes.append("The original never combined its GPUs' gradients in fine-tuning. Here they are averaged.")


def _epochs(epochs: int) -> int:
    if epochs < 1:
        raise ValueError("It would train nothing. Give it: the published recipes have 15 and 20.")
    return epochs


def _freezing(draft: Draft) -> None:
    options = {"text": "fix_txt_encoder", "image": "fix_img_encoder"}
    frozen = tuple(tower for tower, option in options.items() if draft[option])
    if len(frozen) == len(options):
        raise draft.refusal("fix_img_encoder", "With fix_txt_encoder it leaves nothing to train. Remove one.")
    draft.set("optimizer.freeze", frozen, *options.values())
    if "text" in frozen:
        draft.notes.append("fix_txt_encoder stopped both towers in the original. Here it freezes the text tower.")


def _generated_captions(draft: Draft) -> None:
    draft.set("data.generated.weight", draft["caption_score_weight"], "caption_score_weight")
    if draft["caption_score_weight"]:
        draft.set("data.generated.path", draft.places.path(draft.required("itm_global_file")), "itm_global_file")


def _seed(draft: Draft) -> None:
    draft.set("seed", draft["seed"], "seed", why="the original never applied it")


_PRETRAIN = Script(
    "pretrain.py",
    "pretrain",
    {
        **stores.PRETRAINING,
        **_towers("uniter-base"),
        **_teaching(0.5),
        "cls_concat": to("model.cls_concat", "", Literal["", "add", "multiply"], lambda way: way or "none"),
        "itm_neg_prob": ruled(0.5, otherwise="It belongs to the task itm."),
        "itm_ot_lambda": only(0.0, "Optimal transport needs a cross-encoder, and crashed the original. Set it to 0."),
        **dropped("The heads take the towers' sizes.", model_config=str),
        **dropped("The teacher's sizes are read from its weights, with heads 64 wide.", teacher_config=str),
        **idle(common.UNREAD, checkpoint=str, neg_size=int, nce_temp=float, ot_pos_only=bool, project_name=str),
        **idle(common.UNREAD, normalized_logits=bool, fix_txt_encoder=bool, fix_img_encoder=bool),
        **idle(common.RECORDED, train_state=Any),
    },
    rules=(stores.pretraining_data(TwoTowerTasks), _model, _teacher, _matching, _resuming, stores.constant_rate),
    fixed=_TRAINING,
    offers=[_SAME_IMAGE],
)
_READING = {
    **_towers("./config/img_base.json"),
    **stores.REGIONS,
    **stores.SPLITS,
    "fp16": to("precision", False, convert=common.precision),
    "n_workers": to("data.workers", 2),
    **dropped(common.WORKDIR, output_dir=str),
    **dropped(common.EVALUATION_BATCH, valid_batch_size=int),
    **dropped("Packs are always loaded ahead.", pin_mem=bool),
    **dropped("Evaluation searches exactly.", hnsw_index=bool),
    **idle("Training forces O2.", fp16_opt_level=str),
    **idle("The warm-up is a tenth of the run, which num_train_epochs decides.", warmup_steps=int, num_train_steps=int),
    **idle(common.UNREAD, valid_steps=int, negative_size=int, hard_negatives_sampling=str, steps_per_hard_neg=int),
    **idle(common.UNREAD, inf_minibatch_size=int, cls_concat=str, seperate_caption_encoder=bool, no_cuda=bool),
    **idle(common.UNREAD, local_rank=int, img_meta=str, txt_db_mapping=str, img_db_mapping=str, pretrain_mapping=str),
    **idle(common.UNREAD, project_name=str, expr_name_prefix=str, val_batch_size=int),
    **idle(common.RECORDED, config=str),
}
_FINE_TUNING = {
    **_teaching(1.0),
    "seed": ruled(42),
    "max_txt_len": stores.caption_limit(64),
    "num_train_epochs": to("epochs", 0, convert=_epochs),
    "train_batch_size": ruled(80, Count),
    "gradient_accumulation_steps": ruled(1, Count),
    "log_result_step": ruled(4, Count),
    "learning_rate": to("optimizer.learning_rate", 1e-5),
    "max_grad_norm": to("optimizer.clip_norm", 2.0, convert=lambda norm: max(norm, 0.0)),
    "num_hard_negatives": to("hard_negatives", 0),
    "caption_score_weight": ruled(0.0),
    "itm_global_file": ruled(None, otherwise="Its captions count only with a caption_score_weight above 0."),
    "fix_txt_encoder": ruled(False),
    "fix_img_encoder": ruled(False),
    "retrieval_mode": only("both", "The original stops at any other mode too. Remove it."),
    **dropped("Hard negatives are always mined before the first epoch.", sample_init_hard_negatives=bool),
    **dropped("Set config.keep.every to the steps of an epoch, which --mode=check prints.", save_all_epochs=bool),
}
_FINE_TUNE = Script(
    "train_itm.py",
    "retrieval",
    _READING | _FINE_TUNING,
    rules=(stores.retrieval_data, _model, _teacher, _batch, _freezing, _generated_captions, _seed),
    fixed={
        **_TRAINING,
        "eval_every_epochs": 1,
        "optimizer.betas": (0.9, 0.999),
        "optimizer.eps": 1e-8,
        "optimizer.weight_decay": 0.0,
        "optimizer.warmup_fraction": 0.1,
        "optimizer.count_from_zero": True,
    },
    offers=[_SAME_IMAGE],
    sign=lambda given: "train_txt_dbs" in given,
)
_EVALUATE = Script(
    "eval_itm.py",
    "retrieval",
    _READING | idled(_FINE_TUNING, "Recall does not depend on it."),
    rules=(stores.retrieval_data, _model),
    fixed=_SCORING,
    gpus=Gpus.IRRELEVANT,
    sign=lambda given: "train_txt_dbs" not in given and "test_txt_db" in given,
    trains=False,
    positional=("biencoder_checkpoint",),
)
ORIGINAL = Original("LightningDOT", (_PRETRAIN, _FINE_TUNE, _EVALUATE), file_flag="config", saved_as=common.HPS)
