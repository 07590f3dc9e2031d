"""The former place of a part of metrics/retrieval.py."""

from vlp_jax.metrics.retrieval import *  # noqa: F403
