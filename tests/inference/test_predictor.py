"""A predictor or a dual encoder from outside the package works with the commands, by the contracts alone."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import vlp_jax
from vlp_jax import catalogue, cli
from vlp_jax.backbones.uniter.weights import UNITER
from vlp_jax.errors import UserError
from vlp_jax.inference.indexing import DualEncoder
from vlp_jax.inference.predictor import TEXT, Flag, Predictor
from vlp_jax.inference.sources import Encoding, FolderSource
from vlp_jax.weights.folder import Model, read_model, save_model

TIMES = Flag("--times", "how often to say 100% of it", int, "N")
COLOURS = ["red", "green", "blue"]


class Parrot(Predictor):
    families = (UNITER,)
    title = "a parrot model"
    flags = (TEXT, TIMES, Flag("--num-beams", "ignored", int))

    def predict_rows(self, request):
        for text in request[TEXT]:
            yield {"answer": text * (request[TIMES] or 1), "width": self.config.feature_width}


class Palette(Parrot, DualEncoder):
    """A dual encoder on raw pixels: a picture's vector is its first pixel."""

    width = 3

    def embed_texts(self, texts):
        return np.eye(3, dtype=np.float32)[[COLOURS.index(text) for text in texts]]

    def embed_media(self, paths):
        return np.array([Image.open(path).getpixel((0, 0)) for path in paths], np.float32) / 255

    embed_images = embed_media

    def open_source(self, request):
        return FolderSource(lambda: self, request, ["pictures"])

    def encode_files(self, folder, parts):
        for part in parts:
            yield part, Encoding(self.embed_media([folder.file(part.number)])[0])


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    """A model without a tokeniser."""
    model = read_model(Path(tiny_model("uniter_retrieval")))
    folder = tmp_path_factory.mktemp("toy") / "model"
    save_model(Model(dataclasses.replace(model.card, tokenizer=None), model.weights), folder)
    return str(folder)


@pytest.fixture
def listed(monkeypatch):
    """Puts a predictor first in the catalogue."""
    others = catalogue.predictors()
    return lambda predictor: monkeypatch.setattr(catalogue, "predictors", lambda: [predictor, *others])


def test_a_predictor_gets_its_own_flag_and_its_rows_are_printed(folder, listed, capsys):
    listed(Parrot)
    assert cli.main(["predict", folder, "--text=a\t", "--text=b", "--times=2"]) == 0
    assert capsys.readouterr().out == "a a \t20\nbb\t20\n"
    assert cli.main(["predict", folder, "--text=a", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == [{"answer": "a", "width": 20}]


@pytest.mark.parametrize(
    ("flag", "title"), [("--window=0", "a CLIP or SigLIP or a video model"), ("--no-images", "an aspect model")]
)
def test_another_predictors_flag_is_refused(folder, listed, capsys, flag, title):
    listed(Parrot)
    assert cli.main(["predict", folder, "--text=a", flag]) == 2
    name = flag.partition("=")[0]
    assert capsys.readouterr() == ("", f"error: {name} is for {title}, and {folder} is a parrot model. Remove it.\n")


def test_help_says_what_a_flag_means_to_each_model(listed, capsys):
    listed(Parrot)
    with pytest.raises(SystemExit):
        cli.main(["predict", "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "with a parrot model: --times N how often to say 100% of it" in shown
    assert "with a parrot model: ignored; with a caption model: beams; 1 is greedy (default: 5," in shown


def test_only_the_help_of_predict_imports_jax():
    program = """
import contextlib, sys
from vlp_jax import cli
for command in [[], *([name] for name in cli._COMMANDS if name != "predict")]:
    with contextlib.suppress(SystemExit):
        cli.main([*command, "--help"])
    assert "jax" not in sys.modules, command
"""
    shown = subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.PIPE, text=True).stdout
    assert shown.count("usage: vlp-jax") == len(cli._COMMANDS)


def test_a_predictor_that_needs_a_tokeniser_says_so(folder):
    with pytest.raises(UserError, match="comes without a tokeniser"):
        vlp_jax.load(folder)


def test_a_dual_encoder_on_pixels_makes_and_searches_an_index(folder, listed, tmp_path):
    listed(Palette)
    for colour in COLOURS:
        Image.new("RGB", (2, 2), colour).save(tmp_path / f"{colour}.png")
    assert cli.main(["index", folder, str(tmp_path), "--out", str(tmp_path / "bare")]) == 0
    assert vlp_jax.load(tmp_path / "bare").search("blue")[0].path == tmp_path / "blue.png"
    assert not list((tmp_path / "bare").glob("captions*"))

    index = vlp_jax.load(folder).index(tmp_path, tmp_path / "index", captions=COLOURS)
    for image in ("green.png", tmp_path / "green.png"):
        assert index.search_captions(image)[0].caption == "green"
    with pytest.raises(UserError, match="Leave out --rerank"):
        index.search("red", rerank=folder)


def test_vectors_that_are_not_finite_leave_no_index(folder, listed, tmp_path, monkeypatch):
    listed(Palette)
    monkeypatch.setattr(Palette, "embed_media", lambda self, paths: np.full((1, 3), np.nan))
    (tmp_path / "a.png").touch()
    with pytest.raises(UserError, match="gives NaN for some images"):
        vlp_jax.load(folder).index(tmp_path, tmp_path / "index")
    assert [path.name for path in tmp_path.iterdir()] == ["a.png"]
