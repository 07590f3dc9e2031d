"""The files that are read, and those that are written."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml

from tests.migration import published as p
from tests.migration.conftest import settings_of
from vlp_jax.cli import main


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_people_save_it(migrate, encoding):
    options = p.UNITER_FLICKR | {"checkpoint": "/modèles/模型 1.pt"}
    clean = migrate("uniter", (), options)
    typed = options | {"learning_rate": "5e-5", "num_train_steps": 2e4, "fp16": 1}
    Path("é x.JSON").write_text(f"\n{json.dumps(typed, indent=1, ensure_ascii=False)}\n\n", encoding, newline="\r\n")
    saved = migrate("uniter", ours=["é x.JSON"])
    assert saved.settings | {"data.path": ""} == clean.settings | {"data.path": ""}
    assert Path(saved["data.path"]).read_text() == Path(clean["data.path"]).read_text()


def test_damaged_or_absent_files_are_named(refusal):
    Path("cut.json").write_text('{"seed": 1,')
    assert "cut.json is not valid JSON" in refusal("uniter", ours=["cut.json"])
    assert "absent.json: No such file" in refusal("uniter", "--config absent.json")
    assert "two files of options" in refusal("uniter", "--config cut.json", p.UNITER_FLICKR)


@pytest.mark.parametrize(
    ("title", "command", "options", "script"),
    [("UNITER", (), p.UNITER_FLICKR, "train_itm.py"), ("CLIP4MC", "--seed 1", None, "train_ddp_clip4mc.py")],
)
def test_a_config_names_its_original(migrate, title, command, options, script):
    migrated = migrate(title, command, options)
    assert f"{title}'s {script} becomes a config" in migrated.said
    assert migrated.path.read_text().startswith(f'"""The options of {title}\'s {script}')


def test_an_existing_config_is_kept(migrate, capsys):
    text = migrate("uniter", (), p.UNITER_FLICKR).path.read_text()
    assert main(["migrate", "uniter", "--out", "config0.py", "their.json", "--", "--seed", "1"]) == 2
    assert "already exists" in capsys.readouterr().err
    assert Path("config0.py").read_text() == text


def test_the_same_command_refreshes_its_config_unless_that_was_edited(migrate, capsys):
    migrate("uniter", (), p.UNITER_FLICKR)
    again = ["migrate", "uniter", "their.json", "--out", "again.py"]
    assert main(again) == 0
    Path("their.json").write_text(json.dumps(p.UNITER_FLICKR | {"seed": 7}))
    assert main(again) == 0 and settings_of("again.py")["seed"] == 7
    Path("again.py").write_text("# mine")
    assert main(again) == 2 and "has been changed since" in capsys.readouterr().err
    assert Path("again.py").read_text() == "# mine"


def test_the_list_of_stores_of_a_renamed_config_is_kept(migrate, capsys):
    migrate("lightningdot", (), p.DOT_COCO).path.rename("renamed.py")
    (listing,) = Path().glob("config0.*.json")
    text, again = listing.read_text(), ["migrate", "lightningdot", "their.json", "--out", "config0.py"]
    assert main([*again, "--mount", "/txt=elsewhere"]) == 2
    assert f"{listing} already exists" in capsys.readouterr().err and not Path("config0.py").exists()
    assert main(again) == 0 and listing.read_text() == text


def test_a_users_text_stays_text_in_the_config(migrate):
    odd = '/a"\'\\\n"""\rraise SystemExit # \u2028'
    migrated = migrate("affection", ["MODEL=affection-compose", "--pretrained_model_name_or_path", odd], p.affection())
    assert migrated["init"] == odd


def test_a_config_and_its_list_of_stores_move_together(migrate, tmp_path):
    migrate("lightningdot", "--conf_th -1", p.DOT_COCO, ["--mount", "/txt=texts", "--mount", "/txt/val.db=/v.db"])
    Path("moved").mkdir()
    for path in list(Path().glob("config0.*")):
        path.rename("moved" / path)
    listing = json.loads(Path(settings_of("moved/config0.py")["data.path"]).read_text())
    texts = [str(tmp_path / "texts" / name) for name in ("train.db", "restval.db")]
    assert listing.pop("splits") == {
        "train": {"text": texts, "images": ["/img/train", "/img/val"]},
        "val": {"text": ["/v.db"], "images": ["/img/f"]},
        "test": {"text": [str(tmp_path / "texts/test.db")], "images": ["/img/f"]},
    }
    assert listing == {"conf_th": -1, "num_bb": 36, "compressed_db": False}


def test_the_offered_settings_are_valid(migrate):
    commands = {"oscar": p.oscar("captioning", 1e-5, 8, 1, "--scst"), "mabsa": p.MABSA_PRETRAIN, "clip4mc": "--seed 1"}
    for system, command in (commands | {"lightningdot": "--config their.json"}).items():
        migrated = migrate(system, command, p.DOT_FLICKR if system == "lightningdot" else None)
        text, offers = re.subn(r"(?m)^    # (config\.\S+ = )", r"    \1", migrated.path.read_text())
        migrated.path.write_text(text)
        assert 0 < offers == sum(migrated[key] != value for key, value in settings_of(migrated.path).items())


def test_the_options_that_a_run_saved(migrate, golden):
    saved = json.loads((golden / "affection/run-calo/log/hps.json").read_text())
    migrated = migrate("affection", ours=[golden / "affection/run-calo"])
    assert (f"affection-{migrated['model.variant']}", migrated["steps"]) == (saved["model"], saved["num_train_steps"])
    for case, recipe in {"caption": "caption", "caption_2020": "caption", "retrieval": "retrieval"}.items():
        folder = golden / "oscar" / case
        run = folder / "checkpoint-0-10"
        migrated = migrate("oscar", ["--do_train", "--model_name_or_path", str(run)], ours=[run])
        lengths = json.loads((folder / "meta.json").read_text())["lengths"]
        assert (migrated["recipe"], migrated["data.max_bb"]) == (f"oscar_{recipe}", lengths["max_img_seq_length"])


def test_clip4mcs_yaml_and_source(migrate, refusal):
    config = {"vit_config": {"width": 768}, "temporal_encoder_config": {"depth": 3, "embed_dim": None}}
    config["data_config"] = {"image_size": [160, 256], "tokenizer": "clip"}
    config["fuse_encoder_config"] = {"depth": 2, "num_heads": 8}
    Path("config.yaml").write_text(yaml.safe_dump(config), "utf-8-sig", newline="\r\n")
    migrated = migrate("clip4mc")
    assert migrated["model.temporal_layers"] == 3 and "--config.data.path=LOG.json" in migrated.said
    assert "in the original: data_config.tokenizer, fuse_encoder_config.*: Not used" in migrated.said
    Path("process").mkdir()
    Path("process/static.py").write_text('def f():\n    dataset_info_path = "/data/log.json"\n')
    assert migrate("clip4mc")["data.path"] == "/data/log.json"
    Path("config.yaml").write_text(yaml.safe_dump(config | {"temporal_encoder_config": {"ff_glu": False}}))
    assert "temporal_encoder_config.ff_glu in config.yaml (False) is refused" in refusal("clip4mc")
    Path("config.yaml").write_text("vit_config: {}\ntemporal_encoder_config:\n  depth: 2\n  depth: 3\n")
    assert 'config.yaml: "depth" is given twice' in refusal("clip4mc")
    Path("config.yaml").write_text("vit_config: {}\ntemporal_encoder_config:\n  <<: {depth: 2}\n  depth: 3\n")
    assert migrate("clip4mc")["model.temporal_layers"] == 3


def test_mabsas_model_config(migrate):
    migrated = migrate("mabsa", "--dataset MVSA i.json", {"d_model": 768, "classif_dropout": 0.2, "lm_loss_factor": 5})
    assert migrated["model.classif_dropout"] == 0.2 and "in the original: lm_loss_factor" in migrated.said


def test_the_commands_of_the_manual(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/migrating.md").read_text().replace("\\\n", "")
    monkeypatch.chdir(tmp_path)
    examples = {
        "config/train-itm-flickr-base-8gpu.json": json.dumps(p.UNITER_FLICKR),
        "config/flickr30k_ft_config.json": json.dumps(p.DOT_FLICKR),
        "config/affection/slide/bert-base-uncased_limit20_masked.json": json.dumps(p.affection()),
        "15_pretrain_full.sh": p.mabsa("MAESC", 7e-5, 66),
    }
    for name, text in examples.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    commands = [
        shlex.split(line, comments=True)[1:] for line in page.splitlines() if line.startswith("vlp-jax migrate")
    ]
    assert [main(words) for words in commands] == [0] * 6
    recipes = {"uniter_retrieval", "retrieval", "oscar_caption", "mabsa_finetune", "clip4mc", "affection"}
    assert {settings_of(path)["recipe"] for path in Path().glob("my_*.py")} == recipes
