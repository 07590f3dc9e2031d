"""CLIP4MC's two scripts, which have the same flags, and the config.yaml that both read."""

import math
import os
import re
from pathlib import Path
from typing import Any, Literal

from vlp_jax import files
from vlp_jax.errors import UserError
from vlp_jax.migration import common
from vlp_jax.migration.draft import Draft, exists
from vlp_jax.migration.table import AnyText, Count, Fate, Original, Script, dropped, idle, only, ruled, to
from vlp_jax.train.config import flatten

_PLACEHOLDER, _CLIP = "/path/of/ViT-B-16", "openai/clip-vit-base-patch16"
_SOURCE, _NO_LOG_FILE = "process/static.py", "/json/file/of/dataset"
_CLIPS_PER_PACK = 10
_SCHEDULES = {"warmup_cosine": "whole_cosine", "warmup_linear": "linear", "warmup_constant": "constant"}
_PIXELS = {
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
    "seed": to("seed", 42),
    "epochs": to("epochs", 40),
    "n_display": to("log_every", 10),
    "num_workers": to("data.workers", 8),
    "use_pretrain": ruled(True, AnyText),
    "pretrain_model_path": ruled(_PLACEHOLDER, otherwise="use_pretrain is off."),
    "batch_size": ruled(400, Count),
    "optimizer_name": to("optimizer.name", "BertAdam", Literal["BertAdam"], str.lower),
    "schedule_name": to(
        "optimizer.decay", "warmup_cosine", Literal["warmup_cosine", "warmup_linear", "warmup_constant"], _SCHEDULES.get
    ),
    "lr": to("optimizer.learning_rate", 1.5e-4),
    "layer_wise_lr_decay": to("optimizer.layer_decay", 0.65),
    "weight_decay": to("optimizer.weight_decay", 0.2),
    "warmup_proportion": to("optimizer.warmup_fraction", 0.005),
    "max_grad_norm": to("optimizer.clip_tensor_norm", 1.0, convert=lambda norm: max(norm, 0.0)),
    "text_freeze_layer": to("text_freeze_layer", 11),
    "video_freeze_layer": to("video_freeze_layer", 11),
    **dropped(common.EVALUATION_BATCH, batch_size_test=int),
    **idle("The launch scripts pass it, but the script has no such flag.", batch_size_val=int),
    **idle("It only adds two zeros that nothing reads.", use_mask=bool),
    **idle("The loader always reads 16 frames.", clip_frame_num=int),
    **idle(common.UNREAD, use_finetune=str),
    # The rest is config.yaml.
    "data_config.image_mean": ruled(_PIXELS["minecraft"][0], tuple[float, float, float]),
    "data_config.image_std": ruled(_PIXELS["minecraft"][1], tuple[float, float, float]),
    **{name: ruled(size) for name, size in _SIZES.items()},
    "video_adapter_config.adapter_layers": to("model.video_adapter_layers", 2),
    "text_adapter_config.adapter_layers": to("model.text_adapter_layers", 0),
    "temporal_encoder_config.depth": to("model.temporal_layers", 2, Count),
    "temporal_encoder_config.num_heads": to("model.temporal_heads", 8),
    **{
        f"temporal_encoder_config.{name}": only(value, "The temporal encoder has only the published form. Restore it.")
        for name, value in _TEMPORAL.items()
    },
    **dropped("Its table of positions always has 32 rows.", **{"temporal_encoder_config.max_seq_len": int}),
    **dropped("Frames are read at the size that they are stored in.", **dict.fromkeys(_FROM_DATA, Any)),
    **dropped("It follows from CLIP's sizes.", **dict.fromkeys(_FROM_CLIP, int)),
    **idle(common.UNREAD, **{f"{section}_config.*": Any for section in _UNREAD_SECTIONS}),
}


def _read_file(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".json":
        return flatten(files.read_json_object(path))
    stated = files.read_yaml(path)
    if not isinstance(stated, dict) or not all(isinstance(key, str) for key in stated):
        raise UserError(f"{path} is not CLIP4MC's config.yaml. Give that file, or leave it out for the published one.")
    return flatten({key: _with_text_keys(value) for key, value in stated.items()})


def _with_text_keys(section: Any) -> Any:
    return (
        {str(key): _with_text_keys(value) for key, value in section.items()} if isinstance(section, dict) else section
    )


def _usual_file() -> Path | None:
    """The original reads it from the working folder."""
    path = Path("config.yaml")
    return path if path.is_file() and b"vit_config" in path.read_bytes() else None


def _start(draft: Draft) -> None:
    if not draft["use_pretrain"]:
        for name, size in _SIZES.items():
            if draft[name] != size and name != "vit_config.patch_size":
                raise draft.refusal(name, "Migrate with ViT-B/16's sizes, and then set config.model.width and layers.")
        draft.set("model.patch_size", draft["vit_config.patch_size"], "vit_config.patch_size")
        draft.account(Fate.MAPPED, "", "use_pretrain", *_SIZES)
        return
    if draft["pretrain_model_path"] == _PLACEHOLDER:
        draft.set("init", _CLIP, "pretrain_model_path", "use_pretrain", why="the same model, from the hub")
    else:
        draft.set(
            "init", draft.places.model(draft.required("pretrain_model_path")), "pretrain_model_path", "use_pretrain"
        )
    draft.account(Fate.DROPPED, "The towers' sizes are read from CLIP's weights.", *_SIZES)


def _pixels(draft: Draft) -> None:
    options = ("data_config.image_mean", "data_config.image_std")
    stated = tuple(tuple(round(value, 4) for value in draft[name]) for name in options)
    if not (known := [name for name, figures in _PIXELS.items() if figures == stated]):
        odd = options[stated[0] in (mean for mean, _ in _PIXELS.values())]
        raise draft.refusal(odd, "Pixels get the published mean and deviation, or CLIP's. Use one of those.")
    draft.set("model.normalisation", known[0], *options)


def _batch(draft: Draft) -> None:
    """Negatives come from the whole step, so a pack's size only sets the memory, as long as the packs add up."""
    each = draft["batch_size"] // draft.gpus
    if each * draft.gpus < 2:
        raise draft.refusal("batch_size", f"It is shared by {draft.gpus} GPU(s), and needs two clips. Raise it.")
    sizes = [size for size in range(1, min(each, 4096) + 1) if not each % size]
    size = min(sizes, key=lambda size: abs(math.log(size / _CLIPS_PER_PACK)))
    why = f"{each} clips x {draft.gpus} GPU(s), all of them each other's negatives"
    draft.set_batch(size, each * draft.gpus // size, None, "batch_size", why=why)
    if draft.gpus > 1:
        draft.notes.append(
            "The loss and its gradient are those of one device. On several, the original divided most gradients by "
            "their number, and swapped labels on the first alone."
        )


def _data(draft: Draft) -> None:
    """No option names the log file. Its users write its path into the source."""
    source = draft.places.locate(_SOURCE)
    stated = re.search(rb"""dataset_info_path *= *["']([^"'\n]+)["']""", source.read_bytes() if exists(source) else b"")
    if stated and (log_file := os.fsdecode(stated[1])) != _NO_LOG_FILE:
        draft.set("data.path", draft.places.path(log_file), why=f"from {_SOURCE}")
    else:
        draft.wanted["data.path"] = "LOG.json"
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
    return Script(file, "clip4mc", _OPTIONS, (_data, _start, _pixels, _batch), fixed, **more)


_FIRST = ("swap.target", "first", "The original's wrong label is always the batch's first pair, unlike the paper's:")
ORIGINAL = Original(
    "CLIP4MC",
    (_script("train_ddp_clip4mc.py", "swap", offers=[_FIRST], usual=True), _script("train_ddp_mineclip.py", "plain")),
    _read_file,
    usual_file=_usual_file,
)
