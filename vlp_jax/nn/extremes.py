"""The former place of a part of nn/losses.py."""

from vlp_jax.nn.losses import *  # noqa: F403
