"""Migrated configs on the originals' own tiny files."""

import functools
import json
import shlex
import shutil
from pathlib import Path

import pytest

from tests.manual import blocks
from tests.migration import published as p
from vlp_jax import cli
from vlp_jax.main import main
from vlp_jax.train.distributed import mesh
from vlp_jax.weights.sources import open_checkpoint


@pytest.mark.slow
def test_the_printed_command_trains_from_the_originals_checkpoint_and_stores(migrate, golden, monkeypatch):
    data = golden / "uniter/data"
    meta = json.loads((data / "meta.json").read_text())
    Path("model.json").write_text(json.dumps(json.loads((golden / "uniter/pretrain/meta.json").read_text())["config"]))
    one = {"name": "flickr", "db": ["/txt/txt.db"], "img": ["/img/flickr30k"], "tasks": ["mrfr"]}
    options = p.UNITER_PRETRAIN | {key: meta[key] for key in ("conf_th", "max_bb", "min_bb")}
    options |= {"train_datasets": [one | {"mix_ratio": [1]}], "val_datasets": [one], "model_config": "model.json"}
    command = "horovodrun -np 2 python pretrain.py --config their.json --checkpoint /pretrain/model_step_10.pt "
    command += "--train_batch_size 200 --gradient_accumulation_steps 1 --num_train_steps 8 --valid_steps 2 "
    command += "--warmup_steps 2 --learning_rate 1e-2 --n_workers 0 --max_txt_len 18"
    mounts = {"/txt": data, "/img": data / "img", "/pretrain": golden / "uniter/checkpoints"}
    migrated = migrate("uniter", command, options, [f"--mount={theirs}={ours}" for theirs, ours in mounts.items()])

    monkeypatch.setattr(mesh, "make_mesh", functools.partial(mesh.make_mesh, 1))
    printed = shlex.split(migrated.said.rpartition("python -m vlp_jax.main")[2])
    assert main([*printed, f"--config.tokenizer={data / 'vocab.txt'}"]) == 0
    events = [json.loads(line) for line in Path("runs/config0/metrics.jsonl").read_text().splitlines()]
    losses = {event["step"]: event["val/mrfr/loss"] for event in events if "val/mrfr/loss" in event}
    assert list(losses) == [2, 4, 6, 8] and losses[8] < losses[2]


@pytest.mark.slow
def test_the_tutorial_can_be_followed(golden, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(mesh, "make_mesh", functools.partial(mesh.make_mesh, 1))
    data = golden / "uniter/data"
    meta = json.loads((data / "meta.json").read_text())
    shutil.copytree(data / "txt.db", "data/txt_db/txt.db")
    shutil.copytree(data / "img", "data/img_db")
    shutil.copytree(golden / "uniter/checkpoints", "data/pretrained")
    shutil.copy(data / "vocab.txt", "data/pretrained")
    Path("config").mkdir()
    Path("model.json").write_text(json.dumps(json.loads((golden / "uniter/pretrain/meta.json").read_text())["config"]))
    options = p.UNITER_FLICKR | {key: meta[key] for key in ("conf_th", "max_bb", "min_bb")}
    options |= {"train_txt_dbs": ["/txt/txt.db"], "val_txt_db": "/txt/txt.db", "test_txt_db": "/txt/txt.db"}
    options |= {"train_img_dbs": ["/img/flickr30k"], "val_img_db": "/img/flickr30k", "test_img_db": "/img/flickr30k"}
    options |= {"checkpoint": "/pretrain/model_step_10.pt", "model_config": "model.json", "max_txt_len": 18}
    options |= {"train_batch_size": 1, "gradient_accumulation_steps": 1, "n_workers": 0}
    options |= {"num_train_steps": 2, "valid_steps": 2, "warmup_steps": 1}
    Path("config/train-itm-flickr-base-8gpu.json").write_text(json.dumps(options))

    for name, *flags in (command for block in blocks("from-an-original", "console") for command in block.commands):
        assert (main(flags) if name == "main" else cli.main([name, *flags])) == 0, flags
    assert "<svg" in Path("report.html").read_text()
    assert "rank_output.weight" in open_checkpoint("for-uniter/pytorch_model.bin").tensors
