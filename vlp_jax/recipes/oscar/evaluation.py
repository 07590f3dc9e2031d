"""The earlier home of some names of generation.py."""

from vlp_jax.recipes.oscar.generation import captions_by_image, references_of, scored

__all__ = ["captions_by_image", "references_of", "scored"]
