"""The toy's settings. Like a real system's, they import no JAX."""

from pydantic import Field

from vlp_jax.train.settings import Settings


class FirstColourSettings(Settings):
    """The engine's settings, and the two that this recipe adds."""

    tokenizer: str = Field("", description="A WordPiece tokeniser; if empty, one is learnt from the captions.")
    width: int = Field(16, ge=1, description="The width of a word piece's vector, without starting weights.")
