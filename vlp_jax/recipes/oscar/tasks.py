"""Oscar's examples: the views that join a caption with its image's tags, and the tasks. This uses no JAX.

An example's text is `[CLS] caption [SEP] tags [SEP]`, and its regions follow.
"""

import dataclasses
import functools

import numpy as np

from vlp_jax.data import texts
from vlp_jax.data.captions.pairs import Pairs
from vlp_jax.data.packing import Pack, places_in_groups
from vlp_jax.data.streams import PackPlan
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.regiontext.packs import BOTH, Example, Selection, View
from vlp_jax.regiontext.tasks import GroupTask, PairTask, other_captions, other_images, with_wrong_pairs

CAPTION, TAG, QUERY = 0, 1, 2  # the values of `Example.parts`


@dataclasses.dataclass(frozen=True)
class Lengths:
    """The lengths of Oscar's text, in slots, [CLS] and [SEP] included."""

    text: int = 70
    caption: int = 40  # of those, in captioning; the tags get the rest, and their positions start here
    generated: int = 20
    tags: bool = True

    @property
    def tag_slots(self) -> int:
        """The room for tags in captioning."""
        return self.text - self.caption if self.tags else 0


def pair_lengths(first: np.ndarray, second: np.ndarray, slots: int) -> tuple[np.ndarray, np.ndarray]:
    """Return how many pieces are kept of two texts that share so many slots. The longer is cut first, as BERT does."""
    room = slots - 3
    kept = np.minimum(first, np.maximum((room + 1) // 2, room - second))
    return np.where(second > 0, kept, np.minimum(first, slots - 2)), np.minimum(second, room - kept)


def text_slots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the slots that `join_texts` makes of two texts of these lengths."""
    return first + 2 + second + (second > 0)


def join_texts(tokenizer: TextTokenizer, first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids of two texts in a row, and the part of each id. An empty second text has no [SEP] either."""
    caption = [tokenizer.cls_id, *first.tolist(), tokenizer.sep_id]
    tags = [*second.tolist(), tokenizer.sep_id] if len(second) else []
    return np.array(caption + tags), np.repeat([CAPTION, TAG], [len(caption), len(tags)])


@dataclasses.dataclass(frozen=True)
class _TaggedView(View):
    """A view whose text ends with the image's tags."""

    joint: tuple[str, ...] = BOTH
    lengths: Lengths = Lengths()

    def _tag_slots(self, data: Selection, image: np.ndarray, room: np.ndarray | int) -> np.ndarray:
        """Return the slots that each image's tags take. An image without tags has no [SEP] for them either."""
        if not self.lengths.tags:
            return np.zeros_like(image)
        pieces = data.pairs.tag_lengths[image]
        return np.minimum(pieces + 1, room) * (pieces > 0)

    def _with_tags(self, data: Selection, example: Example, room: int, first_position: int) -> Example:
        assert example.ids is not None
        words = len(example.ids)
        slots = int(self._tag_slots(data, np.array(example.image), room))
        tags = np.zeros(0, int)
        if slots:
            tags = np.append(data.pairs.tags(example.image)[: slots - 1], [data.tokenizer.sep_id])
        positions = np.arange(words) if example.positions is None else example.positions
        parts = np.full(words, CAPTION) if example.parts is None else example.parts
        return dataclasses.replace(
            example,
            ids=np.append(example.ids, np.array(tags, int)),
            positions=np.append(positions, first_position + np.arange(slots)),
            parts=np.append(parts, np.full(slots, TAG)),
        )


@dataclasses.dataclass(frozen=True)
class CaptionView(_TaggedView):
    """The view of captioning, in which some of the caption's slots are masked. [SEP] may be one of them."""

    masked: str | None = "text"

    def tokens(self, data: Selection, item: np.ndarray, image: np.ndarray) -> np.ndarray:
        return super().tokens(data, item, image) + self._tag_slots(data, image, self.lengths.tag_slots)

    def complete(self, data: Selection, example: Example, item: int, count: int, rng: np.random.Generator) -> Example:
        example = self._caption(data, example, item, count, rng)
        return self._with_tags(data, example, self.lengths.tag_slots, self.lengths.caption)

    def _caption(self, data: Selection, example: Example, item: int, count: int, rng: np.random.Generator) -> Example:
        pieces = np.append(data.pieces(item), [data.tokenizer.sep_id])
        seen, places = texts.mask_words(pieces, count, data.tokenizer, rng)
        ids = np.append([data.tokenizer.cls_id], seen)
        return dataclasses.replace(example, ids=ids, scored=places + 1, labels=pieces[places])


@dataclasses.dataclass(frozen=True)
class QueriedView(CaptionView):
    """A view that keeps the caption whole, and adds a [MASK] for each position that sees what one does in decoding."""

    def tokens(self, data: Selection, item: np.ndarray, image: np.ndarray) -> np.ndarray:
        return super().tokens(data, item, image) + data.piece_counts(item)

    def _caption(self, data: Selection, example: Example, item: int, count: int, rng: np.random.Generator) -> Example:
        tokenizer = data.tokenizer
        place = np.arange(1 + len(data.pieces(item)))
        return dataclasses.replace(
            example,
            ids=np.concatenate([[tokenizer.cls_id], data.pieces(item), np.full_like(place, tokenizer.mask_id)]),
            positions=np.append(place, place + 1),
            parts=np.repeat([CAPTION, QUERY], len(place)),
            scored=len(place) + place,
            labels=np.append(data.pieces(item), [tokenizer.sep_id]),
        )


@dataclasses.dataclass(frozen=True)
class ContextView(_TaggedView):
    """The view of decoding: tags and regions. A [CLS] that nothing sees keeps an example from being empty."""

    per_image: bool = True
    padded: bool = True

    def tokens(self, data: Selection, item: np.ndarray, image: np.ndarray) -> np.ndarray:
        return 1 + self._tag_slots(data, image, self.lengths.tag_slots)

    def complete(self, data: Selection, example: Example, item: int, count: int, rng: np.random.Generator) -> Example:
        example = dataclasses.replace(example, ids=np.array([data.tokenizer.cls_id]))
        return self._with_tags(data, example, self.lengths.tag_slots, max(self.lengths.caption, self.lengths.generated))


@dataclasses.dataclass(frozen=True)
class MatchView(_TaggedView):
    """The view of retrieval, in which the tags follow the caption directly, in the room that it leaves."""

    def tokens(self, data: Selection, item: np.ndarray, image: np.ndarray) -> np.ndarray:
        words = super().tokens(data, item, image)
        return words + self._tag_slots(data, image, self.lengths.text - words)

    def complete(self, data: Selection, example: Example, item: int, count: int, rng: np.random.Generator) -> Example:
        example = super().complete(data, example, item, count, rng)
        return self._with_tags(data, example, self.lengths.text - example.tokens, example.tokens)


@dataclasses.dataclass(frozen=True)
class QuestionView(_TaggedView):
    """The view of question answering. If the question and the tags do not fit, the longer is cut first."""

    def tokens(self, data: Selection, item: np.ndarray, image: np.ndarray) -> np.ndarray:
        return text_slots(*self._kept(data, item, image))

    def complete(self, data: Selection, example: Example, item: int, count: int, rng: np.random.Generator) -> Example:
        words, tags = map(int, self._kept(data, np.array(item), np.array(example.image)))
        second = data.pairs.tags(example.image)[:tags] if tags else np.zeros(0, int)
        ids, parts = join_texts(data.tokenizer, data.pieces(item)[:words], second)
        return dataclasses.replace(example, ids=ids, parts=parts)

    def _kept(self, data: Selection, item: np.ndarray, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        tags = data.pairs.tag_lengths[image] if self.lengths.tags else np.zeros_like(image)
        return pair_lengths(data.piece_counts(item), tags, self.lengths.text)


@dataclasses.dataclass
class CaptionTask(PairTask):
    """Captions with a fixed share of their slots masked, or with all of them scored."""

    mask_prob: float
    most_masked: int

    def draw(self, examples: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        drawn = super().draw(examples, rng)
        slots = 2 + self.data.piece_counts(drawn["item"])
        share = np.clip(np.round(self.mask_prob * slots), 1, self.most_masked).astype(int)
        count = slots - 1 if isinstance(self.view, QueriedView) else np.minimum(share, slots - 1)
        return drawn | {"masked": count, "scored": count}


@dataclasses.dataclass
class ImageTask(PairTask):
    """Images to decode. A place in a pack costs as much empty as taken, and far more than its tags and regions."""

    slack = 1.25

    def most_examples(self, mean: int) -> int:
        return mean


@dataclasses.dataclass
class RewardedTask(ImageTask):
    """The images that have a reference. `dataset` tells the host, through the pack, where to find it."""

    dataset: int = 0

    @functools.cached_property
    def items(self) -> np.ndarray:
        return np.unique(self.pairs.caption_images[self.pairs.caption_lengths > 0]).astype(np.int32)

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        return super().load(plan, rng) | {"dataset": np.array(self.dataset, np.int32)}


@dataclasses.dataclass
class MatchTask(GroupTask):
    """Groups of two: a pair, and the same with either a wrong caption or a wrong image."""

    captions_per_image: int | None

    @functools.cached_property
    def items(self) -> np.ndarray:
        first = caption_numbers(self.pairs) < (self.captions_per_image or np.inf)
        return np.flatnonzero(first & (self.pairs.caption_lengths > 0)).astype(np.int32)

    def choose(self, examples: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        caption_N, image_N = super().choose(examples, rng)
        keeps_image_N = rng.random(len(examples)) < 0.5
        wrong_caption_N = np.where(keeps_image_N, other_captions(self, image_N, 1, rng)[:, 0], caption_N)
        wrong_image_N = np.where(keeps_image_N, image_N, other_images(self, caption_N, 1, rng)[:, 0])
        wrong_caption_N, wrong_image_N = with_wrong_pairs(self, wrong_caption_N, wrong_image_N, rng)
        return np.column_stack([caption_N, wrong_caption_N]), np.column_stack([image_N, wrong_image_N])


def caption_numbers(pairs: Pairs) -> np.ndarray:
    """Return each caption's place among those of its image."""
    return places_in_groups(pairs.caption_images)
