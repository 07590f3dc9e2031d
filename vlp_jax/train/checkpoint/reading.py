"""Old names, until their importers are updated."""

# ruff: noqa: F401, I001
from vlp_jax.train.workdir.contents import CHECKPOINTS as FOLDER
from vlp_jax.train.checkpoint.storage import Progress
from vlp_jax.train.checkpoint.storage import MinedTable as Mined
from vlp_jax.train.checkpoint.storage import folder_of
from vlp_jax.train.checkpoint.storage import saved_steps
from vlp_jax.train.checkpoint.storage import require_mounted
from vlp_jax.train.checkpoint.storage import last_whole_step
from vlp_jax.train.checkpoint.storage import whole_steps
from vlp_jax.train.checkpoint.storage import set_aside_after
from vlp_jax.train.checkpoint.storage import read_progress
from vlp_jax.train.checkpoint.storage import read_mined
from vlp_jax.train.checkpoint.storage import read_state as restore
from vlp_jax.train.checkpoint.storage import find_step
from vlp_jax.train.checkpoint.storage import best_step
from vlp_jax.train.checkpoint.storage import read_weights
