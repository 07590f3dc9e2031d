"""Adds an archive of what this code writes, once a format has changed: pytest tests/stored/write_archive.py"""

import json
import shutil
import tarfile
from pathlib import Path

import vlp_jax
from tests.stored.test_stored import ARCHIVES, data_summary, hits, model_summary
from tests.train.runs import entries, signalled
from vlp_jax.catalogue import RECIPES
from vlp_jax.data.idioms.opening import open_idioms

RUN = {"steps": 6, "hard_negatives": 1, "examples_per_pack": 12, "log_every": 1, "eval_every": 2, "keep.last": 1}
RUN |= {"precision": "float16", "stability.loss_scale": 64, "stability.growth_interval": 2, "final_splits": ""}


def test_write(tmp_path, make_dataset, make_posts, make_clips, tiny_config, tiny_model, tiny_run):
    root, idioms = tmp_path / "stored", open_idioms("demo:idioms").root
    sets = {"captions": make_dataset(train=12), "posts": make_posts(), "clips": make_clips((4, 4)), "idioms": idioms}
    for name, folder in sets.items():
        shutil.copytree(folder, root / "data" / name)
    for kind, recipe in {type_.kinds[0].name: name for name, type_ in RECIPES.items()}.items():
        shutil.copytree(tiny_model(recipe), root / "models" / kind)

    settings = tiny_config(RUN | {"data.path": str(root / "data" / "captions")}, "retrieval")
    assert tiny_run("retrieval", tmp_path / "unbroken", settings) == 0
    with signalled(3):
        assert tiny_run("retrieval", root / "run", settings) == 143
    (root / "run" / "log.txt").unlink()
    vlp_jax.load(root / "run").index(root / "data" / "captions", root / "index")

    figures = ("step", "train/loss", "train/grad_norm", "train/loss_scale", "train/fill")
    models = ["run", *(f"models/{path.name}" for path in (root / "models").iterdir())]
    expected = {
        "data": {name: data_summary(root / "data" / name) for name in sets},
        "models": {name: model_summary(root / name) for name in models},
        "hits": hits(root),
        "settings": settings,
        "entries": [{key: entry[key] for key in figures} for entry in entries(tmp_path / "unbroken")],
    }
    (root / "expected.json").write_text(json.dumps(expected, indent=1))
    for path in (root / "expected.json", root / "run" / "config.json", root / "index" / "index.json"):
        path.write_text(path.read_text().replace(str(root), "/stored"))
    with tarfile.open(Path(__file__).with_name(f"{len(ARCHIVES) + 1}.tar.xz"), "x:xz") as archive:
        archive.add(root, ".")
