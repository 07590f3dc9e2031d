"""How to migrate UNITER's scripts, with the options that LightningDOT's copy of pre-training and retrieval adds."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vlp_jax.backbones.uniter.answer_weights import NLVR2_HEADS
from vlp_jax.migration.draft import ConfigDraft
from vlp_jax.migration.paths import exists
from vlp_jax.migration.reading import read_saved_options
from vlp_jax.migration.table import (
    EVALUATION_BATCH,
    UNREAD,
    Count,
    GpuSource,
    Original,
    Script,
    UnsupportedTask,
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


# Pre-training and retrieval.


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
    matches=lambda options: "txt_db" in options and not str(options.get("checkpoint")).isdecimal(),
    trains=False,
)


# VQA, SNLI-VE and NLVR2.


def _set_vqa_data(draft: ConfigDraft) -> None:
    texts, images = shared.training_stores(draft)
    splits = {"train": (texts, images), "val": ([draft.required("val_txt_db")], [draft.required("val_img_db")])}
    answers = _answer_file(draft, "/src/utils/ans2label.json", f"{draft['output_dir']}/ckpt/ans2label.json")
    shared.set_stores(draft, splits, *_VQA_STORES, answer_file=answers)
    _set_token_batch(draft, texts, images)


def _answer_file(draft: ConfigDraft, *places: str) -> Path | None:
    """Return the first of these files that exists: the list that names the answers of VQA's stores."""
    file = next(filter(exists, map(draft.paths.locate, places)), None)
    if file is None and draft.script.trains:
        draft.notes.append(
            "The original's utils/ans2label.json is not here, so the answers may be mere numbers. Migrate in the "
            "original's folder, or set config.answers.path to that file."
        )
    return file


def _set_labelled_data(draft: ConfigDraft) -> None:
    splits = {}
    for split in ("train", "val", "test"):
        if split != "test" or draft["test_txt_db"]:
            splits[split] = [draft.required(f"{split}_txt_db")], [draft.required(f"{split}_img_db")]
    shared.set_stores(draft, splits, *(f"{split}_{kind}_db" for split in splits for kind in ("txt", "img")))
    _set_token_batch(draft, *splits["train"])


def _set_token_batch(draft: ConfigDraft, text_stores: list[str], image_stores: list[str]) -> None:
    """Set the batch from a budget of tokens, in which NLVR2 counts both images, and a paired head the text twice."""
    head = draft["model"] if "model" in draft.script.options else ""
    training = shared.DatasetEntry(name="train", db=text_stores, img=image_stores)
    examples = shared.mean_batch_size(draft, [training], texts=2 if "paired" in head else 1, images=2 if head else 1)
    shared.set_accumulated_batch(draft, round(examples), summed=True)


def _nlvr2_head(name: str) -> str:
    if name not in NLVR2_HEADS:
        raise ValueError(f"Give one of {', '.join(NLVR2_HEADS)}.")
    return NLVR2_HEADS[name]


def _set_vqa_test(draft: ConfigDraft) -> None:
    run, checkpoint = draft.required("output_dir"), draft.required("checkpoint")
    weights = f"{run}/ckpt/model_step_{checkpoint}.pt" if checkpoint.isdecimal() else checkpoint
    draft.set("init", draft.paths.needed(weights), "output_dir", "checkpoint")
    _set_test_of_run(draft, run, _answer_file(draft, f"{run}/ckpt/ans2label.json"))


def _set_nlvr2_test(draft: ConfigDraft) -> None:
    run = draft.required("train_dir")
    weights = f"{run}/ckpt/model_step_{draft.required('ckpt')}.pt"
    draft.set("init", draft.paths.needed(weights), "train_dir", "ckpt")
    _set_test_of_run(draft, run, answer_file=None)


def _set_test_of_run(draft: ConfigDraft, run: str, answer_file: Path | None) -> None:
    """Set the data of an inference script, which chooses an image's regions by the options that `run` saved."""
    saved = draft.paths.locate(f"{run}/{shared.SAVED_OPTIONS}")
    if exists(saved):
        names = [name for name in shared.REGIONS if name != "compressed_db"]
        draft.user_options = {**read_saved_options(draft.script, saved, names), **draft.user_options}
    else:
        draft.notes.append(f"{saved} is not here, so regions are chosen as in the published runs.")
    splits = {"test": ([draft.required("txt_db")], [draft.required("img_db")])}
    shared.set_stores(draft, splits, "txt_db", "img_db", answer_file=answer_file)


def _training_store_is(name: str, options: Mapping[str, Any]) -> bool:
    """Say whether the one training store is named after a task, as ve_train.db is."""
    return re.search(rf"(^|[/_]){name}[^a-z]", str(options.get("train_txt_db"))) is not None


_ANSWERING = {**shared.TOKEN_BUDGET, **shared.REGIONS, **_MODEL, "max_txt_len": shared.caption_limit(60)}
_VQA_STORES = ("train_txt_dbs", "train_img_dbs", "val_txt_db", "val_img_db")
_CLASSIFYING = {
    **shared.loop_options("adam", weight_decay=0.0, grad_norm=0.25, warmup_steps=4000),
    **_ANSWERING,
    **{name: option for name, option in shared.SPLITS.items() if not name.startswith("train")},
    "train_txt_db": by_rule(None),
    "train_img_db": by_rule(None),
}
_VQA = Script(
    "train_vqa.py",
    "uniter_vqa",
    {
        **shared.loop_options("adam", weight_decay=0.0, grad_norm=2.0, warmup_steps=4000),
        **_ANSWERING,
        **{name: shared.SPLITS[name] for name in _VQA_STORES},
        "lr_mul": maps_to("head_lr_scale", 10.0),
    },
    rules=(_set_vqa_data, _set_model),
    fixed=shared.LONG_CAPTIONS | {"loss": "bce"},
)
_ENTAILMENT = Script(
    "train_ve.py",
    "uniter_classify",
    _CLASSIFYING,
    rules=(_set_labelled_data, _set_model),
    fixed=shared.LONG_CAPTIONS | {"loss": "bce", "model.head": "mlp"},
    matches=lambda options: _training_store_is("ve", options),
)
_NLVR2 = Script(
    "train_nlvr2.py",
    "uniter_classify",
    {
        **_CLASSIFYING,
        "model": maps_to("model.head", "paired", convert=_nlvr2_head),
        "use_img_type": maps_to("model.picture_types", False),
    },
    rules=(_set_labelled_data, _set_model),
    fixed=shared.LONG_CAPTIONS | {"loss": "softmax"},
    matches=lambda options: "model" in options or _training_store_is("nlvr", options),
)
_TEST_OF_RUN = {name: option for name, option in _INFERENCE.options.items() if name not in (*_MODEL, "train_config")}
_VQA_INFERENCE = Script(
    "inf_vqa.py",
    "uniter_vqa",
    {
        **_TEST_OF_RUN,
        "output_dir": by_rule(None),
        "checkpoint": by_rule(None),
        **dropped("The predictions have each question's likeliest answers, and not all logits.", save_logits=bool),
    },
    rules=(_set_vqa_test,),
    gpus=GpuSource.IRRELEVANT,
    matches=lambda options: str(options.get("checkpoint")).isdecimal(),
    trains=False,
)
_NLVR2_INFERENCE = Script(
    "inf_nlvr2.py",
    "uniter_classify",
    {**_TEST_OF_RUN, "train_dir": by_rule(None), "ckpt": by_rule(None, Count)},
    rules=(_set_nlvr2_test,),
    gpus=GpuSource.IRRELEVANT,
    trains=False,
)


# What has no recipe. Only the stores' names tell a file of options of these tasks from one of the others.

_VCR = UnsupportedTask(
    "visual commonsense reasoning (VCR)",
    ("train_vcr.py", "inf_vcr.py", "pretrain_vcr.py"),
    matches=lambda options: "vcr_gt_" in str([options.get("train_img_dbs"), options.get("train_datasets")]),
)
_REFERRING = UnsupportedTask(
    "referring expressions",
    ("train_re.py", "inf_re.py", "eval_refcoco.sh", "eval_refcoco+.sh", "eval_refcocog.sh"),
    matches=lambda options: "refcoco" in str(options.get("train_txt_db")),
)

ORIGINAL = Original(
    "UNITER",
    (
        *(_PRETRAIN, _PLAIN, _HARD, dataclasses.replace(_HARD, file="train_itm_v2.py", matches=None), _INFERENCE),
        *(_VQA, _VQA_INFERENCE, _ENTAILMENT, _NLVR2, _NLVR2_INFERENCE),
    ),
    file_flag="config",
    saved_as=shared.SAVED_OPTIONS,
    mounts={"/src": "."},
    unsupported=(_VCR, _REFERRING),
)
