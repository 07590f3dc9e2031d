"""How to migrate run_captioning.py: training with cross-entropy or SCST, and testing."""

from pathlib import Path

from vlp_jax.migration.draft import ConfigDraft
from vlp_jax.migration.paths import exists
from vlp_jax.migration.table import (
    DEVICES,
    UNREAD,
    GpuSource,
    Script,
    Suggestion,
    by_rule,
    dropped,
    maps_to,
    must_be,
    no_effect,
    no_effect_here,
)
from vlp_jax.recipes.oscar.migration import common

_SCST_ONLY = "It acts only in training with --scst."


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
    **common.OPTIONS,
    "data_dir": by_rule("datasets/coco_caption"),
    "train_yaml": by_rule("train.yaml", if_unused=common.TRAINING_ONLY),
    "val_yaml": by_rule("val.yaml", if_unused=common.TRAINING_ONLY),
    "test_yaml": by_rule("test.yaml"),
    "scst": by_rule(False, if_unused="It acts only in training, when it is on."),
    "max_gen_length": maps_to("max_gen_length", 20),
    "num_beams": maps_to("decoding.num_beams", 1),
    "num_keep_best": maps_to("decoding.num_keep_best", 1),
    "length_penalty": maps_to("decoding.length_penalty", 1.0),
    "repetition_penalty": maps_to("decoding.repetition_penalty", 1.0),
    "per_gpu_eval_batch_size": maps_to("decoding.images_per_pack", 64),
    "num_return_sequences": must_be(1, "More are broken in the original too. For several captions, use num_keep_best."),
    "use_cbs": must_be(False, "Constrained beam search is not supported. Remove it for plain beam search."),
    **no_effect("It acts only with --use_cbs.", min_constraints_to_satisfy=int),
    **dropped("Decoding always has a cache.", output_hidden_states=bool),
    **dropped(DEVICES, local_rank=int),
    **no_effect(UNREAD, loss_type=str, num_labels=int, no_cuda=bool),
}
_CAPTION_INPUTS = {**common.INPUTS, "max_seq_a_length": maps_to("model.max_seq_a_length", 40)}
_CAPTION_TRAINING = {
    **common.training_options(batch=64, rate=3e-5, epochs=40),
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
    rules=(
        common.check_features,
        _set_caption_splits,
        common.set_start,
        common.note_letter_case,
        common.set_schedule,
        _set_drop_worst,
    ),
    fixed={**common.ADAM, "spacing": "original"},
    suggestions=[_BEAMS_2020],
    gpus=GpuSource.VISIBLE,
    matches=lambda options: not common.only_evaluates(options) and not options.get("scst"),
)
_SCST = Script(
    "run_captioning.py",
    "oscar_scst",
    _CAPTIONING
    | no_effect_here(common.RESTORED, _CAPTION_INPUTS)
    | _CAPTION_TRAINING
    | no_effect_here("It belongs to the cross-entropy loss, which --scst replaces.", _MASKING)
    | _SAMPLING,
    rules=(common.check_features, _set_caption_splits, common.set_start, common.set_schedule, _set_scst),
    fixed={**common.ADAM, "reward": "2021"},
    suggestions=[
        _BEAMS_2020,
        Suggestion(
            "reward", "2020", "That release also drew one sample of 40 slots, and counted its epochs over captions:"
        ),
    ],
    gpus=GpuSource.VISIBLE,
    matches=lambda options: not common.only_evaluates(options) and bool(options.get("scst")),
)
_CAPTION_TEST = Script(
    "run_captioning.py",
    "oscar_caption",
    _CAPTIONING
    | no_effect_here(common.RESTORED, _CAPTION_INPUTS)
    | no_effect_here(common.TRAINING_ONLY, _CAPTION_TRAINING | _MASKING | _SAMPLING),
    rules=(_set_test_captions, common.check_features, common.set_test_model),
    fixed=common.FLOAT32,
    suggestions=[_BEAMS_2020],
    gpus=GpuSource.IRRELEVANT,
    matches=common.only_evaluates,
    trains=False,
)
SCRIPTS = (_CROSS_ENTROPY, _SCST, _CAPTION_TEST)
