"""The tokens that VLP-MABSA adds to BART's, in both of their orders, and the classes of the pointer head."""

import dataclasses
from typing import Literal, NamedTuple

import numpy as np

from vlp_jax.data.posts.post import POLARITIES
from vlp_jax.data.tokenizers.byte_pairs import END, START, BytePairs

TokenLayout = Literal["2022", "2023"]  # The original changed the order of its tokens between these years.
FinetuneTask = Literal[
    "jmasa", "mate", "masc"
]  # spans with their polarities, spans alone, or polarities of given spans

_COMMON = ("cls", "mlm", "mrm", "text", "/text", "img_feat", "img", "/img", "senti", "ANP", "AOG")
TOKEN_NAMES: dict[TokenLayout, tuple[str, ...]] = {
    "2022": (*_COMMON, *POLARITIES, "AOE", "SEP", "AESC", "AE", "SC"),
    "2023": (*_COMMON, "AESC", *POLARITIES, "AOE", "SEP", "AE", "SC"),
}
ADDED_TOKENS = len(TOKEN_NAMES["2023"])
ADDED_ROWS = 24  # The last five belong to no token, and still take part in the softmax over the vocabulary.
_PROMPTS = {"jmasa": "AESC", "mate": "AE", "masc": "SC"}

# The pointer head's classes: the start, the end, the prompt, the tags, and then a pointer to each token of the text.
PREFIX = (0, 2, 2)  # Every sequence begins with the start, and the prompt twice.
END_CLASS = 1
FIRST_TAG = 3
FIRST_POINTER = FIRST_TAG + len(POLARITIES)  # in fine-tuning
SEPARATOR = FIRST_TAG  # The one tag of pre-training, between aspects and opinions. The pointers follow it.

# A template says what each position of a search may hold: a class, or one of these two.
FREE, ANY_POLARITY = 0, -1
SHARED_POSITIONS = len(PREFIX) - 1  # positions that all beams share; a search starts from the next


class ClassTokens(NamedTuple):
    """The tokens of the classes that come before the pointers."""

    fed: tuple[int, ...]  # the token that the decoder reads for each
    scored: tuple[int | None, ...]  # the token whose row scores it, or None if it is never chosen


@dataclasses.dataclass(frozen=True)
class AddedTokens:
    """The ids of the added tokens, by name."""

    base: int  # the size of BART's own vocabulary
    layout: TokenLayout

    def __getitem__(self, name: str) -> int:
        return self.base + TOKEN_NAMES[self.layout].index(name)

    def classes(self, task: str) -> ClassTokens:
        """Return the tokens of a task's classes. Any task but those of fine-tuning has the classes of pre-training."""
        if task not in _PROMPTS:
            tags = (self["AOE"], self["SEP"])
            return ClassTokens((START, END, *tags), (None, END, *tags))
        prompt = self[_PROMPTS[task]]
        polarities = [self[name] for name in POLARITIES]
        fed = [prompt, *polarities]
        if (task, self.layout) != ("masc", "2023"):  # The original cannot run that one.
            fed.sort()  # As it does, although that can feed a class another's token: its files expect it.
        scored_prompt = prompt if (task, self.layout) == ("jmasa", "2023") else None
        scored_tags = [None if task == "mate" else token for token in polarities]
        return ClassTokens((START, END, *fed), (None, END, scored_prompt, *scored_tags))


def extend_word_table(
    words_VD: np.ndarray, tokenizer: BytePairs, layout: TokenLayout, known: int, overwrite: bool, seed: int
) -> np.ndarray:
    """Return the word table with a row for each added token, of which the first `known` have theirs already.

    A new row is the mean of its name's pieces. With `overwrite`, it is summed in the first piece's own row, as in the
    original.
    """
    base = len(tokenizer)
    new_AD = np.random.default_rng(seed).normal(0, 0.02, (ADDED_ROWS - known, words_VD.shape[1]))
    words_VD = np.concatenate([words_VD[: base + known], new_AD], dtype=np.float32)
    for row, name in enumerate(TOKEN_NAMES[layout][known:], base + known):
        first, *others = tokenizer.encode(name)
        total_D = words_VD[first] if overwrite else words_VD[first].copy()
        for piece in others:
            total_D += words_VD[piece]
        total_D /= 1 + len(others)
        words_VD[row] = total_D
    return words_VD


def moved_rows(tokens: AddedTokens, layout: TokenLayout) -> np.ndarray:
    """Return, for each row of a table in `layout`, the row that holds the same token in the layout of `tokens`."""
    rows = np.arange(tokens.base + ADDED_ROWS)
    rows[tokens.base : tokens.base + ADDED_TOKENS] = [tokens[name] for name in TOKEN_NAMES[layout]]
    return rows
