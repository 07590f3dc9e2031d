"""Every model takes a picture as a path, as bytes, as a Pillow image and as an array."""

import io

import numpy as np
import pytest

import vlp_jax
from tests.published import write_hub_parquet
from vlp_jax.errors import UserError


@pytest.fixture(scope="module")
def models(siglip, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    source = write_hub_parquet(folder / "all.parquet", range(20))
    data = vlp_jax.prepare(source, folder / "data", detector=siglip.name, verbose=False)
    on_regions = vlp_jax.load(tiny_model("retrieval", {"data.path": str(data)}))
    return {"siglip": siglip, "lightningdot": on_regions, "clip4mc": vlp_jax.load(tiny_model("clip4mc"))}


@pytest.mark.parametrize("name", ["siglip", "lightningdot", "clip4mc"])
def test_all_forms_give_one_vector(name, models, picture, tmp_path):
    model, image, path = models[name], picture(0), tmp_path / "picture.png"
    image.save(path)
    pixels = np.asarray(image)
    first, *others = model.embed_images(
        [path, path.read_bytes(), io.BytesIO(path.read_bytes()), pixels, pixels.transpose(2, 0, 1)]
    )
    np.testing.assert_allclose(others, [first] * 4, atol=1e-5)
    batch = model.embed_images(np.stack([pixels, np.asarray(picture(1))]))
    np.testing.assert_allclose(batch[0], first, atol=1e-5)
    assert np.abs(batch[1] - first).max() > 1e-3


@pytest.mark.parametrize("name", ["siglip", "lightningdot", "clip4mc"])
@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([np.zeros((4, 4, 3))], r"Image 1 cannot be read: it is float64 \[4, 4, 3\], and must be uint8"),
        ([b"secret words"], "The image of 12 bytes cannot be read: not an image"),
        (np.zeros((4, 4, 3), np.uint8), "The images are one ndarray. Give a list"),
        (b"one", "The images are one bytes. Give a list"),
    ],
)
def test_what_is_no_picture_is_refused(name, images, message, models):
    with pytest.raises(UserError, match=message):
        models[name].embed_images(images)


def test_an_array_of_three_axes_is_a_photo_among_clips(siglip, picture):
    pixels = np.asarray(picture(0))
    vectors = siglip.embed_media([pixels, np.stack([pixels, np.asarray(picture(1))])])
    np.testing.assert_allclose(vectors[0], siglip.embed_images([pixels])[0], atol=1e-6)
    assert np.abs(vectors[1] - vectors[0]).max() > 1e-3
