"""Old names, until their importers are updated."""

# ruff: noqa: F401, I001
from vlp_jax.train.workdir.scores import SavedTable
from vlp_jax.train.workdir.scores import EvaluationRecord as Evaluation
from vlp_jax.train.workdir.scores import nearest_figure
from vlp_jax.train.workdir.scores import chance_of
from vlp_jax.train.workdir.scores import beats_chance
from vlp_jax.train.workdir.contents import RunStatus as Status
from vlp_jax.train.workdir.contents import read_status
