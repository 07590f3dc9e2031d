"""The model family, whose key table gives each parameter its PyTorch name."""

from tests.toy_system.model import FirstColour, FirstColourConfig
from vlp_jax.data.tokenizers.wordpiece import WordPiece
from vlp_jax.weights.family import ModelFamily
from vlp_jax.weights.tables import Entry, linear

_TABLE = [
    Entry("embeddings/embedding", "pieces.weight"),
    *linear("attention", "pool.score"),
    *linear("output", "classifier"),
]

FIRST_COLOUR = ModelFamily(
    "first_colour", FirstColourConfig, FirstColour, key_table=lambda _: _TABLE, tokenizer_type=WordPiece
)
