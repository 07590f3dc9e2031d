"""The former place of a part of nn/layers.py."""

from vlp_jax.nn.layers import *  # noqa: F403
