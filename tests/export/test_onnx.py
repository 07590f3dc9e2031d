"""An ONNX export gives the model's vectors, in a process that can import neither JAX nor this package."""

import io
import json
import os
import runpy
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from PIL import Image

import vlp_jax
from vlp_jax import cli
from vlp_jax.data.regions import Regions
from vlp_jax.export import to_onnx
from vlp_jax.export.onnx_folder import TEMPLATES
from vlp_jax.export.portable import Input, Tower
from vlp_jax.train.starting import load_tokenizer

# CI names an environment that has only what encode.py needs, with the newest tokenizers.
PLAIN_PYTHON = os.environ.get("VLP_PLAIN_PYTHON", sys.executable)
WITHOUT_US = """
import json, sys
sys.modules.update(dict.fromkeys(["jax", "jaxlib", "flax", "vlp_jax", "onnx", "torch", "ftfy"]))
import encode
texts, paths = json.load(sys.stdin)
print(json.dumps([encode.embed_texts(texts).tolist(), encode.embed_images(paths).tolist()]))
"""


def export(model, out):
    assert cli.main(["export", model, "--format", "onnx", "--out", str(out)]) == 0
    return out


@pytest.fixture(scope="module")
def photos(picture, tmp_path_factory):
    """More than one batch, with a turned, a transparent, a 16-bit and a very long one."""
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for number in range(15):
        picture(number).save(folder / f"{number}.jpg")
    turned = Image.Exif()
    turned[0x0112] = 6
    picture(20).save(folder / "turned.jpg", exif=turned)
    Image.fromarray(rng.integers(256, size=(30, 50, 4), dtype="u1")).save(folder / "clear.png")
    Image.fromarray(rng.integers(65536, size=(40, 30), dtype="u2")).save(folder / "deep.png")
    picture(21).resize((700, 20)).save(folder / "long.png")
    return sorted(map(str, folder.iterdir()))


@pytest.mark.parametrize(
    "sort", ["clip", "siglip", "lightningdot on siglip", "lightningdot on clip", "clip4mc", "clip4mc on siglip"]
)
def test_the_export_gives_the_models_vectors_without_jax(sort, dual_encoder, texts, photos, tmp_path):
    model = dual_encoder(sort)
    out = export(model, tmp_path / "out")
    texts = [*texts, "a dog &amp; a red cat"]
    command = [PLAIN_PYTHON, "-c", WITHOUT_US]
    finished = subprocess.run(command, input=json.dumps([texts, photos]), cwd=out, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    text_ND, image_ND = map(np.array, json.loads(finished.stdout))
    ours = vlp_jax.load(model)
    np.testing.assert_allclose(text_ND, ours.embed_texts(texts), atol=1e-4)
    rounding = 3e-3 if "lightningdot" in sort else 1e-4  # Our regions are float16.
    np.testing.assert_allclose(image_ND, ours.embed_images(photos), atol=rounding)
    assert str(tmp_path.parent) not in (out / "README.md").read_text()


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["FacebookAI/roberta-base", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"]
)
def test_a_tokenizer_json_gives_the_same_ids_alone(name, hub_model, texts, tmp_path):
    tokenizer = load_tokenizer(hub_model(name))
    texts = [*texts, "Ein Hund l\u00e4uft, \u72d7 <mask> </s>"]
    tokenizer.standalone(32).save(str(tmp_path / "tokenizer.json"))
    shutil.copy(TEMPLATES / "encode.py", tmp_path)
    (tmp_path / "encoder.json").write_text("{}")
    program = "import encode, json, sys; print([one.ids for one in encode._tokenizer()(json.load(sys.stdin))])"
    ids = subprocess.check_output([PLAIN_PYTHON, "-c", program], input=json.dumps(texts), cwd=tmp_path, text=True)
    marked = [[tokenizer.cls_id, *pieces[:30], tokenizer.sep_id] for pieces in tokenizer.encoder()(texts)]
    assert json.loads(ids) == [row + [tokenizer.pad_id] * (32 - len(row)) for row in marked]


def test_encode_takes_every_form_of_picture_and_any_number(dual_encoder, picture, tmp_path):
    encode = runpy.run_path(str(export(dual_encoder("siglip"), tmp_path / "out") / "encode.py"))
    image, file = picture(0), io.BytesIO()
    image.save(file, "PNG")
    first, *others = encode["embed_images"]([image, np.asarray(image).transpose(2, 0, 1), file.getvalue()])
    np.testing.assert_allclose(others, [first, first], atol=1e-6)
    np.testing.assert_allclose(encode["embed_images"]([image]), [first], atol=1e-5)
    assert encode["embed_texts"]([]).shape == (0, 32)
    with pytest.raises(TypeError, match="Give a list"):
        encode["embed_texts"]("a dog")


def test_a_model_of_videos_embeds_clips(dual_encoder, tmp_path):
    model = dual_encoder("clip4mc")
    encode = runpy.run_path(str(export(model, tmp_path / "out") / "encode.py"))
    clips = [np.random.default_rng(count).integers(256, size=(count, 20, 24, 3), dtype="u1") for count in (3, 11)]
    np.testing.assert_allclose(encode["embed_clips"](clips), vlp_jax.load(model).embed_clips(clips), atol=1e-4)


def test_a_model_of_another_detector_takes_regions(dual_encoder, tmp_path, capsys):
    model = dual_encoder("lightningdot on regions")
    encode = runpy.run_path(str(export(model, tmp_path / "out") / "encode.py"))
    assert "takes features and boxes" in capsys.readouterr().err
    rng = np.random.default_rng(0)
    images = [(rng.random((count, 20), "f4"), rng.random((count, 4), "f4")) for count in (1, 4, 9)]
    ours = vlp_jax.load(model).embed_images([Regions(*image) for image in images])
    np.testing.assert_allclose(encode["embed_regions"](images), ours, atol=1e-4)
    with pytest.raises(ValueError, match="embed_regions"):
        encode["embed_images"](["dog.jpg"])


def test_huge_weights_go_into_a_second_file(dual_encoder, tmp_path, monkeypatch):
    monkeypatch.setattr(to_onnx, "_LARGEST_FILE", 0)
    model = dual_encoder("clip")
    out = export(model, tmp_path / "out")
    assert (out / "text.onnx.data").stat().st_size > 10_000
    vectors = runpy.run_path(str(out / "encode.py"))["embed_texts"](["a dog"])
    np.testing.assert_allclose(vectors, vlp_jax.load(model).embed_texts(["a dog"]), atol=1e-4)


def test_a_wrong_graph_is_not_kept(dual_encoder, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(to_onnx._RULES, "exp", to_onnx._RULES["tanh"])
    assert cli.main(["export", dual_encoder("clip"), "--format=onnx", f"--out={tmp_path / 'out'}"]) == 2
    assert "give other vectors" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_other_models_and_a_missing_extra_are_refused(tiny_model, tmp_path, monkeypatch, capsys):
    command = ["export", tiny_model("uniter_retrieval"), "--format=onnx", f"--out={tmp_path / 'out'}"]
    assert cli.main(command) == 2
    assert "model is needed here" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert cli.main(command) == 2
    assert "-m pip install 'vlp-jax[onnx]'" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(8))
def test_random_products_and_indexing_translate(seed, tmp_path):
    rng = np.random.default_rng(seed)
    left, right = ("".join(rng.permutation(list(axes))) for axes in ("abcd", "bcde"))
    result = "".join(rng.permutation(list("ae" + "bc"[: seed % 3])))
    sizes = dict(zip("abcde", (2, 3, 4, 5, 6), strict=True))
    weights = {"w": rng.normal(size=[sizes[axis] for axis in right]).astype("f4")}
    picks = rng.integers(2, size=(3, 2))

    def function(params, x, own_picks):
        y = jnp.einsum(f"{left},{right}->{result}", x, params["w"])
        return y[:, picks][own_picks].ravel()

    shape = tuple(sizes[axis] for axis in left)
    tower = Tower(function, weights, {"x": Input(shape, np.float32), "picks": Input((4,), np.int64)})
    to_onnx.write_tower(tower, tmp_path / "tower.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "tower.onnx")
    for batch in (1, 3):
        x, own_picks = rng.normal(size=(batch, *shape)).astype("f4"), rng.integers(2, size=(batch, 4))
        expected = jax.vmap(function, (None, 0, 0))(weights, x, own_picks)
        np.testing.assert_allclose(session.run(None, {"x": x, "picks": own_picks})[0], expected, atol=1e-4)
