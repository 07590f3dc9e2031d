"""Reads a TensorFlow Datasets data set that is already built, without TensorFlow and without the network."""

import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlp_jax.console import log
from vlp_jax.data.captions.reading import read_captions
from vlp_jax.data.formats.entries import Annotations, image_name
from vlp_jax.data.formats.fields import Columns, FormatError, Record, find_keys
from vlp_jax.data.formats.source import RecordSource, lacking
from vlp_jax.errors import UserError

_NAME = re.compile(r"[a-z]\w*(/[\w-]+)?(:[\d.*]+)?")  # name/config:version


def is_tfds(source: str) -> bool:
    path = Path(source).expanduser()
    return (path / "dataset_info.json").is_file() or (not path.exists() and bool(_NAME.fullmatch(source)))


def read_tfds(source: str, columns: Columns) -> tuple[RecordSource, Annotations]:
    try:
        data = _Records(_open_builder(source), columns)
        read = RecordSource(
            source, Path(), "TensorFlow Datasets", list(data.records()), Columns(caption=columns.caption)
        )
        return read, read_captions(read, data)
    except FormatError as error:
        raise UserError(f"{source}: {error}") from error
    except (RuntimeError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{source} cannot be read ({reason}). Build it again. {_how_to_build(source)}") from error


def _how_to_build(source: str) -> str:
    name = "NAME" if Path(source).expanduser().exists() else source
    return f"`tfds build {name} --file_format=array_record` does that, in $TFDS_DATA_DIR or ~/tensorflow_datasets."


def _open_builder(source: str) -> Any:
    try:
        import tensorflow_datasets as tfds
        from tensorflow_datasets.core import read_only_builder, registered
    except ImportError as error:
        raise UserError(
            f"{source} is not a file. To read it as a TensorFlow Datasets name, install the tfds extra: "
            "pip install '.[tfds]' in the project's folder."
        ) from error
    path = Path(source).expanduser()
    try:
        # Unlike tfds.data_source, these never start a download.
        builder = tfds.builder_from_directory(path) if path.is_dir() else read_only_builder.builder_from_files(source)
    except registered.DatasetNotFoundError as error:
        raise UserError(
            f"{source} is neither a file nor a TensorFlow Datasets data set on this machine. "
            f"Check the name, or download and build it first. {_how_to_build(source)}"
        ) from error
    if tfds.core.FileFormat.ARRAY_RECORD not in builder.info.available_file_formats():
        raise UserError(f"{source} is not stored as ArrayRecord. Build it anew in that format. {_how_to_build(source)}")
    return builder


class _Records:
    """The images stay in the data set's own files, and are fetched one by one, still encoded."""

    def __init__(self, builder: Any, columns: Columns) -> None:
        import tensorflow_datasets as tfds

        self._folder = builder.data_dir
        self._sources = builder.as_data_source(
            file_format="array_record", deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES
        )
        features = dict(builder.info.features.items()) if hasattr(builder.info.features, "items") else {}
        pictures = [key for key, feature in features.items() if isinstance(feature, tfds.features.Image)]
        self._image_key = columns.image or ("image" if "image" in pictures else next(iter(pictures), ""))
        if self._image_key not in pictures:
            raise FormatError(lacking("image", features))
        self._places: dict[str, tuple[str, int]] = {}  # name -> split and position
        self._lock = threading.Lock()  # A data source opens its files on first use, and threads must not race there.

    def __str__(self) -> str:
        return str(self._folder)

    def has(self, name: str) -> bool:
        return name in self._places

    def file(self, name: str) -> bytes:
        return b"".join(self._fields(*self._places[name]).get(self._image_key, []))

    def records(self) -> Iterator[Record]:
        for split, source in sorted(self._sources.items()):
            log.info("Reading the captions of %d examples in %s", len(source), split)
            for position in range(len(source)):
                fields = sorted(item for item in self._fields(split, position).items() if item[0] != self._image_key)
                texts = {key: [value.decode(errors="replace") for value in values] for key, values in fields if values}
                key = find_keys(tuple(texts), "captions", Columns()).get("image", [""])[0]
                name = image_name(f"{split}/{''.join(texts.pop(key, ())) or position}")  # Splits may share names.
                self._places[name] = split, position
                yield Record(f"example {position} of {split}", texts | {"filename": name, "split": split})

    def _fields(self, split: str, position: int) -> dict[str, list[bytes]]:
        """An example's strings and images, under flat names such as "captions/text"."""
        from tensorflow_datasets.proto import tf_example_pb2

        with self._lock:
            record = self._sources[split][position]
        fields = tf_example_pb2.Example.FromString(record).features.feature
        return {key: list(field.bytes_list.value) for key, field in fields.items()}
