import contextlib
import io
import random

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from vlp_jax.prepare.images import UnreadableImageError, read_image, resize_to_fit


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def flat(mode, colour):
    return Image.new(mode, (20, 10), colour)


@pytest.mark.parametrize(
    ("image", "kind", "options", "colour"),
    [
        (flat("L", 90), "JPEG", {}, (90, 90, 90)),
        (flat("1", 1), "PNG", {}, (255, 255, 255)),
        (flat("I;16", 90 * 257), "PNG", {}, (90, 90, 90)),
        (flat("I;16B", 90 * 257), "TIFF", {}, (90, 90, 90)),
        (flat("I", 90 * 257), "TIFF", {}, (90, 90, 90)),
        (flat("F", 0.4), "TIFF", {}, (102, 102, 102)),
        (flat("RGB", (200, 30, 60)).quantize(), "GIF", {}, (200, 30, 60)),
        (flat("RGB", (200, 30, 60)).quantize(), "PNG", {"transparency": 0}, (255, 255, 255)),
        (flat("CMYK", (0, 255, 255, 0)), "JPEG", {}, (255, 0, 0)),
        (flat("RGBA", (0, 0, 0, 0)), "PNG", {}, (255, 255, 255)),
        (flat("RGBA", (0, 0, 255, 128)), "WEBP", {"lossless": True}, (127, 127, 255)),
        (flat("LA", (0, 51)), "PNG", {}, (204, 204, 204)),
    ],
)
def test_every_mode_gives_the_colour_that_a_viewer_shows(image, kind, options, colour):
    result = read_image(saved(image, kind, **options), 40)
    assert (result.mode, result.size) == ("RGB", (40, 20))
    np.testing.assert_allclose(result.getpixel((5, 5)), colour, atol=2)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_exif_rotation_is_applied_once(picture, kind):
    upright, exif = picture(0, 640, 480), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    result = read_image(saved(upright.transpose(Image.Transpose.ROTATE_90), kind, exif=exif), 64)
    assert np.abs(np.asarray(result, int) - np.asarray(resize_to_fit(upright, 64))).mean() < 3
    assert resize_to_fit(result, 64).tobytes() == result.tobytes()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_as_pillow_turns_it(picture, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    file = saved(picture(0), "PNG", exif=exif)
    np.testing.assert_array_equal(read_image(file, 64), ImageOps.exif_transpose(Image.open(io.BytesIO(file))))


@pytest.mark.filterwarnings("ignore")
def test_damaged_exif_does_not_cost_the_picture(picture):
    exif, rng = Image.Exif(), random.Random(0)
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Make: "camera", ExifTags.Base.XResolution: 72.0})
    for _ in range(300):
        damaged = bytearray(exif.tobytes())
        damaged[rng.randrange(6, len(damaged))] = rng.randrange(13)
        result = read_image(saved(picture(0), "JPEG", exif=bytes(damaged)), 64)
        assert resize_to_fit(result, 64).size == result.size in [(64, 48), (48, 64)]


def test_an_unreadable_file_gives_its_reason(picture, tmp_path):
    for file, reason in [
        (b"", "not an image"),
        (b"<html>Not found</html>", "not an image"),
        (saved(picture(0), "JPEG")[:-200], "damaged.*[Tt]runcated"),
        (b"P5 9000 9000 255\n", "more than 80,000,000 pixels"),
        (b"P5 90000 90000 255\n", "more than 80,000,000 pixels"),
        (tmp_path / "absent.jpg", "No such file"),
    ]:
        with pytest.raises(UnreadableImageError, match=reason):
            read_image(file, 64)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "WEBP"])
def test_a_file_with_random_damage_is_read_or_reported(picture, kind):
    rng, whole = random.Random(0), saved(picture(0), kind)
    for _ in range(100):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.randrange(256)
        with contextlib.suppress(UnreadableImageError):
            assert max(read_image(bytes(damaged), 32).size) == 32
