"""Adds an archive of what this code writes, once a format has changed: pytest tests/stored/write_archive.py"""

import contextlib
import json
import shutil
import tarfile
from pathlib import Path

import vlp_jax
from tests.heads.own_heads import Classifier
from tests.made_up_clip import write_siglip
from tests.stored.test_stored import ARCHIVES, data_summary, hits, model_summary, outputs, photo_hits
from tests.train.runs import entries, signalled
from vlp_jax.data.idioms.opening import open_idioms
from vlp_jax.data.questions.kind import KIND as QUESTIONS
from vlp_jax.data.questions.question import Question, stored_questions
from vlp_jax.data.regions import Regions
from vlp_jax.data.store import Dataset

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
    "oscar_pretrain": "captions",
    "uniter_vqa": "questions",
    "oscar_vqa": "questions",
    "uniter_classify": "pairs",
}
CHANGED = {  # The recipes that store something that no earlier archive has, each with the settings that bring it about.
    "uniter_vqa": {"exemplars.share": 0.5},
}
FOLDERS = ("pretrain", "oscar_pretrain", "oscar_vqa", "uniter_classify")  # A model folder is far smaller than a run.


def write_questions(out, captions, pairs):
    """Make a data set of questions out of one of captions. A caption's first word is its answer."""
    splits = {}
    for name, split in Dataset(Path(captions)).splits.items():
        listings, splits[name] = list(split.listings()), []
        for number, listing in enumerate(listings):
            second = listings[number - 1].name if pairs else None
            texts = dict(listing.captions).items()
            questions = [Question(key, text, {text.split()[0]: 0.9}, "other", second) for key, text in texts]
            splits[name].append(stored_questions(listing.name, Regions.decode(split.payload(number)), questions))
    return QUESTIONS.write(out, Dataset(Path(captions)).features, splits).root


def test_write(tmp_path, make_dataset, make_posts, make_clips, make_pictures, tiny_config, tiny_model, tiny_run):
    root, idioms = tmp_path / "stored", open_idioms("demo:idioms").root
    sets = {"captions": make_dataset(train=12), "posts": make_posts(), "clips": make_clips((4, 4)), "idioms": idioms}
    sets["pictures"] = make_pictures()
    sets |= {
        name: write_questions(tmp_path / name, sets["captions"], name == "pairs") for name in ("questions", "pairs")
    }
    for name in {DATA_OF[recipe] for recipe in (*CHANGED, *FOLDERS)}:
        shutil.copytree(sets[name], root / "data" / name)
    shutil.copytree(Path(make_pictures()).parent, root / "photos", ignore=shutil.ignore_patterns("set", "train*"))
    rows = [
        {"image": path.name, "question": "what?", "answer": path.stem} for path in sorted((root / "photos").iterdir())
    ]
    siglip = write_siglip(tmp_path / "siglip")
    vlp_jax.prepare(rows, root / "data" / "grid", images=root / "photos", detector=str(siglip), grid=1)
    vlp_jax.load(siglip).index(root / "photos", root / "photo-index")

    for recipe in FOLDERS:
        shutil.copytree(tiny_model(recipe, {"data.path": str(sets[DATA_OF[recipe]])}), root / "models" / recipe)

    runs = {}
    for recipe, further in CHANGED.items():
        data = DATA_OF[recipe]
        settings = tiny_config(RUN | further | {"data.path": str(root / "data" / data)}, recipe)
        if recipe == "clip":  # Its checkpoints then need the stored starting weights.
            settings |= {"image_freeze_layer": -2, "start_share": 0.25}
        assert tiny_run(recipe, tmp_path / recipe, settings) == 0
        unbroken = [{key: entry[key] for key in FIGURES if key in entry} for entry in entries(tmp_path / recipe)]
        with signalled(3):
            assert tiny_run(recipe, root / "runs" / recipe, settings) == 143
        (root / "runs" / recipe / "log.txt").unlink()
        runs[f"runs/{recipe}"] = {"recipe": recipe, "data": data, "settings": settings, "entries": unbroken}
    vlp_jax.load(root / "models" / "pretrain").index(root / "data" / "captions", root / "index")
    with contextlib.chdir(root):
        vlp_jax.fit(Classifier, {"init": "runs/uniter_vqa", "data.path": "data/captions"} | RUN, workdir="runs/head")
    (root / "runs" / "head" / "log.txt").unlink()

    models = [*runs, "photo-index/model", *(f"models/{recipe}" for recipe in FOLDERS)]
    applied = ["runs/uniter_vqa", "models/oscar_vqa", "models/uniter_classify", "runs/head"]
    expected = {
        "data": {path.name: data_summary(path) for path in (root / "data").iterdir()},
        "models": {name: model_summary(root / name) for name in models},
        "outputs": {name: outputs(root, name) for name in applied},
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
