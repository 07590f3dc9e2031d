"""Old names, until their importers are updated."""

# ruff: noqa: F401, I001
from vlp_jax.train.workdir.contents import LOG
from vlp_jax.train.workdir.contents import CONFIG
from vlp_jax.train.workdir.contents import METRICS
from vlp_jax.train.workdir.contents import LOCK
from vlp_jax.train.workdir.contents import MARK
from vlp_jax.train.workdir.contents import SCORES
from vlp_jax.train.workdir.contents import SCORES_INFO
from vlp_jax.train.workdir.contents import PREDICTIONS
from vlp_jax.train.workdir.contents import WANDB
from vlp_jax.train.workdir.contents import STATUS
from vlp_jax.train.workdir.contents import TENSORBOARD
from vlp_jax.train.workdir.contents import CHECKPOINTS
from vlp_jax.train.workdir.contents import EVALUATIONS
from vlp_jax.train.workdir.contents import EARLIER
from vlp_jax.train.workdir.contents import CHECKPOINTED
from vlp_jax.train.workdir.contents import RESULTS
from vlp_jax.train.workdir.contents import CARD_FILES
from vlp_jax.train.workdir.contents import WRITTEN
from vlp_jax.train.workdir.contents import BEST
from vlp_jax.train.workdir.contents import predictions_file
