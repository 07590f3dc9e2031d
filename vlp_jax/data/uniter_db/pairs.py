"""The captions and images of one split's stores, end to end."""

import bisect
import itertools
from collections.abc import Iterator

import numpy as np

from vlp_jax.data.cached import CachedArrays, byte_strings, digest, evenly_spaced
from vlp_jax.data.captions.pairs import IndexedPairs
from vlp_jax.data.questions.labels import Label
from vlp_jax.data.regions import FeatureInfo, Regions, width_and_classes
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.data.uniter_db.finding import SplitStores
from vlp_jax.data.uniter_db.targets import labels_in
from vlp_jax.errors import UserError, some


class StorePairs(IndexedPairs):
    """One split of UNITER's stores. Pieces and regions are read from the stores, and an index says where.

    `answers` names the numbers in the targets. It is empty if their names are not known, and None for captions.
    """

    def __init__(
        self,
        stores: SplitStores,
        features: FeatureInfo,
        tokenizer: TextTokenizer,
        max_regions: int,
        answers: tuple[str, ...] | None = None,
    ) -> None:
        self._stores = stores
        self._answers = answers or ()
        self._features = features
        self._tokenizer = tokenizer
        for text in stores.texts:
            text.check_tokenizer(tokenizer)
        self._starts = [0, *itertools.accumulate(map(len, stores.texts))]  # each store's first caption
        inputs = [text.index.name for text in stores.texts], [store.stamp for store in stores.images]
        super().__init__(CachedArrays("split", inputs, lambda: _build_index(stores)), max_regions)
        self.fingerprint = self._index["digest"].item()
        if answers is not None:
            self._require_named_answers()
        self._spot_check()

    @property
    def caption_lengths(self) -> np.ndarray:
        return self._index["caption_lengths"]

    def pieces(self, caption: int) -> np.ndarray:
        store = bisect.bisect_right(self._starts, caption) - 1
        return self._stores.texts[store].pieces(caption - self._starts[store])

    def regions(self, image: int, *, class_probs: bool = True) -> Regions:
        store = self._stores.images[self._index["image_stores"][image]]
        name = self._index["image_names"][image]
        classes = self._features.classes if class_probs else 0
        regions = store.regions(name, int(self.region_counts[image]), class_probs=classes > 0)
        sizes = width_and_classes(regions)
        if sizes != (self._features.width, classes):
            raise UserError(
                f"{store.folder}: {name.decode()} has {sizes[0]}-wide features and {sizes[1]} classes, where other "
                f"images have {self._features.width} and {classes}. Make the store again, from one detector."
            )
        return regions

    def image_names(self) -> list[str]:
        return [name.decode() for name in self._index["image_names"].tolist()]

    def captions(self) -> Iterator[tuple[str, str]]:
        for text in self._stores.texts:
            yield from ((text.caption_id(n), text.text(n, self._tokenizer)) for n in range(len(text)))

    def labels(self) -> Iterator[Label]:
        labels = (label for text in self._stores.texts for label in labels_in(text.targets, self._answers))
        if not _has_two_images(self._stores):
            return labels
        seconds = self._index["second_images"].tolist()
        return (label._replace(second_image=second) for label, second in zip(labels, seconds, strict=True))

    @property
    def labels_fingerprint(self) -> str:
        targets = [text.targets["digest"] for text in self._stores.texts]
        return digest([self._index["digest"], *targets, byte_strings(self._answers)]).item()

    def _require_named_answers(self) -> None:
        for text in self._stores.texts:
            highest = text.targets["numbers"].max(initial=0)
            if self._answers and highest >= len(self._answers):
                raise UserError(
                    f"{text.folder} has an answer with the number {highest}, but the list of answers has only "
                    f"{len(self._answers):,}, from {self._answers[0]!r} on. Give the list that the store was made with "
                    'as "ans2label" in a list of stores.'
                )


def _has_two_images(stores: SplitStores) -> bool:
    return all(text.task == "NLVR2" for text in stores.texts)


def _build_index(stores: SplitStores) -> dict[str, np.ndarray]:
    names, caption_images = _merge_images(stores, "caption_images")
    seconds = {"second_images": _merge_images(stores, "second_images")[1]} if _has_two_images(stores) else {}
    owners = np.full(len(names), -1, np.int16)  # for each image, the first store that holds it
    for number, store in enumerate(stores.images):
        owners[(owners < 0) & store.holds(names)] = number
    if owners.min() < 0:
        raise _absent_images(stores, names, caption_images, owners < 0)
    counts = np.zeros(len(names), np.int32)
    for number, store in enumerate(stores.images):
        counts[owners == number] = store.region_counts(names[owners == number].tolist())
    # Nothing in the digest depends on a store's place or variant, so a run can go on with a compressed copy.
    samples = [
        stores.images[owners[image]].regions(names[image], 1, class_probs=False).features_RD
        for image in evenly_spaced(len(names))
    ]
    return {
        "caption_images": caption_images,
        **seconds,
        "caption_lengths": np.concatenate([text.index["lengths"] for text in stores.texts]),
        "image_names": names,
        "image_stores": owners,
        "region_counts": counts,
        "digest": digest([*(text.index["digest"] for text in stores.texts), counts, *samples]),
    }


def _merge_images(stores: SplitStores, column: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the images' names in order of first mention, each once, and the stores' `column` as numbers in those."""
    listed = [text.index["image_names"] for text in stores.texts]
    offsets = itertools.accumulate(map(len, listed), initial=0)
    mentions = np.concatenate(
        [text.index[column] + offset for text, offset in zip(stores.texts, offsets, strict=False)]
    )
    names, firsts, places = np.unique(np.concatenate(listed), return_index=True, return_inverse=True)
    order = np.argsort(firsts)
    number_of_mention = np.argsort(order).astype(np.int32)[places]
    return names[order], number_of_mention[mentions]


def _absent_images(stores: SplitStores, names: np.ndarray, caption_images: np.ndarray, absent: np.ndarray) -> UserError:
    """Return the error for images that no store holds, with a caption of one of them if there is any."""
    searched = some([str(store.folder) for store in stores.images], 3) or "any image store that was found"
    example = f"{stores.texts[0].folder} lists {names[absent.argmax()].decode()}"
    start = 0
    for text in stores.texts:
        images = caption_images[start : start + len(text)]
        if absent[images].any():
            caption = int(absent[images].argmax())
            example = f"The caption {text.caption_id(caption)} of {text.folder} shows {names[images[caption]].decode()}"
            break
        start += len(text)
    return UserError(
        f"{example}, which is not in {searched}. Images absent: {absent.sum():,} of {len(names):,}. "
        "Add the image store that holds them."
    )
