"""A model compiles nothing after its warm-up, and gives the same results on any number of devices."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import vlp_jax
from benchmarks.compilations import Compilations
from tests.made_up_clip import write_clip, write_siglip
from vlp_jax.data.regions import Regions
from vlp_jax.nn import replicas
from vlp_jax.nn.replicas import Program, Replicas

COUNTS = (1, 2, 3, 9, 70)


@pytest.fixture(scope="module")
def compilations():
    return Compilations()


def batches_of_texts():
    rng = np.random.default_rng(0)
    yield from (["a dog " * words] for words in (1, 2, 5, 9, 17, 33, 70, 300))
    yield from (["red " * words for words in rng.integers(1, 40, count)] for count in COUNTS)


def random_regions(count):
    rng = np.random.default_rng(count)
    return [Regions(rng.normal(size=(size, 20)), np.zeros((size, 4))) for size in rng.integers(1, 40, count)]


@pytest.mark.parametrize("write", [write_clip, write_siglip])
def test_a_model_of_pictures_compiles_nothing_after_its_warm_up(write, picture, compilations, tmp_path):
    model, at_first = vlp_jax.load(str(write(tmp_path))), compilations.programs
    model.warm_up()
    warm = compilations.programs
    for texts in batches_of_texts():
        model.embed_texts(texts)
    for count in COUNTS:
        model.embed_images([picture(count)] * count)
    assert at_first < warm == compilations.programs


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["pretrain", "clip4mc", "uniter_retrieval", "oscar_retrieval"])
def test_a_trained_model_compiles_nothing_after_its_warm_up(recipe, tiny_model, compilations):
    model = vlp_jax.load(tiny_model(recipe))
    model.warm_up()
    warm = compilations.programs
    for texts in batches_of_texts():
        if recipe == "clip4mc":
            model.embed_texts(texts)
            model.embed_clips([np.zeros((model.frames, *model.frame_size, 3), np.uint8)] * min(len(texts), 5))
        elif recipe == "pretrain":
            model.embed_texts(texts)
            model.embed_images(random_regions(len(texts)))
        else:
            model.logits(texts, random_regions(len(texts)))
    assert compilations.programs == warm


def test_an_index_compiles_nothing_after_its_warm_up(picture, compilations, tmp_path):
    (tmp_path / "photos").mkdir()
    for number in range(3):
        picture(number).save(tmp_path / "photos" / f"{number}.png")
    vlp_jax.load(str(write_clip(tmp_path / "clip"))).index(tmp_path / "photos", tmp_path / "index")
    index = vlp_jax.load(str(tmp_path / "index"))
    index.warm_up(images=True)
    warm = compilations.programs
    assert all(len(index.search("a dog " * words)) == 3 for words in (1, 9, 50))
    assert index.search_like(picture(1))[0].image == "1.png"
    assert compilations.programs == warm


@pytest.mark.parametrize("count", [0, 1, 2, 5, 8, 19])
def test_rows_come_back_in_order_from_all_devices(count):
    rows = np.arange(3.0 * count, dtype=np.float32).reshape(count, 3)
    program = Program("scale", lambda params, batch: params["factor"] * batch)
    found = list(Replicas({"factor": np.float32(2)}).map_rows(program, rows, 2))
    np.testing.assert_array_equal(np.reshape(found, (count, 3)), 2 * rows)


def test_each_device_takes_a_batch():
    program = Program("place", lambda params, batch: batch + jax.lax.axis_index("data"))
    batches = enumerate([np.zeros((), np.int32)] * 2 * jax.local_device_count())
    assert [int(place) for _, place in Replicas({}).map(program, batches)] == 2 * list(range(jax.local_device_count()))


def test_vectors_do_not_depend_on_the_number_of_devices(picture, monkeypatch, tmp_path):
    folder, pictures = str(write_siglip(tmp_path)), [picture(number) for number in range(11)]
    on_all = vlp_jax.load(folder).embed_images(pictures)
    monkeypatch.setattr(replicas, "local_mesh", lambda: Mesh(np.array(jax.local_devices()[:1]), ("data",)))
    np.testing.assert_allclose(vlp_jax.load(folder).embed_images(pictures), on_all, atol=1e-6)
