"""Pictures and videos as phones, browsers and old cameras save them."""

import io
import itertools
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from vlp_jax.data.formats.paths import IMAGE_FILE
from vlp_jax.prepare.images import UnreadableImageError, read_image
from vlp_jax.prepare.input_files import pick_files
from vlp_jax.prepare.videos import Video
from vlp_jax.report.pictures import file_still

FILES = Path(__file__).parent / "files"
MEASURING = """
import re, sys
from pathlib import Path
from vlp_jax.prepare.images import read_image
image = read_image(Path(sys.argv[1]), 384)
print(*image.size, re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""


def jpeg(image, **options):
    image.save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def test_a_heic_is_read_and_turned_once():
    """The file is red on the left and blue on the right, and says that it is to be turned clockwise."""
    pixels = np.asarray(read_image(FILES / "turned.heic", 96))
    assert pixels.shape == (96, 64, 3)
    np.testing.assert_allclose(pixels[[10, 85], 32], [[255, 0, 0], [0, 0, 255]], atol=4)
    assert max(file_still(FILES / "turned.heic", "a", False, 32).size) == 32
    with pytest.raises(UnreadableImageError):
        read_image((FILES / "turned.heic").read_bytes()[:-40], 96)


@pytest.mark.parametrize(("progressive", "restarts", "mode"), [*itertools.product([False, True], [0, 1], ["RGB", "L"])])
def test_a_jpeg_may_lack_its_end_marker_but_nothing_else(progressive, restarts, mode):
    noise = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
    image = Image.fromarray(noise).convert(mode)
    whole = jpeg(image, progressive=progressive, restart_marker_blocks=restarts, comment=b"\xff\xda thumbnail \xff\xd9")
    for lost in (1, 2):
        np.testing.assert_array_equal(read_image(whole[:-lost], 40), read_image(whole, 40))
    before_markers = [at for at in range(len(whole) - 8) if whole[at] == 0xFF and whole[at + 1]]
    for length in [*before_markers, *random.Random(0).sample(range(len(whole) - 8), 60)]:
        with pytest.raises(UnreadableImageError):
            read_image(whole[:length], 40)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_108_megapixel_jpeg_is_read_in_little_memory(tmp_path):
    Image.new("L", (12_000, 9_000), 90).save(tmp_path / "phone.jpg")
    printed = subprocess.check_output([sys.executable, "-c", MEASURING, tmp_path / "phone.jpg"], text=True)
    width, height, peak_kb = map(int, printed.split())
    assert (width, height) == (384, 288) and peak_kb < 108_000  # less than one byte a pixel


def test_a_jpeg_that_claims_billions_of_pixels_is_refused():
    small = jpeg(Image.new("L", (16, 16)))
    with pytest.raises(UnreadableImageError, match="more than 250,000,000 pixels"):
        read_image(small.replace(b"\x08\x00\x10\x00\x10", b"\x08\xf0\x00\xf0\x00"), 32)


def test_every_picture_suffix_is_taken_and_other_files_are_counted(messages):
    pictures = ["a.jfif", "b.JPE", "c.heif", "d.HEIC"]
    assert pick_files(Path("trip"), [*pictures, "e.cr2", "f.CR2", "g"], IMAGE_FILE, "pictures") == pictures
    assert "2 .cr2, 1 without a suffix, such as e.cr2" in messages.text


def test_a_tag_that_is_not_utf8_does_not_cost_the_video():
    pytest.importorskip("av")
    assert Video.open(FILES / "legacy_tag.mp4").clip(None, None, 2, (16, 16)).shape == (2, 16, 16, 3)


@pytest.mark.parametrize(
    ("width", "height", "tag", "matrix"),
    [
        (1280, 720, 2, 709),
        (720, 1280, 2, 709),
        (720, 576, 2, 601),
        (480, 854, 2, 601),
        (1280, 720, 6, 601),
        (64, 48, 1, 709),
    ],
)
def test_colours_follow_the_tag_or_else_the_size(tmp_path, width, height, tag, matrix):
    av = pytest.importorskip("av")
    red, green, blue = colour = np.array([200, 60, 40])
    of_red, of_blue = {709: (0.2126, 0.0722), 601: (0.299, 0.114)}[matrix]
    luma = of_red * red + (1 - of_red - of_blue) * green + of_blue * blue
    chroma = [128 + 112 / 255 * (value - luma) / (1 - share) for value, share in ((blue, of_blue), (red, of_red))]
    planes = np.repeat(np.rint([16 + 219 / 255 * luma, *chroma]), np.array([4, 1, 1]) * width * height // 4)
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", 10, {"qp": "0", "preset": "ultrafast"}, width=width, height=height)
        stream.codec_context.colorspace = tag
        frame = av.VideoFrame.from_ndarray(planes.astype(np.uint8).reshape(-1, width), "yuv420p")
        container.mux([*stream.encode(frame), *stream.encode()])
    np.testing.assert_allclose(Video.open(tmp_path / "a.mp4").clip(None, None, 1, (8, 8))[0, 4, 4], colour, atol=2)
