"""Three names at their former path, until their importers have moved."""

from vlp_jax.recipes.oscar.inputs import needs_tags, with_length
from vlp_jax.recipes.oscar.vocabulary import with_lacking_characters

__all__ = ["needs_tags", "with_lacking_characters", "with_length"]
