"""Adds an archive of what this code writes, once a format has changed: pytest tests/stored/write_archive.py"""

import json
import shutil
import tarfile
from pathlib import Path
from unittest import mock

import vlp_jax
from tests.conftest import WORDS
from tests.made_up_clip import write_siglip
from tests.made_up_encoders import encoder_folder, saved, unigram
from tests.stored.test_stored import ARCHIVES, data_summary, hits, model_summary, photo_hits
from tests.train.runs import entries, signalled
from vlp_jax.data.idioms.opening import open_idioms

RUN = {"steps": 6, "log_every": 1, "eval_every": 6, "keep.last": 1, "final_splits": ""}
FIGURES = ("step", "train/loss", "train/grad_norm", "train/fill")
DATA_OF = {  # A recipe of each system, and the data set that it reads.
    "clip": "pictures",
    "pretrain": "captions",
    "uniter_retrieval": "captions",
    "oscar_caption": "captions",
    "mabsa_finetune": "posts",
    "clip4mc": "clips",
    "affection": "idioms",
}
CHANGED = {  # The recipes that store something that no earlier archive has, each with the settings that bring it about.
    "pretrain": {"model.shortcut": True},
    "uniter_retrieval": {"model.shortcut": True, "mined_negatives": 2},
    "oscar_caption": {"model.rescoring_weight": 3, "model.tag_bonus": 1},
}


@mock.patch("vlp_jax.regiontext.shortcut._USUAL_WIDTH", 4)  # to keep the archive small
def test_write(tmp_path, make_dataset, make_posts, make_clips, make_pictures, tiny_config, tiny_model, tiny_run):
    root, idioms = tmp_path / "stored", open_idioms("demo:idioms").root
    sets = {"captions": make_dataset(train=12), "posts": make_posts(), "clips": make_clips((4, 4)), "idioms": idioms}
    sets["pictures"] = make_pictures()
    for name in {DATA_OF[recipe] for recipe in CHANGED}:
        shutil.copytree(sets[name], root / "data" / name)
    shutil.copytree(Path(make_pictures()).parent, root / "photos", ignore=shutil.ignore_patterns("set", "train*"))
    rows = [{"image": path.name, "caption": path.stem} for path in sorted((root / "photos").iterdir())]
    siglip = write_siglip(tmp_path / "siglip")
    vlp_jax.prepare(rows, root / "data" / "grid", images=root / "photos", detector=str(siglip), grid=1)
    vlp_jax.load(siglip).index(root / "photos", root / "photo-index")
    encoder = encoder_folder(tmp_path / "encoder", saved(unigram(WORDS), tmp_path / "hub"), "roberta")
    shutil.copytree(tiny_model("oscar_caption", {"init": encoder}), root / "models" / "roberta_captioner")

    runs = {}
    for recipe, further in CHANGED.items():
        data = DATA_OF[recipe]
        shutil.copytree(tiny_model(recipe), root / "models" / recipe)
        settings = tiny_config(RUN | further | {"data.path": str(root / "data" / data)}, recipe)
        if recipe == "clip":  # Its checkpoints then need the stored starting weights.
            settings |= {"image_freeze_layer": -2, "start_share": 0.25}
        assert tiny_run(recipe, tmp_path / recipe, settings) == 0
        unbroken = [{key: entry[key] for key in FIGURES if key in entry} for entry in entries(tmp_path / recipe)]
        with signalled(3):
            assert tiny_run(recipe, root / "runs" / recipe, settings) == 143
        (root / "runs" / recipe / "log.txt").unlink()
        runs[f"runs/{recipe}"] = {"recipe": recipe, "data": data, "settings": settings, "entries": unbroken}
    vlp_jax.load(root / "runs" / "pretrain").index(root / "data" / "captions", root / "index")

    models = [*runs, "photo-index/model", *(f"models/{path.name}" for path in sorted((root / "models").iterdir()))]
    expected = {
        "data": {path.name: data_summary(path) for path in (root / "data").iterdir()},
        "models": {name: model_summary(root / name) for name in models},
        "hits": hits(root),
        "photo_hits": photo_hits(root / "photo-index"),
        "runs": runs,
    }
    (root / "expected.json").write_text(json.dumps(expected, indent=1))
    for pattern in (
        "expected.json",
        "runs/*/config.json",
        "runs/*/eval_info.json",
        "*/index.json",
        "data/*/dataset.json",
    ):
        for path in root.glob(pattern):
            path.write_text(path.read_text().replace(str(root), "/stored").replace(str(tmp_path.parent), "/stored"))
    with tarfile.open(Path(__file__).with_name(f"{len(ARCHIVES) + 1}.tar.xz"), "x:xz") as archive:
        archive.add(root, ".")
