"""Each published recipe becomes the preset that states it, but for the differences that are listed here."""

import re

import pytest

from tests.migration import published as p
from tests.migration.conftest import settings_of
from vlp_jax.recipes.affection.settings import VARIANTS

# Where things are, and how often a run logs and saves.
INCIDENTAL = re.compile(r"(.*\.)?init|tokenizer|encoders\..*|data\.(path|name|workers|more\..*)|(log|checkpoint)_every")
SIZES = {"layers": 12, "width": 768, "heads": 12, "ffn_width": 3072}
LARGE = {"model.layers": 24, "model.width": 1024, "model.heads": 16, "model.ffn_width": 4096}
UNSET = {  # What a preset means by leaving these unset. A migrated config states them.
    **{f"model.{tower}{name}": size for tower in ("", "text.", "image.") for name, size in SIZES.items()},
    **{"model.project_dim": 768, "model.score": "dot", "model.temperature": 1.0},
    **{"model.add_od_labels": True, "model.max_seq_length": 70, "model.max_seq_a_length": 40, "max_gen_length": 20},
    **{"model.tie_weights": False, "model.att_mask_type": "CLR", "model.num_labels": 2},
    **{"data.max_txt_len": 128, "model.use_context": False},
}


def differences(migrated, preset):
    ours, unset = settings_of(preset), UNSET | {"data.max_bb": 50 if preset.startswith("oscar") else 100}
    stated = {key: value for key, value in migrated.settings.items() if not INCIDENTAL.fullmatch(key)}
    return {k: value for k, value in stated.items() if value != ours[k] and (ours[k], value) != (None, unset.get(k))}


IN_DOMAIN = {"packs_per_step": 16, "tasks.itm": 2, "tasks.mlm": 2, "tasks.mrfr": 1, "tasks.mrckl": 1}
ONE_PACK = {"negatives": "pack"}  # With one pack in a step, that is the same as `step`.
HARD, FINE_TUNE = "train_itm_hard_negatives.py", "train_itm.py --biencoder_checkpoint LightningDot.pt"


@pytest.mark.parametrize(
    ("preset", "gpus", "script", "options", "expected"),
    [
        ("uniter_pretrain:base", 8, "pretrain.py", p.UNITER_PRETRAIN, {}),
        ("uniter_pretrain:base", 8, "pretrain.py", p.UNITER_IN_DOMAIN, IN_DOMAIN),
        # The preset scales base's 88 pairs to 53. The original's sampler goes in eights.
        ("uniter_pretrain:large", 16, "pretrain.py", p.UNITER_LARGE, {"examples_per_pack": 48}),
        ("uniter_retrieval:base", 8, "train_itm.py", p.UNITER_FLICKR, {}),
        ("uniter_retrieval:base_hard", 16, HARD, p.UNITER_HARD, {}),
        (
            "uniter_retrieval:base_hard",
            16,
            HARD,
            p.UNITER_HARD_LARGE,
            LARGE | {"optimizer.learning_rate": 3e-5, "eval_candidates": 400},
        ),
        ("uniter_vqa:base", 4, "train_vqa.py", p.UNITER_VQA, {}),
        ("uniter_vqa:large", 8, "train_vqa.py", p.UNITER_VQA_LARGE, {}),
        ("uniter_classify:base", 2, "train_ve.py", p.UNITER_VE, {}),
        ("uniter_classify:base_nlvr2", 1, "train_nlvr2.py", p.UNITER_NLVR2, {}),
        # The preset follows the paper, and the shipped config does not.
        ("pretrain:base", 8, "pretrain.py", p.DOT_PRETRAIN, {"model.cls_concat": "none"}),
        ("retrieval:base", 1, FINE_TUNE, p.DOT_FLICKR, ONE_PACK),
        ("retrieval:base", 1, FINE_TUNE, p.DOT_COCO, ONE_PACK | {"epochs": 20}),
    ],
)
def test_uniter_and_lightningdot(migrate, preset, gpus, script, options, expected):
    system = "uniter" if preset.startswith("uniter") else "lightningdot"
    migrated = migrate(system, f"horovodrun -np {gpus} python {script} --config their.json", options)
    assert differences(migrated, preset) == expected
    assert "optimiser state is not imported" in migrated.said
    assert "optimiser state is not imported" in migrated.path.read_text()
    by_options_alone = migrate(system, script.split()[1:], options, ["--gpus", gpus])
    assert differences(by_options_alone, preset) == expected


def test_each_data_set_keeps_its_mix(migrate):
    migrated = migrate("lightningdot", options=p.DOT_PRETRAIN)
    mixes = {name: f"data.more.{name}.tasks" for name in ("vg_cap", "cc", "sbu")} | {migrated["data.name"]: "tasks"}
    found = {name: [migrated[f"{key}.{task}"] for task in p.TASKS] for name, key in mixes.items()}
    assert found == {one["name"]: one["mix_ratio"] for one in p.DOT_PRETRAIN["train_datasets"]}


FLOAT32 = {"precision": "float32"}  # The presets take bfloat16 on an accelerator.
CAPTIONS = FLOAT32 | {"decoding.images_per_pack": 64, "final_splits": ()}  # The commands have no --do_test.
UNVALIDATED = CAPTIONS | {"eval_every": 0}
LISTED = FLOAT32 | {"eval_caption_index_file": "top20.pt", "num_captions_per_img_val": 20}  # The user's own file.
NORMED = LISTED | {"model.use_img_layernorm": True}  # The default of the 2021 release, and not of 2020.


@pytest.mark.parametrize(
    ("preset", "gpus", "recipe", "expected"),
    [
        ("oscar_caption:base", 4, (3e-5, 64, 30, f"{p.VALIDATED} 5000"), CAPTIONS),
        ("oscar_caption:large", 8, (1e-5, 32, 30, f"{p.VALIDATED} 5000"), CAPTIONS),
        ("oscar_caption:vinvl", 8, (3e-5, 64, 60, p.SMOOTHED), UNVALIDATED),
        ("oscar_caption:vinvl", 8, (1e-5, 64, 60, p.SMOOTHED), UNVALIDATED | {"optimizer.learning_rate": 1e-5}),
        (
            "oscar_caption:base",  # nocaps
            4,
            (1e-4, 64, 30, p.TIED),
            UNVALIDATED | {"optimizer.learning_rate": 1e-4, "model.tie_weights": True, "freeze_embedding": True},
        ),
        ("oscar_scst:base", 4, (5e-6, 16, 5, f"--scst {p.VALIDATED} 2000"), CAPTIONS),
        ("oscar_scst:large", 8, (5e-6, 8, 5, f"--scst {p.VALIDATED} 2000"), CAPTIONS),
        ("oscar_scst:vinvl", 8, (3e-6, 16, 75, f"--scst {p.TIED}"), UNVALIDATED),
        (
            "oscar_scst:vinvl",  # large
            8,
            (8e-7, 6, 25, f"--scst {p.TIED}"),
            UNVALIDATED | {"optimizer.learning_rate": 8e-7, "examples_per_pack": 6, "epochs": 25},
        ),
        (
            "oscar_scst:vinvl",  # nocaps
            8,
            (5e-6, 14, 50, f"--scst {p.TIED} --scheduler constant"),
            UNVALIDATED
            | {"optimizer.learning_rate": 5e-6, "optimizer.decay": "constant", "examples_per_pack": 14, "epochs": 50},
        ),
        ("oscar_retrieval:base", 4, (2e-5, 32, 30, p.LISTS), NORMED),
        ("oscar_retrieval:large", 8, (1e-5, 16, 30, p.LISTS), NORMED),
        ("oscar_retrieval:vinvl", 8, (2e-5, 16, 30, f"{p.LISTS} --max_img_seq_length 70"), LISTED),
        (
            "oscar_retrieval:vinvl",  # large
            8,
            (7.5e-6, 16, 30, f"{p.LISTS} --max_img_seq_length 70"),
            LISTED | {"optimizer.learning_rate": 7.5e-6},
        ),
    ],
)
def test_oscar(migrate, preset, gpus, recipe, expected):
    command = p.oscar("retrieval" if "retrieval" in preset else "captioning", *recipe)
    unsized = (
        dict.fromkeys(LARGE) if preset.endswith("large") and "scst" not in preset else {}
    )  # The weights tell them.
    assert differences(migrate("oscar", command, ours=["--gpus", gpus]), preset) == expected | unsized


AE, SC = (f"--is_sample 0 --text_only 0 --task twitter_{task}" for task in ("ae", "sc"))


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        (("MAESC", 7e-5, 66), {}),
        (("MAESC", 7.5e-5, 66), {"optimizer.learning_rate": 7.5e-5}),
        (("twitter_ae", 4e-5, 77, AE), {"task": "mate", "optimizer.learning_rate": 4e-5, "seed": 77}),
        (("twitter_ae", 4e-5, 55, AE), {"task": "mate", "optimizer.learning_rate": 4e-5, "seed": 55}),
        (("twitter_sc", 4e-5, 42, SC), {"task": "masc", "optimizer.learning_rate": 4e-5, "seed": 42}),
        (("twitter_sc", 4e-5, 32, SC), {"task": "masc", "optimizer.learning_rate": 4e-5, "seed": 32}),
    ],
)
def test_mabsa_fine_tuning(migrate, recipe, expected):
    command = p.mabsa(*recipe)
    for words in (command, command.split()[2:]):
        assert differences(migrate("mabsa", words), "mabsa_finetune:base") == FLOAT32 | expected


def test_mabsa_pre_training(migrate):
    unvalidated = {"eval_every": 0, "eval_every_epochs": None}
    assert differences(migrate("mabsa", p.MABSA_PRETRAIN), "mabsa_pretrain:base") == FLOAT32 | unvalidated


@pytest.mark.parametrize(("script", "expected"), [("clip4mc", {}), ("mineclip", {"loss": "plain"})])
def test_clip4mc(migrate, script, expected):
    """The preset has the script's default of 400 clips. The launch script's 420 are 416 on 8 GPUs."""
    batch = {"examples_per_step": None, "examples_per_pack": 13, "packs_per_step": 32}
    migrated = migrate("clip4mc", p.clip4mc(script))
    assert differences(migrated, "clip4mc:base") == expected | batch | {"data.channels": "bgr"}
    assert migrate("clip4mc", f"torchrun --nproc_per_node 4 train_ddp_{script}.py").batch == (10, 40, None)


@pytest.mark.parametrize("project", ["calo", "slide"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_affection(migrate, project, variant):
    masked = "masked" in variant
    migrated = migrate("affection", p.affection_command(variant), p.affection(project, masked))
    # The stores hold the limit on passages and name the splits, and a divisor of 1 does nothing to one pack.
    expected = {"data.max_contexts": None, "final_splits": ("test",), "optimizer.pack_mean_divisor": None}
    expected |= {"project": project} | ({} if variant == "max-pooling-masked" else {"model.variant": variant})
    expected |= {} if masked else {"examples_per_pack": 56, "data.use_unlabeled": False}
    assert differences(migrated, "affection:base") == expected


EVALUATE = "--do_test --do_eval --per_gpu_eval_batch_size 64 --eval_model_dir /models/m"


@pytest.mark.parametrize(
    ("system", "command", "options", "expected"),
    [
        ("lightningdot", "python eval_itm.py their.json /models/m", p.DOT_EVALUATION, {"recipe": "retrieval"}),
        (
            "uniter",
            "horovodrun -np $NGPU python inf_itm.py --txt_db /txt/t.db --img_db /img/f --checkpoint /models/m "
            "--model_config /src/config/uniter-base.json --output_dir $RESULT --fp16 --pin_mem",
            None,
            {"recipe": "uniter_retrieval"},
        ),
        (
            "oscar",
            f"python oscar/run_captioning.py {EVALUATE} --test_yaml test.yaml --num_beams 5 --max_gen_length 20",
            None,
            {"recipe": "oscar_caption", "decoding.num_beams": 5, "model.max_seq_length": None},
        ),
        (
            "oscar",
            f"python oscar/run_retrieval.py {EVALUATE} --eval_img_keys_file 1k.tsv --cross_image_eval",
            None,
            {"recipe": "oscar_retrieval", "eval_img_keys_file": "1k.tsv", "num_captions_per_img_val": 5},
        ),
    ],
)
def test_evaluations(migrate, system, command, options, expected):
    migrated = migrate(system, command, options)
    expected = expected | {"init": "/models/m", "eval_split": "test"}
    assert {key: migrated[key] for key in expected} == expected
    assert migrated.said.endswith("--mode=eval")
