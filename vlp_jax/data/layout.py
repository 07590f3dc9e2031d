"""The former place of a part of data/packing.py."""

from vlp_jax.data.packing import *  # noqa: F403
