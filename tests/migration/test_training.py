"""Migrated configs on the originals' own tiny files."""

import functools
import json
import shlex
from pathlib import Path

import pytest

from tests.migration import published as p
from vlp_jax.main import main
from vlp_jax.train.distributed import mesh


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
