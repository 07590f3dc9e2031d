"""Old names, until their importers are updated."""

# ruff: noqa: F401, I001
from vlp_jax.train.workdir.logs import MetricsLog
from vlp_jax.train.workdir.contents import METRICS
