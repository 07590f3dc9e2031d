"""What a release wrote opens in every later one. Never change an archive here: write_archive.py adds another."""

import hashlib
import json
import shutil
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest

import vlp_jax
from tests.heads.own_heads import Classifier
from tests.train.runs import arguments, without_timings
from vlp_jax import catalogue, cli
from vlp_jax.data.clips.frames import decode_pixels
from vlp_jax.data.kinds import stored_kind
from vlp_jax.data.regions import Regions
from vlp_jax.data.store import Dataset
from vlp_jax.main import main
from vlp_jax.nn.parameters import shapes_of
from vlp_jax.search import Index
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.train.checkpoint.storage import saved_steps
from vlp_jax.train.distributed import mesh
from vlp_jax.weights.family import family_named

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))
QUERY = "a red dog"


def digest(arrays):
    return hashlib.sha256(b"".join(np.ascontiguousarray(array).tobytes() for array in arrays)).hexdigest()


def listing_summary(listing):
    """The archives expect posts, seconds and an idiom of every listing, with blanks for those that it lacks."""
    blanks = [[], 0.0, None, {}]
    posts, seconds, _, idiom = listing.details + blanks[len(listing.details) :]
    return [listing.name, listing.captions, posts, seconds, idiom]


def data_summary(folder):
    dataset, summary = Dataset(folder), {}
    for name, split in dataset.splits.items():
        listings = list(split.listings())
        payloads = [split.payload(number) for number, listing in enumerate(listings) if listing.payload_length]
        if stored_kind(dataset).name == "clips":
            arrays = map(decode_pixels, payloads)
        else:
            arrays = (a for r in map(Regions.decode, payloads) for a in (r.features_RD, r.boxes_R4, r.class_probs_RC))
        texts = [listing_summary(listing) for listing in listings]
        summary[name] = [
            digest(a for a in arrays if a is not None),
            hashlib.sha256(json.dumps(texts).encode()).hexdigest(),
        ]
        if split.pictures_fingerprint:
            summary[name].append(hashlib.sha256(b"".join(map(split.picture, range(len(split))))).hexdigest())
    return summary


def model_summary(name):
    model = load_model(str(name), catalogue.families())
    kind = family_named(model.card.kind, catalogue.families())
    assert model.weights.keys() == shapes_of(kind.build(kind.config_of(model.card))).keys()
    return [model.card.kind, model.card.tokenizer.fingerprint, digest(w for _, w in sorted(model.weights.items()))]


def hits(root):
    return {hit.image: hit.score for hit in Index(root / "index", data=str(root / "data" / "captions")).search(QUERY)}


def photo_hits(index):
    return {hit.image: hit.score for hit in Index(index).search(QUERY, top=100)}


def outputs(root, name):
    """What a model that answers, or a user's head, makes of a text with a picture of the data set of questions."""
    image = Regions.decode(Dataset(root / "data" / "questions").split("val").payload(0))
    if name.endswith("head"):
        return vlp_jax.load(root / name, head=Classifier)([QUERY], [image])[0].tolist()
    images = [[image], [image.first(1)]] if name.endswith("classify") else [[image]]
    return vlp_jax.load(root / name).probabilities([QUERY], *images)[0].tolist()


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: path.name)
def stored(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("stored")
    with tarfile.open(request.param) as archive:
        archive.extractall(root, filter="data")
    return root, json.loads((root / "expected.json").read_text())


def test_data_sets(stored):
    root, expected = stored
    assert {path.name: data_summary(path) for path in (root / "data").iterdir()} == expected["data"]


def test_model_folders_and_a_checkpoints_weights(stored):
    root, expected = stored
    assert {name: model_summary(root / name) for name in expected["models"]} == expected["models"]


def test_models_that_answer_and_users_heads(stored):
    root, expected = stored
    if "outputs" not in expected:
        pytest.skip("this archive's release had neither")
    for name, values in expected["outputs"].items():
        assert outputs(root, name) == pytest.approx(values, abs=1e-4), name


def test_an_index(stored):
    root, expected = stored
    assert hits(root) == pytest.approx(expected["hits"], abs=1e-4)


def test_an_index_of_a_folder_is_searched_and_updated(stored, tmp_path):
    root, expected = stored
    if "photo_hits" not in expected:
        pytest.skip("this archive's release could not update an index")
    index = shutil.copytree(root / "photo-index", tmp_path / "index")
    photos = shutil.copytree(root / "photos", tmp_path / "photos")
    assert photo_hits(index) == pytest.approx(expected["photo_hits"], abs=1e-4)
    shutil.copy(photos / "val0.png", photos / "copy.png")
    assert cli.main(["index", str(photos), "--out", str(index)]) == 0
    with_copy = expected["photo_hits"] | {"copy.png": expected["photo_hits"]["val0.png"]}
    assert photo_hits(index) == pytest.approx(with_copy, abs=1e-4)


def stopped_runs(expected):
    """What an archive says of each of its runs, by folder. The first archive has one run, and lists it on top."""
    return expected.get("runs") or {"run": expected | {"recipe": "retrieval", "data": "captions"}}


@pytest.mark.slow
def test_stopped_runs_go_on_as_they_would_have(stored, monkeypatch, tmp_path):
    root, expected = stored
    monkeypatch.setattr(mesh, "make_mesh", lambda real=mesh.make_mesh: real(1))
    for name, run in stopped_runs(expected).items():
        folder = shutil.copytree(root / name, tmp_path / name)
        assert saved_steps(folder)[-1] < run["settings"]["steps"]
        settings = run["settings"] | {"data.path": root / "data" / run["data"]}
        if jax.default_backend() != "cpu":  # The archives were written on a CPU, where `auto` meant float32.
            settings.setdefault("precision", "float32")
        assert main(arguments(run["recipe"], folder, settings)) == 0
        for found, entry in zip(without_timings(folder), run["entries"], strict=True):
            assert {key: found[key] for key in entry} == pytest.approx(entry, rel=0.01), name
