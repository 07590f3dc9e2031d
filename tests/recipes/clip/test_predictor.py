"""A plain CLIP or SigLIP in use: vectors, zero-shot classification, videos, and what it indexes."""

import json
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

import vlp_jax
from tests.made_up_clip import write_clip, write_siglip
from vlp_jax import cli
from vlp_jax.data.captions.pictures import open_pictures
from vlp_jax.errors import UserError
from vlp_jax.prepare.images import read_image
from vlp_jax.prepare.videos import Video
from vlp_jax.search import ClipModel, VideoModel

TEXTS = ["a red square", "a dog", "the blue cat"]
FLAGS = [f"--text={text}" for text in TEXTS]
PHOTOS = ["0.jpg", "1.png", "2.png", "3.gif", "trip/4.jpg"]


@pytest.fixture(scope="module", params=[write_clip, write_siglip], ids=["clip", "siglip"])
def model(request, tmp_path_factory):
    return vlp_jax.load(request.param(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    return vlp_jax.load(write_siglip(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def phone(tmp_path_factory, picture, write_video):
    """A folder of photos, a video of one clip and one of three, and a bad file of each kind."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("phone")
    (folder / "trip").mkdir()
    for seed, name in enumerate(PHOTOS):
        picture(seed).save(folder / name)
    for name, count in (("short.mp4", 3), ("trip/long.mp4", 24)):
        frames = rng.integers(256, size=(count, 2, 3, 3), dtype="u1").repeat(16, 1).repeat(16, 2)
        write_video(folder / name, frames, rate=1)
    for name in ("bad.jpg", "bad.mov", "log.json"):
        (folder / name).write_text("neither")
    return folder


def printed(capsys, *arguments):
    capsys.readouterr()
    assert cli.main([*map(str, arguments), "--json"]) == 0
    said = capsys.readouterr()
    return json.loads(said.out), said.err


def test_paths_and_pillow_images_give_the_same_unit_vectors_in_any_company(model, phone):
    assert isinstance(model, ClipModel) and isinstance(model, VideoModel)
    paths = [phone / name for name in PHOTOS]
    vectors = model.embed_images(iter(paths))
    assert (vectors.shape, vectors.dtype) == ((5, model.width), np.float32) and len(np.unique(vectors[:, 0])) == 5
    np.testing.assert_allclose(np.linalg.norm([*vectors, *model.embed_texts(TEXTS)], axis=1), 1, atol=1e-5)
    with Image.open(paths[1]) as opened:
        np.testing.assert_allclose(model.embed_images([opened, str(paths[3]), opened]), vectors[[1, 3, 1]], atol=1e-5)
    assert model.embed_images([]).shape == model.embed_texts([]).shape == (0, model.width)


@pytest.mark.torch
def test_scores_are_the_logits_of_transformers(model, phone):
    import torch
    import transformers

    from vlp_jax.backbones.clip.inputs import token_rows

    images = [read_image(phone / name, None) for name in PHOTOS]
    pixels = transformers.AutoImageProcessor.from_pretrained(model.name)(images, return_tensors="pt").pixel_values
    ids = torch.tensor(token_rows(model.model.card.clip_tokenizer, TEXTS, model.config)).long()
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(model.name)(ids, pixels).logits_per_image
    np.testing.assert_allclose(model.score_all(TEXTS, [phone / name for name in PHOTOS]), expected, atol=1e-3)


def test_predict_classifies_a_folders_photos_and_follows_its_videos(model, phone, capsys):
    rows, warned = printed(capsys, "predict", model.name, phone, *FLAGS)
    assert "bad.jpg is left out" in warned and "bad.mov is left out" in warned
    cosines = model.embed_images(phone / name for name in PHOTOS) @ model.embed_texts(TEXTS).T
    for name, scores in zip(PHOTOS, model.scale * cosines + model.bias, strict=True):
        found = [row for row in rows if row.get("image_id") == str(phone / name)]
        order = np.argsort(-scores)
        assert [row["text"] for row in found] == [TEXTS[number] for number in order]
        np.testing.assert_allclose([row["score"] for row in found], scores[order], atol=1e-4)
        softmax = np.exp(scores) / np.exp(scores).sum()
        np.testing.assert_allclose([row["probability"] for row in found], softmax[order], atol=1e-4)
    last = [row for row in rows if row.get("video") == str(phone / "short.mp4")][-1]
    whole = model.score_all(TEXTS, [phone / "short.mp4", phone / PHOTOS[0]])
    np.testing.assert_allclose([scored["score"] for scored in last["scores"]], whole[0], atol=1e-4)
    np.testing.assert_allclose(whole[1], model.scale * cosines[0] + model.bias, atol=1e-4)

    assert cli.main(["predict", model.name, str(phone / PHOTOS[0]), str(phone / "short.mp4"), *FLAGS]) == 0
    assert [line.count("\t") for line in capsys.readouterr().out.splitlines()] == [3] * 3 + [4] * 3 * model.frames


def test_a_still_clip_is_its_photo_and_each_window_is_its_clip(model, phone):
    still = np.random.default_rng(0).integers(256, size=(*model.frame_size, 3), dtype=np.uint8)
    photo, clip = model.embed_media([Image.fromarray(still), np.stack([still] * 7)])
    np.testing.assert_allclose(photo, clip, atol=1e-5)
    line = model.timeline(phone / "trip/long.mp4", TEXTS)
    frames = Video.open(phone / "trip/long.mp4").clip(None, None, 12, model.frame_size)
    clips = [frames[max(0, end - model.frames) : end] for end in range(1, 13)]
    np.testing.assert_allclose(line.scores, model.score_all(TEXTS, clips), atol=1e-4)


def test_a_caller_may_set_the_frames_and_the_length_of_a_clip(siglip, phone, monkeypatch):
    monkeypatch.setattr(siglip, "frames", 12)
    monkeypatch.setattr(siglip, "seconds", 24.0)
    line = siglip.timeline(phone / "trip/long.mp4", TEXTS)
    assert (len(line.ends), line.starts[-1]) == (12, 0)
    np.testing.assert_allclose(line.scores[-1:], siglip.score_all(TEXTS, [phone / "trip/long.mp4"]), atol=1e-4)


def test_the_reward_is_that_of_the_latest_frames_after_black_ones(model):
    frames = np.random.default_rng(0).integers(256, size=(6, 3, *model.frame_size, 3), dtype=np.uint8)
    reward, seen = model.reward(TEXTS, TEXTS), np.zeros((3, model.frames, *model.frame_size, 3), np.uint8)
    for new in frames:
        seen = np.concatenate([seen[:, 1:], new[:, None]], axis=1)
        weights = np.exp(model.score_all(TEXTS, seen))
        expected = (weights.diagonal() / weights.sum(1) - 1 / 3).clip(0)
        np.testing.assert_allclose(reward.step(new), expected, atol=1e-4)
    assert expected.max() > 0


def test_photos_and_videos_share_an_index(model, phone, tmp_path, capsys):
    index = model.index(phone, tmp_path / "index")
    clips = ["short.mp4", *(f"trip/long.mp4#t={start},{start + 8}" for start in (0, 8, 16))]
    names = [*PHOTOS, *clips]
    vectors = model.embed_media(phone / name for name in names)
    hits = index.search(TEXTS[0], 99)
    expected = dict(zip(names, vectors @ model.embed_texts(TEXTS)[0], strict=True))
    assert {hit.image: hit.score for hit in hits} == pytest.approx(expected, abs=1e-4)
    assert {(hit.path, hit.start) for hit in hits} >= {(phone / "trip/long.mp4", 8), (phone / "0.jpg", None)}

    for number, query in ((1, "1.png"), (1, phone / "1.png"), (7, clips[2]), (7, phone / clips[2])):
        rows, _ = printed(capsys, "search", tmp_path / "index", "--like", query, "--html", tmp_path / "page.html")
        assert [row["rank"] for row in rows] == list(range(1, 10)) and rows[0]["image"] == names[number]
        expected = dict(zip(names, vectors @ vectors[number], strict=True))
        assert {row["image"]: row["score"] for row in rows} == pytest.approx(expected, abs=1e-4)
        assert (tmp_path / "page.html").read_text().count("data:image/jpeg") == 10
    mean = vectors[6:].mean(0)
    best = max(vectors @ mean) / np.linalg.norm(mean)
    assert index.search_like("trip/long.mp4")[0].score == pytest.approx(best, abs=1e-4)
    assert index.search_like(read_image(phone / "2.png", None))[0].image == "2.png"


def test_a_data_set_is_indexed_with_its_captions_and_classified(siglip, phone, tiny_detr, tmp_path, capsys):
    rows = [{"image": name, "caption": TEXTS[number % 3]} for number, name in enumerate(PHOTOS)]
    photos = shutil.copytree(phone, tmp_path / "photos")
    data = vlp_jax.prepare(rows, out=tmp_path / "data", images=photos, detector=tiny_detr, size=32, verbose=False)
    shutil.rmtree(photos)
    index = siglip.index(data, tmp_path / "index")
    train = open_pictures(str(data)).split("train")
    vector = siglip.embed_images([read_image(train.file(1), None)])[0]
    expected = {row["image"]: vector @ siglip.embed_texts([row["caption"]])[0] for row in rows}
    hits = index.search_captions(train.names()[1])
    assert {hit.image: hit.score for hit in hits} == pytest.approx(expected, abs=1e-4)
    assert {hit.image: hit.caption for hit in hits} == {row["image"]: row["caption"] for row in rows}
    found, _ = printed(capsys, "predict", siglip.name, data, "--split=train", FLAGS[0])
    assert [row["image_id"] for row in found] == train.names()
    assert found[1]["score"] == pytest.approx(siglip.scale * vector @ siglip.embed_texts(TEXTS)[0] + siglip.bias, 1e-4)


def test_a_data_set_of_clips_of_another_size_is_indexed(model, make_clips, tmp_path):
    index = model.index(make_clips(), tmp_path / "index", splits="val")
    assert len(index) == 7 and {hit.image for hit in index.search_captions("val3", 99)} == {f"val{i}" for i in range(7)}


def test_without_the_video_extra_the_photos_are_still_served(siglip, phone, tmp_path, monkeypatch, capsys):
    whole = len(siglip.index(phone, tmp_path / "earlier"))
    monkeypatch.setitem(sys.modules, "av", None)
    assert len(siglip.index(phone, tmp_path / "index")) == len(PHOTOS)
    assert "needs the video extra" in (tmp_path / "index" / "skipped.csv").read_text()
    assert len(siglip.index(phone, tmp_path / "earlier")) == whole
    rows, warned = printed(capsys, "predict", siglip.name, phone, FLAGS[0])
    assert len(rows) == len(PHOTOS) and "without the video extra" in warned
    monkeypatch.undo()
    assert len(siglip.index(phone, tmp_path / "index")) == whole


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["0.jpg"], "Give a photo, and its possible classes"),
        (["0.jpg", "absent.jpg", *FLAGS], "absent.jpg does not exist"),
        (["0.jpg", "bad.jpg", *FLAGS], "bad.jpg cannot be read"),
        (["bad.mov", *FLAGS], "bad.mov cannot be read"),
        (["0.jpg", "--plot=a.svg", *FLAGS], "are for videos"),
        (["0.jpg", "short.mp4", "--window=0", *FLAGS], "--window is 0"),
        (["trip", "--split=val", *FLAGS], "Leave out --split"),
    ],
)
def test_a_fault_is_one_message_and_no_result(siglip, phone, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(phone)
    assert cli.main(["predict", siglip.name, *arguments]) == 2
    said = capsys.readouterr()
    assert not said.out and message in said.err.splitlines()[-1]


def test_python_callers_are_told_of_wrong_types_and_cut_texts(siglip, phone, messages):
    for images, message in (("a.jpg", "Give a list"), ([[0, 0, 0]], "Image 1 is a list")):
        with pytest.raises(UserError, match=message):
            siglip.embed_images(images)
    with pytest.raises(UserError, match=r"bad\.jpg cannot be read"):
        siglip.embed_images([phone / "0.jpg", phone / "bad.jpg"])
    siglip.embed_texts(["a dog " * 30, "caf\udce9"] * 40)
    assert messages.text.count("longer ones are cut") == 1
