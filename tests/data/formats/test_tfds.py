"""A built TensorFlow Datasets data set is read by its name or its folder."""

import sys

import numpy as np
import pytest

from vlp_jax import cli
from vlp_jax.data.formats.fields import Columns
from vlp_jax.data.formats.tfds import read_tfds
from vlp_jax.data.store import Dataset
from vlp_jax.errors import UserError

SPLITS = {"train": [0, 1], "restval": [2], "validation": [3], "test": [4]}


@pytest.fixture(scope="module")
def built(tmp_path_factory, picture):
    """The folder of a local data set with the features of coco_captions."""
    tfds = pytest.importorskip("tensorflow_datasets", reason="needs the tfds extra")
    folder = tmp_path_factory.mktemp("tfds")

    class PetCaptions(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(encoding_format="jpeg"),
                "image/filename": tfds.features.Text(),
                "image/id": np.int64,
                "captions": tfds.features.Sequence({"text": np.str_, "id": np.int64}),
            }
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, dl_manager):
            return {name: self._generate_examples(numbers) for name, numbers in SPLITS.items()}

        def _generate_examples(self, numbers):
            for number in numbers:
                picture(number).save(path := folder / f"{number}.jpg")
                captions = [{"text": f"{kind} {number}", "id": number} for kind in ("pet", "café") if number != 4]
                yield (
                    number,
                    {"image": str(path), "image/filename": path.name, "image/id": number, "captions": captions},
                )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        patch.setattr(tfds.core.constants, "DATA_DIR", str(folder))  # $TFDS_DATA_DIR, which is read on import
        builder = PetCaptions(data_dir=folder, file_format="array_record")
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
        yield folder


@pytest.mark.parametrize("source", ["pet_captions", "pet_captions:1.0.0", "{}/pet_captions/1.0.0"])
def test_a_name_or_folder_gives_captions_splits_and_images(built, source):
    _, annotations = read_tfds(source.format(built), Columns())
    assert {entry.name: (entry.split, list(entry.captions.values())) for entry in annotations.entries} == {
        "train/0.jpg": ("train", ["pet 0", "café 0"]),
        "train/1.jpg": ("train", ["pet 1", "café 1"]),
        "restval/2.jpg": ("train", ["pet 2", "café 2"]),
        "validation/3.jpg": ("val", ["pet 3", "café 3"]),
        "test/4.jpg": ("test", []),
    }
    assert annotations.images.file("train/1.jpg") == (built / "1.jpg").read_bytes()


def test_the_command_prepares_it(built, tiny_detr, tmp_path):
    assert (
        cli.main(["prepare", "pet_captions", "--out", str(tmp_path / "out"), "--detector", tiny_detr, "--size=64"]) == 0
    )
    splits = Dataset(tmp_path / "out").splits
    assert {name: (len(split), split.caption_count) for name, split in splits.items()} == {
        "train": (3, 6),
        "val": (1, 2),
    }
    assert splits["val"].picture(0) == (built / "3.jpg").read_bytes()


@pytest.mark.parametrize(
    ("source", "columns", "message"),
    [
        ("unbuilt_captions", Columns(), "tfds build unbuilt_captions --file_format=array_record"),
        ("coco_captions", Columns(), "tfds build coco_captions --file_format=array_record"),
        ("pet_captions", Columns(caption="legend"), "found no caption among .*'captions/text'"),
        ("pet_captions", Columns(image="photo"), "found no image among .*'image'"),
    ],
)
def test_a_fault_comes_with_its_remedy(built, source, columns, message):
    with pytest.raises(UserError, match=message):
        read_tfds(source, columns)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(UserError, match=r"vlp-jax\[tfds\]"):
        read_tfds("coco_captions", Columns())
