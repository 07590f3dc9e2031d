"""How to migrate VLP-MABSA's pre-training and its three scripts for fine-tuning."""

from pathlib import Path
from typing import Any

from vlp_jax import files
from vlp_jax.migration.draft import ConfigDraft, SideFile
from vlp_jax.migration.paths import exists
from vlp_jax.migration.table import (
    DEVICES,
    HALF_PRECISION,
    UNREAD,
    WORKDIR,
    AnyTextIsTrue,
    Count,
    GpuSource,
    Original,
    Script,
    ScriptOption,
    Suggestion,
    ZeroOrOne,
    by_rule,
    dropped,
    maps_to,
    must_be,
    no_effect,
)

_BART = "facebook/bart-base"
_RATES = ("dropout", "attention_dropout", "activation_dropout")
_ADAM = {"optimizer.betas": (0.9, 0.999), "optimizer.weight_decay": 0.0, "optimizer.clip_norm": 0.0}
_OVERWRITING = Suggestion(
    "model.overwrite_pieces", True, "From plain BART, the original also overwrites 11 pre-trained rows:"
)
_UNREAD_KEYS = ("num_attributes", "num_relations", "image_feature_size")
_NAMES_LOG = "It only names the log folder."
_TASK = "The script decides the task. Name the one that you mean after --."


def _common_options(epochs: int, rate: float, batch: int) -> dict[str, ScriptOption]:
    """Return the options of all four scripts. The arguments are the defaults in which they differ."""
    return {
        "dataset": by_rule(None, list[tuple[str, str]], repeats=True),
        "checkpoint": by_rule(None),
        "bart_model": by_rule(_BART),
        "model_config": by_rule(None),
        "bart_init": must_be(1, "The original stops at any other value too. Remove it."),
        "seed": maps_to("seed", 42),
        "epochs": maps_to("epochs", epochs),
        "lr": maps_to("optimizer.learning_rate", rate),
        "batch_size": by_rule(batch, Count),
        "num_workers": maps_to("data.workers", 0),
        "amp": HALF_PRECISION,
        **dropped(WORKDIR, checkpoint_dir=str, log_dir=str),
        **dropped(DEVICES, cpu=bool),
        **no_effect("The rates come from the config of bart_model.", **dict.fromkeys(_RATES, float)),
        **no_effect(UNREAD, continue_training=bool, gpu_num=int, master_port=str),
    }


def _read_file(path: Path) -> dict[str, Any]:
    """Read a JSON of options. The only JSON that the original has is its model config, which stands for that flag."""
    contents = files.read_json_object(path)
    return {"model_config": str(path)} if "d_model" in contents else contents


def _read_if_present(path: Path) -> dict[str, Any]:
    return files.read_json_object(path) if exists(path) else {}


def _set_start(draft: ConfigDraft) -> None:
    bart = draft.paths.model(draft.required("bart_model"))
    if draft["checkpoint"]:
        draft.set("init", draft.paths.needed(draft["checkpoint"]), "checkpoint")
        draft.set("tokenizer", bart, "bart_model", why="for a checkpoint that brings none")
    else:
        draft.set("init", bart, "bart_model", "checkpoint")
    config = _read_if_present(Path(bart) / "config.json")
    for name in _RATES:
        if config.get(name, 0.1) != 0.1 or config.get("dropout", 0.1) != 0.1:
            draft.set(f"model.{name}", config.get(name, 0.1), "bart_model", why="from its config")
    if not config and bart != _BART:
        draft.notes.append(f"The dropout rates are bart-base's, 0.1. If {bart} has others, set config.model.dropout.")


def _set_batch(draft: ConfigDraft) -> None:
    draft.set_batch(draft["batch_size"], 1, None, "batch_size", why="no accumulation, and one GPU")


def _set_data(draft: ConfigDraft, info: str) -> None:
    """Set the data to a copy of an info file. Its paths start from the working folder, and the copy's are absolute."""
    file = Path(draft.paths.needed(info))

    def located(text: Any) -> Any:
        if not isinstance(text, str) or not text:
            return text
        beside_file = not exists(draft.paths.locate(text)) and exists(file.parent / text)
        return draft.paths.needed(str(file.parent / text) if beside_file else text)

    copy = {key: located(text) for key, text in _read_if_present(file).items()} if file.suffix == ".json" else {}
    draft.set("data.path", SideFile("info", copy) if copy else str(file), "dataset")


def _set_pretraining_data(draft: ConfigDraft) -> None:
    paths = dict(draft.required("dataset"))
    if "MVSA" not in paths:
        raise draft.refusal("dataset", "Pre-training reads the data set that is named MVSA. Give it that name.")
    _set_data(draft, paths["MVSA"])
    draft.set("tasks.mrm", draft["mrm_enabled"] and not draft["no_mrm"], "mrm_enabled", "no_mrm")


def _hold_out_posts(draft: ConfigDraft) -> None:
    draft.set("data.held_out", 0.02, why="the original has no validation, so these posts are held out for the scores")


def _model_config(draft: ConfigDraft) -> dict[str, Any]:
    return _read_if_present(draft.paths.locate(draft["model_config"])) if draft["model_config"] else {}


def _report_model_config(draft: ConfigDraft) -> None:
    """Mark the model config as dropped, and list those of its keys that look as if they mattered."""
    draft.mark_dropped("The sizes and rates are those of bart_model, as in the original.", "model_config")
    draft.extra_options = [key for key in _model_config(draft) if key.endswith("_loss_factor") or key in _UNREAD_KEYS]
    draft.mark_no_effect("Nothing reads these keys of model_config.", *draft.extra_options)


def _set_head_dropout(draft: ConfigDraft) -> None:
    if draft["classif_dropout"] is not None:
        draft.set("model.classif_dropout", draft["classif_dropout"], "classif_dropout")
    elif rate := _model_config(draft).get("classif_dropout"):
        draft.set("model.classif_dropout", rate, "model_config", "classif_dropout")


def _set_twitter_data(draft: ConfigDraft) -> None:
    _set_data(draft, draft.required("dataset")[0][1])
    if len(draft["dataset"]) > 1:
        draft.notes.append("Only the first --dataset is read, as in the original.")


_PRETRAIN = Script(
    "pretrain.py",
    "mabsa_pretrain",
    {
        **_common_options(epochs=42, rate=1e-5, batch=32),
        "task": must_be("", _TASK, or_else=["pretrain"]),
        "classif_dropout": by_rule(None, float, if_unused="It is unset."),
        "mlm_enabled": maps_to("tasks.mlm", True, ZeroOrOne),
        "mrm_enabled": by_rule(True, ZeroOrOne),
        "no_mrm": by_rule(False),
        "senti_enabled": maps_to("tasks.sentiment", True, ZeroOrOne),
        "anp_generate_enabled": maps_to("tasks.anp", True, ZeroOrOne),
        "ae_oe_enabled": maps_to("tasks.ae_oe", True, ZeroOrOne),
        "mlm_probability": maps_to("mlm_probability", 0.15),
        "mrm_probability": maps_to("mrm_probability", 0.15),
        "mrm_loss_type": must_be("KL", "The original has no other loss. Remove it."),
        **dropped("It counts epochs. config.keep.every keeps a checkpoint every so many steps.", checkpoint_every=int),
        **no_effect(UNREAD, no_event=bool, no_image=bool, no_ap=bool, no_rp=bool, num_gen=int, num_beams=int),
        **no_effect(UNREAD, validate_loss=bool, validate_score=bool, max_img_num=int, lm_max_len=int),
        **no_effect(UNREAD, ANP_loss_type=str, anp_enabled=int, ae_enabled=int, oe_enabled=int),
    },
    rules=(_set_pretraining_data, _hold_out_posts, _set_start, _set_batch, _report_model_config, _set_head_dropout),
    fixed={**_ADAM, "optimizer.decay": "constant", "eval_every": 0},
    suggestions=[_OVERWRITING],
    gpus=GpuSource.IRRELEVANT,
    matches=lambda options: options.get("task") == "pretrain" or options.get("dataset") == "MVSA",
)


def _fine_tuning_script(file: str, task: str, task_flag: str, more_options: dict[str, ScriptOption]) -> Script:
    """Describe a script that trains our `task`, and is told from the others by the value `task_flag` of --task."""
    return Script(
        file,
        "mabsa_finetune",
        {
            "warmup": maps_to("optimizer.warmup_fraction", 0.1),
            "grad_clip": maps_to("optimizer.clip_value", 5.0),
            "num_beams": maps_to("decoding.num_beams", 4),
            "max_len": maps_to("decoding.max_len", 10),
            "max_len_a": maps_to("decoding.max_len_a", 0.6),
            **dropped("The checkpoint that is best on val is always kept.", is_check=int, check_info=str),
            **no_effect("Fine-tuning has no such head.", classif_dropout=float),
            **no_effect(UNREAD, lr_decay_every=int, lr_decay_ratio=float),
            **more_options,
        },
        rules=(_set_twitter_data, _set_start, _set_batch, _report_model_config),
        fixed={
            **_ADAM,
            "task": task,
            "decoding.constrained": False,
            "optimizer.whole_warmup": False,
        },
        suggestions=[_OVERWRITING],
        gpus=GpuSource.IRRELEVANT,
        matches=lambda options: options.get("task", "") == task_flag and options.get("dataset") != "MVSA",
    )


_JOINT = {
    **_common_options(epochs=35, rate=1e-2, batch=16),
    "task": must_be("", _TASK, or_else=["AESC"]),
    "eval_every": maps_to("eval_every_epochs", 1),
    "text_only": maps_to("text_only", False, AnyTextIsTrue),
}
_SUBTASK = {
    **_common_options(epochs=40, rate=1e-2, batch=64),
    "eval_every": maps_to("eval_every_epochs", 3),
    "text_only": maps_to("text_only", False, ZeroOrOne),
    **no_effect(_NAMES_LOG, is_sample=int, sample_num=int, start_idx=int),
    **no_effect(UNREAD, ANP_loss_type=str),
}
_POLARITY = {
    **_SUBTASK,
    "task": must_be("twitter_sc", _TASK),  # Its own default, twitter_ae, crashes it.
    **no_effect("It is given the spans, and picks each polarity greedily.", num_beams=int),
}
ORIGINAL = Original(
    "VLP-MABSA",
    (
        _PRETRAIN,
        _fine_tuning_script("MAESC_training.py", "jmasa", "", _JOINT),
        _fine_tuning_script(
            "twitter_ae_training.py", "mate", "twitter_ae", _SUBTASK | {"task": must_be("twitter_ae", _TASK)}
        ),
        _fine_tuning_script("twitter_sc_training.py", "masc", "twitter_sc", _POLARITY),
    ),
    read_file=_read_file,
)
