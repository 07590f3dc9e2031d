"""ChengyuBERT's train_affection.py, and the shell script that starts it in a container."""

import re
from typing import Any

import numpy as np

from vlp_jax.data.formats.entries import split_name
from vlp_jax.data.uniter_db.text_store import read_counts
from vlp_jax.errors import UserError
from vlp_jax.migration import common
from vlp_jax.migration.command import Command, assignments, commands
from vlp_jax.migration.draft import Draft, exists
from vlp_jax.migration.table import Count, Fate, Original, Script, dropped, idle, only, ruled, to
from vlp_jax.recipes.affection.settings import VARIANTS, short_name

_STORE = re.compile(r"((?:affection|slide)\d*)_(\w+)\.db")
_SPLIT = "_txt_db"


def _variant(name: str) -> str:
    if short_name(name) not in VARIANTS:
        raise ValueError(
            "It is none of the 13 models, whose names run_affection.sh sets. "
            "Give one after --, as in MODEL=affection-max-pooling-masked."
        )
    return short_name(name)


def _in_container(command: Command) -> Command:
    """Only the variables in its second argument reach the container."""
    if not command.arguments or command.arguments[0] != "affection" or command.flags:
        raise UserError('docker_train.sh is known only as: docker_train.sh affection "NAME=VALUE ...". Check it.')
    words = [word for line in commands(" ".join(command.arguments[1:]), command.script, {}) for word in line]
    flags = [("config", [f"/src/config/{file}"])] if (file := command.variables.get("CONFIG_FILE")) else []
    gpus = command.visible_gpus() or 1
    launcher = ["horovodrun", "-np", str(gpus)] if gpus > 1 else ["python"]
    return Command(assignments(words), launcher, "train_affection.py", [], flags)


def _all_variants(command: Command) -> Command:
    raise UserError(
        f"{command.script} starts 13 runs. Migrate one, as in: CONFIG_FILE=affection/slide/NAME.json bash "
        'docker_train.sh affection "MODEL=affection-compose NUM_TRAIN_STEPS=10000 VALID_STEPS=100"'
    )


def _store(draft: Draft) -> str:
    """The original's path of the training store."""
    encoder = draft.required("pretrained_model_name_or_path").removeprefix("/pretrained").lstrip("/")
    return f"/txt/{encoder}/{draft.required('train_txt_db')}"


def _data(draft: Draft) -> None:
    draft.set("data.path", draft.places.path(_store(draft)), "train_txt_db", why="which names its other splits too")
    if exists(annotations := draft.places.locate("/annotations")):
        draft.set("data.annotations", str(annotations), why="the original's /annotations")
    else:
        draft.notes.append("/annotations is not here, so a folder of that name is looked for above the stores.")
    draft.set("init", draft.places.model(draft["pretrained_model_name_or_path"]), "pretrained_model_name_or_path")
    draft.required("val_txt_db")
    train, splits = _STORE.fullmatch(draft["train_txt_db"]), {}
    for option in (name for name in draft.given if name.endswith(_SPLIT) and draft[name]):
        found = _STORE.fullmatch(draft[option])
        if not (train and found and found[1] == train[1] and train[2] == "train"):
            raise draft.refusal(
                option if train and train[2] == "train" else "train_txt_db",
                "A run's stores must be one family, such as slide20_train.db and slide20_dev.db. Rename or link it.",
            )
        splits[option] = split_name(found[2])
    draft.set("eval_split", splits.pop("val_txt_db"), "val_txt_db")
    del splits["train_txt_db"]
    draft.set("final_splits", tuple(splits.values()), *splits)


def _lexicon(draft: Draft) -> None:
    if draft["project"] == "calo":
        why = "The lexicon is looked for in config.data.annotations, and one folder down."
        draft.account(Fate.DROPPED, why, "calo_file")


def _batch(draft: Draft) -> None:
    """The sampler's length is that of the window of a passage, whatever the variant reads."""
    longest, listed = draft["max_txt_len"] - 1, draft.places.locate(_store(draft)) / "id2len.json"
    if exists(listed):
        lengths = np.minimum(np.fromiter(read_counts(listed, least=0).values(), int) + 2, longest)
        examples = common.examples_in_budget(draft, np.random.default_rng(0).permutation(lengths))
    else:
        examples = common.examples_in_budget(draft, np.array([longest]))
        draft.notes.append(
            f"train_batch_size counts tokens, and the store is not here to measure. examples_per_pack={examples:.0f} "
            "holds if some passages fill max_txt_len."
        )
    common.set_summed_batch(draft, examples)


_SCRIPT = Script(
    "train_affection.py",
    "affection",
    {
        **common.loop_options("adam", weight_decay=0.0, grad_norm=0.25, warmup_steps=4000),
        **common.TOKEN_BUDGET,
        "project": to("project", None),
        "model": to("model.variant", "paired", convert=_variant),
        "pretrained_model_name_or_path": ruled(None),
        "train_txt_db": ruled(None),
        "val_txt_db": ruled(None),
        f"*{_SPLIT}": ruled(None, otherwise="It is empty."),
        "calo_file": ruled(None, otherwise="Only the project calo reads it."),
        "use_context": to("model.use_context", False),
        "use_focal": to("use_focal", False),
        "use_unlabeled": to("data.use_unlabeled", False),
        "max_txt_len": to("data.max_txt_len", 60, Count),
        "adam_epsilon": to("optimizer.eps", 1e-8),
        "mode": only(
            "train", "Migrate the training command, and score with --mode=eval --config.init=RUN/ckpt/model_step_N.pt."
        ),
        **dropped("The variant decides what is read.", dataset_cls=str, eval_dataset_cls=str),
        **dropped("The stores' ids are taken as they are, and only candidates get a vector.", len_idiom_vocab=int),
        **idle("It always trains in 16 bits.", fp16=bool),
        **idle(common.UNREAD, checkpoint=str, model_config=str, compressed_db=bool, location_only=bool),
        **idle(common.RECORDED, size=int, weights=Any, enlarged_candidates=Any, evaluate_embedding=Any),
    },
    rules=(_data, _lexicon, _batch),
    fixed={"class_weights": "original", "best.patience_fraction": 0.3},
)
_MOUNTS = {"/src": ".", "/txt": "data/txt_db", "/annotations": "data/annotations", "/pretrain": "data/pretrained"}
ORIGINAL = Original(
    "ChengyuBERT",
    [_SCRIPT],
    file_flag="config",
    saved_as=common.HPS,
    reads_environment=True,
    mounts=_MOUNTS,
    wrappers={"docker_train.sh": _in_container, "run_affection.sh": _all_variants},
)
