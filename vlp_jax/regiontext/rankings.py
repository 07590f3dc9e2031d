"""The earlier home of some names of scoring.py."""

from vlp_jax.regiontext.scoring import Rankings, in_order

__all__ = ["Rankings", "in_order"]
