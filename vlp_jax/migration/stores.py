"""What UNITER's and LightningDOT's scripts share: their LMDB stores, their mix of tasks and their model configs."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic

from vlp_jax import files
from vlp_jax.data.uniter_db import finding
from vlp_jax.data.uniter_db.image_store import FIXED_COUNT, Wanted
from vlp_jax.data.uniter_db.text_store import TextStore
from vlp_jax.errors import UserError, closest
from vlp_jax.migration import common
from vlp_jax.migration.draft import Beside, Draft, exists
from vlp_jax.migration.table import Count, Fate, Option, Rule, ruled, to
from vlp_jax.regiontext.settings import Tasks
from vlp_jax.weights.folder import has_card

_ALL_PIECES = 510  # BERT's positions, less [CLS] and [SEP]
_USUAL_PIECES = 16  # With 100 regions, this gives the 88 pairs that 10,240 tokens were measured to hold on Flickr8k.
_SIZES = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "ffn_width": "intermediate_size",
}
_BASE, _LARGE = (dict(zip(_SIZES.values(), own, strict=True)) for own in ((12, 768, 12, 3072), (24, 1024, 16, 4096)))
_PUBLISHED = {
    **dict.fromkeys(("uniter-base.json", "img_base.json", "bert_base.json", "bert-base-cased"), _BASE),
    **dict.fromkeys(("uniter-large.json", "bert-large-cased"), _LARGE),
}


class DataSet(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(min_length=1)
    db: list[str] = pydantic.Field(min_length=1)
    img: list[str]
    tasks: list[str] = []
    mix_ratio: list[pydantic.NonNegativeInt] | None = None

    @pydantic.model_validator(mode="after")
    def _parallel(self) -> Self:
        if len(self.db) != len(self.img) or (self.mix_ratio is not None and len(self.mix_ratio) != len(self.tasks)):
            raise ValueError("It needs an img for each db, and a mix_ratio for each task")
        return self


def caption_limit(default: int) -> Option:
    kind = Annotated[int, pydantic.Field(ge=-1)]
    return to("data.max_txt_len", default, kind, lambda limit: _ALL_PIECES if limit == -1 else limit)


LONG_CAPTIONS = {"data.long_captions": "drop"}
REGIONS = {
    "conf_th": ruled(0.2),
    "max_bb": ruled(100, Count, otherwise="With conf_th -1, num_bb counts."),
    "min_bb": ruled(10, pydantic.NonNegativeInt, otherwise="With conf_th -1, num_bb counts."),
    "num_bb": ruled(36, Count, otherwise="It counts only with conf_th -1."),
    "compressed_db": ruled(False),
}
DECAY = to("optimizer.decay", "linear", Literal["linear", "invsqrt", "constant"])  # only in LightningDOT's copy
PRETRAINING = {
    **common.loop_options("adamw", weight_decay=0.01, grad_norm=2.0, warmup_steps=10_000),
    **common.TOKEN_BUDGET,
    **REGIONS,
    "max_txt_len": caption_limit(60),
    "mrm_prob": to("mrm_prob", 0.15),
    "decay": DECAY,
    "train_datasets": ruled(None, list[DataSet]),
    "val_datasets": ruled(None, list[DataSet]),
}
_NO_PARTNER = "It names half of a split."
SPLITS = {
    "train_txt_dbs": ruled(None, list[str], otherwise="Evaluation does not read it."),
    "train_img_dbs": ruled(None, list[str], otherwise="Evaluation does not read it."),
    **{
        f"{split}_{half}_db": ruled(None, otherwise=_NO_PARTNER) for split in ("val", "test") for half in ("txt", "img")
    },
}


def _wanted(draft: Draft) -> dict[str, Any]:
    fixed = draft["conf_th"] == FIXED_COUNT
    if not fixed and not (0 <= draft["conf_th"] <= 1):
        raise draft.refusal("conf_th", "Give a probability, or -1 for a fixed num_bb.")
    if not fixed and draft["min_bb"] > draft["max_bb"]:
        raise draft.refusal("min_bb", "It is above max_bb. Lower it.")
    names = ("conf_th", *(["num_bb"] if fixed else ["max_bb", "min_bb"]), "compressed_db")
    draft.account(Fate.MAPPED, "", *names)
    draft.set("data.max_bb", draft[names[1]], names[1])
    return {name: draft[name] for name in names}


def _listing(draft: Draft, name: str, splits: Mapping[str, tuple[Sequence[str], Sequence[str]]]) -> Beside:
    def paths(texts: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(map(draft.places.path, texts)))

    places = {split: {"text": paths(texts), "images": paths(images)} for split, (texts, images) in splits.items()}
    return Beside(name, {"splits": places, **_wanted(draft)})


def _set_tokenizer(draft: Draft, store: str) -> None:
    meta = draft.places.locate(store) / "meta.json"
    stated = files.read_json_object(meta) if exists(meta) else {}
    name = next((stated[key] for key in ("bert", "toker", "tokenizer") if isinstance(stated.get(key), str)), "")
    why = "the stores', for starting weights that bring none"
    draft.set("tokenizer", draft.places.model(name or "bert-base-cased"), why=why)


def retrieval_data(draft: Draft) -> None:
    splits, options = {}, []
    if draft.script.trains:
        splits["train"], options = (draft.required("train_txt_dbs"), draft.required("train_img_dbs")), [*SPLITS][:2]
        if len(draft["train_txt_dbs"]) != len(draft["train_img_dbs"]):
            raise draft.refusal("train_img_dbs", "Give one for each of train_txt_dbs.")
        draft.required("val_txt_db")
    for split in ("val", "test"):
        if draft[f"{split}_txt_db"]:
            splits[split] = [draft[f"{split}_txt_db"]], [draft.required(f"{split}_img_db")]
            options += [f"{split}_txt_db", f"{split}_img_db"]
    if not splits:
        draft.required("test_txt_db")
    set_stores(draft, splits, *options)


def set_stores(draft: Draft, splits: Mapping[str, tuple[Sequence[str], Sequence[str]]], *options: str) -> None:
    """A split is its text stores and its image stores."""
    draft.set("data.path", _listing(draft, "stores", splits), *options)
    _set_tokenizer(draft, next(iter(splits.values()))[0][0])
    if not draft.script.trains:
        draft.set("eval_split", list(splits)[-1], why="one split at a time")


def pretraining_data(tasks_type: type[Tasks]) -> Rule:
    def rule(draft: Draft) -> None:
        sets: list[DataSet] = draft.required("train_datasets")
        names = [re.sub(r"[^\w-]", "_", one.name) for one in sets]
        if len(set(names)) < len(names):
            raise draft.refusal("train_datasets", "Two data sets have one name, so one hid the other. Rename one.")
        held_out = _validation_sets(draft, sets)
        entries = {}
        for name, one in sorted(zip(names, sets, strict=True), key=lambda pair: pair[1].name not in held_out):
            splits = {"train": one} | ({"val": held_out[one.name]} if one.name in held_out else {})
            listing = _listing(draft, f"stores-{name}", {split: (own.db, own.img) for split, own in splits.items()})
            entries[name] = {"path": listing, "tasks": _shares(draft, one, tasks_type)}
        main, *further = entries
        draft.set("data.name", main, "train_datasets")
        draft.set("data.path", entries[main]["path"], "train_datasets", "val_datasets")
        draft.set("tasks", entries[main]["tasks"], "train_datasets", why="its tasks and mix_ratio")
        if further:
            draft.set("data.more", {name: entries[name] for name in further}, "train_datasets", "val_datasets")
        _set_tokenizer(draft, sets[0].db[0])
        common.set_summed_batch(draft, _examples(draft, sets))
        if short := sorted(task for task in trained_tasks(draft) if task.endswith(("_blind", "_only_i"))):
            draft.notes.append(
                f"Packs of {', '.join(short)} hold as many examples as others. The original's held more."
            )

    return rule


def trained_tasks(draft: Draft) -> set[str]:
    return {_task_name(task) for one in draft["train_datasets"] or () for task in one.tasks}


def _task_name(task: str) -> str:
    return task.replace("mrc-kl", "mrckl").replace("-", "_")


def _shares(draft: Draft, one: DataSet, tasks_type: type[Tasks]) -> dict[str, int]:
    if not one.tasks or one.mix_ratio is None:
        raise draft.refusal("train_datasets", f"{one.name} lacks its tasks or their mix_ratio. Add them.")
    for task in map(_task_name, one.tasks):
        if task not in tasks_type.model_fields:
            advice = closest(task, tasks_type.model_fields)
            raise draft.refusal("train_datasets", f"{task} of {one.name} is no task of this model. {advice}")
    return dict(zip(map(_task_name, one.tasks), one.mix_ratio, strict=True))


def _validation_sets(draft: Draft, sets: Sequence[DataSet]) -> dict[str, DataSet]:
    """By the name of the training set that each goes with."""
    listed: list[DataSet] = draft["val_datasets"] or []
    paired = {one.name: one for one in listed if one.name in {own.name for own in sets}}
    if not listed:
        draft.set("eval_split", "val", "val_datasets", why="there are none, so one is drawn from train")
    elif not paired:
        paired[sets[0].name] = listed[0]
    if left := [one.name for one in listed if one not in paired.values()]:
        draft.notes.append(f"val_datasets: {', '.join(left)} will not be scored, since no training set has that name.")
    if any(set(paired[one.name].tasks) != set(one.tasks) for one in sets if one.name in paired):
        draft.notes.append("val_datasets: each is scored on the tasks that its data set is trained with, not its own.")
    return paired


def _examples(draft: Draft, sets: Sequence[DataSet]) -> float:
    """The mean over steps of the examples in a micro-batch."""
    wanted, limit = Wanted(**_wanted(draft)), draft.settings["data.max_txt_len"].value
    try:
        lengths = [_lengths(draft, one, wanted, limit) for one in sets]
    except (UserError, OSError) as error:
        regions = draft.settings["data.max_bb"].value
        usual = common.examples_in_budget(draft, np.array([regions + min(limit, _USUAL_PIECES)]))
        least = 8 * (draft["train_batch_size"] // (8 * (regions + limit)))
        draft.notes.append(
            f"examples_per_pack={usual:.0f} is an estimate, since train_batch_size counts tokens and the stores could "
            f"not be measured ({str(error).partition('. ')[0]}). With the longest examples allowed it would be "
            f"{least}. For the true figure, migrate where the stores are."
        )
        return usual
    means = [common.examples_in_budget(draft, own) for own in lengths]
    if max(means) > 1.1 * min(means):
        each = ", ".join(f"{mean:.0f} of {one.name}" for one, mean in zip(sets, means, strict=True))
        draft.notes.append(f"The original's micro-batches held {each}. All packs now hold their mean over the steps.")
    shares = [sum(one.mix_ratio or ()) for one in sets]
    return float(np.average(means, weights=shares if any(shares) else None))


def _lengths(draft: Draft, one: DataSet, wanted: Wanted, limit: int) -> np.ndarray:
    """Pieces and regions of a random sample of the training captions, in random order."""
    folders = [(draft.places.locate(db), draft.places.locate(img)) for db, img in zip(one.db, one.img, strict=True)]
    if absent := [folder for pair in folders for folder in pair if not exists(folder)]:
        raise UserError(f"{absent[0]} is not here")
    texts, rng, parts = [TextStore(text) for text, _ in folders], np.random.default_rng(0), []
    share = min(1, common.SAMPLED / sum(map(len, texts)))
    for text, (_, images) in zip(texts, folders, strict=True):
        drawn = np.flatnonzero((text.index["lengths"] <= limit) & (rng.random(len(text)) < share))
        used, places = np.unique(text.index["caption_images"][drawn], return_inverse=True)
        parts.append(text.index["lengths"][drawn] + _regions(images, text.index["image_names"][used], wanted)[places])
    if not sum(map(len, parts)):
        raise UserError(f"{one.name} has no caption within max_txt_len")
    return rng.permutation(np.concatenate(parts))


def _regions(folder: Path, names: np.ndarray, wanted: Wanted) -> np.ndarray:
    if wanted.num_bb:
        return np.full(len(names), wanted.num_bb)
    counts = np.zeros(len(names), int)
    candidates = finding.open_image_stores(finding.image_folders(folder), wanted)
    for store in finding.choose_image_stores(names, candidates)[0]:
        held = store.holds(names)
        counts[held] = store.region_counts(names[held].tolist())
    if not counts.all():
        raise UserError(f"{folder} lacks images for {wanted}")
    return counts


def constant_rate(draft: Draft) -> None:
    if draft["decay"] == "constant":
        draft.set("optimizer.warmup_steps", 0, "decay", why="it had no warm-up")
        draft.account(Fate.IDLE, "The constant schedule has no warm-up.", "warmup_steps")


def checkpoint(draft: Draft, option: str) -> str:
    """Empty for none, which LightningDOT's launch script spells out."""
    return "" if (draft[option] or "none").lower() == "none" else draft.places.model(draft[option])


def set_sizes(draft: Draft, option: str, section: str, weights: str) -> None:
    """From a BERT-style config. Weights tell all sizes but the number of heads, so they can do without it."""
    path = draft.places.locate(draft[option] or "")
    file = path / "config.json" if draft[option] and exists(path / "config.json") else path
    stated = files.read_json_object(file) if draft[option] and exists(file) else _PUBLISHED.get(path.name)
    if stated is None or not draft[option]:
        if not weights:
            raise draft.refusal(option, "Without a checkpoint it decides the sizes, and it is not here. Give its path.")
        draft.account(Fate.DROPPED, "It is not here, so the sizes are those of the starting weights.", option)
        return
    unusual = stated.get("hidden_act", "gelu") != "gelu" or stated.get("layer_norm_eps", 1e-12) != 1e-12
    if unusual and not (weights and has_card(Path(weights))):
        raise draft.refusal(
            option,
            "Only a model folder can carry its hidden_act or layer_norm_eps. Make one with "
            f"`vlp-jax convert CHECKPOINT DIR --model-config {file}`, and give DIR as the checkpoint.",
        )
    if lacking := [name for name in _SIZES.values() if name not in stated]:
        raise draft.refusal(option, f"{file} lacks {lacking[0]}. Give the model's config.")
    for ours, theirs in _SIZES.items():
        draft.set(f"{section}.{ours}", stated[theirs], option)
    if stated.get("initializer_range", 0.02) != 0.02:
        draft.set(f"{section}.init_std", stated["initializer_range"], option)
