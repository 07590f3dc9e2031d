"""How to migrate ChengyuBERT's train_affection.py, and the shell script that starts it in a container."""

import re
from typing import Any

import numpy as np

from vlp_jax.data.formats.entries import split_name
from vlp_jax.data.uniter_db.text_store import read_counts
from vlp_jax.errors import UserError
from vlp_jax.migration.command import ShellCommand, assignments, split_commands
from vlp_jax.migration.draft import ConfigDraft
from vlp_jax.migration.paths import exists
from vlp_jax.migration.table import (
    RECORDED,
    UNREAD,
    Count,
    Original,
    Script,
    UnsupportedTask,
    by_rule,
    dropped,
    maps_to,
    must_be,
    no_effect,
)
from vlp_jax.recipes.affection.settings import VARIANTS, short_name
from vlp_jax.regiontext import migration as shared

_STORE_NAME = re.compile(r"(?P<family>(?:affection|slide)\d*)_(?P<split>\w+)\.db")
_STORE_SUFFIX = "_txt_db"
_HOW_TO_SCORE = "Migrate the training command, and score with --mode=eval --config.init=RUN/ckpt/model_step_N.pt."
_CLOZE_PROJECTS = ("official", "competition")  # ChID's two editions, as docker_train.sh and the stores name them
_CLOZE = UnsupportedTask(
    "the ChID cloze task",
    [f"train_{project}.py" for project in _CLOZE_PROJECTS],
    matches=lambda options: str(options.get("train_txt_db")).startswith(_CLOZE_PROJECTS),
)


def _variant_name(name: str) -> str:
    if short_name(name) not in VARIANTS:
        raise ValueError(
            "It is none of the 13 models, whose names run_affection.sh sets. "
            "Give one after --, as in MODEL=affection-max-pooling-masked."
        )
    return short_name(name)


def _command_in_container(command: ShellCommand) -> ShellCommand:
    """Return the command that docker_train.sh runs. Only the variables in its second argument reach the container."""
    _refuse_cloze(command)
    if not command.arguments or command.arguments[0] != "affection" or command.flags:
        raise UserError('docker_train.sh is known only as: docker_train.sh affection "NAME=VALUE ...". Check it.')
    lines = split_commands(" ".join(command.arguments[1:]), command.script, {})
    variables = assignments([word for line in lines for word in line])
    file = command.variables.get("CONFIG_FILE")
    flags = [("config", [f"/src/config/{file}"])] if file else []
    gpus = command.visible_gpus() or 1
    launcher = ["horovodrun", "-np", str(gpus)] if gpus > 1 else ["python"]
    return ShellCommand(variables, launcher, "train_affection.py", [], flags)


def _refuse_cloze(command: ShellCommand) -> None:
    if command.arguments and command.arguments[0] in _CLOZE_PROJECTS:
        raise _CLOZE.refusal(f"{command.script} {command.arguments[0]}")


def _refuse_inference(command: ShellCommand) -> ShellCommand:
    _refuse_cloze(command)
    raise UserError(f"{command.script} is not covered here. {_HOW_TO_SCORE}")


def _refuse_all_variants(command: ShellCommand) -> ShellCommand:
    raise UserError(
        f"{command.script} starts 13 runs. Migrate one, as in: CONFIG_FILE=affection/slide/NAME.json bash "
        'docker_train.sh affection "MODEL=affection-compose NUM_TRAIN_STEPS=10000 VALID_STEPS=100"'
    )


def _train_store(draft: ConfigDraft) -> str:
    """Return the path of the training store, as the original builds it."""
    encoder = draft.required("pretrained_model_name_or_path").removeprefix("/pretrained").lstrip("/")
    return f"/txt/{encoder}/{draft.required('train_txt_db')}"


def _set_data(draft: ConfigDraft) -> None:
    draft.set(
        "data.path", draft.paths.needed(_train_store(draft)), "train_txt_db", why="which names its other splits too"
    )
    annotations = draft.paths.locate("/annotations")
    if exists(annotations):
        draft.set("data.annotations", str(annotations), why="the original's /annotations")
    else:
        draft.notes.append("/annotations is not here, so a folder of that name is looked for above the stores.")
    draft.set("init", draft.paths.model(draft["pretrained_model_name_or_path"]), "pretrained_model_name_or_path")
    _set_splits(draft)


def _set_splits(draft: ConfigDraft) -> None:
    """Name the splits after their stores. The training store's path must lead to them all."""
    draft.required("val_txt_db")
    why = "A run's stores must be one family, such as slide20_train.db and slide20_dev.db. Rename or link it."
    train = _STORE_NAME.fullmatch(draft["train_txt_db"])
    if not train or train["split"] != "train":
        raise draft.refusal("train_txt_db", why)
    splits = {}
    for option in (name for name in draft.user_options if name.endswith(_STORE_SUFFIX) and draft[name]):
        store = _STORE_NAME.fullmatch(draft[option])
        if not store or store["family"] != train["family"]:
            raise draft.refusal(option, why)
        splits[option] = split_name(store["split"])
    draft.set("eval_split", splits.pop("val_txt_db"), "val_txt_db")
    del splits["train_txt_db"]
    draft.set("final_splits", tuple(splits.values()), *splits)


def _note_lexicon(draft: ConfigDraft) -> None:
    if draft["project"] == "calo":
        why = "The lexicon is looked for in config.data.annotations, and one folder down."
        draft.mark_dropped(why, "calo_file")


def _set_batch(draft: ConfigDraft) -> None:
    """Set the batch from a budget of tokens, which counts a passage's window whatever the variant reads."""
    longest = draft["max_txt_len"] - 1
    length_file = draft.paths.locate(_train_store(draft)) / "id2len.json"
    if exists(length_file):
        lengths = np.minimum(np.fromiter(read_counts(length_file, least=0).values(), int) + 2, longest)
        examples = shared.examples_in_budget(draft, np.random.default_rng(0).permutation(lengths))
    else:
        examples = shared.examples_in_budget(draft, np.array([longest]))
        draft.notes.append(
            f"train_batch_size counts tokens, and the store is not here to measure. examples_per_pack={examples:.0f} "
            "holds if some passages fill max_txt_len."
        )
    shared.set_accumulated_batch(draft, round(examples), summed=True)


_SCRIPT = Script(
    "train_affection.py",
    "affection",
    {
        **shared.loop_options("adam", weight_decay=0.0, grad_norm=0.25, warmup_steps=4000),
        **shared.TOKEN_BUDGET,
        "project": maps_to("project", None),
        "model": maps_to("model.variant", "paired", convert=_variant_name),
        "pretrained_model_name_or_path": by_rule(None),
        "train_txt_db": by_rule(None),
        "val_txt_db": by_rule(None),
        f"*{_STORE_SUFFIX}": by_rule(None, if_unused="It is empty."),
        "calo_file": by_rule(None, if_unused="Only the project calo reads it."),
        "use_context": maps_to("model.use_context", False),
        "use_focal": maps_to("use_focal", False),
        "use_unlabeled": maps_to("data.use_unlabeled", False),
        "max_txt_len": maps_to("data.max_txt_len", 60, Count),
        "adam_epsilon": maps_to("optimizer.eps", 1e-8),
        "mode": must_be("train", _HOW_TO_SCORE),
        **dropped("The variant decides what is read.", dataset_cls=str, eval_dataset_cls=str),
        **dropped("The stores' ids are taken as they are, and only candidates get a vector.", len_idiom_vocab=int),
        **no_effect("It always trains in 16 bits.", fp16=bool),
        **no_effect(UNREAD, checkpoint=str, model_config=str, compressed_db=bool, location_only=bool),
        **no_effect(RECORDED, size=int, weights=Any, enlarged_candidates=Any, evaluate_embedding=Any),
    },
    rules=(_set_data, _note_lexicon, _set_batch),
    fixed={"class_weights": "original", "best.patience_fraction": 0.3},
)
_MOUNTS = {"/src": ".", "/txt": "data/txt_db", "/annotations": "data/annotations", "/pretrain": "data/pretrained"}
ORIGINAL = Original(
    "ChengyuBERT",
    [_SCRIPT],
    file_flag="config",
    saved_as=shared.SAVED_OPTIONS,
    reads_environment=True,
    mounts=_MOUNTS,
    wrappers={
        "docker_train.sh": _command_in_container,
        "docker_infer.sh": _refuse_inference,
        "run_affection.sh": _refuse_all_variants,
    },
    unsupported=[_CLOZE],
)
