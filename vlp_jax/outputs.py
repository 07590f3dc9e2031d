"""Old names, until their importers are updated."""

# ruff: noqa: F401, I001
from vlp_jax.drafts import require_replaceable
from vlp_jax.drafts import writing
