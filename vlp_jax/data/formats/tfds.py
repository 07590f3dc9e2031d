"""Reads the captions of a TensorFlow Datasets data set that is already built, without TensorFlow or the network."""

import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlp_jax import extras
from vlp_jax.console import log
from vlp_jax.data.captions.reading import read_captions
from vlp_jax.data.formats.entries import Annotations, image_name
from vlp_jax.data.formats.fields import DEFAULT_COLUMNS, Columns, FormatError, Record, find_roles
from vlp_jax.data.formats.source import RecordSource, missing_column_message
from vlp_jax.errors import UserError

_DATASET_NAME = re.compile(r"[a-z]\w*(/[\w-]+)?(:[\d.*]+)?")  # name/config:version


def is_tfds(name: str) -> bool:
    """Return whether `name` is the folder of such a data set, or is no path and could be the name of one."""
    path = Path(name).expanduser()
    if path.exists():
        return (path / "dataset_info.json").is_file()
    return bool(_DATASET_NAME.fullmatch(name))


def read_tfds(name: str, columns: Columns) -> tuple[RecordSource, Annotations]:
    """Return the records of the data set with that name or folder, and its pictures with their captions."""
    try:
        examples = _TfdsExamples(_open_builder(name), columns)
        records = list(examples.records())
        source = RecordSource(name, Path(), "TensorFlow Datasets", records, Columns(caption=columns.caption))
        source.pictures = examples
        return source, read_captions(source)
    except FormatError as error:
        raise UserError(f"{name}: {error}") from error
    except (RuntimeError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{name} cannot be read ({reason}). Build it again. {_how_to_build(name)}") from error


def _open_builder(name: str) -> Any:
    purpose = f"{name} is not a file. Reading it as the name of a TensorFlow Datasets data set"
    tfds = extras.require("tensorflow_datasets", "tfds", purpose)
    from tensorflow_datasets.core import read_only_builder, registered

    path = Path(name).expanduser()
    try:
        # Unlike tfds.data_source, these never start a download.
        builder = tfds.builder_from_directory(path) if path.is_dir() else read_only_builder.builder_from_files(name)
    except registered.DatasetNotFoundError as error:
        raise UserError(
            f"{name} is neither a file nor a TensorFlow Datasets data set on this machine. "
            f"Check the name, or download and build it first. {_how_to_build(name)}"
        ) from error
    if tfds.core.FileFormat.ARRAY_RECORD not in builder.info.available_file_formats():
        raise UserError(f"{name} is not stored as ArrayRecord. Build it anew in that format. {_how_to_build(name)}")
    return builder


def _how_to_build(name: str) -> str:
    argument = "NAME" if Path(name).expanduser().exists() else name
    return f"`tfds build {argument} --file_format=array_record` does that, in $TFDS_DATA_DIR or ~/tensorflow_datasets."


class _TfdsExamples:
    """A data set's examples, as records and then as `ImageFiles`.

    The pictures stay in the data set's own files, and are fetched one by one, still encoded.
    """

    def __init__(self, builder: Any, columns: Columns) -> None:
        import tensorflow_datasets as tfds

        self._folder = builder.data_dir
        self._splits = builder.as_data_source(
            file_format="array_record", deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES
        )
        features = dict(builder.info.features.items()) if hasattr(builder.info.features, "items") else {}
        image_keys = [key for key, feature in features.items() if isinstance(feature, tfds.features.Image)]
        default_key = "image" if "image" in image_keys else next(iter(image_keys), "")
        self._image_key = columns.image or default_key
        if self._image_key not in image_keys:
            raise FormatError(missing_column_message("image", features))
        self._positions: dict[str, tuple[str, int]] = {}  # each picture's split and position, by its name
        self._lock = threading.Lock()  # A data source opens its files on first use, and threads must not race there.

    def __str__(self) -> str:
        return str(self._folder)

    def records(self) -> Iterator[Record]:
        """Yield the texts of every example, and note where its picture is."""
        for split, examples in sorted(self._splits.items()):
            log.info("Reading the captions of %d examples in %s", len(examples), split)
            for position in range(len(examples)):
                texts = self._texts(split, position)
                name_field = find_roles(tuple(texts), "captions", DEFAULT_COLUMNS).get("image", [""])[0]
                file_name = "".join(texts.pop(name_field, ())) or str(position)
                name = image_name(f"{split}/{file_name}")  # Splits may share names.
                self._positions[name] = split, position
                yield Record(f"example {position} of {split}", texts | {"filename": name, "split": split})

    def has(self, name: str) -> bool:
        return name in self._positions

    def file(self, name: str) -> bytes:
        split, position = self._positions[name]
        return b"".join(self._byte_fields(split, position).get(self._image_key, []))

    def _texts(self, split: str, position: int) -> dict[str, list[str]]:
        return {
            key: [value.decode(errors="replace") for value in values]
            for key, values in sorted(self._byte_fields(split, position).items())
            if values and key != self._image_key
        }

    def _byte_fields(self, split: str, position: int) -> dict[str, list[bytes]]:
        """Return an example's strings and pictures, under flat names such as "captions/text"."""
        from tensorflow_datasets.proto import tf_example_pb2

        with self._lock:
            serialised = self._splits[split][position]
        fields = tf_example_pb2.Example.FromString(serialised).features.feature
        return {key: list(field.bytes_list.value) for key, field in fields.items()}
