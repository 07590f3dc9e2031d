"""The feature extractor that finds regions with a DETR.

Images are batched on up to seven canvases with masked padding, so they do not affect each other. With
`facebook/detr-resnet-50`, a region has:

- a feature of 2,048 values: the mean of RoIAlign on the last ResNet map, with 3 x 3 bins of 2 x 2 samples;
- a box: x1, y1, x2, y2 as fractions of the upright image, clipped to it;
- 92 class probabilities: the background, then COCO's ids 0 to 90. The whole image has the queries' mean, weighted by
  confidence.
"""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from vlp_jax.backbones.detr.model import Detr
from vlp_jax.backbones.detr.weights import load_detr
from vlp_jax.data.regions import FeatureInfo, Regions, confident_count
from vlp_jax.gpus import require_given_gpus
from vlp_jax.iterators import batched
from vlp_jax.nn.parameters import Params, variables
from vlp_jax.nn.replicas import Program, Replicas, for_all_devices
from vlp_jax.nn.resampling import roi_align_mean
from vlp_jax.prepare.detector import Detector
from vlp_jax.prepare.images import resize_to_fit
from vlp_jax.prepare.options import RegionSettings
from vlp_jax.train.checkpoint.resume import weights_digest

_CELL = 32  # pixels to a cell of the ResNet's last map
_CANVAS_SHARES = (1 / 2, 2 / 3, 3 / 4, 1)  # of the longer side; lying or standing, they make up to seven shapes


class _Canvases(NamedTuple):
    """A batch of images, each at the top left of its canvas."""

    pixels_BHW3: Any
    extent_B2: Any  # each image's height and width


class _Candidates(NamedTuple):
    """Every query's answer, for a batch or for one image of it."""

    probs_QC: Any  # the background first
    boxes_R4: Any  # the whole image, then the queries
    features_RD: Any


class DetrDetector(Detector):
    """A detector whose regions are the whole picture and the boxes that a DETR is most sure of.

    `name` is the DETR's folder or hub name.
    """

    activity = "Detecting"
    settings: RegionSettings

    def __init__(self, name: str, settings: RegionSettings) -> None:
        require_given_gpus()
        config, weights = load_detr(name)
        folder = Path(name).expanduser()
        self.settings = settings
        self.features = FeatureInfo(
            kind=str(folder.resolve()) if folder.exists() else name,
            width=config.stages[-1].width,
            classes=len(config.labels) + 1,
            settings=dataclasses.asdict(settings) | {"weights_sha256": weights_digest(weights)},
        )
        self.model = Detr(config)
        self.replicas = Replicas(weights)
        self._batch_size = 4 if jax.default_backend() == "cpu" else 16
        self.images_at_once = for_all_devices(self._batch_size)
        self._program = Program("detect", self._compute_candidates)

    def stream(self, images: Iterable[tuple[int, Image.Image]]) -> Iterator[tuple[int, Regions]]:
        """Yield the regions of numbered images as their batches are done, and so out of order."""
        for numbers, candidates in self.replicas.map(self._program, self._batches(images)):
            for row, number in enumerate(numbers):
                yield number, self._choose(_Candidates(*(part[row] for part in candidates)))

    def _batches(self, images: Iterable[tuple[int, Image.Image]]) -> Iterator[tuple[list[int], _Canvases]]:
        """Yield batches with their images' numbers. Images wait until their canvas has a batch for every device."""
        waiting: dict[tuple[int, int], dict[int, np.ndarray]] = collections.defaultdict(dict)

        def release(canvas: tuple[int, int]) -> Iterator[tuple[list[int], _Canvases]]:
            pictures = waiting.pop(canvas)
            for numbers in batched(pictures, self._batch_size):
                yield numbers, self._on_canvases([pictures[number] for number in numbers], canvas)

        for number, image in images:
            pixels_HW3 = np.asarray(resize_to_fit(image, self.settings.size))
            canvas = self._canvas_side(pixels_HW3.shape[0]), self._canvas_side(pixels_HW3.shape[1])
            waiting[canvas][number] = pixels_HW3
            if len(waiting[canvas]) == self.images_at_once:
                yield from release(canvas)
        for canvas in list(waiting):
            yield from release(canvas)

    def warm_up(self) -> None:
        size = self.settings.size
        shorter_sides = [max(1, int(share * size)) for share in _CANVAS_SHARES]
        for sides in {*((size, side) for side in shorter_sides), *((side, size) for side in shorter_sides)}:
            for count in {self._batch_size, self.images_at_once}:
                self.regions([Image.new("RGB", sides)] * count)

    def _canvas_side(self, side: int) -> int:
        """Return the smallest of the few padded lengths that holds a side. Each canvas is compiled once."""
        sides = (_CELL * int(np.ceil(share * self.settings.size / _CELL)) for share in _CANVAS_SHARES)
        return next(candidate for candidate in sides if candidate >= side)

    def _on_canvases(self, images: Sequence[np.ndarray], canvas: tuple[int, int]) -> _Canvases:
        pixels_BHW3 = np.zeros((self._batch_size, *canvas, 3), np.uint8)
        extent_B2 = np.ones((self._batch_size, 2), np.int32)
        for row, pixels_HW3 in enumerate(images):
            height, width = pixels_HW3.shape[:2]
            extent_B2[row] = height, width
            pixels_BHW3[row, :height, :width] = pixels_HW3
        return _Canvases(pixels_BHW3, extent_B2)

    @jax.default_matmul_precision("float32")  # A GPU's faster default would move boxes across the threshold.
    def _compute_candidates(self, params: Params, batch: _Canvases) -> _Candidates:
        detections: Any = self.model.apply(variables(params), batch.pixels_BHW3, batch.extent_B2)
        centres_BQ2, sizes_BQ2 = jnp.split(detections.boxes_BQ4, 2, axis=-1)
        corners_BQ4 = jnp.concatenate([centres_BQ2 - sizes_BQ2 / 2, centres_BQ2 + sizes_BQ2 / 2], axis=-1).clip(0, 1)
        boxes_BR4 = jnp.insert(corners_BQ4, 0, jnp.array([0.0, 0.0, 1.0, 1.0]), axis=1)
        features_BRD = jax.vmap(roi_align_mean)(detections.map_BHWC, boxes_BR4, detections.extent_B2)
        return _Candidates(jnp.roll(jax.nn.softmax(detections.logits_BQC), 1, axis=-1), boxes_BR4, features_BRD)

    def _choose(self, candidates: _Candidates) -> Regions:
        """Return the whole image, and then the confident boxes in descending order."""
        confidence_Q = candidates.probs_QC[:, 1:].max(axis=1)
        count = confident_count(confidence_Q, self.settings.conf_th, self.settings.min_bb, self.settings.max_bb)
        chosen_K = np.argsort(-confidence_Q, kind="stable")[:count]
        # DETR does not classify the whole image, so that region gets a summary of what was found in it.
        whole_C = np.average(candidates.probs_QC, axis=0, weights=confidence_Q + 1e-12)
        probs_RC = np.vstack([whole_C, candidates.probs_QC[chosen_K]])
        rows_R = np.append(0, chosen_K + 1)
        return Regions(
            features_RD=candidates.features_RD[rows_R].astype(np.float16),
            boxes_R4=candidates.boxes_R4[rows_R],
            class_probs_RC=probs_RC.astype(np.float16),
            tags=tuple(self.model.config.labels[label] for label in probs_RC[:, 1:].argmax(axis=1)),
        )
