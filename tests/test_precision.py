"""What precision=auto stands for, how a run keeps it, and that everything works in bfloat16 on a CPU."""

import json
import platform
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import vlp_jax
from tests.cases import in_turn
from tests.made_up_clip import write_clip, write_siglip
from tests.train.runs import assert_identical, entries, sharing_steps, signalled
from vlp_jax import catalogue, cli, precision
from vlp_jax.errors import UserError
from vlp_jax.nn.block import Block
from vlp_jax.nn.int8 import Int8Kernel, int8_product
from vlp_jax.precision import activation_dtype, auto_means
from vlp_jax.train.checkpoint import checksums, storage

RECIPE = "uniter_classify"
RUN = {"steps": 2, "log_every": 1, "eval_every": 0, "final_splits": ""}


@pytest.fixture
def machine(monkeypatch):
    """Returns a function that makes this machine seem to be another, on which nothing pins the precision."""
    monkeypatch.delenv(precision.VARIABLE)

    def imitate(*, bfloat16, version=(0, 12, 0), backend="cpu", capability="9.0"):
        monkeypatch.setattr(precision, "__cpu_features__", {"AVX512F": True, "AVX512BF16": bfloat16})
        devices = [SimpleNamespace(compute_capability=capability)]
        seeming = SimpleNamespace(
            __version_info__=version, default_backend=lambda: backend, local_devices=lambda: devices
        )
        monkeypatch.setattr(precision, "jax", seeming)

    return imitate


def recorded(workdir):
    return storage.latest_progress(workdir).settings["precision"]


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({"bfloat16": True}, "bfloat16"),
        ({"bfloat16": False}, "float32"),
        ({"bfloat16": True, "version": (0, 11, 2)}, "float32"),
        ({"bfloat16": False, "version": (0, 10, 2), "backend": "gpu"}, "bfloat16"),
        ({"bfloat16": True, "backend": "gpu", "capability": "7.5"}, "float32"),
    ],
)
def test_auto_needs_the_instructions_and_a_jax_that_uses_them(machine, facts, expected):
    machine(**facts)
    assert activation_dtype("auto").name == expected
    assert activation_dtype("float16").name == "float16"


@pytest.mark.skipif(sys.platform != "linux" or platform.machine() != "x86_64", reason="it reads Linux's x86 flags")
def test_numpy_reports_the_instructions_as_linux_does():
    assert precision.__cpu_features__["AVX512BF16"] == ("avx512_bf16" in Path("/proc/cpuinfo").read_text())


def test_the_variable_overrides_the_machine_and_a_caller_the_variable(machine, monkeypatch):
    machine(bfloat16=True)
    monkeypatch.setenv(precision.VARIABLE, "float32")
    with auto_means("bfloat16"):
        assert activation_dtype("auto").name == "bfloat16"
    assert activation_dtype("auto").name == "float32"
    monkeypatch.setenv(precision.VARIABLE, "fp32")
    with pytest.raises(UserError, match="VLP_JAX_PRECISION=fp32 is not a precision"):
        activation_dtype("auto")


@pytest.mark.skipif(jax.__version_info__ < precision.NATIVE_FROM_JAX, reason="auto is float32 with this JAX")
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="there is an accelerator")
def test_xla_widens_no_product_of_a_dense_layer_or_its_gradient():
    block = Block(2, 96, "gelu", 1e-6, dtype=jnp.bfloat16)
    inputs = jnp.ones((48, 64), jnp.bfloat16), jnp.ones((2, 24, 24), bool)
    params = jax.eval_shape(block.init, jax.random.key(0), *inputs)
    gradient = jax.grad(lambda params, *inputs: block.apply(params, *inputs).astype(jnp.float32).var())
    program = jax.jit(gradient).lower(params, *inputs).compile().as_text()
    types = dict(re.findall(r"(%\S+) = (\w+)\[", program))
    products = re.findall(r" dot\((\S+), (\S+)\), lhs_contracting", program)  # Attention's have batch axes.
    assert {types[operand] for operands in products for operand in operands} == {"bf16"}


@pytest.mark.slow
def test_a_run_keeps_its_precision_on_another_machine(machine, tiny_run, tmp_path, capsys):
    unbroken, moved = tmp_path / "unbroken", tmp_path / "moved"
    machine(bfloat16=True)
    with sharing_steps():
        assert tiny_run(RECIPE, unbroken, RUN) == 0
        with signalled(1):
            assert tiny_run(RECIPE, moved, RUN) == 143
    assert recorded(moved) == json.loads((moved / "config.json").read_text())["precision"] == "bfloat16"

    machine(bfloat16=False)
    assert tiny_run(RECIPE, moved, RUN | {"precision": "float32"}) == 2
    assert "config.precision was bfloat16 and is now float32" in capsys.readouterr().err
    assert tiny_run(RECIPE, moved, RUN) == 0
    assert "The run keeps its precision, bfloat16" in capsys.readouterr().out
    assert_identical(moved, unbroken)

    assert tiny_run(RECIPE, moved, RUN, mode="eval") == 0
    assert not (moved / "evaluations").exists(), "it repeats the recorded scores"
    assert tiny_run(RECIPE, tmp_path / "other", RUN | {"init": moved}, mode="eval") == 0
    assert json.loads((tmp_path / "other" / "config.json").read_text())["precision"] == "float32"


@pytest.mark.slow
def test_a_run_that_recorded_auto_stays_in_float32_on_a_cpu(machine, tiny_run, tmp_path):
    unbroken, earlier = tmp_path / "unbroken", tmp_path / "earlier"
    machine(bfloat16=False)
    with sharing_steps():
        assert tiny_run(RECIPE, unbroken, RUN) == 0
        with signalled(1):
            assert tiny_run(RECIPE, earlier, RUN) == 143
    settings = storage.latest_progress(earlier).settings
    checksums.amend(storage.folder_of(earlier, 1), {"settings": settings | {"precision": "auto"}})

    machine(bfloat16=True)
    assert tiny_run(RECIPE, earlier, RUN) == 0
    assert_identical(earlier, unbroken)
    assert recorded(earlier) == "float32"


def test_an_index_is_updated_in_another_precision(machine, picture, tmp_path):
    model, photos = str(write_siglip(tmp_path / "siglip")), tmp_path / "photos"
    photos.mkdir()
    for number in range(2):
        picture(number).save(photos / f"{number}.png")
    machine(bfloat16=False)
    vlp_jax.load(model).index(photos, tmp_path / "index")

    machine(bfloat16=True)
    picture(0).save(photos / "again.bmp")
    shutil.move(photos / "1.png", photos / "renamed.png")
    hits = vlp_jax.load(model).index(photos, tmp_path / "index").search_like("0.png")
    assert [hit.image for hit in hits] == ["0.png", "again.bmp", "renamed.png"]
    assert hits[1].score != hits[0].score and hits[1].score == pytest.approx(1, abs=1e-3)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="there is an accelerator")
@pytest.mark.parametrize("write", [write_clip, write_siglip])
def test_int8_rounds_only_the_picture_tower_and_never_a_runs_teacher(write, picture, monkeypatch, tmp_path):
    name, pictures = str(write(tmp_path)), [picture(number) for number in range(3)]
    exact = vlp_jax.load(name)
    monkeypatch.setattr(precision, "has_quick_bfloat16", lambda: False)
    monkeypatch.setenv(precision.VARIABLE, "int8")
    rounded = vlp_jax.load(name)
    with auto_means("float32"):
        teacher = vlp_jax.load(name)

    expected, found = exact.embed_images(pictures), rounded.embed_images(pictures)
    assert 1e-5 < np.abs(found - expected).max() < 0.03
    np.testing.assert_array_equal(rounded.embed_images(pictures[::-1])[::-1], found)
    np.testing.assert_array_equal(rounded.embed_texts(["a dog"]), exact.embed_texts(["a dog"]))
    np.testing.assert_array_equal(teacher.embed_images(pictures), expected)


def test_an_int8_product_is_exact_on_whole_steps_and_finite_on_zeros():
    x = np.array([[127, -3, 0], [0, 0, 0], [254, 2, -254]], np.float32)
    kernel = np.array([[1.27, 0], [0.5, 0], [-0.01, 0]], np.float32)
    np.testing.assert_allclose(int8_product(jnp.asarray(x), Int8Kernel.of(kernel)), x @ kernel, rtol=1e-6)


def predict_arguments(recipe, data, write_video, folder):
    """Return the arguments of `vlp-jax predict` for a recipe's model, or None if that can only be trained further."""
    if recipe.endswith("_pretrain"):
        return None
    if recipe == "affection":
        return ["--text=chase the golden goose"]
    if recipe == "clip4mc":
        frames = np.random.default_rng(0).integers(256, size=(10, 16, 32, 3), dtype=np.uint8)
        return [str(write_video(folder / "clip.mp4", frames)), "--text=a dog"]
    reads_text = recipe.endswith(("retrieval", "pretrain", "clip"))
    return [data, "--split=val", *["--text=a dog"] * reads_text]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", in_turn(catalogue.recipes(), always=["clip"]))
def test_a_recipe_trains_scores_and_predicts_in_bfloat16(recipe, machine, tiny_config, tiny_run, write_video, tmp_path):
    machine(bfloat16=True)
    assert tiny_run(recipe, tmp_path / "run", RUN) == 0
    assert recorded(tmp_path / "run") == "bfloat16"
    assert [entry["train/skipped_steps"] for entry in entries(tmp_path / "run") if entry["step"]] == [0, 0]
    if arguments := predict_arguments(recipe, tiny_config((), recipe)["data.path"], write_video, tmp_path):
        assert cli.main(["predict", str(tmp_path / "run"), *arguments]) == 0
