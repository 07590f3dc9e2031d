"""VLP-MABSA's pre-training and its three scripts for fine-tuning."""

from pathlib import Path
from typing import Any

from vlp_jax import files
from vlp_jax.migration import common
from vlp_jax.migration.draft import Beside, Draft, exists
from vlp_jax.migration.table import (
    AnyText,
    Count,
    Fate,
    Gpus,
    Option,
    Original,
    Script,
    Switch01,
    dropped,
    idle,
    only,
    ruled,
    to,
)

_BART = "facebook/bart-base"
_RATES = ("dropout", "attention_dropout", "activation_dropout")
_ADAM = {"optimizer.betas": (0.9, 0.999), "optimizer.weight_decay": 0.0, "optimizer.clip_norm": 0.0}
_OVERWRITING = ("model.overwrite_pieces", True, "From plain BART, the original also overwrites 11 pre-trained rows:")
_UNREAD_KEYS = ("num_attributes", "num_relations", "image_feature_size")
_NAMES_LOG = "It only names the log folder."
_TASK = "The script decides the task. Name the one that you mean after --."


def _shared(epochs: int, rate: float, batch: int) -> dict[str, Option]:
    return {
        "dataset": ruled(None, list[tuple[str, str]], repeats=True),
        "checkpoint": ruled(None),
        "bart_model": ruled(_BART),
        "model_config": ruled(None),
        "bart_init": only(1, "The original stops at any other value too. Remove it."),
        "seed": to("seed", 42),
        "epochs": to("epochs", epochs),
        "lr": to("optimizer.learning_rate", rate),
        "batch_size": ruled(batch, Count),
        "num_workers": to("data.workers", 0),
        "amp": to("precision", False, convert=common.precision),
        **dropped(common.WORKDIR, checkpoint_dir=str, log_dir=str),
        **dropped(common.DEVICES, cpu=bool),
        **idle("The rates come from the config of bart_model.", **dict.fromkeys(_RATES, float)),
        **idle(common.UNREAD, continue_training=bool, gpu_num=int, master_port=str),
    }


def _read_file(path: Path) -> dict[str, Any]:
    """The only JSON that the original has is its model config."""
    stated = files.read_json_object(path)
    return {"model_config": str(path)} if "d_model" in stated else stated


def _stated(path: Path) -> dict[str, Any]:
    return files.read_json_object(path) if exists(path) else {}


def _start(draft: Draft) -> None:
    bart = draft.places.model(draft.required("bart_model"))
    if draft["checkpoint"]:
        draft.set("init", draft.places.path(draft["checkpoint"]), "checkpoint")
        draft.set("tokenizer", bart, "bart_model", why="for a checkpoint that brings none")
    else:
        draft.set("init", bart, "bart_model", "checkpoint")
    stated = _stated(Path(bart) / "config.json")
    for name in _RATES:
        if stated.get(name, 0.1) != 0.1 or stated.get("dropout", 0.1) != 0.1:
            draft.set(f"model.{name}", stated.get(name, 0.1), "bart_model", why="from its config")
    if not stated and bart != _BART:
        draft.notes.append(f"The dropout rates are bart-base's, 0.1. If {bart} has others, set config.model.dropout.")
    draft.set_batch(draft["batch_size"], 1, None, "batch_size", why="no accumulation, and one GPU")


def _set_data(draft: Draft, info: str) -> None:
    """The paths in an info file start from the working folder, so the config gets a copy that holds from anywhere."""
    file = Path(draft.places.path(info))

    def located(text: Any) -> Any:
        if not isinstance(text, str) or not text:
            return text
        near = not exists(draft.places.locate(text)) and exists(file.parent / text)
        return draft.places.path(str(file.parent / text) if near else text)

    copy = {key: located(text) for key, text in _stated(file).items()} if file.suffix == ".json" else {}
    draft.set("data.path", Beside("info", copy) if copy else str(file), "dataset")


def _mvsa(draft: Draft) -> None:
    if "MVSA" not in (paths := dict(draft.required("dataset"))):
        raise draft.refusal("dataset", "Pre-training reads the data set that is named MVSA. Give it that name.")
    _set_data(draft, paths["MVSA"])
    draft.set("tasks.mrm", draft["mrm_enabled"] and not draft["no_mrm"], "mrm_enabled", "no_mrm")


def _no_validation(draft: Draft) -> None:
    draft.set("data.held_out", 0.02, why="the original has no validation, so these posts are held out for the scores")


def _model_config(draft: Draft) -> dict[str, Any]:
    return _stated(draft.places.locate(draft["model_config"])) if draft["model_config"] else {}


def _sizes(draft: Draft) -> None:
    draft.account(Fate.DROPPED, "The sizes and rates are those of bart_model, as in the original.", "model_config")
    draft.further = [key for key in _model_config(draft) if key.endswith("_loss_factor") or key in _UNREAD_KEYS]
    draft.account(Fate.IDLE, "Nothing reads these keys of model_config.", *draft.further)


def _head_dropout(draft: Draft) -> None:
    if draft["classif_dropout"] is not None:
        draft.set("model.classif_dropout", draft["classif_dropout"], "classif_dropout")
    elif rate := _model_config(draft).get("classif_dropout"):
        draft.set("model.classif_dropout", rate, "model_config", "classif_dropout")


def _twitter(draft: Draft) -> None:
    _set_data(draft, draft.required("dataset")[0][1])
    if len(draft["dataset"]) > 1:
        draft.notes.append("Only the first --dataset is read, as in the original.")


_PRETRAIN = Script(
    "pretrain.py",
    "mabsa_pretrain",
    {
        **_shared(epochs=42, rate=1e-5, batch=32),
        "task": only("", _TASK, ["pretrain"]),
        "classif_dropout": ruled(None, float, otherwise="It is unset."),
        "mlm_enabled": to("tasks.mlm", True, Switch01),
        "mrm_enabled": ruled(True, Switch01),
        "no_mrm": ruled(False),
        "senti_enabled": to("tasks.sentiment", True, Switch01),
        "anp_generate_enabled": to("tasks.anp", True, Switch01),
        "ae_oe_enabled": to("tasks.ae_oe", True, Switch01),
        "mlm_probability": to("mlm_probability", 0.15),
        "mrm_probability": to("mrm_probability", 0.15),
        "mrm_loss_type": only("KL", "The original has no other loss. Remove it."),
        **dropped("It counts epochs. config.keep.every keeps a checkpoint every so many steps.", checkpoint_every=int),
        **idle(common.UNREAD, no_event=bool, no_image=bool, no_ap=bool, no_rp=bool, num_gen=int, num_beams=int),
        **idle(common.UNREAD, validate_loss=bool, validate_score=bool, max_img_num=int, lm_max_len=int),
        **idle(common.UNREAD, ANP_loss_type=str, anp_enabled=int, ae_enabled=int, oe_enabled=int),
    },
    rules=(_mvsa, _no_validation, _start, _sizes, _head_dropout),
    fixed={**_ADAM, "optimizer.decay": "constant", "eval_every": 0},
    offers=[_OVERWRITING],
    gpus=Gpus.IRRELEVANT,
    sign=lambda given: given.get("task") == "pretrain" or given.get("dataset") == "MVSA",
)


def _fine_tuning(file: str, task: str, theirs: str, options: dict[str, Option]) -> Script:
    return Script(
        file,
        "mabsa_finetune",
        {
            "warmup": to("optimizer.warmup_fraction", 0.1),
            "grad_clip": to("optimizer.clip_value", 5.0),
            "num_beams": to("decoding.num_beams", 4),
            "max_len": to("decoding.max_len", 10),
            "max_len_a": to("decoding.max_len_a", 0.6),
            **dropped("The checkpoint that is best on val is always kept.", is_check=int, check_info=str),
            **idle("Fine-tuning has no such head.", classif_dropout=float),
            **idle(common.UNREAD, lr_decay_every=int, lr_decay_ratio=float),
            **options,
        },
        rules=(_twitter, _start, _sizes),
        fixed={
            **_ADAM,
            "task": task,
            "decoding.constrained": False,
            "optimizer.whole_warmup": False,
        },
        offers=[_OVERWRITING],
        gpus=Gpus.IRRELEVANT,
        sign=lambda given: given.get("task", "") == theirs and given.get("dataset") != "MVSA",
    )


_JOINT = {
    **_shared(epochs=35, rate=1e-2, batch=16),
    "task": only("", _TASK, ["AESC"]),
    "eval_every": to("eval_every_epochs", 1),
    "text_only": to("text_only", False, AnyText),
}
_SUBTASK = {
    **_shared(epochs=40, rate=1e-2, batch=64),
    "eval_every": to("eval_every_epochs", 3),
    "text_only": to("text_only", False, Switch01),
    **idle(_NAMES_LOG, is_sample=int, sample_num=int, start_idx=int),
    **idle(common.UNREAD, ANP_loss_type=str),
}
_POLARITY = {
    **_SUBTASK,
    "task": only("twitter_sc", _TASK),  # Its own default, twitter_ae, crashes it.
    **idle("It is given the spans, and picks each polarity greedily.", num_beams=int),
}
ORIGINAL = Original(
    "VLP-MABSA",
    (
        _PRETRAIN,
        _fine_tuning("MAESC_training.py", "jmasa", "", _JOINT),
        _fine_tuning("twitter_ae_training.py", "mate", "twitter_ae", _SUBTASK | {"task": only("twitter_ae", _TASK)}),
        _fine_tuning("twitter_sc_training.py", "masc", "twitter_sc", _POLARITY),
    ),
    _read_file,
)
