"""What becomes of each option, and how they combine."""

import json
import typing
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.migration import published as p
from vlp_jax import catalogue
from vlp_jax.errors import UserError
from vlp_jax.migration.draft import make_draft
from vlp_jax.migration.reading import read_invocation
from vlp_jax.migration.table import Treatment
from vlp_jax.regiontext import migration as shared

OSCAR = {"model_name_or_path": "/m", "eval_model_dir": "/m", "evaluate_during_training": True, "do_test": True}
OSCAR |= {"save_steps": 10}
OSCAR_QUESTIONS = {"model_name_or_path": "/m", "output_dir": "/m", "data_dir": "/d", "label_file": "/a.pkl"}
OSCAR_QUESTIONS |= {"evaluate_during_training": True, "do_eval": True}
OSCAR_CORPUS = {"model_name_or_path": "bert-base-cased", "data_dir": "/d", "dataset_file": "c", "max_grad_norm": 10}
MABSA = {"dataset": [["MVSA", "info.json"]]}
USUAL = {
    "uniter": {
        "pretrain.py": p.UNITER_PRETRAIN,
        "train_itm.py": p.UNITER_FLICKR | {"full_val": False},
        "inf_itm.py": {"txt_db": "/t.db", "img_db": "/i", "checkpoint": "/m"},
        "train_vqa.py": p.UNITER_VQA,
        "inf_vqa.py": {"txt_db": "/t.db", "img_db": "/i", "output_dir": "/run", "checkpoint": "6000"},
        "train_ve.py": p.UNITER_VE,
        "train_nlvr2.py": p.UNITER_NLVR2,
        "inf_nlvr2.py": {"txt_db": "/t.db", "img_db": "/i", "train_dir": "/run", "ckpt": 6500},
        "": p.UNITER_HARD_LARGE,
    },
    "lightningdot": {
        "pretrain.py": p.DOT_PRETRAIN | {"teacher_checkpoint": "/t.pt"},
        "train_itm.py": p.DOT_FLICKR | {"teacher_checkpoint": "/t.pt", "caption_score_weight": 0.5},
        "eval_itm.py": p.DOT_EVALUATION | {"biencoder_checkpoint": "/m"},
    },
    "oscar": {
        "run_vqa.py": OSCAR_QUESTIONS | {"txt_data_dir": "/t", "data_label_type": "mask"},
        "run_gqa.py": OSCAR_QUESTIONS | {"loss_type": "xe"},
        "run_oscarplus_pretrain.py": OSCAR_CORPUS,
        "": OSCAR,
    },
    "mabsa": {"": MABSA},
    "clip4mc": {"": {}},
    "affection": {"": p.affection() | {"model": "affection-compose"}},
}
# Mapped, though another value need not change a setting: they pick the script's table, or only the weights' layout.
CHOOSING = {"do_train", "do_train_val", "do_test", "do_eval", "scst", "txt_model_type", "cross_image_eval"}


def another(option, value):
    """Return a value of the option's type that differs from `value`."""
    kind = typing.get_args(option.type)[0] if typing.get_origin(option.type) is typing.Annotated else option.type
    if typing.get_origin(kind) is typing.Literal:
        return next((other for other in typing.get_args(kind) if other != value), "other")
    if kind is bool:
        return not value
    if kind in (int, float):
        return 2 * abs(value or 0) + 8 if kind is int else value / 2 if value else 0.25
    if typing.get_origin(kind) is tuple:
        return [part / 2 for part in value]
    if isinstance(value, list):
        return json.loads(json.dumps(value).replace('"/', '"/other/').replace("info", "other"))
    return "other" if kind in (str, typing.Any) else None


@pytest.mark.parametrize(
    ("name", "script"),
    [
        pytest.param(name, s, id=f"{name}-{s.file}-{s.recipe}")
        for name in catalogue.originals()
        for s in catalogue.originals()[name].scripts
    ],
)
def test_an_option_changes_the_config_or_is_reported_or_is_refused(name, script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def draft(options):
        Path("their.json").write_text(json.dumps(options))
        original = catalogue.originals()[name]
        return make_draft(
            read_invocation(original, [script], Path("their.json"), [], gpus=2, mounts={}, environment={})
        )

    def values(draft):
        return {key: setting.value for key, setting in draft.settings.items()}

    usual = USUAL[name].get(script.file) or USUAL[name][""]
    before, silent = draft(usual), []
    for key, option in script.options.items():
        given = key.replace("*", "more")
        try:
            after = draft(usual | {given: another(option, usual.get(key, option.default))})
        except UserError as error:
            assert given in str(error)
            continue
        treatment, why = after.treatment(given)
        changed = values(after) != values(before)
        honest = {
            Treatment.MAPPED: changed or key in CHOOSING,
            Treatment.NO_EFFECT: why and not changed,
            Treatment.DROPPED: why,
        }
        if not honest[treatment]:
            silent.append((key, treatment, why))
    assert not silent


def test_the_report_names_every_option_that_was_given(migrate):
    said = migrate("lightningdot", "--biencoder_checkpoint dot.pt --hnsw_index", p.DOT_COCO).said
    mapped, _, rest = said.partition("Had no effect in the original:")
    idle, _, dropped = rest.partition("Not carried over:")
    assert all(name in said for name in p.DOT_COCO)
    assert "learning_rate" in mapped and "hnsw_index" in dropped
    assert all(name in idle and name not in mapped for name in ("warmup_steps", "itm_global_file", "img_checkpoint"))


CAPTIONING, RETRIEVAL = (p.oscar(script, 1e-5, 8, 1, "") for script in ("captioning", "retrieval"))


@pytest.mark.parametrize(
    ("system", "command", "options", "message"),
    [
        ("lightningdot", "--itm_neg_prob 0.5", p.DOT_PRETRAIN, "--itm_neg_prob (0.5) is refused. The contrastive"),
        ("lightningdot", "--itm_ot_lambda 0.1", p.DOT_PRETRAIN, "Optimal transport needs a cross-encoder"),
        ("lightningdot", "--retrieval_mode img_only --num_train_epochs 0", p.DOT_FLICKR, "2 things stand in the way"),
        ("uniter", (), p.UNITER_PRETRAIN | {"decay": "vqa"}, "decay in their.json is 'vqa'. It should be 'linear'"),
        ("uniter", (), p.UNITER_FLICKR | {"learning_rte": 1}, "learning_rte in their.json is not an option of train_"),
        ("uniter", "--learning-rate 1", p.UNITER_FLICKR, "Did you mean learning_rate?"),
        ("uniter", (), p.UNITER_FLICKR | {"fp16": "false"}, "fp16 in their.json is the text 'false'"),
        ("uniter", "--dropout 2", p.UNITER_FLICKR, "--dropout (2.0) would give an impossible config"),
        ("uniter", "--dropout nan", p.UNITER_FLICKR, "--dropout is 'nan'"),
        ("uniter", "--negative_size 7", p.UNITER_HARD, "--negative_size (7), hard_neg_size in their.json (31) would"),
        ("uniter", "--train_batch_size 64", p.UNITER_PRETRAIN, "It counts tokens"),
        ("uniter", "python train_mine.py --seed 1", None, "train_mine.py is not covered here"),
        ("uniter", "horovodrun -np 4 python train_vcr.py --config gone.json", None, "(VCR), which vlp_jax does not"),
        ("uniter", (), p.UNITER_VQA | {"train_img_dbs": ["/img/vcr_gt_train;/img/vcr_train"]}, "(VCR), which"),
        ("uniter", "source scripts/eval_refcoco.sh $RE_EXP", None, "referring expressions, which vlp_jax does not"),
        ("uniter", (), {"train_txt_db": "/txt/refcoco+_train.db"}, "their.json is for referring expressions"),
        ("affection", 'bash docker_train.sh official "MODEL=chengyubert-dual"', None, "ChID cloze task, which"),
        ("affection", 'bash docker_infer.sh official "MODEL=chengyubert-dual"', None, "ChID cloze task, which"),
        ("affection", "python train_competition.py", None, "ChID cloze task, which"),
        ("uniter", "python train_itm.py --seed 1", None, "train_txt_dbs is not set"),
        ("oscar", f"{CAPTIONING} --use_cbs", None, "Constrained beam search is not supported"),
        ("oscar", f"{CAPTIONING} --scst --sc_beam_size 2", None, "Sampled beam search crashes"),
        ("oscar", f"{CAPTIONING} --scst 1", None, "--scst is a switch"),
        ("oscar", f"{RETRIEVAL} --loss_type bce", None, "--loss_type ('bce') is refused"),
        ("oscar", f"{RETRIEVAL} --scst", None, "It is one of run_captioning.py"),
        ("oscar", "--do_train --model_name_or_path m", None, "those of run_captioning.py or run_retrieval.py"),
        ("mabsa", f"{p.MABSA_PRETRAIN} --bart_init 0", None, "--bart_init (0) is refused"),
        ("clip4mc", "--optimizer_name SGD", None, "It should be 'BertAdam'"),
        ("affection", (), p.affection(), "MODEL=affection-max-pooling-masked"),
        ("affection", "MODEL=affection-compose --mode infer", p.affection(), "--mode ('infer') is refused"),
        ("affection", "bash run_affection.sh slide bert 0 20 0.1 0.01", None, "starts 13 runs"),
        ("uniterr", "--seed 1", None, "Did you mean uniter?"),
        ("uniter", (), None, "There is nothing to migrate"),
    ],
)
def test_refusals(refusal, system, command, options, message):
    assert message in refusal(system, command, options)


THREE = "--gradient_accumulation_steps 3"


@pytest.mark.parametrize(
    ("system", "command", "options", "batch"),
    [
        # UNITER's loop sums over micro-batches and averages over GPUs. The others average over both.
        ("uniter", f"{THREE} --train_batch_size 5", p.UNITER_FLICKR, (5, 6, 2)),
        ("uniter", "--train_batch_size 3", p.UNITER_HARD, (1, 6, 3)),
        ("lightningdot", f"{THREE} --train_batch_size 5", p.DOT_FLICKR, (5, 6, 6)),
        ("oscar", f"{CAPTIONING} {THREE}", None, (8, 6, 6)),
        ("mabsa", f"{p.MABSA_PRETRAIN} --gpu_num 2", None, (32, 1, None)),
        ("clip4mc", "--batch_size 25", None, (12, 2, None)),
        ("affection", f"MODEL=affection-compose {THREE} --train_batch_size 20000", p.affection(), (152, 6, 2)),
    ],
)
def test_the_effective_batch_on_two_gpus(migrate, system, command, options, batch):
    migrated = migrate(system, command, options, ["--gpus", 2])
    assert migrated.batch == batch
    assert f"= {batch[0] * batch[1]} examples" in migrated.said


@pytest.mark.parametrize("budget", [200, 1000])
def test_a_token_budget_is_measured_on_the_stores(migrate, golden, budget):
    data = golden / "uniter/data"
    meta, longest = json.loads((data / "meta.json").read_text()), load_file(data / "case.safetensors")["lens"].max()
    one = {"name": "f", "db": ["/txt/txt.db"], "img": ["/img/flickr30k"], "tasks": ["mlm"], "mix_ratio": [1]}
    options = p.UNITER_PRETRAIN | {key: meta[key] for key in ("conf_th", "max_bb", "min_bb")}
    options |= {"train_datasets": [one], "val_datasets": [], "train_batch_size": budget}
    migrated = migrate("uniter", (), options, ["--mount", f"/txt={data}", "--mount", f"/img={data}/img"])
    assert migrated["examples_per_pack"] == 8 * (budget // (8 * longest))
    assert "estimate" not in migrated.said
    assert "is an estimate" in migrate("uniter", (), options).said


def test_a_token_budget_holds_what_the_originals_sampler_put_in_it(golden, monkeypatch):
    sampler = json.loads((golden / "uniter/data/meta.json").read_text())["sampler"]
    case = load_file(golden / "uniter/data/case.safetensors")
    monkeypatch.setattr(shared, "_BUCKET", sampler["bucket_size"])
    found = shared.examples_in_budget({"train_batch_size": sampler["batch_size"]}, case["sampler.lens"])
    assert found == pytest.approx(np.mean(case["sampler.droplast_true.sizes"]), rel=0.05)


def test_flags_outrank_the_file_which_outranks_the_defaults(migrate):
    options = {key: value for key, value in p.UNITER_FLICKR.items() if key != "grad_norm"}
    migrated = migrate("uniter", "--seed=1 --seed 7 --betas 0.8 0.9 --marg 0.5 --grad_n -1", options)
    assert (migrated["seed"], migrated["optimizer.betas"], migrated["steps"]) == (7, (0.8, 0.9), 20_000)
    # The original let an abbreviated flag lose against the file.
    assert (migrated["margin"], migrated["optimizer.clip_norm"]) == (0.2, 0)
    assert "--marg had no effect" in migrated.said
    assert migrate("uniter", (), options)["optimizer.clip_norm"] == 0.25


def test_affections_variables_outrank_its_flags_but_only_for_keys_of_the_file(migrate, monkeypatch):
    monkeypatch.setenv("DROPOUT", "0.3")
    command = "MODEL=affection-compose SEED=5 USE_UNLABELED=1 USE_CONTEXT=1 python train_affection.py --seed 6"
    migrated = migrate("affection", command, p.affection(masked=False))
    keys = ("seed", "model.use_context", "model.dropout", "data.use_unlabeled")
    assert [migrated[key] for key in keys] == [5, True, 0.3, False]
    assert "USE_UNLABELED had no effect" in migrated.said and "this shell's DROPOUT" in migrated.said


def test_a_zero_that_switched_an_option_on_still_does(migrate):
    migrated = migrate("mabsa", p.mabsa("MAESC", 1e-5, 1, "--text_only 0"))
    assert migrated["text_only"] and "switched it ON" in migrated.said


@pytest.mark.parametrize(("split", "is_test"), [("test", True), ("coco_test", True), ("latest", False)])
def test_a_test_split_never_chooses_the_best_checkpoint(migrate, split, is_test):
    migrated = migrate("oscar", f"{CAPTIONING} --evaluate_during_training --val_yaml {split}.yaml")
    assert (migrated["eval_split"], migrated["final_splits"]) == (("val", (split,)) if is_test else (split, ()))
    assert (f"{split} is scored once, at the end" in migrated.said) == is_test


def test_counts_of_micro_batches_become_steps(migrate):
    migrated = migrate("oscar", f"{CAPTIONING} {THREE} --drop_worst_after 600 --max_steps 50")
    assert (migrated["drop_worst_after"], migrated["steps"], migrated["epochs"]) == (200, 50, None)


def test_a_run_that_the_original_would_resume_is_pointed_out(migrate):
    Path("run/ckpt").mkdir(parents=True)
    assert "would resume" not in migrate("lightningdot", "--output_dir run", p.DOT_PRETRAIN).said
    Path("run/ckpt/model_step_10.pt").touch()
    assert "would resume" in migrate("lightningdot", "--output_dir run", p.DOT_PRETRAIN).said
