"""Oscar's and VinVL's captioning and retrieval, with the defaults of the 2021 release."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from vlp_jax import files
from vlp_jax.data.pickles import read_saved
from vlp_jax.errors import UserError
from vlp_jax.migration import common
from vlp_jax.migration.draft import Draft, exists
from vlp_jax.migration.table import (
    Count,
    Fate,
    Gpus,
    Option,
    Original,
    Script,
    Switch01,
    dropped,
    idle,
    idled,
    only,
    ruled,
    to,
)

_RESTORED = "The checkpoint's training_args.bin outranks it."
_TRAINING_ONLY = "It acts only in training."
_SCST_ONLY = "It acts only in training with --scst."
_FLOAT32 = {"precision": "float32"}
_ADAM = {**_FLOAT32, "optimizer.betas": (0.9, 0.999)}
_CANDIDATES = 20  # as many as the published validation ranks

_BOTH = {
    **{name: ruled(False) for name in ("do_train", "do_test", "do_eval")},
    "eval_model_dir": ruled("", otherwise="Training does not read it."),
    "img_feature_type": ruled("frcnn"),
    "num_workers": to("data.workers", 4),
    "seed": to("seed", 88),
    "n_gpu": ruled(None, int, otherwise=common.RECORDED),
    "num_gpus": ruled(None, int, otherwise=common.RECORDED),
    **dropped(common.WORKDIR, output_dir=str),
    **dropped("The data tells the width of its features.", img_feature_dim=int),
    **idle(common.UNREAD, output_mode=str),
    **idle(
        common.RECORDED, device=Any, distributed=Any, train_batch_size=int, eval_batch_size=int, test_batch_size=int
    ),
}
_INPUTS = {
    "do_lower_case": ruled(False),
    "add_od_labels": to("model.add_od_labels", False),
    "max_seq_length": to("model.max_seq_length", 70),
    "max_img_seq_length": to("data.max_bb", 50),
}


def _training(batch: int, rate: float, epochs: int) -> dict[str, Option]:
    return {
        "model_name_or_path": ruled(None),
        "config_name": ruled(""),
        "tokenizer_name": ruled(""),
        "drop_out": to("model.dropout", 0.1),
        "per_gpu_train_batch_size": ruled(batch, Count),
        "gradient_accumulation_steps": ruled(1, Count),
        "num_train_epochs": ruled(epochs, otherwise="max_steps outranks it."),
        "max_steps": ruled(-1),
        "learning_rate": to("optimizer.learning_rate", rate),
        "weight_decay": to("optimizer.weight_decay", 0.05),
        "adam_epsilon": to("optimizer.eps", 1e-8),
        "max_grad_norm": to("optimizer.clip_norm", 1.0),
        "warmup_steps": to("optimizer.warmup_steps", 0),
        "scheduler": to("optimizer.decay", "linear", Literal["linear", "constant"]),
        "logging_steps": to("log_every", 20),
        "save_steps": to("checkpoint_every", -1, convert=lambda steps: max(steps, 0)),
        "evaluate_during_training": ruled(False),
    }


def _read_file(path: Path) -> dict[str, Any]:
    if path.suffix != ".bin":
        return files.read_json_object(path)
    if not isinstance(saved := read_saved(path), dict) or "data_dir" not in saved:
        raise UserError(f"{path} does not hold Oscar's flags. Give a checkpoint's training_args.bin.")
    return saved


def _evaluates(given: Mapping[str, Any]) -> bool:
    return not given.get("do_train") and bool(given.get("do_test") or given.get("do_eval"))


def _features(draft: Draft) -> None:
    if draft["img_feature_type"].startswith("dis_code"):
        raise draft.refusal("img_feature_type", "The original cannot train on discrete codes either. Use frcnn.")
    draft.account(Fate.MAPPED, "", "do_train", "do_test", "do_eval")
    draft.account(Fate.DROPPED, "The data's files tell it.", "img_feature_type")


def _model_config(draft: Draft) -> dict[str, Any]:
    path = draft.places.locate(draft["model_name_or_path"] or "") / "config.json"
    return files.read_json_object(path) if draft["model_name_or_path"] and exists(path) else {}


def _start(draft: Draft) -> None:
    name = draft.required("model_name_or_path")
    draft.set("init", draft.places.model(name), "model_name_or_path")
    if draft["config_name"] not in ("", name):
        raise draft.refusal(
            "config_name",
            "Make a model folder with `vlp-jax convert MODEL DIR --model-config JSON`, and give DIR as the model.",
        )
    draft.account(Fate.MAPPED, "", "config_name", "tokenizer_name")
    if draft["tokenizer_name"] not in ("", name):
        why = "only for a model without a vocab.txt"
        draft.set("tokenizer", draft.places.model(draft["tokenizer_name"]), "tokenizer_name", why=why)
    if (attention := _model_config(draft).get("attention_probs_dropout_prob", 0.1)) != draft["drop_out"]:
        draft.set("model.attention_dropout", attention, why="the model's config decides it, and not drop_out")


def _letter_case(draft: Draft) -> None:
    draft.account(Fate.DROPPED, "The model's tokeniser decides: an uncased one lower-cases.", "do_lower_case")
    if not draft["do_lower_case"]:
        draft.notes.append("do_lower_case is off, but here a model with an uncased vocabulary always lower-cases.")


def _schedule(draft: Draft) -> None:
    accumulation = draft["gradient_accumulation_steps"]
    packs, options = accumulation * draft.gpus, ("per_gpu_train_batch_size", "gradient_accumulation_steps")
    draft.set_batch(draft[options[0]], packs, packs, *options, why=f"{accumulation} x {draft.gpus} GPU(s)")
    if draft["max_steps"] > 0:
        draft.set("steps", draft["max_steps"], "max_steps")
    else:
        draft.set("epochs", draft["num_train_epochs"], "num_train_epochs", "max_steps")
    every = max(draft["save_steps"], 0) if draft["evaluate_during_training"] else 0
    draft.set("eval_every", every, "evaluate_during_training", "save_steps", why="" if every else "only at the end")


def _evaluated_model(draft: Draft) -> None:
    draft.set("init", draft.places.path(draft.required("eval_model_dir")), "eval_model_dir")


def _description(draft: Draft, option: str) -> Path:
    """The original tries a YAML's name as given, and then in data_dir."""
    given = draft.places.locate(draft[option])
    return given if exists(given) else draft.places.locate(str(Path(draft["data_dir"]) / draft[option]))


def _caption_splits(draft: Draft) -> None:
    train, val, test = (_description(draft, f"{split}_yaml") for split in ("train", "val", "test"))
    if train.stem != "train":
        raise draft.refusal("train_yaml", "Training reads train.yaml. Give the file that name, in a folder of its own.")
    needed = {"val_yaml": val} if draft["evaluate_during_training"] else {}
    for option, path in (needed | ({"test_yaml": test} if draft["do_test"] else {})).items():
        if path.parent != train.parent:
            raise draft.refusal(option, f"A run reads all splits from one folder. Move it to {train.parent}.")
    draft.set("data.path", draft.places.path(str(train.parent)), "data_dir", "train_yaml")
    # A run ends with an evaluation even where the original had none. A missing `val` is drawn from train.
    usable = needed or (exists(val) and val.parent == train.parent)
    draft.set("eval_split", val.stem if usable else "val", "val_yaml")
    draft.set("final_splits", (test.stem,) if draft["do_test"] else (), "do_test", "test_yaml")
    draft.account(Fate.IDLE, "Training reads do_test alone.", "do_eval")


def _evaluated_captions(draft: Draft) -> None:
    test = _description(draft, "test_yaml")
    draft.set("data.path", draft.places.path(str(test)), "data_dir", "test_yaml")
    draft.set("eval_split", test.stem, "test_yaml")


def _drop_worst(draft: Draft) -> None:
    steps = draft["drop_worst_after"] // draft["gradient_accumulation_steps"]
    draft.set("drop_worst_after", steps, "drop_worst_after", why="in steps, where the original counts micro-batches")


def _rewards(draft: Draft) -> None:
    draft.set("sampling.repetition_penalty", draft["repetition_penalty"], "repetition_penalty")
    named = draft["cider_cached_tokens"]
    path = "" if named == "coco-train-words.p" else draft.places.path(str(Path(draft["data_dir"]) / named))
    draft.set("cider_cached_tokens", path, "cider_cached_tokens", why="" if path else "the data's coco-train-words.p")
    draft.account(Fate.MAPPED, "", "scst")


_CAPTIONING = {
    **_BOTH,
    "data_dir": ruled("datasets/coco_caption"),
    "train_yaml": ruled("train.yaml", otherwise=_TRAINING_ONLY),
    "val_yaml": ruled("val.yaml", otherwise=_TRAINING_ONLY),
    "test_yaml": ruled("test.yaml"),
    "scst": ruled(False, otherwise="It acts only in training, when it is on."),
    "max_gen_length": to("max_gen_length", 20),
    "num_beams": to("decoding.num_beams", 1),
    "num_keep_best": to("decoding.num_keep_best", 1),
    "length_penalty": to("decoding.length_penalty", 1.0),
    "repetition_penalty": to("decoding.repetition_penalty", 1.0),
    "per_gpu_eval_batch_size": to("decoding.images_per_pack", 64),
    "num_return_sequences": only(1, "More are broken in the original too. For several captions, use num_keep_best."),
    "use_cbs": only(False, "Constrained beam search is not implemented. Remove it for plain beam search."),
    **idle("It acts only with --use_cbs.", min_constraints_to_satisfy=int),
    **dropped("Decoding always has a cache.", output_hidden_states=bool),
    **dropped(common.DEVICES, local_rank=int),
    **idle(common.UNREAD, loss_type=str, num_labels=int, no_cuda=bool),
}
_CAPTION_INPUTS = {**_INPUTS, "max_seq_a_length": to("model.max_seq_a_length", 40)}
_CAPTION_TRAINING = {
    **_training(batch=64, rate=3e-5, epochs=40),
    "tie_weights": to("model.tie_weights", False),
    "freeze_embedding": to("freeze_embedding", False),
}
_MASKING = {
    "mask_prob": to("mask_prob", 0.15),
    "max_masked_tokens": to("max_masked_tokens", 3),
    "label_smoothing": to("label_smoothing", 0.0),
    "drop_worst_ratio": to("drop_worst_ratio", 0.0),
    "drop_worst_after": ruled(0),
}
_SAMPLING = {
    "sc_train_sample_n": to("sc_train_sample_n", 5),
    "sc_baseline_type": to("sc_baseline_type", "greedy"),
    "sc_beam_size": only(1, "Sampled beam search crashes the original too. Remove it."),
    "cider_cached_tokens": ruled("coco-train-words.p"),
    "temperature": to("sampling.temperature", 1.0),
    "top_k": to("sampling.top_k", 0),
    "top_p": to("sampling.top_p", 1.0),
}
_BEAMS_2020 = ("decoding.num_beams", 5, "The default of the 2020 release:")
_CROSS_ENTROPY = Script(
    "run_captioning.py",
    "oscar_caption",
    _CAPTIONING | _CAPTION_INPUTS | _CAPTION_TRAINING | _MASKING | idled(_SAMPLING, _SCST_ONLY),
    rules=(_features, _caption_splits, _start, _letter_case, _schedule, _drop_worst),
    fixed={**_ADAM, "spacing": "original"},
    offers=[_BEAMS_2020],
    gpus=Gpus.VISIBLE,
    sign=lambda given: not _evaluates(given) and not given.get("scst"),
)
_SCST = Script(
    "run_captioning.py",
    "oscar_scst",
    _CAPTIONING
    | idled(_CAPTION_INPUTS, _RESTORED)
    | _CAPTION_TRAINING
    | idled(_MASKING, "It belongs to the cross-entropy loss, which --scst replaces.")
    | _SAMPLING,
    rules=(_features, _caption_splits, _start, _schedule, _rewards),
    fixed={**_ADAM, "reward": "2021"},
    offers=[
        _BEAMS_2020,
        ("reward", "2020", "That release also drew one sample of 40 slots, and counted its epochs over captions:"),
    ],
    gpus=Gpus.VISIBLE,
    sign=lambda given: not _evaluates(given) and bool(given.get("scst")),
)
_CAPTION_TEST = Script(
    "run_captioning.py",
    "oscar_caption",
    _CAPTIONING | idled(_CAPTION_INPUTS, _RESTORED) | idled(_CAPTION_TRAINING | _MASKING | _SAMPLING, _TRAINING_ONLY),
    rules=(_evaluated_captions, _features, _evaluated_model),
    fixed=_FLOAT32,
    offers=[_BEAMS_2020],
    gpus=Gpus.IRRELEVANT,
    sign=_evaluates,
    trains=False,
)


def _retrieval_data(draft: Draft) -> None:
    folder, features = draft.places.path(draft["data_dir"]), draft.places.locate(draft["img_feat_file"])
    # The 2020 release has no such flag, and its features are in the folder.
    apart = features != Path(folder, "features.tsv") and ("img_feat_file" in draft.given or exists(features))
    path = f"{folder}:{draft.places.path(draft['img_feat_file'])}" if apart else folder
    draft.set("data.path", path, "data_dir", "img_feat_file")
    for name in ("eval_img_keys_file", "eval_caption_index_file"):
        draft.set(name, draft.places.path(draft[name]) if Path(draft[name]).is_absolute() else draft[name], name)
    if draft["cross_image_eval"] and draft["eval_caption_index_file"]:
        raise draft.refusal("cross_image_eval", "It excludes eval_caption_index_file, as in the original. Remove one.")
    draft.account(Fate.MAPPED, "", "cross_image_eval")
    evaluates = draft["evaluate_during_training"] or draft["do_test"] or draft["do_eval"]
    if evaluates and not (draft["cross_image_eval"] or draft["eval_caption_index_file"]):
        draft.notes.append(
            "Evaluation ranks every caption with every image. Without cross_image_eval or eval_caption_index_file, "
            "the original saw only true pairs."
        )


def _retrieval_splits(draft: Draft) -> None:
    folder, test = draft.places.locate(draft["data_dir"]), draft["test_split"]
    if not draft.script.trains:
        draft.set("eval_split", test, "test_split")
        return
    usable = draft["evaluate_during_training"] or exists(folder / "minival_captions.pt") or not exists(folder)
    draft.set("eval_split", "minival" if usable else "val")  # A missing `val` is drawn from train.
    if not (draft["evaluate_during_training"] or draft["cross_image_eval"] or draft["eval_caption_index_file"]):
        draft.set("eval_candidates", _CANDIDATES, why="the original had no validation, so the closing one is short")
    draft.set("final_splits", (test,) if draft["do_test"] or draft["do_eval"] else (), "do_test", "test_split")


def _region_norm(draft: Draft) -> None:
    stated = _model_config(draft)
    ours = stated.get("img_layer_norm_eps", 1e-12) if stated.get("use_img_layernorm") else 1e-12
    if draft["use_img_layernorm"] and draft["img_layer_norm_eps"] != ours:
        raise draft.refusal(
            "img_layer_norm_eps", f"It is the starting model's, {ours}. Give that, or change it in its config.json."
        )
    draft.account(Fate.MAPPED, "", "img_layer_norm_eps")


def _classifier(draft: Draft) -> None:
    if (stated := _model_config(draft)).get("classifier") == "mlp":
        draft.set("model.cls_hidden_scale", stated.get("cls_hidden_scale", 2), why="from the model's config")


_RETRIEVING = {
    **_BOTH,
    "data_dir": ruled("datasets/coco_ir"),
    "img_feat_file": ruled("datasets/coco_ir/features.tsv"),
    "test_split": ruled("test"),
    "eval_img_keys_file": ruled(""),
    "eval_caption_index_file": ruled(""),
    "cross_image_eval": ruled(False),
    "num_captions_per_img_val": to("num_captions_per_img_val", 5),
    **dropped("The tags are those of the data's one file of labels.", od_label_type=str),
    **dropped(common.EVALUATION_BATCH, per_gpu_eval_batch_size=int),
    **dropped(common.DEVICES, no_cuda=bool),
}
_PAIR_INPUTS = {
    **_INPUTS,
    "use_img_layernorm": to("model.use_img_layernorm", True, Switch01),
    "img_layer_norm_eps": ruled(1e-12),
}
_PAIR_MODEL = {"att_mask_type": to("model.att_mask_type", "CLR"), "num_labels": to("model.num_labels", 2)}
_PAIR_TRAINING = {
    **_training(batch=32, rate=2e-5, epochs=20),
    "num_captions_per_img_train": to("num_captions_per_img_train", 5),
    "loss_type": only("sfmx", "The other losses crash the original too. Remove it."),
}
_RETRIEVAL = Script(
    "run_retrieval.py",
    "oscar_retrieval",
    _RETRIEVING | _PAIR_INPUTS | _PAIR_MODEL | _PAIR_TRAINING,
    rules=(_retrieval_data, _retrieval_splits, _features, _start, _letter_case, _schedule, _region_norm, _classifier),
    fixed=_ADAM,
    offers=[("model.use_img_layernorm", None, "The 2020 release left the regions' norm to the checkpoint:")],
    gpus=Gpus.VISIBLE,
    sign=lambda given: not _evaluates(given),
)
_RETRIEVAL_TEST = Script(
    "run_retrieval.py",
    "oscar_retrieval",
    _RETRIEVING
    | idled(_PAIR_INPUTS, _RESTORED)
    | dropped("Evaluation takes it from the checkpoint.", att_mask_type=str, num_labels=int)
    | idled(_PAIR_TRAINING, _TRAINING_ONLY),
    rules=(_retrieval_data, _retrieval_splits, _features, _evaluated_model),
    fixed=_FLOAT32,
    gpus=Gpus.IRRELEVANT,
    sign=_evaluates,
    trains=False,
)
ORIGINAL = Original(
    "Oscar",
    (_CROSS_ENTROPY, _SCST, _CAPTION_TEST, _RETRIEVAL, _RETRIEVAL_TEST),
    _read_file,
    saved_as="training_args.bin",
)
