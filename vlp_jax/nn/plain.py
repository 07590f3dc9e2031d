"""The former place of a part of nn/attention.py."""

from vlp_jax.nn.attention import *  # noqa: F403
