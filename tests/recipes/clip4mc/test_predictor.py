"""A video model in use: vectors, rewards, scores over time, and search."""

import json

import numpy as np
import pytest

import vlp_jax
from vlp_jax.cli import main
from vlp_jax.errors import UserError
from vlp_jax.prepare.videos import Video

TEXTS = ["a dog", "the red ball $x$ <b>", "_a cat sits"]
SIZE, FRAMES = (8, 16), 5


@pytest.fixture(scope="module")
def folder(tiny_model):
    return tiny_model("clip4mc")


@pytest.fixture(scope="module")
def model(folder):
    return vlp_jax.load(folder)


@pytest.fixture(scope="module")
def videos(write_video, tmp_path_factory):
    """One of about the model's two seconds, one of three times that, and a bad one."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("videos")
    for name, count in (("short.mp4", 18), ("long.mp4", 60)):
        write_video(folder / name, rng.integers(256, size=(count, 2, 3, 3), dtype="u1").repeat(16, 1).repeat(16, 2))
    (folder / "bad.mp4").write_text("not a video")
    return folder


def test_the_reward_is_that_of_the_latest_frames_after_black_ones(model):
    frames = np.random.default_rng(0).integers(256, size=(8, 3, *SIZE, 3), dtype=np.uint8)
    reward, seen, rewards = model.reward(TEXTS, [*TEXTS, "A  Dog"]), np.zeros((3, FRAMES, *SIZE, 3), np.uint8), []
    for step, new in enumerate(frames):
        first = np.array([False, step == 6, False])
        seen = np.concatenate([seen[:, 1:] * ~first[:, None, None, None, None], new[:, None]], axis=1)
        weights = np.exp(model.score_all(TEXTS, seen))
        rewards.append(reward.step(new.transpose(0, 3, 1, 2) if step % 2 else new, first))
        np.testing.assert_allclose(rewards[-1], (weights.diagonal() / weights.sum(1) - 1 / 3).clip(0), atol=1e-5)
    assert len(np.unique(rewards)) > 4 and np.min(rewards) == 0
    reward.reset()
    np.testing.assert_equal(reward.step(frames[0]), rewards[0])


def test_frames_of_another_size_or_count_are_fitted(model):
    clip = np.random.default_rng(0).integers(256, size=(FRAMES, 1, 1, 3), dtype=np.uint8)
    own, other = model.embed_clips([np.tile(clip, (1, *SIZE, 1)), np.tile(clip.repeat(3, 0), (1, 20, 30, 1))])
    np.testing.assert_allclose(own, other, atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.embed_clips([np.zeros((5, *SIZE, 3))]), "Clip 1 is float64"),
        (lambda model: model.embed_clips("a.mp4"), "Give a list"),
        (lambda model: model.embed_clips(["nowhere.mp4"]), "file not found"),
        (lambda model: model.reward("a", ["a"]), "another prompt"),
        (lambda model: model.reward(["a", "b"], ["c"]).step(np.zeros((3, *SIZE, 3), "u1")), "3 frames for 2"),
        (lambda model: model.reward("a", ["c"]).step(np.zeros((3, *SIZE, 3), "u1"), [True]), "one flag, or 3"),
    ],
)
def test_a_callers_fault_says_the_remedy(model, call, message):
    with pytest.raises(UserError, match=message):
        call(model)


def test_each_whole_window_scores_as_that_clip_does(model, videos):
    line = model.timeline(videos / "long.mp4", TEXTS)
    np.testing.assert_allclose(line.ends, 0.4 * np.arange(1, 16))
    np.testing.assert_allclose(line.starts, (line.ends - 2).clip(0), atol=1e-9)
    frames = Video.open(videos / "long.mp4").clip(None, None, 15, SIZE)
    clips = [frames[max(0, end - FRAMES) : end] for end in range(1, 16)]
    np.testing.assert_allclose(line.scores, model.score_all(TEXTS, clips), atol=1e-5)


def test_predict_prints_and_plots_the_scores_over_time(folder, model, videos, tmp_path, capsys):
    flags = [f"--text={text}" for text in TEXTS]
    assert main(["predict", folder, str(videos), *flags, "--json", "--plot", str(tmp_path / "a.svg")]) == 0
    said = capsys.readouterr()
    rows = json.loads(said.out)
    assert "bad.mp4 is left out" in said.err and len(rows) == 15 + FRAMES
    (whole,) = model.score_all(TEXTS, [videos / "short.mp4"])
    assert [one["score"] for one in rows[-1]["scores"]] == pytest.approx(whole, abs=1e-5)
    assert all(text in (tmp_path / "a.svg").read_text() for text in ("ball $x$ &lt;b&gt;", "_a cat"))
    (tmp_path / "a.svg").write_text("retouched")
    assert main(["predict", folder, str(videos), *flags, "--plot", str(tmp_path / "a.svg")]) == 2
    assert not capsys.readouterr().out and (tmp_path / "a.svg").read_text() == "retouched"

    assert main(["predict", folder, f"{videos / 'long.mp4'}#t=1,2", flags[0]]) == 0
    assert capsys.readouterr().out.splitlines()[-1].split("\t")[1:3] == ["1.00", "2.00"]
    assert main(["predict", folder, str(videos / "bad.mp4"), flags[0]]) == 2
    assert "bad.mp4 cannot be read" in capsys.readouterr().err


def test_videos_are_indexed_in_clips_and_found(folder, model, videos, tmp_path, capsys):
    index = model.index(videos, tmp_path / "index", captions=TEXTS)
    hits = index.search(TEXTS[0])
    assert sorted(hit.image for hit in hits) == ["long.mp4#t=0,2", "long.mp4#t=2,4", "long.mp4#t=4,6", "short.mp4"]
    expected = model.score_all(TEXTS, [videos / hit.image for hit in hits]) / model.scale
    assert [hit.score for hit in hits] == pytest.approx(expected[:, 0], abs=1e-5)
    for query in (hits[0].image, videos / hits[0].image):
        assert [hit.caption for hit in index.search_captions(query)] == [TEXTS[i] for i in np.argsort(-expected[0])]
    capsys.readouterr()
    assert main(["search", str(tmp_path / "index"), TEXTS[0], "--html", str(tmp_path / "a.html")]) == 0
    assert f"{videos / 'long.mp4'}#t=2,4" in capsys.readouterr().out
    assert (tmp_path / "a.html").read_text().count("data:image/jpeg") == 4


def test_a_folder_without_a_readable_video_leaves_no_index(model, tmp_path):
    (tmp_path / "bad.mp4").write_text("not a video")
    with pytest.raises(UserError, match=r"None of the videos in .* can be read; the first is bad\.mp4"):
        model.index(tmp_path, tmp_path / "index")
    assert [path.name for path in tmp_path.iterdir()] == ["bad.mp4"]


def test_a_data_set_is_indexed_with_its_captions(folder, make_clips, tmp_path):
    assert main(["index", folder, make_clips(), "--split=val", "--out", str(tmp_path / "index")]) == 0
    index = vlp_jax.load(tmp_path / "index")
    assert len(index) == 7 and {hit.image for hit in index.search_captions("val3", 99)} == {f"val{i}" for i in range(7)}
    with pytest.raises(UserError, match="Leave out --rerank"):
        index.search("a dog", rerank="any")
