"""How to migrate Oscar's and VinVL's captioning and retrieval, with the defaults of the 2021 release."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from vlp_jax import files
from vlp_jax.data.pickles import read_torch_file
from vlp_jax.errors import UserError
from vlp_jax.migration.draft import ConfigDraft
from vlp_jax.migration.paths import exists
from vlp_jax.migration.table import (
    DEVICES,
    EVALUATION_BATCH,
    RECORDED,
    UNREAD,
    WORKDIR,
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
    no_effect_here,
)
from vlp_jax.regiontext import migration as shared

_RESTORED = "The checkpoint's training_args.bin outranks it."
_TRAINING_ONLY = "It acts only in training."
_SCST_ONLY = "It acts only in training with --scst."
_FLOAT32 = {"precision": "float32"}
_ADAM = {**_FLOAT32, "optimizer.betas": (0.9, 0.999)}
_CANDIDATES = 20  # as many as the published validation ranks

_COMMON = {
    **{name: by_rule(False) for name in ("do_train", "do_test", "do_eval")},
    "eval_model_dir": by_rule("", if_unused="Training does not read it."),
    "img_feature_type": by_rule("frcnn"),
    "num_workers": maps_to("data.workers", 4),
    "seed": maps_to("seed", 88),
    "n_gpu": by_rule(None, int, if_unused=RECORDED),
    "num_gpus": by_rule(None, int, if_unused=RECORDED),
    **dropped(WORKDIR, output_dir=str),
    **dropped("The data tells the width of its features.", img_feature_dim=int),
    **no_effect(UNREAD, output_mode=str),
    **no_effect(RECORDED, device=Any, distributed=Any, train_batch_size=int, eval_batch_size=int, test_batch_size=int),
}
_INPUTS = {
    "do_lower_case": by_rule(False),
    "add_od_labels": maps_to("model.add_od_labels", False),
    "max_seq_length": maps_to("model.max_seq_length", 70),
    "max_img_seq_length": maps_to("data.max_bb", 50),
}


def _training_options(batch: int, rate: float, epochs: int) -> dict[str, ScriptOption]:
    """Return the options of training. The arguments are the defaults in which the two scripts differ."""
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


def _read_file(path: Path) -> dict[str, Any]:
    if path.suffix != ".bin":
        return files.read_json_object(path)
    saved = read_torch_file(path)
    if not isinstance(saved, dict) or "data_dir" not in saved:
        raise UserError(f"{path} does not hold Oscar's flags. Give a checkpoint's training_args.bin.")
    return saved


def _only_evaluates(options: Mapping[str, Any]) -> bool:
    return not options.get("do_train") and bool(options.get("do_test") or options.get("do_eval"))


def _check_features(draft: ConfigDraft) -> None:
    if draft["img_feature_type"].startswith("dis_code"):
        raise draft.refusal("img_feature_type", "The original cannot train on discrete codes either. Use frcnn.")
    draft.mark_mapped("do_train", "do_test", "do_eval")
    draft.mark_dropped("The data's files tell it.", "img_feature_type")


def _model_config(draft: ConfigDraft) -> dict[str, Any]:
    """Return the starting model's config.json, or nothing if it is not here."""
    path = draft.paths.locate(draft["model_name_or_path"] or "") / "config.json"
    return files.read_json_object(path) if draft["model_name_or_path"] and exists(path) else {}


def _set_start(draft: ConfigDraft) -> None:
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
    attention = _model_config(draft).get("attention_probs_dropout_prob", 0.1)
    if attention != draft["drop_out"]:
        draft.set("model.attention_dropout", attention, why="the model's config decides it, and not drop_out")


def _note_letter_case(draft: ConfigDraft) -> None:
    draft.mark_dropped("The model's tokeniser decides: an uncased one lower-cases.", "do_lower_case")
    if not draft["do_lower_case"]:
        draft.notes.append("do_lower_case is off, but here a model with an uncased vocabulary always lower-cases.")


def _set_schedule(draft: ConfigDraft) -> None:
    shared.set_accumulated_batch(draft, draft["per_gpu_train_batch_size"], "per_gpu_train_batch_size", summed=False)
    if draft["max_steps"] > 0:
        draft.set("steps", draft["max_steps"], "max_steps")
    else:
        draft.set("epochs", draft["num_train_epochs"], "num_train_epochs", "max_steps")
    every = max(draft["save_steps"], 0) if draft["evaluate_during_training"] else 0
    draft.set("eval_every", every, "evaluate_during_training", "save_steps", why="" if every else "only at the end")


def _set_test_model(draft: ConfigDraft) -> None:
    draft.set("init", draft.paths.needed(draft.required("eval_model_dir")), "eval_model_dir")


# Captioning.


def _yaml_path(draft: ConfigDraft, option: str) -> Path:
    """Return the YAML that an option names. The original tries the name as it is, and then in data_dir."""
    path = draft.paths.locate(draft[option])
    return path if exists(path) else draft.paths.locate(str(Path(draft["data_dir"]) / draft[option]))


def _set_caption_splits(draft: ConfigDraft) -> None:
    train, val, test = (_yaml_path(draft, f"{split}_yaml") for split in ("train", "val", "test"))
    if train.stem != "train":
        raise draft.refusal("train_yaml", "Training reads train.yaml. Give the file that name, in a folder of its own.")
    validates = draft["evaluate_during_training"]
    for option, path, is_read in (("val_yaml", val, validates), ("test_yaml", test, draft["do_test"])):
        if is_read and path.parent != train.parent:
            raise draft.refusal(option, f"A run reads all splits from one folder. Move it to {train.parent}.")
    draft.set("data.path", draft.paths.needed(str(train.parent)), "data_dir", "train_yaml")
    # A run ends with an evaluation even where the original had none. A missing `val` is drawn from train.
    usable = validates or (exists(val) and val.parent == train.parent)
    draft.set("eval_split", val.stem if usable else "val", "val_yaml")
    draft.set("final_splits", (test.stem,) if draft["do_test"] else (), "do_test", "test_yaml")
    draft.mark_no_effect("Training reads do_test alone.", "do_eval")


def _set_test_captions(draft: ConfigDraft) -> None:
    test = _yaml_path(draft, "test_yaml")
    draft.set("data.path", draft.paths.needed(str(test)), "data_dir", "test_yaml")
    draft.set("eval_split", test.stem, "test_yaml")


def _set_drop_worst(draft: ConfigDraft) -> None:
    steps = draft["drop_worst_after"] // draft["gradient_accumulation_steps"]
    draft.set("drop_worst_after", steps, "drop_worst_after", why="in steps, where the original counts micro-batches")


def _set_scst(draft: ConfigDraft) -> None:
    draft.set("sampling.repetition_penalty", draft["repetition_penalty"], "repetition_penalty")
    named = draft["cider_cached_tokens"]
    path = "" if named == "coco-train-words.p" else draft.paths.needed(str(Path(draft["data_dir"]) / named))
    draft.set("cider_cached_tokens", path, "cider_cached_tokens", why="" if path else "the data's coco-train-words.p")
    draft.mark_mapped("scst")


_CAPTIONING = {
    **_COMMON,
    "data_dir": by_rule("datasets/coco_caption"),
    "train_yaml": by_rule("train.yaml", if_unused=_TRAINING_ONLY),
    "val_yaml": by_rule("val.yaml", if_unused=_TRAINING_ONLY),
    "test_yaml": by_rule("test.yaml"),
    "scst": by_rule(False, if_unused="It acts only in training, when it is on."),
    "max_gen_length": maps_to("max_gen_length", 20),
    "num_beams": maps_to("decoding.num_beams", 1),
    "num_keep_best": maps_to("decoding.num_keep_best", 1),
    "length_penalty": maps_to("decoding.length_penalty", 1.0),
    "repetition_penalty": maps_to("decoding.repetition_penalty", 1.0),
    "per_gpu_eval_batch_size": maps_to("decoding.images_per_pack", 64),
    "num_return_sequences": must_be(1, "More are broken in the original too. For several captions, use num_keep_best."),
    "use_cbs": must_be(False, "Constrained beam search is not implemented. Remove it for plain beam search."),
    **no_effect("It acts only with --use_cbs.", min_constraints_to_satisfy=int),
    **dropped("Decoding always has a cache.", output_hidden_states=bool),
    **dropped(DEVICES, local_rank=int),
    **no_effect(UNREAD, loss_type=str, num_labels=int, no_cuda=bool),
}
_CAPTION_INPUTS = {**_INPUTS, "max_seq_a_length": maps_to("model.max_seq_a_length", 40)}
_CAPTION_TRAINING = {
    **_training_options(batch=64, rate=3e-5, epochs=40),
    "tie_weights": maps_to("model.tie_weights", False),
    "freeze_embedding": maps_to("freeze_embedding", False),
}
_MASKING = {
    "mask_prob": maps_to("mask_prob", 0.15),
    "max_masked_tokens": maps_to("max_masked_tokens", 3),
    "label_smoothing": maps_to("label_smoothing", 0.0),
    "drop_worst_ratio": maps_to("drop_worst_ratio", 0.0),
    "drop_worst_after": by_rule(0),
}
_SAMPLING = {
    "sc_train_sample_n": maps_to("sc_train_sample_n", 5),
    "sc_baseline_type": maps_to("sc_baseline_type", "greedy"),
    "sc_beam_size": must_be(1, "Sampled beam search crashes the original too. Remove it."),
    "cider_cached_tokens": by_rule("coco-train-words.p"),
    "temperature": maps_to("sampling.temperature", 1.0),
    "top_k": maps_to("sampling.top_k", 0),
    "top_p": maps_to("sampling.top_p", 1.0),
}
_BEAMS_2020 = Suggestion("decoding.num_beams", 5, "The default of the 2020 release:")
_CROSS_ENTROPY = Script(
    "run_captioning.py",
    "oscar_caption",
    _CAPTIONING | _CAPTION_INPUTS | _CAPTION_TRAINING | _MASKING | no_effect_here(_SCST_ONLY, _SAMPLING),
    rules=(_check_features, _set_caption_splits, _set_start, _note_letter_case, _set_schedule, _set_drop_worst),
    fixed={**_ADAM, "spacing": "original"},
    suggestions=[_BEAMS_2020],
    gpus=GpuSource.VISIBLE,
    matches=lambda options: not _only_evaluates(options) and not options.get("scst"),
)
_SCST = Script(
    "run_captioning.py",
    "oscar_scst",
    _CAPTIONING
    | no_effect_here(_RESTORED, _CAPTION_INPUTS)
    | _CAPTION_TRAINING
    | no_effect_here("It belongs to the cross-entropy loss, which --scst replaces.", _MASKING)
    | _SAMPLING,
    rules=(_check_features, _set_caption_splits, _set_start, _set_schedule, _set_scst),
    fixed={**_ADAM, "reward": "2021"},
    suggestions=[
        _BEAMS_2020,
        Suggestion(
            "reward", "2020", "That release also drew one sample of 40 slots, and counted its epochs over captions:"
        ),
    ],
    gpus=GpuSource.VISIBLE,
    matches=lambda options: not _only_evaluates(options) and bool(options.get("scst")),
)
_CAPTION_TEST = Script(
    "run_captioning.py",
    "oscar_caption",
    _CAPTIONING
    | no_effect_here(_RESTORED, _CAPTION_INPUTS)
    | no_effect_here(_TRAINING_ONLY, _CAPTION_TRAINING | _MASKING | _SAMPLING),
    rules=(_set_test_captions, _check_features, _set_test_model),
    fixed=_FLOAT32,
    suggestions=[_BEAMS_2020],
    gpus=GpuSource.IRRELEVANT,
    matches=_only_evaluates,
    trains=False,
)


# Retrieval.


def _set_retrieval_data(draft: ConfigDraft) -> None:
    folder = draft.paths.needed(draft["data_dir"])
    features = draft.paths.locate(draft["img_feat_file"])
    # The 2020 release has no such flag, and its features are in the folder.
    apart = features != Path(folder, "features.tsv") and ("img_feat_file" in draft.user_options or exists(features))
    path = f"{folder}:{draft.paths.needed(draft['img_feat_file'])}" if apart else folder
    draft.set("data.path", path, "data_dir", "img_feat_file")
    for name in ("eval_img_keys_file", "eval_caption_index_file"):
        draft.set(name, draft.paths.needed(draft[name]) if Path(draft[name]).is_absolute() else draft[name], name)
    if draft["cross_image_eval"] and draft["eval_caption_index_file"]:
        raise draft.refusal("cross_image_eval", "It excludes eval_caption_index_file, as in the original. Remove one.")
    draft.mark_mapped("cross_image_eval")
    evaluates = draft["evaluate_during_training"] or draft["do_test"] or draft["do_eval"]
    if evaluates and not (draft["cross_image_eval"] or draft["eval_caption_index_file"]):
        draft.notes.append(
            "Evaluation ranks every caption with every image. Without cross_image_eval or eval_caption_index_file, "
            "the original saw only true pairs."
        )


def _set_retrieval_splits(draft: ConfigDraft) -> None:
    folder = draft.paths.locate(draft["data_dir"])
    test = draft["test_split"]
    if not draft.script.trains:
        draft.set("eval_split", test, "test_split")
        return
    usable = draft["evaluate_during_training"] or exists(folder / "minival_captions.pt") or not exists(folder)
    draft.set("eval_split", "minival" if usable else "val")  # A missing `val` is drawn from train.
    if not (draft["evaluate_during_training"] or draft["cross_image_eval"] or draft["eval_caption_index_file"]):
        draft.set("eval_candidates", _CANDIDATES, why="the original had no validation, so the final one is short")
    draft.set("final_splits", (test,) if draft["do_test"] or draft["do_eval"] else (), "do_test", "test_split")


def _check_region_norm(draft: ConfigDraft) -> None:
    config = _model_config(draft)
    eps = config.get("img_layer_norm_eps", 1e-12) if config.get("use_img_layernorm") else 1e-12
    if draft["use_img_layernorm"] and draft["img_layer_norm_eps"] != eps:
        raise draft.refusal(
            "img_layer_norm_eps", f"It is the starting model's, {eps}. Give that, or change it in its config.json."
        )
    draft.mark_mapped("img_layer_norm_eps")


def _set_classifier(draft: ConfigDraft) -> None:
    config = _model_config(draft)
    if config.get("classifier") == "mlp":
        draft.set("model.cls_hidden_scale", config.get("cls_hidden_scale", 2), why="from the model's config")


_RETRIEVING = {
    **_COMMON,
    "data_dir": by_rule("datasets/coco_ir"),
    "img_feat_file": by_rule("datasets/coco_ir/features.tsv"),
    "test_split": by_rule("test"),
    "eval_img_keys_file": by_rule(""),
    "eval_caption_index_file": by_rule(""),
    "cross_image_eval": by_rule(False),
    "num_captions_per_img_val": maps_to("num_captions_per_img_val", 5),
    **dropped("The tags are those of the data's one file of labels.", od_label_type=str),
    **dropped(EVALUATION_BATCH, per_gpu_eval_batch_size=int),
    **dropped(DEVICES, no_cuda=bool),
}
_PAIR_INPUTS = {
    **_INPUTS,
    "use_img_layernorm": maps_to("model.use_img_layernorm", True, ZeroOrOne),
    "img_layer_norm_eps": by_rule(1e-12),
}
_PAIR_MODEL = {"att_mask_type": maps_to("model.att_mask_type", "CLR"), "num_labels": maps_to("model.num_labels", 2)}
_PAIR_TRAINING = {
    **_training_options(batch=32, rate=2e-5, epochs=20),
    "num_captions_per_img_train": maps_to("num_captions_per_img_train", 5),
    "loss_type": must_be("sfmx", "The other losses crash the original too. Remove it."),
}
_RETRIEVAL = Script(
    "run_retrieval.py",
    "oscar_retrieval",
    _RETRIEVING | _PAIR_INPUTS | _PAIR_MODEL | _PAIR_TRAINING,
    rules=(
        _set_retrieval_data,
        _set_retrieval_splits,
        _check_features,
        _set_start,
        _note_letter_case,
        _set_schedule,
        _check_region_norm,
        _set_classifier,
    ),
    fixed=_ADAM,
    suggestions=[
        Suggestion("model.use_img_layernorm", None, "The 2020 release left the regions' norm to the checkpoint:")
    ],
    gpus=GpuSource.VISIBLE,
    matches=lambda options: not _only_evaluates(options),
)
_RETRIEVAL_TEST = Script(
    "run_retrieval.py",
    "oscar_retrieval",
    _RETRIEVING
    | no_effect_here(_RESTORED, _PAIR_INPUTS)
    | dropped("Evaluation takes it from the checkpoint.", att_mask_type=str, num_labels=int)
    | no_effect_here(_TRAINING_ONLY, _PAIR_TRAINING),
    rules=(_set_retrieval_data, _set_retrieval_splits, _check_features, _set_test_model),
    fixed=_FLOAT32,
    gpus=GpuSource.IRRELEVANT,
    matches=_only_evaluates,
    trains=False,
)
ORIGINAL = Original(
    "Oscar",
    (_CROSS_ENTROPY, _SCST, _CAPTION_TEST, _RETRIEVAL, _RETRIEVAL_TEST),
    read_file=_read_file,
    saved_as="training_args.bin",
)
