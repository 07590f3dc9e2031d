"""Old names, until their importers are updated."""

# ruff: noqa: F401, I001
from vlp_jax.train.memory import keep_freed_memory
from vlp_jax.train.memory import return_freed_memory
