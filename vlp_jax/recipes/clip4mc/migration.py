"""How to migrate CLIP4MC's two scripts, which have the same flags, and the config.yaml that both read."""

import math
import os
import re
from pathlib import Path
from typing import Any, Literal

from vlp_jax import files
from vlp_jax.errors import UserError
from vlp_jax.migration.draft import ConfigDraft
from vlp_jax.migration.paths import exists
from vlp_jax.migration.table import (
    EVALUATION_BATCH,
    UNREAD,
    AnyTextIsTrue,
    Count,
    Original,
    Script,
    Suggestion,
    by_rule,
    dropped,
    maps_to,
    must_be,
    no_effect,
)
from vlp_jax.train.config import flatten

_CLIP = "openai/clip-vit-base-patch16"
_SOURCE = "process/static.py"
_NO_MODEL, _NO_LOG_FILE = "/path/of/ViT-B-16", "/json/file/of/dataset"  # the placeholders in the original's code
_CLIPS_PER_PACK = 10
_SCHEDULES = {"warmup_cosine": "whole_cosine", "warmup_linear": "linear", "warmup_constant": "constant"}
_NORMALISATIONS = {  # mean and deviation
    "minecraft": ((0.3331, 0.3245, 0.3051), (0.2439, 0.2493, 0.2873)),
    "clip": ((0.4815, 0.4578, 0.4082), (0.2686, 0.2613, 0.2758)),
}
_TOWERS = {
    "vit_config": {"patch_size": 16, "width": 768, "layers": 12, "heads": 12, "output_dim": 512},
    "gpt_config": {"embed_dim": 512, "context_length": 77, "vocab_size": 49408, "layers": 12, "width": 512, "heads": 8},
}
_SIZES: dict[str, int] = flatten(_TOWERS)
_TEMPORAL = {"embed_dim": None, "ff_glu": True, "ff_swish": True, "attn_one_kv_head": False, "rel_pos_bias": False}
_OTHER_ENCODERS = ("fuse", "text", "difference", "temporal_difference", "text_action")
_UNREAD_SECTIONS = ("data", "adapter", "motion_adapter", "action_adapter", *(f"{n}_encoder" for n in _OTHER_ENCODERS))
_FROM_DATA = ("data_config.image_size", "vit_config.image_resolution")
_FROM_CLIP = (
    *("vit_config.pretrained_resolution", "data_config.tokenize_max_length", "temporal_encoder_config.input_dim"),
    *("video_adapter_config.feature_dim", "text_adapter_config.feature_dim"),
)

_OPTIONS = {
    "seed": maps_to("seed", 42),
    "epochs": maps_to("epochs", 40),
    "n_display": maps_to("log_every", 10),
    "num_workers": maps_to("data.workers", 8),
    "use_pretrain": by_rule(True, AnyTextIsTrue),
    "pretrain_model_path": by_rule(_NO_MODEL, if_unused="use_pretrain is off."),
    "batch_size": by_rule(400, Count),
    "optimizer_name": maps_to("optimizer.name", "BertAdam", Literal["BertAdam"], convert=str.lower),
    "schedule_name": maps_to(
        "optimizer.decay",
        "warmup_cosine",
        Literal["warmup_cosine", "warmup_linear", "warmup_constant"],
        convert=_SCHEDULES.get,
    ),
    "lr": maps_to("optimizer.learning_rate", 1.5e-4),
    "layer_wise_lr_decay": maps_to("optimizer.layer_decay", 0.65),
    "weight_decay": maps_to("optimizer.weight_decay", 0.2),
    "warmup_proportion": maps_to("optimizer.warmup_fraction", 0.005),
    "max_grad_norm": maps_to("optimizer.clip_tensor_norm", 1.0, convert=lambda norm: max(norm, 0.0)),
    "text_freeze_layer": maps_to("text_freeze_layer", 11),
    "video_freeze_layer": maps_to("video_freeze_layer", 11),
    **dropped(EVALUATION_BATCH, batch_size_test=int),
    **no_effect("The launch scripts pass it, but the script has no such flag.", batch_size_val=int),
    **no_effect("It only adds two zeros that nothing reads.", use_mask=bool),
    **no_effect("The loader always reads 16 frames.", clip_frame_num=int),
    **no_effect(UNREAD, use_finetune=str),
    # The rest is config.yaml.
    "data_config.image_mean": by_rule(_NORMALISATIONS["minecraft"][0], tuple[float, float, float]),
    "data_config.image_std": by_rule(_NORMALISATIONS["minecraft"][1], tuple[float, float, float]),
    **{name: by_rule(size) for name, size in _SIZES.items()},
    "video_adapter_config.adapter_layers": maps_to("model.video_adapter_layers", 2),
    "text_adapter_config.adapter_layers": maps_to("model.text_adapter_layers", 0),
    "temporal_encoder_config.depth": maps_to("model.temporal_layers", 2, Count),
    "temporal_encoder_config.num_heads": maps_to("model.temporal_heads", 8),
    **{
        f"temporal_encoder_config.{name}": must_be(
            value, "The temporal encoder has only the published form. Restore it."
        )
        for name, value in _TEMPORAL.items()
    },
    **dropped("Its table of positions always has 32 rows.", **{"temporal_encoder_config.max_seq_len": int}),
    **dropped("Frames are read at the size that they are stored in.", **dict.fromkeys(_FROM_DATA, Any)),
    **dropped("It follows from CLIP's sizes.", **dict.fromkeys(_FROM_CLIP, int)),
    **no_effect(UNREAD, **{f"{section}_config.*": Any for section in _UNREAD_SECTIONS}),
}


def _read_file(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".json":
        return flatten(files.read_json_object(path))
    config = files.read_yaml(path)
    if not isinstance(config, dict) or not all(isinstance(key, str) for key in config):
        raise UserError(f"{path} is not CLIP4MC's config.yaml. Give that file, or leave it out for the published one.")
    return flatten(_with_text_keys(config))


def _with_text_keys(section: Any) -> Any:
    if not isinstance(section, dict):
        return section
    return {str(key): _with_text_keys(value) for key, value in section.items()}


def _default_file() -> Path | None:
    """Return the working folder's config.yaml, which the original reads, if it is CLIP4MC's."""
    path = Path("config.yaml")
    return path if path.is_file() and b"vit_config" in path.read_bytes() else None


def _set_start(draft: ConfigDraft) -> None:
    if not draft["use_pretrain"]:
        for name, size in _SIZES.items():
            if draft[name] != size and name != "vit_config.patch_size":
                raise draft.refusal(name, "Migrate with ViT-B/16's sizes, and then set config.model.width and layers.")
        draft.set("model.patch_size", draft["vit_config.patch_size"], "vit_config.patch_size")
        draft.mark_mapped("use_pretrain", *_SIZES)
        return
    if draft["pretrain_model_path"] == _NO_MODEL:
        draft.set("init", _CLIP, "pretrain_model_path", "use_pretrain", why="the same model, from the hub")
    else:
        weights = draft.paths.model(draft.required("pretrain_model_path"))
        draft.set("init", weights, "pretrain_model_path", "use_pretrain")
    draft.mark_dropped("The towers' sizes are read from CLIP's weights.", *_SIZES)


def _set_normalisation(draft: ConfigDraft) -> None:
    options = ("data_config.image_mean", "data_config.image_std")
    mean, deviation = (tuple(round(value, 4) for value in draft[name]) for name in options)
    why = "Pixels get the published mean and deviation, or CLIP's. Use one of those."
    for name, (known_mean, known_deviation) in _NORMALISATIONS.items():
        if mean == known_mean:
            if deviation != known_deviation:
                raise draft.refusal("data_config.image_std", why)
            draft.set("model.normalisation", name, *options)
            return
    raise draft.refusal("data_config.image_mean", why)


def _set_batch(draft: ConfigDraft) -> None:
    """Cut the batch into small equal packs. Negatives come from the whole step, so their size only sets the memory."""
    per_gpu = draft["batch_size"] // draft.gpus
    if per_gpu * draft.gpus < 2:
        raise draft.refusal("batch_size", f"It is shared by {draft.gpus} GPU(s), and needs two clips. Raise it.")
    sizes = [size for size in range(1, min(per_gpu, 4096) + 1) if per_gpu % size == 0]
    size = min(sizes, key=lambda size: abs(math.log(size / _CLIPS_PER_PACK)))
    why = f"{per_gpu} clips x {draft.gpus} GPU(s), all of them each other's negatives"
    draft.set_batch(size, per_gpu * draft.gpus // size, None, "batch_size", why=why)
    if draft.gpus > 1:
        draft.notes.append(
            "The loss and its gradient are those of one device. On several, the original divided most gradients by "
            "their number, and swapped labels on the first alone."
        )


def _set_data(draft: ConfigDraft) -> None:
    """Set the data's log file. No option names it: the original's users write its path into the source."""
    source = draft.paths.locate(_SOURCE)
    match = re.search(rb"""dataset_info_path *= *["']([^"'\n]+)["']""", source.read_bytes() if exists(source) else b"")
    log_file = os.fsdecode(match[1]) if match else _NO_LOG_FILE
    if log_file != _NO_LOG_FILE:
        draft.set("data.path", draft.paths.needed(log_file), why=f"from {_SOURCE}")
    else:
        draft.placeholders["data.path"] = "LOG.json"
        draft.notes.append(f"The original has its log file's path in {_SOURCE}. Give that as config.data.path.")


def _script(file: str, loss: str, **more: Any) -> Script:
    fixed = {
        "loss": loss,
        "ties": "repeated",
        "data.channels": "bgr",
        "model.frames": 16,
        "eval_split": "test",
        "eval_every_epochs": 1,
        "optimizer.clip_norm": 1.0,
        "optimizer.whole_warmup": False,
        "optimizer.count_from_zero": True,
    }
    return Script(file, "clip4mc", _OPTIONS, (_set_data, _set_start, _set_normalisation, _set_batch), fixed, **more)


_FIRST = Suggestion(
    "swap.target", "first", "The original's wrong label is always the batch's first pair, unlike the paper's:"
)
ORIGINAL = Original(
    "CLIP4MC",
    (
        _script("train_ddp_clip4mc.py", "swap", suggestions=[_FIRST], is_default=True),
        _script("train_ddp_mineclip.py", "plain"),
    ),
    read_file=_read_file,
    default_file=_default_file,
)
