"""Indexing and searching, from the command line and from Python."""

import dataclasses
import html.parser
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import vlp_jax
from vlp_jax import cli, outputs
from vlp_jax.data.store import Dataset
from vlp_jax.errors import UserError
from vlp_jax.search import Index
from vlp_jax.weights.folder import Model, read_model, save_model

NAMES = ["a.png", "b.JPG", "trip/ü 1.png", '<b>&".png', "e.png", "f.png"]
MARKUP = "<script>alert(1)</script> & the red dog, the big dog, the old dog, the wet dog"


class World:
    """Photos, a data set made of them, random models of both families, and an index of each source."""

    def __init__(self, root, picture, detector, tiny_model):
        self.root, self.photos, self.data = root, root / "my photos", root / "data"
        (self.photos / "trip").mkdir(parents=True)
        for seed, name in enumerate(NAMES):
            picture(seed).save(self.photos / name)
        (self.photos / "broken.jpg").write_text("no picture")
        self.captions = {
            f"the {word} dog": name
            for word, name in zip(["red", "blue", "big", "old", "wet", "sad"], NAMES, strict=True)
        }
        (root / "captions.json").write_text(json.dumps({name: text for text, name in self.captions.items()}))
        (root / "sentences.txt").write_bytes(f"\ufeffa red dog\r\n\r\n{MARKUP}\r\n".encode())
        options = ["--detector", detector, "--size=64", "--min-bb=2", "--max-bb=4"]
        assert command("prepare", root / "captions.json", "--images", self.photos, "--out", self.data, *options) == 0
        self.towers, self.cross = (
            tiny_model(name, {"data.path": str(self.data)}) for name in ("pretrain", "uniter_retrieval")
        )
        self.of_photos, self.of_data = root / "photo index", root / "data index"
        assert (
            command("index", self.towers, self.photos, "--out", self.of_photos, "--captions", root / "sentences.txt")
            == 0
        )
        self.model = vlp_jax.load(self.towers)
        self.index = self.model.index(self.data, self.of_data, approximate=True)
        self.paths = [self.photos / name for name in NAMES]


def command(*arguments):
    return cli.main(list(map(str, arguments)))


@pytest.fixture(scope="module")
def world(tmp_path_factory, picture, tiny_detr, tiny_model):
    return World(tmp_path_factory.mktemp("search"), picture, tiny_detr, tiny_model)


def results(capsys, *arguments):
    capsys.readouterr()
    assert command("search", *arguments, "--json") == 0
    return json.loads(capsys.readouterr().out)


def test_photos_and_their_data_set_give_the_models_own_ranking(world, capsys):
    scores = world.model.embed_images(world.paths) @ world.model.embed_texts(["a wet dog", "red"])[0]
    for index in (world.of_photos, world.of_data):
        found = results(capsys, index, "a wet dog", "--top=100")
        assert [Path(hit["path"]) for hit in found] == [world.paths[i] for i in np.argsort(-scores)]
        np.testing.assert_allclose([hit["score"] for hit in found], np.sort(scores)[::-1], atol=1e-4)
    assert "broken.jpg" in (world.of_photos / "skipped.csv").read_text()
    assert not list(world.root.glob("*.journal"))


def test_predict_reads_photos_as_their_data_set_holds_them(world, tiny_model, capsys):
    def predicted(*arguments):
        capsys.readouterr()
        assert command("predict", *arguments, "--json") == 0
        said = capsys.readouterr()
        return json.loads(said.out), said.err

    captioner = tiny_model("oscar_caption", {"data.path": str(world.data), "max_gen_length": 5})
    (photos, warned), (stored, _) = (predicted(captioner, source) for source in (world.photos, world.data))
    assert "broken.jpg is left out" in warned and "no tags" not in warned
    found = {str(world.photos / row["image_id"]): (row["caption"], pytest.approx(row["conf"], 1e-4)) for row in stored}
    assert {row["image_id"]: (row["caption"], row["conf"]) for row in photos} == found

    rows, _ = predicted(world.towers, *world.paths[:2], "--text=a dog", "--text=red")
    scores = world.model.embed_images(world.paths[:2]) @ world.model.embed_texts(["a dog", "red"]).T
    np.testing.assert_allclose([row["score"] for row in rows], -np.sort(-scores).ravel(), atol=1e-4)


def test_re_ranking_orders_the_candidates_alone_by_the_cross_encoder(world, capsys):
    candidates = [hit.path for hit in world.index.search("a dog", top=4)]
    scores = vlp_jax.load(world.cross).score(["a dog"], candidates)
    for index in (world.of_photos, world.of_data):
        found = results(capsys, index, "a dog", "--top=2", "--depth=4", "--rerank", world.cross, "--rerank-weight=1")
        assert [Path(hit["path"]) for hit in found] == [candidates[i] for i in np.argsort(-scores)[:2]]
        np.testing.assert_allclose([hit["rerank_score"] for hit in found], np.sort(scores)[::-1][:2], atol=1e-4)


def test_a_re_ranker_without_a_tokeniser_takes_that_of_the_index(world, tmp_path):
    model = read_model(Path(world.cross))
    save_model(Model(dataclasses.replace(model.card, tokenizer=None), model.weights), tmp_path / "bare")
    assert world.index.search("a dog", 4, rerank=tmp_path / "bare") == world.index.search(
        "a dog", 4, rerank=world.cross
    )


def test_an_image_finds_captions_as_a_file_a_name_or_features(world, tmp_path):
    texts, regions = list(world.captions), world.model.regions_of(world.paths[2:3])[0]
    np.savez(tmp_path / "one.npz", features=regions.features_RD, boxes=regions.boxes_R4)
    scores = world.model.embed_texts(texts) @ world.model.embed_images([regions])[0]
    for image in (world.paths[2], NAMES[2], regions, tmp_path / "one.npz"):
        found = world.index.search_captions(image, top=3)
        assert [(hit.caption, hit.image) for hit in found] == [(texts[i], NAMES[i]) for i in np.argsort(-scores)[:3]]
    best = np.argmax(vlp_jax.load(world.cross).score(texts, [regions]))
    for image in (NAMES[2], world.paths[2]):
        assert world.index.search_captions(image, top=1, rerank=world.cross, rerank_weight=1)[0].caption == texts[best]


def test_approximate_search_is_exact_on_a_small_index(world, monkeypatch, tmp_path):
    found, expected = (world.index.search("a dog", top=9, approximate=flag) for flag in (True, False))
    assert [hit.image for hit in found] == [hit.image for hit in expected]
    monkeypatch.setitem(sys.modules, "faiss", None)
    with pytest.raises(UserError, match="needs the faiss extra"):
        world.model.index(world.data, tmp_path / "index", approximate=True)


@pytest.mark.parametrize("query", [[MARKUP], ["--image", NAMES[3]]])
def test_text_stays_text_on_a_page_that_needs_no_other_file(world, tmp_path, query):
    class Page(html.parser.HTMLParser):
        text, tags, sources = "", set(), []

        def handle_starttag(self, tag, attributes):
            self.tags.add(tag)
            self.sources += [value for key, value in attributes if key in ("src", "href")]

        def handle_data(self, data):
            self.text += data

    assert command("search", world.of_photos, *query, "--html", tmp_path / "page.html") == 0
    (page := Page()).feed((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert MARKUP in page.text and NAMES[3] in page.text and "script" not in page.tags
    assert len(page.sources) == (len(NAMES) if len(query) == 1 else 1)
    assert all(source.startswith("data:image/jpeg") for source in page.sources)


def test_a_text_that_looks_like_a_home_folder_gets_its_page(world, tmp_path):
    assert command("search", world.of_photos, f"~{MARKUP}", "--html", tmp_path / "page.html") == 0
    assert (tmp_path / "page.html").read_text(encoding="utf-8").count("data:image/jpeg") == len(NAMES)


def test_an_index_outlives_its_model_and_can_be_moved(world, tmp_path, capsys):
    model = shutil.copytree(world.towers, tmp_path / "model")
    data = shutil.copytree(world.data, tmp_path / "data")
    assert command("index", model, data, "--out", tmp_path / "index", "--split=train") == 0
    shutil.rmtree(model)
    data.rename(tmp_path / "moved")
    assert len(results(capsys, tmp_path / "index", "a dog")) == len(Dataset(world.data).splits["train"])
    assert command("search", tmp_path / "index", "a dog", "--rerank", world.cross) == 2
    assert "give its place with --data" in capsys.readouterr().err
    assert results(capsys, tmp_path / "index", "a dog", "--rerank", world.cross, "--data", tmp_path / "moved")
    assert results(capsys, shutil.copytree(world.of_photos, tmp_path / "copy"), "a dog", "--rerank", world.cross)


def test_a_failure_leaves_no_index_and_keeps_the_detectors_work(world, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("vlp_jax.inference.storage.IndexManifest.save", lambda *_: open("/dev/null/full", "w"))  # noqa: PTH123, SIM115
        with pytest.raises(OSError):
            world.model.index(world.photos, tmp_path / "index")
    assert [path.name for path in tmp_path.iterdir()] == ["index.journal"]
    shutil.copytree(tmp_path / "index.journal", tmp_path / "volume" / "vlp-unfinished.journal")

    def publish(draft, target, real=outputs.publish):
        return open("/dev/null/full", "w") if target.name == "index" else real(draft, target)  # noqa: PTH123

    def stream(self, images):
        assert not list(images)
        return ()

    monkeypatch.setattr("vlp_jax.prepare.detr.DetrDetector.stream", stream)
    with monkeypatch.context() as last_step, pytest.raises(OSError):
        last_step.setattr(outputs, "publish", publish)
        world.model.index(world.photos, tmp_path / "index")
    for out in ("index", "volume"):
        assert len(world.model.index(world.photos, tmp_path / out)) == len(NAMES)
    assert not (tmp_path / "index.journal").exists()
    assert {path.name for path in (tmp_path / "volume").iterdir()} == {p.name for p in (tmp_path / "index").iterdir()}


def test_an_update_keeps_each_photos_regions_and_a_reader_keeps_the_old_ones(world, tmp_path, picture):
    photos = shutil.copytree(world.photos, tmp_path / "photos")
    old = world.model.index(photos, tmp_path / "index")
    (photos / "a.png").unlink()
    (photos / "e.png").rename(photos / "0.png")
    picture(20).save(photos / "c.png")
    new, cross = world.model.index(photos, tmp_path / "index"), vlp_jax.load(world.cross)
    for index, folder in ((new, photos), (old, world.photos)):
        hits = index.search("a dog", rerank=cross, rerank_weight=1)
        expected = cross.score(["a dog"], [folder / hit.image for hit in hits])
        np.testing.assert_allclose([hit.rerank_score for hit in hits], expected, atol=1e-4)
        assert len(hits) == len(NAMES)


def test_more_splits_are_added_to_an_index_of_a_data_set_and_stay_chosen(world, tmp_path, messages):
    splits = {name: len(split) for name, split in Dataset(world.data).splits.items()}
    world.model.index(world.data, tmp_path / "index", splits="test")
    assert len(world.model.index(world.data, tmp_path / "index")) == splits["test"]
    assert "is up to date" in messages.text
    index = world.model.index(world.data, tmp_path / "index", splits=list(splits))
    assert f"{len(NAMES) - splits['test']} added, 0 updated, 0 removed" in messages.text
    for search in (lambda one: one.search("a dog", rerank=world.cross), lambda one: one.search_captions(NAMES[0])):
        found, expected = search(index), search(world.index)
        assert [(hit.image, hit.caption) for hit in found] == [(hit.image, hit.caption) for hit in expected]
    world.model.index(world.data, tmp_path / "other", splits="test")
    with pytest.raises(UserError, match="Check --split, or give --prune"):
        world.model.index(world.data, tmp_path / "other", splits="train")


def test_only_the_changed_images_of_a_data_set_are_encoded(make_dataset, tiny_model, tmp_path, messages):
    model = vlp_jax.load(tiny_model("pretrain"))
    data = shutil.copytree(make_dataset(train=10), tmp_path / "data")
    model.index(data, tmp_path / "index", splits="train")
    shutil.rmtree(data)
    shutil.copytree(make_dataset(train=13), data)
    found = model.index(data, tmp_path / "index").search("a dog", 99)
    assert "Encoding 3 images" in messages.text and "3 added, 0 updated, 0 removed" in messages.text
    expected = model.index(data, tmp_path / "fresh", splits="train").search("a dog", 99)
    assert {hit.image: hit.score for hit in found} == pytest.approx({h.image: h.score for h in expected}, abs=1e-4)


def test_similar_images_are_found_from_a_file_or_a_name(world, capsys):
    vectors = world.model.embed_images(world.paths)
    for query in (world.paths[2], NAMES[2]):
        found = results(capsys, world.of_photos, "--like", query)
        expected = dict(zip(NAMES, vectors @ vectors[2], strict=True))
        assert {hit["image"]: hit["score"] for hit in found} == pytest.approx(expected, abs=1e-3)


def test_moved_pictures_are_missed_and_can_be_named(world, tmp_path, messages):
    index = shutil.copytree(world.of_data, tmp_path / "index")
    manifest = json.loads((index / "index.json").read_text())
    manifest["source"]["pictures"] = "/gone"
    (index / "index.json").write_text(json.dumps(manifest))
    assert Index(index).picture(NAMES[0]) is None and "no longer in /gone" in messages.text
    assert Index(index, images=world.photos).picture(NAMES[0]) == world.paths[0]


def test_python_callers_may_give_any_iterable_and_are_told_of_wrong_types(world, tmp_path, messages):
    assert world.model.embed_images(iter(world.paths[:2])).shape == (2, world.model.width)
    assert world.model.embed_texts([]).shape == (0, world.model.width)
    with pytest.raises(UserError, match="its vocabulary lacks most of the words"):
        world.model.embed_texts(["\N{DOG}"])
    faults = {
        "The texts are one str": lambda: world.model.embed_texts("a dog"),
        "Text 2 is a float": lambda: world.model.embed_texts(["a dog", float("nan")]),
        "Image 1 is a list": lambda: world.model.embed_images([[0, 0, 0]]),
        "The source is a list": lambda: world.model.index(world.paths, tmp_path / "index"),
        "a dog are not a file": lambda: world.model.index(world.data, tmp_path / "index", captions="a dog"),
        "The query is a list": lambda: world.index.search(["a", "b"]),
        "rerank is a Retriever": lambda: world.index.search("a dog", rerank=world.model),
    }
    for message, call in faults.items():
        with pytest.raises(UserError, match=message):
            call()


def test_the_originals_stores_can_be_indexed(tiny_model, tmp_path):
    stores = Path(__file__).parents[1] / "golden" / "uniter" / "data"
    model = vlp_jax.load(tiny_model("pretrain", {"data.path": str(stores), "tokenizer": str(stores / "vocab.txt")}))
    index = model.index(stores, tmp_path / "index")
    assert len(index.search_captions(index.search("a dog")[0].image, top=100)) == 9
    with pytest.raises(UserError, match="bottom-up-attention, which cannot be made from photos"):
        model.index(tmp_path, tmp_path / "other")
    (of_stores,), (of_files,) = (
        one.search("a dog", 1) for one in (index, model.index(stores / "npz", tmp_path / "npz"))
    )
    assert of_files.image.startswith("flickr30k/") and of_stores.path is of_files.path is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["search", "{of_data}"], "Give one query"),
        (["search", "{of_data}", " "], "The query is empty"),
        (["search", "{of_data}", "a" * 10_001], "Shorten it to 10,000"),
        (["search", "{of_data}", "a", "--top=0"], "--top is 0"),
        (["search", "{of_data}", "a", "--html", "{photos}/a.png"], "ends in .html"),
        (["search", "{of_data}", "--image=absent.jpg"], "neither a file nor an image of"),
        (["search", "{of_data}", "--image={photos}/broken.jpg"], "broken.jpg cannot be read"),
        (["search", "{of_data}", "a", "--rerank={towers}"], "a uniter or oscar model is needed"),
        (["search", "{of_photos}", "dog", "--approximate"], "Index again with --approximate"),
        (["search", "{photos}", "a"], "is not an index"),
        (["index", "{cross}", "{photos}", "--out={root}/new"], "model is needed here"),
        (["index", "{towers}", "{photos}", "--out={root}/new", "--channels=rgb"], "--channels is for clips"),
        (["predict", "{of_data}", "a.jpg"], "is an index"),
        (["index", "{towers}", "{photos}", "--out={data}"], "already exists, and is not an index"),
        (["index", "{towers}", "{photos}", "--out={root}/new", "--split=test"], "Leave out --split"),
        (["index", "--out={root}/new"], "No source is given"),
        (["search", "{of_data}", "a", "--like=a.png"], "Give one query"),
        (["search", "{of_data}", "a", "--rerank={cross}", "--rerank-weight=2"], "--rerank-weight is 2.0. Give 0 to 1"),
        (["search", "{of_data}", "a", "--rerank-weight=1"], "Name that too"),
        (["search", "{of_data}", "--like=a.png", "--rerank={cross}"], "--like has no text"),
        (["search", "{of_data}", "--like=absent.jpg"], "neither a file nor an image of"),
        (["index", "{towers}", "{root}/absent", "--out={root}/new"], "absent does not exist"),
        (["index", "{towers}", "{towers}", "--out={root}/new"], "holds no pictures"),
        (["index", "{towers}", "{data}", "--out={root}/new", "--split=tset"], "Did you mean test?"),
    ],
)
def test_a_fault_is_one_message(world, capsys, arguments, message):
    assert command(*(argument.format(**vars(world)) for argument in arguments)) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not (world.root / "new").exists()


@pytest.mark.parametrize(
    ("file", "contents", "message"),
    [
        ("images-1.f32", "short", "images-1.f32 is missing or damaged"),
        ("images-1.array_record", "junk", "images-1.array_record is missing or damaged"),
        ("index.json", '{"format": "vlp_jax.index", "version": 1}', "index.json is missing or damaged"),
        ("index.json", '{"format": "vlp_jax.index", "version": 2}', "index.json is missing or damaged"),
        ("index.json", '{"format": "vlp_jax.index", "version": 3}', "Upgrade vlp-jax"),
    ],
)
def test_a_damaged_index_is_named(world, tmp_path, file, contents, message):
    (shutil.copytree(world.of_data, tmp_path / "copy") / file).write_text(contents)
    with pytest.raises(UserError, match=message):
        vlp_jax.load(tmp_path / "copy").search("a dog")
