"""Old names, until their importers are updated."""

# ruff: noqa: F401
from vlp_jax.train.step import choose_attention as chosen_attention
from vlp_jax.train.step import fused_fault
