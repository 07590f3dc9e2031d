import atexit
import copy
import functools
import gc
import importlib.util
import logging
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.made_up_detector import picture, tiny_detr

__all__ = ["picture", "tiny_detr"]

TINY = {  # The demo, cut down until it compiles in seconds.
    "model.text": {"width": 16, "layers": 1, "heads": 2, "ffn_width": 24},
    "model.image": {"layers": 1, "ffn_width": 24},
    "model.project_dim": 8,
    "model.dropout": 0.1,
    "examples_per_pack": 6,
    "optimizer.warmup_steps": 2,
    "steps": 8,
}
TURNS = 6  # CI has time for one in so many of the exhaustive cases.
WORDS = ["a", "the", "dog", "cat", "runs", "sits", "red", "blue", "ball", "tree", "under", "near"]


def set_environment():
    """Before JAX is imported, as another conftest.py may do before any hook runs. Launched commands inherit it."""
    if "PYTEST_XDIST_WORKER" not in os.environ:
        os.environ["VLP_JAX_CACHE"] = cache = tempfile.mkdtemp(prefix="vlp_jax_tests_")
        # Compiled programs are found by their contents, so they can outlive the session and serve the next one.
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path.home() / ".cache" / "vlp_jax" / "test-programs"))
        atexit.register(shutil.rmtree, cache, ignore_errors=True)
        paths = [str(Path(__file__).parent / "launched"), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ["VLP_JAX_PRECISION"] = "float32"  # Otherwise the results would depend on the machine's instructions.
    if os.environ.get("VLP_TEST_DEVICE") == "default":  # JAX's choice, which is an accelerator if there is one.
        os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")  # A GPU would round float32 to TF32.
        return
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
    # The models are tiny, so the time goes into tracing and compiling.
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
    os.environ.setdefault("FLAX_PROFILE", "false")


set_environment()
gc.set_threshold(200_000, 50, 100)  # Tracing makes millions of small objects, which the collector would scan often.


def pytest_addoption(parser):
    parser.addoption("--turn", type=int, help=f"run only this turn's share of the exhaustive cases, one in {TURNS}")


def pytest_collection_modifyitems(config, items):
    turn = config.getoption("--turn")
    if turn is None:
        return
    exhaustive = [item for item in items if item.get_closest_marker("exhaustive")]
    waiting = [item for number, item in enumerate(exhaustive) if number % TURNS != turn % TURNS]
    config.hook.pytest_deselected(items=waiting)
    items[:] = [item for item in items if item not in waiting]


def pytest_runtest_setup(item):
    if item.get_closest_marker("torch") and not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        pytest.skip("needs the bench extra (torch and transformers)")


@pytest.fixture(scope="session")
def golden():
    return Path(os.environ.get("VLP_GOLDEN", Path(__file__).parent / "golden"))


@pytest.fixture(scope="session")
def hub_model():
    """Returns the name it is given, or skips the test if that model cannot be had."""
    from vlp_jax import hub
    from vlp_jax.errors import UserError

    def require(name):
        try:
            hub.fetch(name, "config.json")
            hub.fetch(name, "model.safetensors")
        except UserError as error:
            pytest.skip(f"needs the hub: {error}")
        return name

    return require


@pytest.fixture
def messages(caplog):
    caplog.set_level(logging.INFO, "vlp_jax")
    return caplog


@pytest.fixture(scope="session")
def make_dataset(tmp_path_factory):
    """Writes random images with one to seven regions and two captions each, and returns the folder."""
    from vlp_jax.data.captions.kind import KIND
    from vlp_jax.data.regions import FeatureInfo, Regions
    from vlp_jax.data.store import StoredExample

    def make(seed=0, width=20, classes=11, kind="random", train=30, scale=1.0):
        rng, out = np.random.default_rng(seed), tmp_path_factory.mktemp("data") / "set"

        def image(name):
            count = rng.integers(1, 8)
            probs = rng.dirichlet(np.ones(classes), count) if classes else None
            boxes = np.sort(rng.random((count, 2, 2)), axis=1).reshape(count, 4)
            captions = {f"{name}#{i}": " ".join(rng.choice(WORDS, rng.integers(1, 12))) for i in range(2)}
            tags = tuple(WORDS[(count + i) % len(WORDS)] for i in range(count))
            return StoredExample(name, Regions(scale * rng.normal(size=(count, width)), boxes, probs, tags), captions)

        sizes = {"train": train, "val": 7, "test": 5}
        splits = {split: [image(f"{split}{i}") for i in range(size)] for split, size in sizes.items()}
        KIND.write(out, FeatureInfo(kind, width, classes), splits)
        return str(out)

    return make


@pytest.fixture(scope="session")
def make_posts(tmp_path_factory):
    """Writes random posts with up to five regions and every label that is not in `without`, and returns the folder."""
    from vlp_jax.data.posts.kind import KIND
    from vlp_jax.data.posts.post import POLARITIES, Post, Span, encode_posts, stored_posts
    from vlp_jax.data.regions import FeatureInfo, Regions

    @functools.cache
    def make(without=(), splits=("train", "val", "test"), width=20):
        rng, out = np.random.default_rng(0), tmp_path_factory.mktemp("posts") / "set"

        def post(name):
            words, count = tuple(rng.choice(WORDS, rng.integers(2, 12)).tolist()), rng.integers(6)
            starts = rng.permutation(len(words) - 1)[: rng.integers(4)].tolist()
            aspects = tuple(Span(start, start + 1 + start % 2, POLARITIES[start % 3]) for start in starts)
            labels = {"aspects": aspects, "opinions": (Span(0, 1),), "sentiment": len(words) % 3, "pair": "red ball"}
            regions = Regions(rng.normal(size=(count, width)), np.zeros((count, 4)), rng.dirichlet(np.ones(7), count))
            made = Post(name, words, name, **{key: value for key, value in labels.items() if key not in without})
            return stored_posts(name, regions if count else None, *encode_posts(name, [made]))

        examples = {split: [post(f"{split}{i}") for i in range(30 if split == "train" else 9)] for split in splits}
        KIND.write(out, FeatureInfo("random", width, 7), examples)
        return str(out)

    return make


@pytest.fixture(scope="session")
def make_clips(tmp_path_factory):
    """Writes random clips of five frames with two captions each, and returns the folder."""
    from vlp_jax.data.clips.clip_set import stored_clip
    from vlp_jax.data.clips.frames import Frames, frame_info
    from vlp_jax.data.clips.kind import KIND

    @functools.cache
    def make(size=(8, 16)):
        rng, out = np.random.default_rng(0), tmp_path_factory.mktemp("clips") / "set"

        def clip(name):
            captions = {f"{name}#{i}": " ".join(rng.choice(WORDS, rng.integers(1, 8))) for i in range(2)}
            return stored_clip(name, Frames(rng.integers(256, size=(5, *size, 3), dtype="u1"), 2.0, 0.01), captions)

        counts = {"train": 14, "val": 7, "test": 5}
        splits = {split: [clip(f"{split}{i}") for i in range(count)] for split, count in counts.items()}
        KIND.write(out, frame_info(5, size), splits)
        return str(out)

    return make


@pytest.fixture(scope="session")
def make_pictures(tmp_path_factory):
    """Prepares random pictures with one to three captions each, without regions, and returns the folder."""
    from PIL import Image

    import vlp_jax

    @functools.cache
    def make(seed=0):
        rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("pictures")
        rows = []
        for split, count in {"train": 22, "val": 7, "test": 5}.items():
            for number in range(count):
                name = f"{split}{number}.png"
                Image.fromarray(rng.integers(256, size=(12, 10 + number, 3), dtype="u1")).save(folder / name)
                captions = [" ".join(rng.choice(WORDS, rng.integers(3, 8))) for _ in range(1 + number % 3)]
                rows += [{"image": name, "caption": caption, "split": split} for caption in captions]
        return str(vlp_jax.prepare(rows, folder / "set", images=folder, detector="none", verbose=False))

    return make


@pytest.fixture(scope="session")
def write_video():
    """Writes RGB frames as a video in the format of its suffix, at a rate or at the given times."""
    import fractions

    import av

    def write(
        path, frames, rate=10, times=None, rotation=0, mirrored=False, codec="libx264", container=None, **options
    ):
        with av.open(str(path), "w", options=container or {}) as file:
            stream = file.add_stream(codec, fractions.Fraction(rate), options=options)
            coder = stream.codec_context
            coder.height, coder.width, coder.bit_rate = *frames.shape[1:3], 2_000_000
            if times is not None:
                coder.time_base = fractions.Fraction(1, 1000)
            if rotation or mirrored:
                stream.set_display_rotation(rotation, hflip=mirrored)
            for number, pixels in enumerate(frames):
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
                frame.pts = number if times is None else round(1000 * times[number])
                file.mux(stream.encode(frame))
            file.mux(stream.encode())
        return path

    return write


@pytest.fixture(scope="session")
def tiny_overrides(make_dataset):
    return TINY | {"data.path": make_dataset()}


@pytest.fixture(scope="session")
def tiny_config(tiny_overrides, make_posts, make_clips, make_pictures):
    """Makes the overrides of a tiny run of any recipe, from further ones with dotted keys."""

    def make(overrides=(), recipe="pretrain"):
        tiny = copy.deepcopy(tiny_overrides)
        if recipe.startswith(("uniter", "oscar", "mabsa", "affection")):
            encoder = {"model": tiny["model.text"] | {"dropout": 0.1}}
            tiny = encoder | {key: value for key, value in tiny.items() if not key.startswith("model")}
        if recipe == "clip4mc":
            sizes = {"width": 16, "layers": 2, "patch_size": 4, "temporal_layers": 1, "temporal_heads": 1}
            tiny = {"model": sizes} | {key: value for key, value in tiny.items() if not key.startswith("model")}
            tiny["data.path"] = make_clips()
        if recipe == "clip":
            sizes = {"width": 16, "layers": 2, "image_size": 8, "patch_size": 4}
            tiny = {"model": sizes} | {key: value for key, value in tiny.items() if not key.startswith("model")}
            tiny["data.path"] = make_pictures()
        if recipe.endswith(("_vqa", "_classify")):
            tiny["data.path"] = "demo:questions" if recipe.endswith("_vqa") else "demo:labels"
        if recipe == "affection":
            tiny |= {"data.path": "demo:idioms", "data.max_contexts": 1}
        return tiny | ({"data.path": make_posts()} if recipe.startswith("mabsa") else {}) | dict(overrides)

    return make


@pytest.fixture(scope="session")
def tiny_settings(tiny_config):
    from vlp_jax import catalogue
    from vlp_jax.train.config import check_settings, read_config

    def make(overrides=(), recipe="pretrain"):
        settings_type = catalogue.recipes()[recipe].settings_type
        return check_settings(settings_type, read_config(recipe, tiny_config(overrides, recipe)))

    return make


@pytest.fixture(scope="session")
def tiny_recipe(tiny_settings):
    """Makes a recipe and its settings."""
    from vlp_jax import catalogue

    def make(overrides=(), recipe="pretrain"):
        settings = tiny_settings(overrides, recipe)
        recipe_type = catalogue.recipes()[recipe]
        return recipe_type(settings, recipe_type.starting_model(settings).card), settings

    return make


@pytest.fixture(scope="session")
def tiny_run(tiny_config):
    """Runs the main command on one device, and returns its exit status."""
    from vlp_jax.main import main
    from vlp_jax.train.distributed import mesh

    def run(recipe, workdir, overrides=(), mode="train"):
        flags = [f"--config.{key}={value}" for key, value in tiny_config(overrides, recipe).items()]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(mesh, "make_mesh", functools.partial(mesh.make_mesh, 1))
            return main([f"--config={recipe}", f"--workdir={workdir}", f"--mode={mode}", *flags])

    return run


@pytest.fixture(scope="session")
def tiny_model(tiny_settings, random_weights, tmp_path_factory):
    """Writes a model folder with random weights, as a recipe would train it, and returns its path."""
    from vlp_jax import catalogue
    from vlp_jax.weights.folder import Model, save_model

    def make(recipe, overrides=(), without="nothing"):
        settings, folder = tiny_settings(overrides, recipe), tmp_path_factory.mktemp("model") / recipe
        recipe_type = catalogue.recipes()[recipe]
        card = recipe_type.starting_model(settings).card
        weights = random_weights(recipe_type(settings, card).model)
        save_model(Model(card, {path: w for path, w in weights.items() if not path.startswith(without)}), folder)
        return str(folder)

    return make


@pytest.fixture(scope="session")
def random_weights():
    """Makes weights for a model, large enough that every parameter matters."""
    from vlp_jax.nn.parameters import shapes_of

    def make(model):
        rng, shapes = np.random.default_rng(0), shapes_of(model)
        return {p: (p.endswith("scale") + 0.3 * rng.normal(size=s.shape)).astype(np.float32) for p, s in shapes.items()}

    return make
