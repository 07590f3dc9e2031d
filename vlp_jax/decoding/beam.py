"""The former place of a part of decoding/strategies.py."""

from vlp_jax.decoding.strategies import *  # noqa: F403
