"""The copy of a picture that a data set keeps."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

from vlp_jax.prepare.images import image_or_reason, read_image
from vlp_jax.prepare.stored_pictures import stored_picture

SECRET = b"52.5N 13.4E"


def photo(width=48, height=32, mode="RGB"):
    """A smooth picture that differs from each of its turns and mirror images."""
    colours = np.random.default_rng(0).integers(0, 256, (3, 4, 4), np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.BILINEAR).convert(mode)


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def exif(orientation=1):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    tags[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSMapDatum: SECRET.decode()}
    return tags.tobytes()


def png_text():
    text = PngImagePlugin.PngInfo()
    text.add_text("Location", SECRET.decode())
    return text


@pytest.mark.parametrize(
    ("format", "mode"), [("JPEG", "RGB"), ("JPEG", "L"), ("PNG", "RGBA"), ("PNG", "P"), ("WEBP", "RGB")]
)
def test_an_ordinary_small_file_is_kept_as_it_is(format, mode, tmp_path):
    data = saved(photo(mode=mode), format)
    (tmp_path / "a").write_bytes(data)
    assert stored_picture(data) == stored_picture(tmp_path / "a") == data


@pytest.mark.parametrize("coding", [{}, {"progressive": True}, {"restart_marker_blocks": 1}, {"keep_rgb": True}])
def test_a_jpeg_loses_its_metadata_and_nothing_else(coding):
    # A thumbnail in the metadata has markers of its own, and phones append a second picture.
    inner = saved(photo(8, 8), "JPEG", comment=SECRET)
    tagged = saved(photo(), "JPEG", exif=exif(), comment=inner, icc_profile=SECRET, **coding) + inner
    assert stored_picture(tagged) == saved(photo(), "JPEG", **coding)


def test_a_png_loses_its_metadata_and_nothing_else():
    tagged = saved(photo(mode="P"), "PNG", exif=exif(), pnginfo=png_text(), transparency=3) + SECRET
    assert stored_picture(tagged) == saved(photo(mode="P"), "PNG", transparency=3)


@pytest.mark.parametrize(
    ("sides", "mode", "format", "options", "expected"),
    [
        ((48, 32), "RGB", "JPEG", {"exif": exif(6)}, (32, 48)),
        ((48, 32), "RGB", "PNG", {"exif": exif(3)}, (48, 32)),
        ((48, 32), "RGB", "WEBP", {"exif": exif()}, (48, 32)),
        ((48, 32), "CMYK", "JPEG", {"comment": SECRET}, (48, 32)),
        ((48, 32), "RGBA", "TIFF", {"description": SECRET.decode()}, (48, 32)),
        ((1500, 1000), "RGB", "JPEG", {"exif": exif(8), "comment": SECRET}, (512, 768)),
        ((700, 700), "RGBA", "PNG", {"pnginfo": png_text()}, (512, 512)),
        ((4096, 64), "RGB", "JPEG", {"exif": exif()}, (2048, 32)),
    ],
)
def test_any_other_file_becomes_an_upright_small_jpeg_without_metadata(sides, mode, format, options, expected):
    data = saved(photo(*sides, mode), format, **options)
    kept = stored_picture(data)
    assert SECRET in data and SECRET not in kept
    with Image.open(io.BytesIO(kept)) as copy:
        assert (copy.format, copy.mode, copy.size, dict(copy.getexif())) == ("JPEG", "RGB", expected, {})
        assert np.abs(np.asarray(copy, float) - read_image(data, max(expected))).mean() < 3


def test_a_jpeg_without_its_end_marker_becomes_a_whole_file():
    with Image.open(io.BytesIO(stored_picture(saved(photo(), "JPEG")[:-2]))) as copy:
        assert np.asarray(copy).shape == (32, 48, 3)


def test_an_unusable_file_gives_the_reason_that_a_detector_would(tmp_path):
    cut = [saved(photo(), format)[:-200] for format in ("JPEG", "PNG")]
    for file in (b"", b"<html>", b"\xff\xd8", tmp_path / "absent.jpg", tmp_path, *cut):
        reason = stored_picture(file)
        assert isinstance(reason, str)
        assert reason == image_or_reason(file, 32)
