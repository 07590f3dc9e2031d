"""The examples of Oscar's pre-training: a caption, a second text and an image. This uses no JAX.

The second text is the image's tags, or a question's answer. Half of the examples are *polluted*: one of their two
texts is another row's. N counts examples, and X those that are to be polluted.

A split with C captions has 2C texts: text n is caption n, and text C + n is that caption's second text.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable

import numpy as np

from vlp_jax.data import packing, texts
from vlp_jax.data.cached import CachedArrays
from vlp_jax.data.packing import Pack
from vlp_jax.data.streams import PackPlan
from vlp_jax.recipes.oscar.tasks import join_texts, pair_lengths, text_slots
from vlp_jax.regiontext.packs import Example
from vlp_jax.regiontext.tasks import PairTask

MATCHED, WRONG_SECOND, WRONG_CAPTION = 0, 1, 2  # what is polluted. A head of two classes has one for the last two.
ANY_TEXT, SECOND_TEXTS, ANSWERS = 0, 1, 2  # the values of `textb_sample_mode`
POLLUTED_SHARE = 0.5
_TRIES = 10


@dataclasses.dataclass
class PollutionTask(PairTask):
    """Captions with their second texts, of which half are polluted, and all have some words masked.

    Attributes:
        slots: The most slots that the two texts take together.
        reads_second: Whether there is a second text. An example without one can only get a wrong caption.
        caption_rate: The share of all examples whose caption is polluted.
        sample_mode: Where a wrong second text comes from.
        masks_polluted: Whether the words of a wrong second text are masked too.
        allows_equal: Whether a text that equals the true one may count as wrong.
    """

    slots: int
    reads_second: bool
    caption_rate: float
    sample_mode: int
    masks_polluted: bool
    allows_equal: bool
    recombines = True

    # Choosing.

    def draw(self, examples: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        caption_N, image_N = self.choose(examples, rng)
        second_N = self._captions + caption_N.astype(np.int64)
        dice_N = rng.random(len(examples))
        polluted_N = dice_N < POLLUTED_SHARE
        in_second_N = polluted_N & (dice_N >= self.caption_rate) & (self._text_lengths[second_N] > 0)
        in_caption_N = polluted_N & ~in_second_N

        shown_caption_N, shown_second_N = caption_N.copy(), second_N.copy()
        shown_caption_N[in_caption_N] = self._wrong_captions(caption_N[in_caption_N], rng)
        shown_second_N[in_second_N] = self._wrong_seconds(second_N[in_second_N], rng)
        polluted = [shown_caption_N != caption_N, shown_second_N != second_N]
        pollution_N = np.select(polluted, [WRONG_CAPTION, WRONG_SECOND], MATCHED)
        return {"example": examples} | self.planned(shown_caption_N, shown_second_N, image_N, pollution_N, rng)

    def planned(
        self,
        caption_N: np.ndarray,
        second_N: np.ndarray,
        image_N: np.ndarray,
        pollution_N: np.ndarray,
        rng: np.random.Generator,
    ) -> dict[str, np.ndarray]:
        """Return what `load` needs to know of examples with these texts and images, and draw how much is masked."""
        words_N, tags_N = pair_lengths(self._text_lengths[caption_N], self._text_lengths[second_N], self.slots)
        spared_N = (pollution_N == WRONG_SECOND) & (not self.masks_polluted)
        maskable_N = np.where(spared_N, words_N, words_N + tags_N)
        masked_N = rng.binomial(maskable_N, texts.WORD_RATE)
        chosen = {"item": caption_N, "second": second_N, "image": image_N, "pollution": pollution_N}
        sizes = {"words": words_N, "tags": tags_N, "maskable": maskable_N, "scored": masked_N}
        return chosen | sizes | _sizes(text_slots(words_N, tags_N), self.pairs.region_counts[image_N])

    def longest(self) -> dict[str, int]:
        longest_caption = self._text_lengths[: self._captions].max()
        longest_second = self._text_lengths[self._captions :].max()
        if longest_second and self.sample_mode == ANY_TEXT:
            longest_second = max(longest_second, longest_caption)
        tokens = np.minimum(self.slots, text_slots(longest_caption, longest_second))
        return {name: int(size) for name, size in _sizes(tokens, self.pairs.region_counts.max()).items()}

    def _wrong_captions(self, true_X: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        image_X = self.pairs.caption_images[true_X]
        relevance = self.relevance.own_image_only if self.allows_equal else self.relevance

        def propose() -> tuple[np.ndarray, np.ndarray]:
            caption_X = rng.choice(self.items, len(true_X))
            return caption_X, ~relevance.right(caption_X, image_X)

        return _first_wrong(propose, true_X)

    def _wrong_seconds(self, true_X: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        row_X = true_X - self._captions
        image_of = self.pairs.caption_images

        def propose() -> tuple[np.ndarray, np.ndarray]:
            donor_X = rng.choice(self._donors, len(true_X))
            text_X = self._captions + donor_X
            if self.sample_mode == ANY_TEXT:
                text_X = np.where(rng.random(len(true_X)) < 0.5, donor_X, text_X)
            is_wrong_X = image_of[donor_X] != image_of[row_X]
            if self.sample_mode == ANSWERS:  # Another question about the same image has a wrong answer too.
                is_wrong_X = donor_X != row_X
            if not self.allows_equal:
                is_wrong_X &= self._contents["texts"][text_X] != self._contents["texts"][true_X]
            return text_X, is_wrong_X

        return _first_wrong(propose, true_X)

    @functools.cached_property
    def answered(self) -> np.ndarray:
        """The captions whose second text is an answer, and not their image's tags."""
        seconds = self._captions + self.items
        tags = self._contents["tags"][self.pairs.caption_images[self.items]]
        return self.items[(self._text_lengths[seconds] > 0) & (self._contents["texts"][seconds] != tags)]

    @functools.cached_property
    def _donors(self) -> np.ndarray:
        """The captions whose rows give the wrong second texts."""
        if self.sample_mode == ANSWERS and len(self.answered):
            return self.answered
        return self.items[self._text_lengths[self._captions + self.items] > 0]

    # The texts.

    @property
    def _captions(self) -> int:
        return len(self.pairs.caption_images)

    @functools.cached_property
    def _text_lengths(self) -> np.ndarray:
        seconds = self.pairs.second_text_lengths if self.reads_second else np.zeros(self._captions, np.int32)
        return np.concatenate([self.pairs.caption_lengths, seconds])

    def _text(self, number: int) -> np.ndarray:
        if number < self._captions:
            return self.pairs.pieces(number)
        return self.pairs.second_text(number - self._captions)

    @functools.cached_property
    def _contents(self) -> CachedArrays:
        """A number for each text, and for each image's tags, which is the same if they have the same word pieces."""

        def build() -> dict[str, np.ndarray]:
            tags = map(self.pairs.tags, range(len(self.pairs.region_counts)))
            return {"texts": _set_hashes(map(self._text, range(2 * self._captions))), "tags": _set_hashes(tags)}

        return CachedArrays("text-contents", (self.pairs.fingerprint, self.data.tokenizer.fingerprint), build)

    # Loading.

    def shown_ids(self, plan: PackPlan, place: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids of the example at `place` before masking, and the part that each belongs to."""
        caption, second, words, tags = (int(plan.drawn[name][place]) for name in ("item", "second", "words", "tags"))
        return join_texts(self.data.tokenizer, self._text(caption)[:words], self._text(second)[:tags])

    def sample(self, plan: PackPlan, rng: np.random.Generator) -> list[Example]:
        tokenizer = self.data.tokenizer
        examples = []
        for place, image in enumerate(plan.drawn["image"].tolist()):
            ids, parts = self.shown_ids(plan, place)
            piece = np.sort(rng.permutation(plan.drawn["maskable"][place])[: plan.drawn["scored"][place]])
            scored = np.where(piece < plan.drawn["words"][place], piece + 1, piece + 2)  # after [CLS], and [SEP]
            fate = rng.random(len(scored))
            seen = texts.corrupt(ids, scored, fate, tokenizer.mask_id, tokenizer.ordinary_ids, rng)
            regions = self.pairs.regions(image, class_probs=False)
            examples.append(Example(image, seen, regions, scored, ids[scored], parts=parts))
        return examples

    def load(self, plan: PackPlan, rng: np.random.Generator) -> Pack:
        pollution_N = packing.pad(plan.drawn["pollution"], self.shape.examples, np.int32)
        return super().load(plan, rng) | {"pollution": pollution_N}


def _sizes(tokens: np.ndarray, regions: np.ndarray) -> dict[str, np.ndarray]:
    return {"joint": tokens + regions, "tokens": tokens, "region_count": regions}


def _first_wrong(propose: Callable[[], tuple[np.ndarray, np.ndarray]], true_X: np.ndarray) -> np.ndarray:
    """Return each example's first proposed text that is wrong for it. If a few tries find none, it keeps its own."""
    chosen_X = true_X
    for _ in range(_TRIES):
        lacking_X = chosen_X == true_X
        if not lacking_X.any():
            break
        text_X, is_wrong_X = propose()
        chosen_X = np.where(lacking_X & is_wrong_X, text_X, chosen_X)
    return chosen_X


def _set_hashes(pieces_of_texts: Iterable[np.ndarray]) -> np.ndarray:
    """Return a hash of each text's set of word pieces, since the order and the repeats of tags say little."""
    sets = (np.array(sorted(set(pieces.tolist())), np.int32) for pieces in pieces_of_texts)
    return np.frombuffer(b"".join(hashlib.blake2b(one.tobytes(), digest_size=8).digest() for one in sets), np.int64)
