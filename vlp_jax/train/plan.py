"""Old names, until their importers are updated."""

# ruff: noqa: F401, I001
from vlp_jax.train.run_plan import RunPlan
from vlp_jax.train.run_plan import make_plan
from vlp_jax.train.run_plan import open_recipe
from vlp_jax.train.run_plan import with_pack_counts
from vlp_jax.train.run_plan import with_steps
