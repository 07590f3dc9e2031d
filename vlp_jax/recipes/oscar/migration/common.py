"""The options and rules that several of Oscar's scripts share."""

from collections.abc import Mapping
from typing import Any, Literal

from vlp_jax import files
from vlp_jax.migration.draft import ConfigDraft
from vlp_jax.migration.paths import exists
from vlp_jax.migration.table import (
    RECORDED,
    UNREAD,
    WORKDIR,
    Count,
    ScriptOption,
    by_rule,
    dropped,
    maps_to,
    no_effect,
)
from vlp_jax.regiontext import migration as shared

RESTORED = "The checkpoint's training_args.bin outranks it."
TRAINING_ONLY = "It acts only in training."
TOLD_BY_DATA = "The data's files tell the width and the type of their features."
FLOAT32 = {"precision": "float32"}
ADAM = {**FLOAT32, "optimizer.betas": (0.9, 0.999)}

OPTIONS = {
    **{name: by_rule(False) for name in ("do_train", "do_test", "do_eval")},
    "eval_model_dir": by_rule("", if_unused="Training does not read it."),
    "img_feature_type": by_rule("frcnn"),
    "num_workers": maps_to("data.workers", 4),
    "seed": maps_to("seed", 88),
    "n_gpu": by_rule(None, int, if_unused=RECORDED),
    "num_gpus": by_rule(None, int, if_unused=RECORDED),
    **dropped(WORKDIR, output_dir=str),
    **dropped(TOLD_BY_DATA, img_feature_dim=int),
    **no_effect(UNREAD, output_mode=str),
    **no_effect(RECORDED, device=Any, distributed=Any, train_batch_size=int, eval_batch_size=int, test_batch_size=int),
}
INPUTS = {
    "do_lower_case": by_rule(False),
    "add_od_labels": maps_to("model.add_od_labels", False),
    "max_seq_length": maps_to("model.max_seq_length", 70),
    "max_img_seq_length": maps_to("data.max_bb", 50),
}


def training_options(batch: int, rate: float, epochs: int) -> dict[str, ScriptOption]:
    """Return the options of training. The arguments are the defaults in which captioning and retrieval differ."""
    return {
        "model_name_or_path": by_rule(None),
        "config_name": by_rule(""),
        "tokenizer_name": by_rule(""),
        "drop_out": maps_to("model.dropout", 0.1),
        "per_gpu_train_batch_size": by_rule(batch, Count),
        "gradient_accumulation_steps": by_rule(1, Count),
        "num_train_epochs": by_rule(epochs, if_unused="max_steps outranks it."),
        "max_steps": by_rule(-1),
        "learning_rate": maps_to("optimizer.learning_rate", rate),
        "weight_decay": maps_to("optimizer.weight_decay", 0.05),
        "adam_epsilon": maps_to("optimizer.eps", 1e-8),
        "max_grad_norm": maps_to("optimizer.clip_norm", 1.0),
        "warmup_steps": maps_to("optimizer.warmup_steps", 0),
        "scheduler": maps_to("optimizer.decay", "linear", Literal["linear", "constant"]),
        "logging_steps": maps_to("log_every", 20),
        "save_steps": maps_to("checkpoint_every", -1, convert=lambda steps: max(steps, 0)),
        "evaluate_during_training": by_rule(False),
    }


def only_evaluates(options: Mapping[str, Any]) -> bool:
    """Return whether a command of captioning or retrieval evaluates a model, and trains none."""
    return not options.get("do_train") and bool(options.get("do_test") or options.get("do_eval"))


def check_features(draft: ConfigDraft) -> None:
    """Refuse discrete codes in the place of features."""
    if draft["img_feature_type"].startswith("dis_code"):
        raise draft.refusal("img_feature_type", "The original cannot train on discrete codes either. Use frcnn.")
    draft.mark_mapped("do_train", "do_test", "do_eval")
    draft.mark_dropped(TOLD_BY_DATA, "img_feature_type")


def model_config(draft: ConfigDraft) -> dict[str, Any]:
    """Return the starting model's config.json, or nothing if it is not here."""
    path = draft.paths.locate(draft["model_name_or_path"] or "") / "config.json"
    return files.read_json_object(path) if draft["model_name_or_path"] and exists(path) else {}


def set_start(draft: ConfigDraft) -> None:
    """Set the starting model, its tokeniser, and the dropout that its config decides."""
    name = draft.required("model_name_or_path")
    draft.set("init", draft.paths.model(name), "model_name_or_path")
    if draft["config_name"] not in ("", name):
        raise draft.refusal(
            "config_name",
            "Make a model folder with `vlp-jax convert MODEL DIR --model-config JSON`, and give DIR as the model.",
        )
    draft.mark_mapped("config_name", "tokenizer_name")
    if draft["tokenizer_name"] not in ("", name):
        why = "only for a model without a vocab.txt"
        draft.set("tokenizer", draft.paths.model(draft["tokenizer_name"]), "tokenizer_name", why=why)
    set_attention_dropout(draft)


def set_attention_dropout(draft: ConfigDraft) -> None:
    """Keep the dropout of attention weights at the rate in the model's config, since drop_out leaves it alone."""
    attention = model_config(draft).get("attention_probs_dropout_prob", 0.1)
    if attention != draft["drop_out"]:
        draft.set("model.attention_dropout", attention, why="the model's config decides it, and not drop_out")


def note_letter_case(draft: ConfigDraft) -> None:
    """Warn if the original kept capital letters, which only the tokeniser decides here."""
    draft.mark_dropped("The model's tokeniser decides: an uncased one lower-cases.", "do_lower_case")
    if not draft["do_lower_case"]:
        draft.notes.append("do_lower_case is off, but here a model with an uncased vocabulary always lower-cases.")


def set_batch_and_length(draft: ConfigDraft) -> None:
    """Set the size of a step, and the number of steps or epochs."""
    shared.set_accumulated_batch(draft, draft["per_gpu_train_batch_size"], "per_gpu_train_batch_size", summed=False)
    if draft["max_steps"] > 0:
        draft.set("steps", draft["max_steps"], "max_steps")
    else:
        draft.set("epochs", draft["num_train_epochs"], "num_train_epochs", "max_steps")


def set_schedule(draft: ConfigDraft) -> None:
    """Set the batch, the length of the run, and an evaluation with each checkpoint if the original had one."""
    set_batch_and_length(draft)
    every = max(draft["save_steps"], 0) if draft["evaluate_during_training"] else 0
    draft.set("eval_every", every, "evaluate_during_training", "save_steps", why="" if every else "only at the end")


def set_test_model(draft: ConfigDraft) -> None:
    """Set the model that captioning or retrieval evaluates."""
    draft.set("init", draft.paths.needed(draft.required("eval_model_dir")), "eval_model_dir")


def check_region_norm(draft: ConfigDraft) -> None:
    """Refuse an epsilon of the regions' norm that is not the starting model's."""
    if not draft["use_img_layernorm"]:
        draft.mark_no_effect("It acts only with use_img_layernorm.", "img_layer_norm_eps")
        return
    config = model_config(draft)
    eps = config.get("img_layer_norm_eps", 1e-12) if config.get("use_img_layernorm") else 1e-12
    if draft["img_layer_norm_eps"] != eps:
        raise draft.refusal(
            "img_layer_norm_eps", f"It is the starting model's, {eps}. Give that, or change it in its config.json."
        )
    draft.mark_mapped("img_layer_norm_eps")
