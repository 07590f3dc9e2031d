"""How to migrate run_retrieval.py: training and testing."""

from pathlib import Path

from vlp_jax.migration.draft import ConfigDraft
from vlp_jax.migration.paths import exists
from vlp_jax.migration.table import (
    DEVICES,
    EVALUATION_BATCH,
    GpuSource,
    Script,
    Suggestion,
    ZeroOrOne,
    by_rule,
    dropped,
    maps_to,
    must_be,
    no_effect_here,
)
from vlp_jax.recipes.oscar.migration import common

_CANDIDATES = 20  # as many as the published validation ranks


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


def _set_classifier(draft: ConfigDraft) -> None:
    config = common.model_config(draft)
    if config.get("classifier") == "mlp":
        draft.set("model.cls_hidden_scale", config.get("cls_hidden_scale", 2), why="from the model's config")


_RETRIEVING = {
    **common.OPTIONS,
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
    **common.INPUTS,
    "use_img_layernorm": maps_to("model.use_img_layernorm", True, ZeroOrOne),
    "img_layer_norm_eps": by_rule(1e-12),
}
_PAIR_MODEL = {"att_mask_type": maps_to("model.att_mask_type", "CLR"), "num_labels": maps_to("model.num_labels", 2)}
_PAIR_TRAINING = {
    **common.training_options(batch=32, rate=2e-5, epochs=20),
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
        common.check_features,
        common.set_start,
        common.note_letter_case,
        common.set_schedule,
        common.check_region_norm,
        _set_classifier,
    ),
    fixed=common.ADAM,
    suggestions=[
        Suggestion("model.use_img_layernorm", None, "The 2020 release left the regions' norm to the checkpoint:")
    ],
    gpus=GpuSource.VISIBLE,
    matches=lambda options: not common.only_evaluates(options),
)
_RETRIEVAL_TEST = Script(
    "run_retrieval.py",
    "oscar_retrieval",
    _RETRIEVING
    | no_effect_here(common.RESTORED, _PAIR_INPUTS)
    | dropped("Evaluation takes it from the checkpoint.", att_mask_type=str, num_labels=int)
    | no_effect_here(common.TRAINING_ONLY, _PAIR_TRAINING),
    rules=(_set_retrieval_data, _set_retrieval_splits, common.check_features, common.set_test_model),
    fixed=common.FLOAT32,
    gpus=GpuSource.IRRELEVANT,
    matches=common.only_evaluates,
    trains=False,
)
SCRIPTS = (_RETRIEVAL, _RETRIEVAL_TEST)
