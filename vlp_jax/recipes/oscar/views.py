"""How a caption and an image's tags become the text of an example."""

import dataclasses

import numpy as np

from vlp_jax.data import masking
from vlp_jax.regiontext.packs import BOTH, Example, Selection, View

CAPTION, TAG, QUERY = 0, 1, 2  # the values of `Example.parts`


@dataclasses.dataclass(frozen=True)
class Lengths:
    """In slots, [CLS] and [SEP] included."""

    text: int = 70
    caption: int = 40  # of those, in captioning; the tags get the rest, and their positions start here
    generated: int = 20
    tags: bool = True

    @property
    def tag_slots(self) -> int:
        """In captioning."""
        return self.text - self.caption if self.tags else 0


@dataclasses.dataclass(frozen=True)
class _Tagged(View):
    joint: tuple[str, ...] = BOTH
    lengths: Lengths = Lengths()

    def _tag_slots(self, data: Selection, image: np.ndarray, room: np.ndarray | int) -> np.ndarray:
        """An image without tags has no [SEP] for them either."""
        if not self.lengths.tags:
            return np.zeros_like(image)
        pieces = data.pairs.tag_lengths[image]
        return np.minimum(pieces + 1, room) * (pieces > 0)

    def _with_tags(self, data: Selection, example: Example, room: int, first_position: int) -> Example:
        assert example.ids is not None
        slots, words = int(self._tag_slots(data, np.array(example.image), room)), len(example.ids)
        tags = np.zeros(0, int)
        if slots:
            tags = np.append(data.pairs.tags(example.image)[: slots - 1], [data.tokenizer.ids["[SEP]"]])
        positions = np.arange(words) if example.positions is None else example.positions
        parts = np.full(words, CAPTION) if example.parts is None else example.parts
        return dataclasses.replace(
            example,
            ids=np.append(example.ids, np.array(tags, int)),
            positions=np.append(positions, first_position + np.arange(slots)),
            parts=np.append(parts, np.full(slots, TAG)),
        )


@dataclasses.dataclass(frozen=True)
class CaptionView(_Tagged):
    """Some of the caption's slots are masked, of which [SEP] may be one."""

    masked: str | None = "text"

    def tokens(self, data: Selection, item: np.ndarray, image: np.ndarray) -> np.ndarray:
        return super().tokens(data, item, image) + self._tag_slots(data, image, self.lengths.tag_slots)

    def completed(self, data: Selection, example: Example, item: int, count: int, rng: np.random.Generator) -> Example:
        return self._with_tags(
            data, self._caption(data, example, item, count, rng), self.lengths.tag_slots, self.lengths.caption
        )

    def _caption(self, data: Selection, example: Example, item: int, count: int, rng: np.random.Generator) -> Example:
        true = np.append(data.pieces(item), [data.tokenizer.ids["[SEP]"]])
        seen, places = masking.mask_words(true, count, data.tokenizer, rng)
        ids = np.append([data.tokenizer.ids["[CLS]"]], seen)
        return dataclasses.replace(example, ids=ids, scored=places + 1, labels=true[places])


@dataclasses.dataclass(frozen=True)
class QueriedView(CaptionView):
    """The caption stays whole, and each position has a [MASK] beside it that sees what one does in decoding."""

    def tokens(self, data: Selection, item: np.ndarray, image: np.ndarray) -> np.ndarray:
        return super().tokens(data, item, image) + np.minimum(data.pairs.caption_lengths[item], data.longest_caption)

    def _caption(self, data: Selection, example: Example, item: int, count: int, rng: np.random.Generator) -> Example:
        ids, place = data.tokenizer.ids, np.arange(1 + len(data.pieces(item)))
        return dataclasses.replace(
            example,
            ids=np.concatenate([[ids["[CLS]"]], data.pieces(item), np.full_like(place, ids["[MASK]"])]),
            positions=np.append(place, place + 1),
            parts=np.repeat([CAPTION, QUERY], len(place)),
            scored=len(place) + place,
            labels=np.append(data.pieces(item), [ids["[SEP]"]]),
        )


@dataclasses.dataclass(frozen=True)
class ContextView(_Tagged):
    """An image's tags and regions, for decoding. A [CLS] that nothing sees keeps an example from being empty."""

    per_image: bool = True
    padded: bool = True

    def tokens(self, data: Selection, item: np.ndarray, image: np.ndarray) -> np.ndarray:
        return 1 + self._tag_slots(data, image, self.lengths.tag_slots)

    def completed(self, data: Selection, example: Example, item: int, count: int, rng: np.random.Generator) -> Example:
        example = dataclasses.replace(example, ids=np.array([data.tokenizer.ids["[CLS]"]]))
        return self._with_tags(data, example, self.lengths.tag_slots, max(self.lengths.caption, self.lengths.generated))


@dataclasses.dataclass(frozen=True)
class MatchView(_Tagged):
    """The tags follow the caption directly, in the room that it leaves."""

    def tokens(self, data: Selection, item: np.ndarray, image: np.ndarray) -> np.ndarray:
        words = super().tokens(data, item, image)
        return words + self._tag_slots(data, image, self.lengths.text - words)

    def completed(self, data: Selection, example: Example, item: int, count: int, rng: np.random.Generator) -> Example:
        example = super().completed(data, example, item, count, rng)
        return self._with_tags(data, example, self.lengths.text - example.tokens, example.tokens)
