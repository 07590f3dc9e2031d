"""One split of clips as the towers read it: frames and token ids, or else the cached states of the frozen layers."""

import itertools
from collections.abc import Iterator

import numpy as np

from vlp_jax.backbones.clip.config import ClipConfig
from vlp_jax.console import log
from vlp_jax.data.cached import CachedArrays
from vlp_jax.data.clips.clip_set import Clips
from vlp_jax.data.clips.frames import stretch_frames
from vlp_jax.data.packing import Pack, pad
from vlp_jax.data.texts import equal_text_index, final_mark_ids
from vlp_jax.data.tokenizers.clip_pairs import ClipPairs
from vlp_jax.errors import UserError
from vlp_jax.iterators import load_ahead
from vlp_jax.metrics.relevance import Relevance
from vlp_jax.pixeltext.inputs import TowerInputs, distinct_texts, tokenised
from vlp_jax.weights.folder import ClipTokenizer


class ClipInputs(TowerInputs):
    """The inputs of one split of clips. Its pictures are `frames` frames of each clip in turn."""

    picture_noun = "frames"

    def __init__(self, clips: Clips, tokenizer: ClipTokenizer | None, towers: ClipConfig, frames: int) -> None:
        super().__init__(_texts_of(clips, tokenizer, towers))
        self.clips = clips
        self._frames = frames
        self._size = towers.image_size
        # Without a tokeniser, a final full stop cannot be told from a word.
        marks = final_mark_ids(tokenizer.spellings()) if tokenizer else frozenset()
        inputs = (clips.fingerprint, self.tokens.name)
        words = (ids if towers.siglip else ids[1:] for ids in self.caption_tokens())  # CLIP has a start mark.
        self._equal_texts = equal_text_index(inputs, words, marks, clips.caption_clips, len(clips))

    @property
    def relevance(self) -> Relevance:
        return Relevance.of(self.clips.caption_clips, len(self.clips), self._equal_texts)

    @property
    def picture_count(self) -> int:
        return len(self.clips) * self._frames

    @property
    def pictures_fingerprint(self) -> str:
        return f"{self.clips.fingerprint}, {self._frames} frames"

    def pictures_from(self, first: int) -> Iterator[np.ndarray]:
        first_clip, skipped = divmod(first, self._frames)
        clips = load_ahead(self.pixels, range(first_clip, len(self.clips)))
        return itertools.islice(itertools.chain.from_iterable(clips), skipped, None)

    def pixels(self, clip: int) -> np.ndarray:
        """Return the frames that the model reads of a clip, at its size."""
        return stretch_frames(self.clips.frames(clip, self._frames), self._size)

    def frame_arrays(self, clips: np.ndarray, capacity: int) -> Pack:
        """Return a pack's arrays for the image tower. Their first two axes count the clips and their frames."""
        if "image" not in self.states:
            return {"frames": pad([self.pixels(clip) for clip in clips.tolist()], capacity, np.uint8)}
        picture_BT = clips[:, None] * self._frames + np.arange(self._frames)
        states_NLD = self.states["image"].read(picture_BT.ravel(), capacity * self._frames)
        return {"image_states": states_NLD.reshape(capacity, self._frames, *states_NLD.shape[1:])}


def checked_tokens(clips: Clips, config: ClipConfig, tokenizer: ClipPairs | None) -> CachedArrays:
    """Return CLIP's tokens of the clips' captions, and refuse any that do not end as the model expects."""
    tokens = clips.tokens(tokenizer, config.positions)
    ids_NL = tokens["ids"]
    end_N = ids_NL.argmax(1)  # The end token has the largest id.
    unsuitable_N = (ids_NL.max(1) != config.vocab_size - 1) | (end_N >= config.positions)
    if unsuitable_N.any():
        name = list(clips.names())[clips.caption_clips[unsuitable_N.argmax()]]
        raise UserError(
            f"The tokens of the clip {name} do not suit the model, which reads up to {config.positions} ids that end "
            f"with its largest, {config.vocab_size - 1}. Tokenise the texts with the model's own tokeniser."
        )
    if full := int((end_N == config.positions - 1).sum()):
        log.info(f"{full:,} texts fill the model's {config.positions} positions. Any longer are cut to that length.")
    return tokens


def _texts_of(clips: Clips, tokenizer: ClipTokenizer | None, config: ClipConfig) -> CachedArrays:
    """Return the `distinct_texts` of the captions. CLIP's tokens come from the data set, which may store only those."""
    if tokenizer is None or isinstance(tokenizer, ClipPairs):
        tokens = checked_tokens(clips, config, tokenizer)
        return CachedArrays("clip-texts", tokens.name, lambda: distinct_texts(tokens["ids"], config.vocab_size - 1))
    inputs = (clips.fingerprint, tokenizer.fingerprint, config.positions)
    return CachedArrays("clip-texts", inputs, lambda: tokenised(list(clips.texts(None)), tokenizer, config))
