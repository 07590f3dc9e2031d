"""How to migrate run_vqa.py and run_gqa.py, in training and in testing."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from vlp_jax.errors import UserError
from vlp_jax.migration.draft import ConfigDraft, SideFile
from vlp_jax.migration.paths import exists
from vlp_jax.migration.table import (
    DEVICES,
    EVALUATION_BATCH,
    HALF_PRECISION,
    RECORDED,
    UNREAD,
    WORKDIR,
    Count,
    DraftRule,
    GpuSource,
    OptionTable,
    Script,
    by_rule,
    dropped,
    maps_to,
    must_be,
    no_effect,
    no_effect_here,
)
from vlp_jax.recipes.oscar.migration import common

_SPLIT_SWITCHES = {"val": "do_eval", "test-dev": "do_test_dev", "test": "do_test"}
_USUAL_FEATURES = "faster_r-cnn"
_UNREAD_SPLIT = "It chooses the files of a split that this command does not read."

_SplitFiles = tuple[list[str], list[str]]  # the files of questions, and those of features
_FileFinder = Callable[[ConfigDraft, str], _SplitFiles]


# The files of each split. Each function marks the options that it reads.


def _path(draft: ConfigDraft, folder_option: str, name: str) -> str:
    draft.mark_mapped(folder_option)
    return str(Path(draft.required(folder_option)) / name)


def _vqa_files(draft: ConfigDraft, split: str) -> _SplitFiles:
    if split != "train" or not draft["do_train_val"]:
        return [_vqa_questions(draft, split)], [_vqa_features(draft, split)]

    def joint_or_both(find: Callable[[ConfigDraft, str], str]) -> list[str]:
        """The downloads lack the files of train+val, so those of the two splits serve in their place."""
        joint = find(draft, "train+val")
        return [joint] if exists(draft.paths.locate(joint)) else [find(draft, "train"), find(draft, "val")]

    return joint_or_both(_vqa_questions), joint_or_both(_vqa_features)


def _vqa_questions(draft: ConfigDraft, split: str) -> str:
    draft.mark_mapped("data_label_type")
    has_mask_tags = draft["data_label_type"] == "mask"
    if split.startswith("test"):
        return _path(draft, "data_dir", f"{split}2015_qla_mrcnn.json" if has_mask_tags else "test2014_qla.json")
    if not has_mask_tags:
        return _path(draft, "txt_data_dir", f"{split}2014_qla.json")
    name = f"{split}2014"
    if split == "train" and draft["use_vg"] and not draft["do_train_val"]:
        name = "train2014_vg"
        draft.mark_mapped("use_vg")
    elif split == "val" and draft["use_vg_dev"]:
        name = "vg"
        draft.mark_mapped("use_vg_dev")
    return _path(draft, "txt_data_dir", f"{name}_qla_mrcnn.json")


def _vqa_features(draft: ConfigDraft, split: str) -> str:
    draft.mark_mapped("img_feature_type", "img_feat_format")
    name = f"{split}2015" if split.startswith("test") else split
    if draft["img_feature_type"] != _USUAL_FEATURES:
        infix = "_mask_rcnn" if draft["img_feature_type"] == "mask_r-cnn" else ""
        return _path(draft, "data_dir", f"{name}_img{infix}_feats.pt")
    if draft["img_feat_format"] == "tsv":
        if not draft["img_feat_dir"]:
            raise draft.refusal("img_feat_format", "Give the folder of the TSV files as img_feat_dir.")
        return _path(draft, "img_feat_dir", f"{name}_img_frcnn_feats.tsv")
    if draft["use_vg_dev"] and not split.startswith("test"):
        name = "train+val"
        draft.mark_mapped("use_vg_dev")
    return _path(draft, "data_dir", f"{name}_img_frcnn_feats.pt")


def _gqa_files(draft: ConfigDraft, split: str) -> _SplitFiles:
    name = "all_qla_submission"
    if split != "test":
        option = {"train": "train_data_type", "val": "eval_data_type", "test-dev": "data_label_type"}[split]
        draft.mark_mapped(option)
        name = f"{'bal' if draft[option] == 'bal' else 'all'}_qla_{split.replace('-', '')}"
    return [_path(draft, "data_dir", f"gqa_{name}.json")], [_path(draft, "data_dir", "gqa_img_frcnn_feats.pt")]


def _set_files(draft: ConfigDraft, find: _FileFinder, splits: Sequence[str]) -> None:
    """Set the data to a list of these splits' files."""
    if draft["img_feature_type"].startswith("dis_code"):
        raise draft.refusal("img_feature_type", f"Discrete codes are not supported. Use {_USUAL_FEATURES}.")
    if draft["img_feature_type"] == _USUAL_FEATURES and draft["img_feature_dim"] == 2048:
        raise draft.refusal("img_feature_dim", "Features without their boxes are not supported. Use those of 2054.")
    draft.mark_dropped(common.TOLD_BY_DATA, "img_feature_dim")
    listed = {}
    for split in splits:
        questions, features = find(draft, split)
        listed[split] = {
            "questions": [draft.paths.needed(path) for path in questions],
            "features": [draft.paths.needed(path) for path in features],
        }
    answers = draft.paths.needed(draft.required("label_file"))
    listing = SideFile("files", {"splits": listed, "answers": answers, "skip_unanswered": True})
    draft.set("data.path", listing, "data_dir", "label_file")


# The rules.


def _training_data(find: _FileFinder) -> DraftRule:
    """Return the rule that sets the splits to train on, to validate on, and to predict at the end."""

    def rule(draft: ConfigDraft) -> None:
        if draft["do_train"] and draft["do_train_val"]:
            raise draft.refusal("do_train_val", "With do_train, the original trains twice. Migrate one at a time.")
        tests = tuple(split for split in ("test-dev", "test") if draft[_SPLIT_SWITCHES[split]])
        _set_files(draft, find, ("train", "val", *tests))
        draft.set("final_splits", tests, "do_test", "do_test_dev")
        draft.mark_mapped("do_train", "do_train_val", "do_eval")
        if draft["do_train_val"]:
            draft.notes.append("As in the original, val is trained on too, so its score says nothing of new questions.")

    return rule


def _test_data(find: _FileFinder) -> DraftRule:
    """Return the rule that sets the splits that the command scores or predicts."""

    def rule(draft: ConfigDraft) -> None:
        splits = [split for split, switch in _SPLIT_SWITCHES.items() if draft[switch]]
        if not splits:
            raise UserError("The command does nothing. Add do_train, do_eval, do_test_dev or do_test.")
        _set_files(draft, find, splits)
        draft.set("eval_split", splits[-1], *_SPLIT_SWITCHES.values())
        draft.mark_mapped("do_train", "do_train_val")
        if len(splits) > 1:
            draft.notes.append(f"An evaluation takes one split. For another, add --config.eval_split={splits[0]}.")

    return rule


def _set_schedule(draft: ConfigDraft) -> None:
    common.set_batch_and_length(draft)
    if draft["evaluate_during_training"] and draft["logging_steps"] > 0:
        draft.set("eval_every", draft["logging_steps"], "logging_steps", "evaluate_during_training")
    else:
        draft.set("eval_every_epochs", 1, "evaluate_during_training", why="the original validates after each epoch")


def _set_model(draft: ConfigDraft) -> None:
    if draft["classifier"] == "mlp":
        draft.set("model.cls_hidden_scale", draft["cls_hidden_scale"], "classifier", "cls_hidden_scale")
    else:
        draft.set("model.cls_hidden_scale", 0, "classifier")
    start = draft.paths.model(draft["model_name_or_path"] or "")
    config = common.model_config(draft)
    if start.startswith("google-bert/") or (config and not config.get("use_img_layernorm")):
        draft.set("model.use_img_layernorm", False, why="the starting model's config has none")


def _set_test_model(draft: ConfigDraft) -> None:
    folder = draft.paths.needed(draft.required("output_dir"))
    draft.set("init", folder, "output_dir", why="the original evaluates the model in that folder")


# The options.

_SHARED = {
    **dict.fromkeys(("do_train", "do_train_val", *_SPLIT_SWITCHES.values()), by_rule(False)),
    "data_dir": by_rule(None),
    "label_file": by_rule(None),
    "img_feature_dim": by_rule(2054, Count),
    "img_feature_type": by_rule(_USUAL_FEATURES, if_unused="Every type reads the same file."),
    "max_img_seq_length": maps_to("data.max_bb", 30),
    "max_seq_length": maps_to("model.max_seq_length", 128),
    "model_type": must_be("bert", "The original knows no other either."),
    "workers": maps_to("data.workers", 0),
    "seed": maps_to("seed", 42),
    "do_lower_case": by_rule(False),
    "n_gpu": by_rule(None, int, if_unused=RECORDED),
    **dropped("The file label_file names the answers.", label2ans_file=str),
    **dropped("The files are read in place, through an index.", load_fast=bool),
    **dropped(EVALUATION_BATCH, per_gpu_eval_batch_size=int),
    **dropped(DEVICES, no_cuda=bool, local_rank=int),
    **dropped("It belongs to a debugger or a cluster.", server_ip=str, server_port=str, philly=bool),
    **no_effect("It acts only on discrete codes.", code_voc=int, code_level=str),
    **no_effect(UNREAD, cache_dir=str, overwrite_cache=bool, overwrite_output_dir=bool, save_steps=int),
    **no_effect(RECORDED, device=Any, output_mode=str, train_batch_size=int, eval_batch_size=int),
}
_MODEL = {
    "model_name_or_path": by_rule(None),
    "config_name": by_rule(""),
    "tokenizer_name": by_rule(""),
    "classifier": by_rule("linear", Literal["linear", "mlp"]),
    "cls_hidden_scale": by_rule(2, Count, if_unused="Only the classifier mlp has a hidden layer."),
}
_TRAINING = {
    "drop_out": maps_to("model.dropout", 0.1),
    "per_gpu_train_batch_size": by_rule(8, Count),
    "gradient_accumulation_steps": by_rule(1, Count),
    "num_train_epochs": by_rule(3.0, if_unused="max_steps outranks it."),
    "max_steps": by_rule(-1),
    "learning_rate": maps_to("optimizer.learning_rate", 5e-5),
    "weight_decay": maps_to("optimizer.weight_decay", 0.0),
    "adam_epsilon": maps_to("optimizer.eps", 1e-8),
    "max_grad_norm": maps_to("optimizer.clip_norm", 1.0),
    "warmup_steps": maps_to("optimizer.warmup_steps", 0),
    "evaluate_during_training": by_rule(False),
    "logging_steps": by_rule(50, if_unused="It acts only with evaluate_during_training, and if it is above 0."),
    "fp16": HALF_PRECISION,
    **dropped("Half precision is bfloat16 here, which has no levels.", fp16_opt_level=str),
    **dropped(WORKDIR, save_epoch=int),
}

_VQA = {
    "task_name": maps_to(
        "model.add_od_labels", "vqa_text", Literal["vqa_text", "vqa_text_a"], convert=lambda task: task == "vqa_text"
    ),
    "txt_data_dir": by_rule(None, if_unused="The questions of test splits are in data_dir."),
    "data_label_type": by_rule("faster"),
    "img_feat_format": by_rule("pt", Literal["pt", "tsv"]),
    "img_feat_dir": by_rule(None, if_unused="It acts only with the img_feat_format tsv."),
    "use_vg": by_rule(False, if_unused=_UNREAD_SPLIT),
    "use_vg_dev": by_rule(False, if_unused=_UNREAD_SPLIT),
    **no_effect(UNREAD, hard_label=bool),
}
_VQA_TRAINING = {
    "loss_type": maps_to("loss", "kl", Literal["kl", "bce"]),
    "scheduler": maps_to("optimizer.decay", "linear", Literal["linear", "constant"]),
    "adjust_dp": must_be(False, "A change of dropout in mid-run is not supported. Remove it, and give drop_out."),
    "adjust_loss": must_be(False, "A change of loss in mid-run is not supported. Remove it, and give loss_type."),
    **no_effect("It acts only with adjust_loss.", adjust_loss_epoch=int),
    **dropped(WORKDIR, save_after_epoch=int),
}


def _gqa_loss(name: str) -> str:
    if name in ("kl", "bce"):
        raise ValueError("It crashes the original too, since a question of GQA has one answer. Give xe.")
    return "softmax"


_GQA = {
    "task_name": must_be("gqa", "The original can train no other task on GQA's files either."),
    "do_train_val": must_be(False, "It crashes the original too. Give do_train."),
    **dict.fromkeys(("train_data_type", "eval_data_type", "data_label_type"), by_rule("bal", if_unused=_UNREAD_SPLIT)),
    **no_effect(UNREAD, spatial_dim=int, max_label_pos_length=int),
}
_GQA_TRAINING = {"loss_type": maps_to("loss", "kl", Literal["kl", "bce", "xe", "sfmx"], _gqa_loss)}


def _only_evaluates(options: Mapping[str, Any]) -> bool:
    trains = options.get("do_train") or options.get("do_train_val")
    return not trains and any(options.get(switch) for switch in _SPLIT_SWITCHES.values())


def _scripts(file: str, task: str, find: _FileFinder, own: OptionTable, training: OptionTable) -> tuple[Script, Script]:
    """Return a script's two modes. `task` is how its task_name begins, and the tables have its own options."""

    def is_task(options: Mapping[str, Any]) -> bool:
        if "task_name" not in options:
            return "label_file" in options
        return str(options["task_name"]).startswith(task)

    train = Script(
        file,
        "oscar_vqa",
        {
            **_SHARED,
            **own,
            **_MODEL,
            **_TRAINING,
            **training,
            **dropped(WORKDIR, output_dir=str, eval_all_checkpoints=bool),
        },
        rules=(_training_data(find), common.set_start, common.note_letter_case, _set_schedule, _set_model),
        fixed={"optimizer.betas": common.ADAM["optimizer.betas"]},
        gpus=GpuSource.VISIBLE,
        matches=lambda options: is_task(options) and not _only_evaluates(options),
    )
    test = Script(
        file,
        "oscar_vqa",
        {
            **_SHARED,
            **own,
            **no_effect_here(common.TRAINING_ONLY, {**_TRAINING, **training}),
            **dropped("Evaluation takes it from the checkpoint.", **{name: one.type for name, one in _MODEL.items()}),
            "output_dir": by_rule(None),
            "eval_all_checkpoints": must_be(False, "An evaluation takes one model. Give its folder as output_dir."),
        },
        rules=(_test_data(find), _set_test_model, common.note_letter_case),
        fixed=common.FLOAT32,
        gpus=GpuSource.IRRELEVANT,
        matches=lambda options: is_task(options) and _only_evaluates(options),
        trains=False,
    )
    return train, test


SCRIPTS = (
    *_scripts("run_vqa.py", "vqa", _vqa_files, _VQA, _VQA_TRAINING),
    *_scripts("run_gqa.py", "gqa", _gqa_files, _GQA, _GQA_TRAINING),
)
