"""The options and rules of UNITER's code, for migrating it and the originals that copied parts of it.

Its training loop and its batches of so many tokens come first. Then come its LMDB stores, its mix of pre-training
tasks, and its model configs.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic

from vlp_jax import files
from vlp_jax.data.uniter_db import finding, image_store
from vlp_jax.data.uniter_db.image_store import FIXED_COUNT, BoxOptions
from vlp_jax.data.uniter_db.text_store import TextStore
from vlp_jax.errors import UserError, closest
from vlp_jax.migration.draft import ConfigDraft, SideFile
from vlp_jax.migration.paths import exists
from vlp_jax.migration.table import (
    EVALUATION_BATCH,
    HALF_PRECISION,
    RECORDED,
    WORKDIR,
    Count,
    DraftRule,
    ScriptOption,
    by_rule,
    dropped,
    maps_to,
    no_effect,
)
from vlp_jax.regiontext.settings import Tasks
from vlp_jax.weights.folder import has_card

SAVED_OPTIONS = "log/hps.json"  # in a run's folder

_BUCKET = 8192  # examples that the original's sampler sorts at a time
_GROUP = 8  # Its batches are multiples of this.
_SAMPLED = 16 * _BUCKET  # examples whose lengths we look at
_ALL_PIECES = 510  # BERT's positions, less [CLS] and [SEP]
_USUAL_PIECES = 16  # With 100 regions, this gives the 88 pairs that 10,240 tokens were measured to hold on Flickr8k.

_SIZE_KEYS = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "ffn_width": "intermediate_size",
}
_BASE = dict(zip(_SIZE_KEYS.values(), (12, 768, 12, 3072), strict=True))
_LARGE = dict(zip(_SIZE_KEYS.values(), (24, 1024, 16, 4096), strict=True))
_PUBLISHED_CONFIGS = {
    **dict.fromkeys(("uniter-base.json", "img_base.json", "bert_base.json", "bert-base-cased"), _BASE),
    **dict.fromkeys(("uniter-large.json", "bert-large-cased"), _LARGE),
    "bert-base-uncased": _BASE,
    "bert-large-uncased": _LARGE,
}

_SplitFolders = Mapping[str, tuple[Sequence[str], Sequence[str]]]  # each split's text stores and image stores


# The training loop.


def loop_options(optim: str, weight_decay: float, grad_norm: float, warmup_steps: int) -> dict[str, ScriptOption]:
    """Return the options of the training loop. The arguments are the defaults in which its copies differ."""
    return {
        "seed": maps_to("seed", 42),
        "num_train_steps": maps_to("steps", 100_000),
        "valid_steps": maps_to("eval_every", 1000, Count),
        "optim": maps_to("optimizer.name", optim, Literal["adam", "adamax", "adamw"]),
        "learning_rate": maps_to("optimizer.learning_rate", 3e-5),
        "warmup_steps": maps_to("optimizer.warmup_steps", warmup_steps),
        "betas": maps_to("optimizer.betas", (0.9, 0.98), tuple[float, float]),
        "weight_decay": maps_to("optimizer.weight_decay", weight_decay),
        "grad_norm": maps_to("optimizer.clip_norm", grad_norm, convert=_clip_norm),
        "dropout": maps_to("model.dropout", 0.1),
        "n_workers": maps_to("data.workers", 4),
        "fp16": HALF_PRECISION,
        "n_gpu": by_rule(None, Count, if_unused=RECORDED),
        **dropped(WORKDIR, output_dir=str),
        **dropped("Packs are always loaded ahead.", pin_mem=bool),
        **no_effect(RECORDED, rank=int, config=str),
    }


def _clip_norm(norm: float) -> float:
    if norm <= 0 and norm != -1:
        raise ValueError("Give a norm above 0, or -1 for no clipping.")
    return max(norm, 0.0)


DECAY = maps_to("optimizer.decay", "linear", Literal["linear", "invsqrt", "constant"])  # only in LightningDOT's copy


def constant_rate(draft: ConfigDraft) -> None:
    """Remove the warm-up from a constant schedule, which had none in the original."""
    if draft["decay"] == "constant":
        draft.set("optimizer.warmup_steps", 0, "decay", why="it had no warm-up")
        draft.mark_no_effect("The constant schedule has no warm-up.", "warmup_steps")


def set_accumulated_batch(draft: ConfigDraft, examples: int, option: str = "train_batch_size", *, summed: bool) -> None:
    """Make a pack of each micro-batch of `examples` on each GPU. `option` is the one that gave that size.

    The gradients of the GPUs are averaged. Those of the micro-batches are either `summed`, as in UNITER's loop, or
    averaged too.
    """
    accumulation = draft["gradient_accumulation_steps"]
    packs = accumulation * draft.gpus
    divisor = draft.gpus if summed else packs
    why = f"{accumulation} x {draft.gpus} GPU(s)"
    draft.set_batch(examples, packs, divisor, option, "gradient_accumulation_steps", why=why)


TOKEN_BUDGET = {
    "train_batch_size": by_rule(4096, Count),
    "gradient_accumulation_steps": by_rule(16, Count),
    **dropped(EVALUATION_BATCH, val_batch_size=int),
}


def examples_in_budget(draft: ConfigDraft, lengths: np.ndarray) -> float:
    """Return the mean size of the original's micro-batches, for examples of these lengths in random order.

    It cuts each bucket of examples into equal batches: the most groups of eight that would fit the budget if all were
    as long as the bucket's longest.
    """
    buckets = np.split(lengths, range(_BUCKET, len(lengths), _BUCKET))
    sizes = [_batch_size(draft, max(1, int(bucket.max()))) for bucket in buckets]
    if not all(sizes):
        raise draft.refusal(
            "train_batch_size",
            f"It counts tokens, and must hold {_GROUP} examples of {lengths.max()}, as in the original. Raise it.",
        )
    return len(lengths) / sum(len(bucket) / size for bucket, size in zip(buckets, sizes, strict=True))


def _batch_size(draft: ConfigDraft, longest: int) -> int:
    return _GROUP * (draft["train_batch_size"] // (_GROUP * longest))


# The stores.

LONG_CAPTIONS = {"data.long_captions": "drop"}
REGIONS = {
    "conf_th": by_rule(0.2),
    "max_bb": by_rule(100, Count, if_unused="With conf_th -1, num_bb counts."),
    "min_bb": by_rule(10, pydantic.NonNegativeInt, if_unused="With conf_th -1, num_bb counts."),
    "num_bb": by_rule(36, Count, if_unused="It counts only with conf_th -1."),
    "compressed_db": by_rule(False),
}
SPLITS = {
    **dict.fromkeys(
        ("train_txt_dbs", "train_img_dbs"), by_rule(None, list[str], if_unused="Evaluation does not read it.")
    ),
    **dict.fromkeys(
        ("val_txt_db", "val_img_db", "test_txt_db", "test_img_db"), by_rule(None, if_unused="It names half of a split.")
    ),
}


def caption_limit(default: int) -> ScriptOption:
    """Describe the option max_txt_len, for which -1 means no limit."""
    type_ = Annotated[int, pydantic.Field(ge=-1)]
    return maps_to("data.max_txt_len", default, type_, convert=lambda limit: _ALL_PIECES if limit == -1 else limit)


def training_stores(draft: ConfigDraft) -> tuple[list[str], list[str]]:
    """Return the text stores in the option train_txt_dbs, and the image store of each."""
    texts, images = draft.required("train_txt_dbs"), draft.required("train_img_dbs")
    if len(texts) != len(images):
        raise draft.refusal("train_img_dbs", "Give one for each of train_txt_dbs.")
    return texts, images


def retrieval_data(draft: ConfigDraft) -> None:
    """Set the data from the options in `SPLITS`."""
    splits = {}
    options = []
    if draft.script.trains:
        splits["train"] = training_stores(draft)
        options += ["train_txt_dbs", "train_img_dbs"]
        draft.required("val_txt_db")
    for split in ("val", "test"):
        if draft[f"{split}_txt_db"]:
            splits[split] = [draft[f"{split}_txt_db"]], [draft.required(f"{split}_img_db")]
            options += [f"{split}_txt_db", f"{split}_img_db"]
    if not splits:
        draft.required("test_txt_db")
    set_stores(draft, splits, *options)


def set_stores(draft: ConfigDraft, splits: _SplitFolders, *options: str, answer_file: Path | None = None) -> None:
    """Set the data to these stores, which come from `options`. An evaluation scores the last split."""
    stores = _store_list(draft, "stores", splits)
    if answer_file:
        stores = SideFile(stores.name, {**stores.content, "ans2label": str(answer_file)})
    draft.set("data.path", stores, *options)
    text_stores, _ = next(iter(splits.values()))
    _set_tokenizer(draft, text_stores[0])
    if not draft.script.trains:
        draft.set("eval_split", list(splits)[-1], why="one split at a time")


def _store_list(draft: ConfigDraft, name: str, splits: _SplitFolders) -> SideFile:
    """Return the file that lists a data set's stores, which `config.data.path` takes."""

    def located(stores: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(map(draft.paths.needed, stores)))

    folders = {split: {"text": located(texts), "images": located(images)} for split, (texts, images) in splits.items()}
    return SideFile(name, {"splits": folders, **_map_regions(draft)})


def _map_regions(draft: ConfigDraft) -> dict[str, Any]:
    """Set the limit on regions, and return those options of `REGIONS` that choose an image store."""
    if draft["conf_th"] == FIXED_COUNT:
        counts = ["num_bb"]
    elif not 0 <= draft["conf_th"] <= 1:
        raise draft.refusal("conf_th", "Give a probability, or -1 for a fixed num_bb.")
    elif draft["min_bb"] > draft["max_bb"]:
        raise draft.refusal("min_bb", "It is above max_bb. Lower it.")
    else:
        counts = ["max_bb", "min_bb"]
    draft.set("data.max_bb", draft[counts[0]], counts[0])
    names = ["conf_th", *counts, "compressed_db"]
    draft.mark_mapped(*names)
    return {name: draft[name] for name in names}


def _set_tokenizer(draft: ConfigDraft, text_store: str) -> None:
    path = draft.paths.locate(text_store) / "meta.json"
    meta = files.read_json_object(path) if exists(path) else {}
    name = next((meta[key] for key in ("bert", "toker", "tokenizer") if isinstance(meta.get(key), str)), "")
    why = "the stores', for starting weights that bring none"
    draft.set("tokenizer", draft.paths.model(name or "bert-base-cased"), why=why)


# Pre-training, on several data sets with a mix of tasks for each.


class DatasetEntry(pydantic.BaseModel, extra="forbid"):
    """An item of the options train_datasets and val_datasets."""

    name: str = pydantic.Field(min_length=1)
    db: list[str] = pydantic.Field(min_length=1)
    img: list[str]
    tasks: list[str] = []
    mix_ratio: list[pydantic.NonNegativeInt] | None = None

    @pydantic.model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if len(self.db) != len(self.img) or (self.mix_ratio is not None and len(self.mix_ratio) != len(self.tasks)):
            raise ValueError("It needs an img for each db, and a mix_ratio for each task")
        return self


PRETRAINING = {
    **loop_options("adamw", weight_decay=0.01, grad_norm=2.0, warmup_steps=10_000),
    **TOKEN_BUDGET,
    **REGIONS,
    "max_txt_len": caption_limit(60),
    "mrm_prob": maps_to("mrm_prob", 0.15),
    "decay": DECAY,
    "train_datasets": by_rule(None, list[DatasetEntry]),
    "val_datasets": by_rule(None, list[DatasetEntry]),
}


def pretraining_data(tasks_type: type[Tasks]) -> DraftRule:
    """Return the rule that sets the data sets, their tasks and the batch, for a model with these tasks."""

    def rule(draft: ConfigDraft) -> None:
        datasets: list[DatasetEntry] = draft.required("train_datasets")
        _set_datasets(draft, datasets, tasks_type)
        _set_tokenizer(draft, datasets[0].db[0])
        set_accumulated_batch(draft, round(mean_batch_size(draft, datasets)), summed=True)
        if short := sorted(task for task in trained_tasks(draft) if task.endswith(("_blind", "_only_i"))):
            draft.notes.append(
                f"Packs of {', '.join(short)} hold as many examples as others. The original's held more."
            )

    return rule


def trained_tasks(draft: ConfigDraft) -> set[str]:
    """Return our names of the tasks that any data set is trained with."""
    return {_task_name(task) for dataset in draft["train_datasets"] or () for task in dataset.tasks}


def _task_name(task: str) -> str:
    return task.replace("mrc-kl", "mrckl").replace("-", "_")


def _set_datasets(draft: ConfigDraft, datasets: Sequence[DatasetEntry], tasks_type: type[Tasks]) -> None:
    """Make the first data set that has a validation split the main one, and put the others in `data.more`."""
    by_name = {re.sub(r"[^\w-]", "_", dataset.name): dataset for dataset in datasets}
    if len(by_name) < len(datasets):
        raise draft.refusal("train_datasets", "Two data sets have one name, so one hid the other. Rename one.")
    validation = _validation_sets(draft, datasets)
    sections = {}
    for name, dataset in sorted(by_name.items(), key=lambda item: item[1].name not in validation):
        splits = {"train": (dataset.db, dataset.img)}
        if val := validation.get(dataset.name):
            splits["val"] = val.db, val.img
        sections[name] = {
            "path": _store_list(draft, f"stores-{name}", splits),
            "tasks": _task_shares(draft, dataset, tasks_type),
        }
    main, *others = sections
    draft.set("data.name", main, "train_datasets")
    draft.set("data.path", sections[main]["path"], "train_datasets", "val_datasets")
    draft.set("tasks", sections[main]["tasks"], "train_datasets", why="its tasks and mix_ratio")
    if others:
        draft.set("data.more", {name: sections[name] for name in others}, "train_datasets", "val_datasets")


def _task_shares(draft: ConfigDraft, dataset: DatasetEntry, tasks_type: type[Tasks]) -> dict[str, int]:
    if not dataset.tasks or dataset.mix_ratio is None:
        raise draft.refusal("train_datasets", f"{dataset.name} lacks its tasks or their mix_ratio. Add them.")
    shares = dict(zip(map(_task_name, dataset.tasks), dataset.mix_ratio, strict=True))
    for task in shares:
        if task not in tasks_type.model_fields:
            advice = closest(task, tasks_type.model_fields)
            raise draft.refusal("train_datasets", f"{task} of {dataset.name} is no task of this model. {advice}")
    return shares


def _validation_sets(draft: ConfigDraft, datasets: Sequence[DatasetEntry]) -> dict[str, DatasetEntry]:
    """Return the validation sets, by the name of the training set that each goes with."""
    candidates: list[DatasetEntry] = draft["val_datasets"] or []
    tasks = {dataset.name: set(dataset.tasks) for dataset in datasets}
    paired = {val.name: val for val in candidates if val.name in tasks}
    if not candidates:
        draft.set("eval_split", "val", "val_datasets", why="there are none, so one is drawn from train")
    elif not paired:
        paired[datasets[0].name] = candidates[0]
    if left := [val.name for val in candidates if val not in paired.values()]:
        draft.notes.append(f"val_datasets: {', '.join(left)} will not be scored, since no training set has that name.")
    if any(set(val.tasks) != tasks[name] for name, val in paired.items()):
        draft.notes.append("val_datasets: each is scored on the tasks that its data set is trained with, not its own.")
    return paired


def mean_batch_size(draft: ConfigDraft, datasets: Sequence[DatasetEntry], *, texts: int = 1, images: int = 1) -> float:
    """Return the mean over the steps of the examples in a micro-batch: measured on the stores, or else estimated.

    The model reads an example's text so many times as `texts` says, and an example has so many `images`.
    """
    regions = BoxOptions(**_map_regions(draft))
    max_pieces = draft.settings["data.max_txt_len"].value
    try:
        lengths = [_sample_lengths(draft, dataset, regions, max_pieces, texts) for dataset in datasets]
    except (UserError, OSError) as error:
        max_regions = images * draft.settings["data.max_bb"].value
        estimate = examples_in_budget(draft, np.array([max_regions + texts * min(max_pieces, _USUAL_PIECES)]))
        fewest = _batch_size(draft, max_regions + texts * max_pieces)
        draft.notes.append(
            f"examples_per_pack={estimate:.0f} is an estimate, since train_batch_size counts tokens and the stores "
            f"could not be measured ({str(error).partition('. ')[0]}). With the longest examples allowed it would be "
            f"{fewest}. For the true figure, migrate where the stores are."
        )
        return estimate
    means = [examples_in_budget(draft, sample) for sample in lengths]
    if max(means) > 1.1 * min(means):
        each = ", ".join(f"{mean:.0f} of {dataset.name}" for dataset, mean in zip(datasets, means, strict=True))
        draft.notes.append(f"The original's micro-batches held {each}. All packs now hold their mean over the steps.")
    shares = [sum(dataset.mix_ratio or ()) for dataset in datasets]
    return float(np.average(means, weights=shares if any(shares) else None))


def _sample_lengths(
    draft: ConfigDraft, dataset: DatasetEntry, regions: BoxOptions, max_pieces: int, texts: int
) -> np.ndarray:
    """Return `texts` times the pieces, plus the regions, of a sample of the training texts, in random order."""
    text_folders = [draft.paths.locate(db) for db in dataset.db]
    image_folders = [draft.paths.locate(img) for img in dataset.img]
    for pair in zip(text_folders, image_folders, strict=True):
        if missing := [folder for folder in pair if not exists(folder)]:
            raise UserError(f"{missing[0]} is not here")
    stores = [TextStore(folder) for folder in text_folders]
    share = min(1, _SAMPLED / sum(map(len, stores)))
    rng = np.random.default_rng(0)
    parts = []
    for store, image_folder in zip(stores, image_folders, strict=True):
        sample = np.flatnonzero((store.index["lengths"] <= max_pieces) & (rng.random(len(store)) < share))
        shown = np.concatenate([store.index[column][sample] for column in store.image_columns])
        images, places = np.unique(shown, return_inverse=True)
        region_counts = _count_regions(image_folder, store.index["image_names"][images], regions)
        shown_regions = region_counts[places].reshape(len(store.image_columns), -1).sum(0)
        parts.append(texts * store.index["lengths"][sample] + shown_regions)
    if not sum(map(len, parts)):
        raise UserError(f"{dataset.name} has no caption within max_txt_len")
    return rng.permutation(np.concatenate(parts))


def _count_regions(folder: Path, names: np.ndarray, regions: BoxOptions) -> np.ndarray:
    if regions.num_bb:
        return np.full(len(names), regions.num_bb)
    counts = np.zeros(len(names), int)
    candidates = image_store.open_image_stores(finding.image_folders(folder), regions)
    for store in image_store.choose_image_stores(names, candidates)[0]:
        held = store.holds(names)
        counts[held] = store.region_counts(names[held].tolist())
    if not counts.all():
        raise UserError(f"{folder} lacks images for {regions}")
    return counts


# The model.


def checkpoint(draft: ConfigDraft, option: str) -> str:
    """Return the weights that an option names, or "" for none, which LightningDOT's launch script spells out."""
    return "" if (draft[option] or "none").lower() == "none" else draft.paths.model(draft[option])


def set_sizes(draft: ConfigDraft, option: str, section: str, weights: str) -> None:
    """Set the sizes in our `section` from the BERT-style config that `option` names.

    Weights tell all sizes but the number of heads, so with `weights` that config may be missing.
    """
    path = draft.paths.locate(draft[option] or "")
    file = path / "config.json" if exists(path / "config.json") else path
    config = None
    if draft[option]:
        config = files.read_json_object(file) if exists(file) else _PUBLISHED_CONFIGS.get(path.name)
    if config is None:
        if not weights:
            raise draft.refusal(option, "Without a checkpoint it decides the sizes, and it is not here. Give its path.")
        draft.mark_dropped("It is not here, so the sizes are those of the starting weights.", option)
        return

    unusual = config.get("hidden_act", "gelu") != "gelu" or config.get("layer_norm_eps", 1e-12) != 1e-12
    if unusual and not (weights and has_card(Path(weights))):
        raise draft.refusal(
            option,
            "Only a model folder can carry its hidden_act or layer_norm_eps. Make one with "
            f"`vlp-jax convert CHECKPOINT DIR --model-config {file}`, and give DIR as the checkpoint.",
        )
    for setting, key in _SIZE_KEYS.items():
        if key not in config:
            raise draft.refusal(option, f"{file} lacks {key}. Give the model's config.")
        draft.set(f"{section}.{setting}", config[key], option)
    if config.get("initializer_range", 0.02) != 0.02:
        draft.set(f"{section}.init_std", config["initializer_range"], option)
