"""How to migrate run_oscarplus_pretrain.py."""

from pathlib import Path
from typing import Annotated, Any

import pydantic

from vlp_jax.migration.draft import ConfigDraft, SideFile
from vlp_jax.migration.table import (
    DEVICES,
    RECORDED,
    UNREAD,
    WORKDIR,
    Count,
    GpuSource,
    Script,
    ZeroOrOne,
    by_rule,
    dropped,
    maps_to,
    must_be,
    no_effect,
)
from vlp_jax.recipes.oscar.migration import common
from vlp_jax.regiontext import migration as shared

_DEFAULT_BATCH = 1024
_MOST_CHUNKS = 10_000
_NO_EXTRA = "It acts only with extra_dataset_file and an extra_loss_weight above 0."
_NO_CHUNKS = "Chunks are chosen only if chunk_start_id is from 0 to chunk_end_id."
_CONFIG_KEYS = (  # A run copies its model's config into the options that it saves.
    *("architectures", "attention_probs_dropout_prob", "finetuning_task", "hidden_act", "hidden_dropout_prob"),
    *("hidden_size", "initializer_range", "intermediate_size", "layer_norm_eps", "max_position_embeddings"),
    *("model_type", "num_attention_heads", "num_contrast_classes", "num_hidden_layers", "num_labels"),
    *("output_attentions", "output_hidden_states", "pad_token_id", "pruned_heads", "torchscript", "type_vocab_size"),
    "vocab_size",
)


def _corpus(draft: ConfigDraft, option: str) -> str | SideFile:
    """Return the `data.path` for the YAML file that an option names: that file, or one that adds further options."""
    folder = draft.required("data_dir")
    description = draft.paths.needed(str(Path(folder) / draft.required(option)))
    options: dict[str, Any] = {}
    if Path(description).parent != draft.paths.locate(folder):
        options["data_dir"] = draft.paths.needed(folder)
    if not draft["use_gtlabels"]:
        options["use_gtlabels"] = False
    if 0 <= draft["chunk_start_id"] <= draft["chunk_end_id"]:
        options["chunks"] = list(range(draft["chunk_start_id"], draft["chunk_end_id"]))
        draft.mark_mapped("chunk_start_id", "chunk_end_id")
    return SideFile(option, {"dataset_file": description, **options}) if options else description


def _set_corpus(draft: ConfigDraft) -> None:
    draft.set("data.path", _corpus(draft, "dataset_file"), "data_dir", "dataset_file", "use_gtlabels")
    draft.set("best.metric", "loss", why="both objectives count")
    draft.set("eval_every", 0, why="the original has no validation, so some images of train are scored at the end")


def _set_extra_corpus(draft: ConfigDraft) -> None:
    weight = draft["extra_loss_weight"]
    if not weight:
        return
    if not draft["extra_dataset_file"]:
        raise draft.refusal("extra_loss_weight", "Without extra_dataset_file, it only shrinks the loss. Remove it.")
    extra = {
        "path": _corpus(draft, "extra_dataset_file"),
        "weight": weight / (1 - weight),
        "textb_sample_mode": draft["extra_textb_sample_mode"],
    }
    draft.set("data.more", {"extra": extra}, "extra_dataset_file", "extra_loss_weight", "extra_textb_sample_mode")
    draft.notes.append(
        f"A step of the original had a batch of each corpus. Here a step has one, and {weight:.0%} of the steps are "
        "the extra corpus's. To train on as many examples, double config.packs_per_step and its pack_mean_divisor."
    )


def _set_start(draft: ConfigDraft) -> None:
    if not draft["from_scratch"]:
        common.set_start(draft)
        common.check_region_norm(draft)
        return
    draft.required("model_name_or_path")
    shared.set_sizes(draft, "config_name" if draft["config_name"] else "model_name_or_path", "model", weights="")
    vocabulary = "tokenizer_name" if draft["tokenizer_name"] else "model_name_or_path"
    draft.set("tokenizer", draft.paths.model(draft[vocabulary]), vocabulary)
    draft.set("init", "", "from_scratch")
    common.set_attention_dropout(draft)
    if draft["use_img_layernorm"] and draft["img_layer_norm_eps"] != 1e-12:
        raise draft.refusal("img_layer_norm_eps", "A new model's is 1e-12. Remove it.")
    draft.mark_mapped("img_layer_norm_eps")


def _set_batch(draft: ConfigDraft) -> None:
    batch, accumulation = draft["train_batch_size"], draft["gradient_accumulation_steps"]
    examples, left_over = divmod(batch, accumulation * draft.gpus)
    if left_over:
        raise draft.refusal(
            "train_batch_size",
            f"It is the whole step's. "
            f"Give a multiple of {accumulation} (gradient_accumulation_steps) x {draft.gpus} GPU(s).",
        )
    shared.set_accumulated_batch(draft, examples, summed=False)
    if examples == 1:
        draft.notes.append(
            f"train_batch_size is a whole step's, so each GPU had one example. Its default is {_DEFAULT_BATCH}."
        )
    why = "in steps, where the original counts micro-batches"
    draft.set("checkpoint_every", max(1, draft["ckpt_period"] // accumulation), "ckpt_period", why=why)
    if draft["log_period"] > 0:
        draft.set("log_every", max(1, draft["log_period"] // accumulation), "log_period", why=why)
    else:
        draft.mark_dropped("A run always logs.", "log_period")


_ChunkNumber = Annotated[int, pydantic.Field(le=_MOST_CHUNKS)]
_DATA = {
    "data_dir": by_rule(None),
    "dataset_file": by_rule(None),
    "use_gtlabels": by_rule(True, ZeroOrOne),
    "chunk_start_id": by_rule(-1, _ChunkNumber, if_unused=_NO_CHUNKS),
    "chunk_end_id": by_rule(-1, _ChunkNumber, if_unused=_NO_CHUNKS),
    "extra_dataset_file": by_rule(None, if_unused=_NO_EXTRA),
    "extra_textb_sample_mode": by_rule(1, if_unused=_NO_EXTRA),
    "extra_loss_weight": by_rule(0.0, Annotated[float, pydantic.Field(ge=0, lt=1)], if_unused=_NO_EXTRA),
    "num_workers": maps_to("data.workers", 6),
    "max_img_seq_length": maps_to("data.max_bb", 50),
    **dropped("The files are read in place, through an index.", on_memory=bool),
    **dropped(common.TOLD_BY_DATA, img_feature_dim=int, img_feature_type=str),
}
_MODEL = {
    "bert_model": must_be("bert", "The original knows no other either."),
    "model_name_or_path": by_rule(None, if_unused="With from_scratch, config_name and tokenizer_name outrank it."),
    "config_name": by_rule(""),
    "tokenizer_name": by_rule(""),
    "from_scratch": by_rule(False, if_unused="It is off."),
    "do_lower_case": by_rule(False),
    "drop_out": maps_to("model.dropout", 0.1),
    "max_seq_length": maps_to("model.max_seq_length", 35),
    "use_b": maps_to("model.add_od_labels", True, ZeroOrOne),
    "use_img_layernorm": maps_to("model.use_img_layernorm", False, ZeroOrOne),
    "img_layer_norm_eps": by_rule(1e-12),
    **no_effect(UNREAD, use_layernorm=bool, cache_dir=str),
    **no_effect(RECORDED, **dict.fromkeys(_CONFIG_KEYS, Any)),
}
_TRAINING = {
    "do_train": by_rule(False, if_unused="The script can only train."),
    "texta_false_prob": maps_to("texta_false_prob", 0.0),
    "textb_sample_mode": maps_to("textb_sample_mode", 0),
    "mask_loss_for_unmatched": maps_to("mask_loss_for_unmatched", True, ZeroOrOne),
    "train_batch_size": by_rule(_DEFAULT_BATCH, Count),
    "gradient_accumulation_steps": by_rule(1, Count),
    "max_iters": maps_to("steps", 2_000_000),
    "learning_rate": maps_to("optimizer.learning_rate", 5e-5),
    "adam_epsilon": maps_to("optimizer.eps", 1e-8),
    "max_grad_norm": maps_to("optimizer.clip_norm", -1.0, convert=lambda norm: max(norm, 0.0)),
    "warmup_steps": maps_to("optimizer.warmup_steps", 0),
    "seed": maps_to("seed", 42),
    "ckpt_period": by_rule(10_000, Count),
    "log_period": by_rule(100),
    "n_gpu": by_rule(None, int, if_unused=RECORDED),
    "num_gpus": by_rule(None, int, if_unused=RECORDED),
    **no_effect("The script always uses AdamW.", optim=str),
    **no_effect(RECORDED, device=Any, distributed=Any),
    **dropped(WORKDIR, output_dir=str),
    **dropped(DEVICES, no_cuda=bool, local_rank=int, gpu_ids=str),
}
_PRETRAINING = Script(
    "run_oscarplus_pretrain.py",
    "oscar_pretrain",
    _DATA | _MODEL | _TRAINING,
    rules=(_set_corpus, _set_extra_corpus, _set_start, common.note_letter_case, _set_batch),
    fixed={
        **common.ADAM,
        "optimizer.weight_decay": 0.01,
        "optimizer.decay": "linear",
        "optimizer.count_from_zero": True,
        "pollute_with_equal_texts": True,
    },
    gpus=GpuSource.VISIBLE,
    matches=lambda options: "dataset_file" in options,
)
SCRIPTS = (_PRETRAINING,)
