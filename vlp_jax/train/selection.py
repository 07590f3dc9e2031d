"""Old names, until their importers are updated."""

from vlp_jax.train.checkpoint.best import is_test_split  # noqa: F401
