"""Old names, until their importers are updated."""

# ruff: noqa: F401, I001
from vlp_jax.train.pack_runner import PackRunner
from vlp_jax.train.pack_runner import add_outcomes as merge
from vlp_jax.train.pack_runner import means
from vlp_jax.train.pack_runner import PerExample
from vlp_jax.train.pack_runner import by_pack
from vlp_jax.train.pack_runner import collect as collected
