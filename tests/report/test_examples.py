"""A report's examples and pictures, and that users' text stays text."""

import base64
import io
import json
import os
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

from tests.report.pages import parsed, report, write_run
from vlp_jax.data.regions import FeatureInfo, Regions
from vlp_jax.data.store import DatasetWriter, StoredExample

MARKUP = """</style></title></svg>"'><script>document.title='ran'</script><img src=x onerror=alert(1)> &amp; <!--"""
COLOURS = {"red ü.png": (200, 0, 0), "trip/blue.png": (0, 0, 200)}


def tables_with(text):
    """Return a row of every kind, by recipe and table, with `text` wherever a user's can stand."""
    hit = {"image": text, "score": 1, "right": True}
    span = {"from": 0, "to": 1, "polarity": text}
    head = {"label": text, "predicted": f"{text}!", "probability": 0.5}
    idiom = {"idiom": text, "context": text, "heads": {text: head}, "pieces": [text, text], "merges": [0]}
    return {
        "pretrain": {
            "text_to_image": [{"caption": text, "image": text, "rank": 1, "found": [hit]}],
            "image_to_text": [{"image": text, "rank": None, "found": [hit | {"caption": text, "score": None}]}],
            "mlm": [{"image": None, "words": [text], "targets": [head | {"word": 0}]}],
        },
        "oscar_caption": {"captions": [{"image": text, "caption": text, "confidence": 0.5, "references": [text]}]},
        "mabsa_finetune": {"aspects": [{"image": text, "words": [text, text], "aspects": [span], "labels": []}]},
        "affection": {"idioms": [idiom]},
        "mine": {"mine": [{text: text, "more": [text]}]},
    }


def page_with(text, folder):
    """Return the report of two runs of each recipe, with `text` also in their names, settings and figures."""
    name = text.replace("/", "")
    runs = [
        write_run(folder / name / (recipe + end), tables=tables, recipe=recipe, **{"init": text + end, text: text})
        for recipe, tables in tables_with(text).items()
        for end in ("a", name)
    ]
    with (runs[0] / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 30, f"train/{text}": 1}) + "\n")
    return report(folder / "page.html", *runs)


def shape(page):
    return [(node.name, sorted(node.attributes)) for node in page.all()]


def colour(image):
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(image.attributes["src"].partition(",")[2]))))
    return pytest.approx(tuple(pixels.mean((0, 1))), abs=12)


def test_markup_stays_text(tmp_path):
    page, harmless = page_with(MARKUP, tmp_path / "1"), page_with("words", tmp_path / "2")
    assert shape(page) == shape(harmless)
    assert len(page.all(".example")) == 14 and all(MARKUP in card.text for card in page.all(".example"))
    assert len(page.all(".plain")) == 2
    places = [node.attributes[key] for node in page.all() for key in ("src", "href") if key in node.attributes]
    assert all(place.startswith(("#", "data:")) for place in places) and "url(" not in page.all("style")[0].text


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_takes_markup_for_text_too(tmp_path):
    page = page_with(MARKUP, tmp_path)
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = [
        "--headless",
        "--no-first-run",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        *(f"--disable-{q}" for q in quiet),
    ]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0), "--dump-dom"]
    command = ["chromium", *flags, (tmp_path / "page.html").as_uri()]
    seen = parsed(subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode())
    assert shape(seen) == shape(page) and seen.text.strip() == page.text.strip()


def test_text_that_is_long_or_not_unicode(tmp_path):
    row = {"image": "a\0\udcff", "caption": "\udcff" + "long " * 10_000, "confidence": None, "references": []}
    run = write_run(tmp_path / "run", tables={"captions": [row]}, recipe="oscar_caption")
    page = report(tmp_path / "a.html", run, "--images", tmp_path)
    (caption,) = page.all(".lead")
    assert caption.text.startswith("?long") and caption.text.endswith("…") and len(caption.text) < 1000


def test_spans_and_trees(tmp_path):
    spans = [{"from": 1, "to": 3, "polarity": "POS"}, {"from": 4, "to": 5, "polarity": "NEG"}]
    post = {"image": None, "words": ["love", "New", "York", "not", "Rome"], "aspects": spans, "labels": spans[:1]}
    idiom = {"idiom": "abcd", "context": None, "heads": {}, "pieces": [*"abcd"], "merges": [1, 1, 0]}
    write_run(tmp_path / "posts", tables={"aspects": [post]}, recipe="mabsa_finetune")
    write_run(tmp_path / "idioms", tables={"idioms": [idiom]}, recipe="affection")
    page = report(tmp_path / "a.html", tmp_path)
    marks = [(mark.text, mark.attributes["class"]) for mark in page.all("mark")]
    assert marks == [("New YorkPOS", "good"), ("RomeNEG", "bad"), ("New YorkPOS", "good")]
    assert [node.text for node in page.all(".node")] == ["abcd", "bcd", "bc"]
    assert ".node > span" in page.all("style")[0].text


@pytest.mark.parametrize(
    ("recipe", "table"),
    [
        ("retrieval", "text_to_image"),
        ("uniter_retrieval", "text_to_image"),
        ("oscar_retrieval", "text_to_image"),
        ("clip4mc", "text_to_image"),
        ("uniter_pretrain", "mlm"),
        ("mabsa_pretrain", "mlm"),
    ],
)
def test_a_shared_card_serves_each_system_that_lists_it(tmp_path, recipe, table):
    run = write_run(tmp_path / "run", tables={table: tables_with("a")["pretrain"][table]}, recipe=recipe)
    page = report(tmp_path / "a.html", run)
    assert len(page.all(".chip")) == 1 and not page.all(".plain")


@pytest.mark.parametrize(
    ("recipe", "row", "text"),
    [
        ("mine", {"words": ["a"], "image": None, "targets": []}, 'words ["a"]image nulltargets []'),
        ("pretrain", {"found": 3}, "found 3"),
        ("pretrain", [1], " [1]"),
    ],
    ids=["a recipe of no system", "not what its card expects", "not an object"],
)
def test_any_other_row_is_shown_field_by_field(tmp_path, recipe, row, text):
    page = report(tmp_path / "a.html", write_run(tmp_path / "run", tables={"rows": [row]}, recipe=recipe))
    assert [card.text for card in page.all(".plain")] == [text]


def test_a_further_evaluation_has_the_cards_of_its_own_recipe(tmp_path):
    run = write_run(tmp_path / "run", recipe="pretrain")
    write_run(run / "evaluations" / "other", tables=tables_with("a")["oscar_caption"], recipe="oscar_caption")
    assert [caption.text for caption in report(tmp_path / "a.html", run).all(".lead")] == ["a"]


def test_photos_come_from_the_data_sets_folder_or_from_the_flag(tmp_path, capsys):
    for name, rgb in COLOURS.items():
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (900, 600), rgb).save(tmp_path / "photos" / name)
    (tmp_path / "photos" / "broken.png").write_text("no picture")
    writer, regions = DatasetWriter(tmp_path / "data", FeatureInfo("mine", 1, 0), ""), np.ones((1, 4))
    writer.write_shard("val", 0, [StoredExample("a", Regions(regions[:, :1], regions, None, ()), {"a": "a"})])
    writer.finish({"val": 1}, str(tmp_path / "photos"))
    hits = [{"image": name, "score": 1, "right": name == "trip/blue.png"} for name in (*COLOURS, "broken.png")]
    tables = {"text_to_image": [{"caption": "blue", "image": "trip/blue.png", "rank": 2, "found": hits}]}
    run = write_run(tmp_path / "run", tables=tables, data=tmp_path / "data", recipe="retrieval")
    out = tmp_path / "a.html"
    red, blue = COLOURS.values()

    page = report(out, run)
    assert [colour(image) for image in page.all("img")] == [blue, red, blue]
    assert colour(page.all("figure.right")[0].all("img")[0]) == blue and "not an image" in page.all(".absent")[0].text
    assert not capsys.readouterr().err

    (tmp_path / "photos").rename(tmp_path / "moved")
    assert [place.text for place in report(out, run).all(".absent")] == ["trip/blue.png", *COLOURS, "broken.png"]
    assert "Name their folder with --images" in capsys.readouterr().err
    assert len(report(out, run, "--images", tmp_path / "moved").all("img")) == 3


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("flickr30k_000000002216.npz", "2216.jpg"),
        ("coco_val2014_000000391895.npz", "COCO_val2014_000000391895.jpg"),
        ("391895", "train2014/COCO_train2014_000000391895.jpg"),
        ("391895", "000000391895.jpg"),
        ("dog.npz", "Dog.PNG"),
    ],
)
def test_a_photo_is_found_by_the_name_that_an_original_gives_it(tmp_path, name, file):
    (path := tmp_path / "photos" / file).parent.mkdir(parents=True)
    Image.new("RGB", (9, 9)).save(path)
    rows = [{"image": one, "caption": "a", "confidence": 1, "references": []} for one in (name, "my_2216.jpg")]
    run = write_run(tmp_path / "run", tables={"captions": rows}, recipe="oscar_caption")
    page = report(tmp_path / "a.html", run, "--images", tmp_path / "photos")
    assert [image.attributes["alt"] for image in page.all("img")] == [name]


def test_clips_come_from_the_data_set_or_from_their_videos(tmp_path, make_clips, write_video):
    write_video(
        tmp_path / "a.mp4", np.repeat(np.uint8([[0, 0, 0], [0, 200, 0]]), 20 * 32 * 32, 0).reshape(40, 32, 32, 3)
    )
    hits = [{"image": "a.mp4#t=2.5,4", "score": 1, "right": False}]
    tables = {"text_to_video": [{"caption": "a", "image": "val3", "rank": 2, "found": hits}]}
    run = write_run(tmp_path / "run", tables=tables, data=make_clips(), recipe="clip4mc")
    noise, green = report(tmp_path / "a.html", run, "--videos", tmp_path).all("img")
    assert colour(noise) == (127, 127, 127) and colour(green) == (0, 200, 0)


def test_predictions_that_are_gone_are_named(tmp_path):
    run = write_run(tmp_path / "run", tables=tables_with("a")["pretrain"], recipe="pretrain")
    (run / "predictions" / "val.mlm.jsonl").unlink()
    page = report(tmp_path / "a.html", run)
    assert "val.mlm.jsonl cannot be read" in page.all(".problem")[0].text and len(page.all(".example")) == 2
