"""The check that a job uses the GPUs that it was given, and how it takes their memory."""

import importlib.util
import os
from collections.abc import Mapping

from vlp_jax.errors import UserError

NO_GPUS = ("", "-1", "NoDevFiles")  # how CUDA's and SLURM's variables spell an empty list
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
_MEMORY_VARIABLES = (
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_CLIENT_MEM_FRACTION",
)


def require_given_gpus(environment: Mapping[str, str] = os.environ) -> None:
    """Refuse to compute on the CPU in a job that was given GPUs. This may start JAX."""
    variable = next((name for name in _GPU_VARIABLES if environment.get(name, "") not in NO_GPUS), None)
    if not variable:
        return
    import jax

    if jax.config.jax_platforms != "cpu" and jax.default_backend() == "cpu":
        raise UserError(
            f"This job was given GPUs ({variable}={environment[variable]}), but JAX finds none and would use the CPU. "
            "Install the cuda extra (`make setup CUDA=1`) and check the driver, or set JAX_PLATFORMS=cpu to use the "
            "CPU anyway."
        )


def may_compute_on_gpu() -> bool:
    """Say whether JAX has a plugin for GPUs and is free to use it. This does not start JAX."""
    import jax

    return jax.config.jax_platforms != "cpu" and importlib.util.find_spec("jax_plugins") is not None


def allocate_on_demand() -> None:
    """Make JAX take GPU memory as it needs it, and not 75% of each card at once. Call it before JAX starts.

    If the user has set any of JAX's memory variables, those decide.
    """
    if not any(name in os.environ for name in _MEMORY_VARIABLES):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
