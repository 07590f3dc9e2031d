"""XLA's compiler for the H100, on a machine that has no GPU."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.extend import core
from jax.sharding import Mesh

from benchmarks.h100 import hlo
from benchmarks.h100.kernels import Launches, Signature, launches_of
from vlp_jax.errors import UserError
from vlp_jax.nn import fused
from vlp_jax.nn.flash import flash_attention
from vlp_jax.train import memory
from vlp_jax.train.check_mode import working_bytes
from vlp_jax.train.distributed.mesh import AXIS
from vlp_jax.train.profiling import product_flops

# The autotuner needs a device. The other flags shorten the making of machine code, which comes after all that we read.
_FLAGS = (
    "--xla_gpu_autotune_level=0",
    "--xla_gpu_disable_gpuasm_optimizations=true",
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
)
_JAX_SHARE = 0.75


class Program(NamedTuple):
    """What the compiler made of a function."""

    text: str  # the optimised HLO
    launches: Launches
    working_bytes: int  # on a device, besides the inputs

    def then(self, other: "Program") -> "Program":
        """Return the two programs as one, given that they run in turn."""
        working_bytes = max(self.working_bytes, other.working_bytes)
        return Program(f"{self.text}\n{other.text}", self.launches + other.launches, working_bytes)


def start_without_gpu() -> None:
    """Keep JAX off any real GPU, and set the compiler's flags. Call it before JAX starts."""
    jax.config.update("jax_platforms", "cpu")
    toolkit = [f"--xla_gpu_cuda_data_dir={os.environ['CUDA_HOME']}"] if "CUDA_HOME" in os.environ else []
    os.environ["XLA_FLAGS"] = " ".join([*_FLAGS, *toolkit, os.environ.get("XLA_FLAGS", "")])


def h100_mesh(count: int) -> Mesh:
    """Return a mesh of H100s that can be compiled for, and not run on."""
    jax.devices()  # This loads the CUDA plugin.
    target = Path(__file__).with_name("h100.txtpb").read_text()
    try:
        topology = topologies.get_topology_desc("", "cuda", target_config=target, topology=f"1x1x{count}")
    except (NotImplementedError, RuntimeError) as error:
        raise UserError(f"This JAX cannot compile for a GPU ({error}). `make h100` installs one that can.") from error
    return Mesh(np.array(topology.devices), (AXIS,))


@contextlib.contextmanager
def as_on_gpu(usable_bytes: int) -> Iterator[None]:
    """Make the code that is traced within it choose as it would on a GPU with so much memory for JAX.

    The attention kernels are taken to pass their check. cuDNN's cannot be compiled without a device, so ours stands in.
    """
    with (
        mock.patch.object(jax, "default_backend", lambda: "gpu"),
        mock.patch.object(memory, "accelerator_bytes", lambda mesh: usable_bytes),
        mock.patch.multiple(fused, self_check=lambda kernel, case: None, cudnn_attention=flash_attention),
    ):
        yield


def usable_bytes(card_gb: float) -> int:
    """Return the memory that JAX takes of a card by default. Makers count a card's gigabytes in powers of two."""
    return int(_JAX_SHARE * card_gb * 2**30)


def compile_program(lowered: jax.stages.Lowered, in_pallas: Mapping[Signature, float], trips: int) -> Program:
    """Compile a program, and list its kernels. The other arguments are those of `launches_of`."""
    compiled = lowered.compile()
    text = compiled.as_text() or ""
    return Program(text, launches_of(hlo.parse(text), in_pallas, trips), working_bytes(compiled))


def pallas_flops(program: core.Jaxpr) -> dict[Signature, float]:
    """Return the FLOPs of the products in each of a program's Pallas calls, over its whole grid."""
    found: dict[Signature, float] = {}
    for operation in program.eqns:
        if operation.primitive.name == "pallas_call":
            arrays: list[Any] = [*operation.invars, *operation.outvars]
            cells = math.prod(operation.params["grid_mapping"].grid)
            found[tuple(array.aval.shape for array in arrays)] = cells * product_flops(operation.params["jaxpr"])
        else:
            for inner in core.jaxprs_in_params(operation.params):
                found |= pallas_flops(inner)
    return found
