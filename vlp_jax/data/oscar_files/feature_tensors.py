"""Region features in a `torch.save` file, as the retrieval release of 2020 has them."""

import numpy as np

from vlp_jax.console import log
from vlp_jax.data.index import byte_strings
from vlp_jax.data.oscar_files.features import GEOMETRY, FeatureFile
from vlp_jax.data.oscar_files.keys import read_by_image
from vlp_jax.data.pickles import file_offset
from vlp_jax.errors import UserError


class FeatureTensors(FeatureFile):
    """The index says where each tensor lies, which spares every worker the unpickling of the whole dict."""

    @property
    def stored_width(self) -> int:
        return int(self.index["width"][0])

    def _build_index(self) -> dict[str, np.ndarray]:
        log.info("Indexing %s. This is done once.", self.path)
        tensors, width, layouts = read_by_image(self.path, "tensors of features"), 0, []
        for key, tensor in tensors.items():
            if isinstance(tensor, np.ndarray) and tensor.shape[:1] == (0,):
                layouts.append((0, 0, 0, 0))
                continue
            if not isinstance(tensor, np.ndarray) or tensor.ndim != 2 or not np.issubdtype(tensor.dtype, np.floating):
                raise UserError(f"{self.path}, image {key}: not a float tensor of [boxes, values]. Save it as one.")
            if tensor.shape[1] != (width := width or tensor.shape[1]):
                raise UserError(
                    f"{self.path}, image {key}: a box has {tensor.shape[1]} values, and those of earlier images have "
                    f"{width}. Make the file again with one detector."
                )
            if (offset := file_offset(tensor)) is None:
                raise UserError(f"{self.path} was compressed after torch.save wrote it. Load it and save it again.")
            layouts.append((offset, tensor.itemsize, tensor.strides[0], tensor.strides[1]))
        if width <= GEOMETRY:
            raise UserError(f"{self.path} has no features. Store each box's features, then {GEOMETRY} of geometry.")
        return {
            "keys": byte_strings(tensors),
            "counts": np.array([len(tensor) for tensor in tensors.values()], np.int32),
            "layouts": np.array(layouts, np.int64),
            "width": np.array([width]),
        }

    def _read(self, image: int, count: int) -> np.ndarray:
        start, itemsize, *strides = self.index["layouts"][image].tolist()
        data = self._bytes(start, (count - 1) * strides[0] + (self.stored_width - 1) * strides[1] + itemsize)
        return np.ndarray((count, self.stored_width), f"<f{itemsize}", data, 0, strides).astype(np.float32)

    def _place(self, image: int) -> str:
        return f"{self.path}, image {self.index['keys'][image].decode()}"
