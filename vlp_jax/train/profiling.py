"""How fast training is: the traces of `--profile`, and the FLOP counts behind `train/utilisation`."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.sharding import Mesh
from jax.typing import DTypeLike

from vlp_jax.console import log
from vlp_jax.data.packing import Pack
from vlp_jax.data.streams import StepInfo
from vlp_jax.errors import UserError
from vlp_jax.nn.parameters import Params
from vlp_jax.precision import activation_dtype
from vlp_jax.train.recipe import Objective, Training
from vlp_jax.train.settings import Settings

_TRACED_STEPS = 5
_WARM_UP_STEPS = 20
# The makers' dense TFLOP/s in 16 bits, and in float32, for which XLA uses TF32 or bfloat16 where a device has them.
# The first entry whose words are all in a device's name counts.
_PEAKS = {
    "H100 PCIe": (756, 378),
    "H100 NVL": (835, 417),
    "H100": (989, 494),
    "H200 NVL": (835, 417),
    "H200": (989, 494),
    "A100": (312, 156),
    "L40S": (362, 183),
    "L4": (121, 60),
    "TPU v4": (275, 275),
    "TPU v5 lite": (197, 197),
    "TPU v6 lite": (918, 918),
}


def profiled_steps(first: int | None, done: int, steps: int) -> range:
    """Return the steps to trace: from `first`, with 0 once the objectives have most likely compiled, with None none."""
    if first is None:
        return range(0)
    first = first or max(done + 1, min(done + _WARM_UP_STEPS, steps - _TRACED_STEPS) + 1)
    if first <= done or done >= steps:  # The command that began a run must also continue it.
        log.warning(f"--profile traces nothing, since the run is at step {done} already.")
        return range(0)
    if first > steps:
        raise UserError(f"--profile={first} lies after the run's end. Give one of {done + 1} to {steps}.")
    return range(first, min(first + _TRACED_STEPS, steps + 1))


class Profiler(contextlib.ExitStack):
    """A trace of a few steps, for XProf. Leaving it writes a trace that a stop or a fault has cut short."""

    def __init__(self, folder: Path, steps: range) -> None:
        super().__init__()
        self._folder, self._steps = folder, steps

    @contextlib.contextmanager
    def around(self, step: int, finish: Callable[[], None]) -> Iterator[None]:
        """Wrap one step, and trace it if it is among those asked for. `finish` waits for the steps that are queued."""
        if step not in self._steps:
            yield
            return
        if step == self._steps[0]:
            finish()
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # It would slow the loop, and flood the trace if a step compiles.
            self.callback(log.info, f"Traced from step {step}. To look at it: xprof --logdir {self._folder}")
            self.enter_context(jax.profiler.trace(self._folder, profiler_options=options))
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            yield
        if step == self._steps[-1]:
            finish()
            self.close()


def peak_flops(device: jax.Device, dtype: DTypeLike) -> float | None:
    """Return a device's peak FLOP/s in this type, or None if it is not known."""
    words = set(device.device_kind.replace("-", " ").split())
    peaks = next((peaks for name, peaks in _PEAKS.items() if words.issuperset(name.split())), None)
    if peaks is None:
        return None
    half, single = peaks
    return (single if jnp.dtype(dtype) == jnp.float32 else half) * 1e12


class FlopMeter:
    """A count of the matrix products in each objective's step.

    It counts a pack once forward and once backward, so what is computed twice to save memory counts once.
    """

    def __init__(
        self, objectives: Mapping[str, Objective], trainable: Collection[str], settings: Settings, mesh: Mesh
    ) -> None:
        dtype = activation_dtype(settings.precision)
        per_device = 1e12 * settings.peak_tflops or peak_flops(mesh.devices.flat[0], dtype)
        self._peak = (per_device or 0) * mesh.size
        self._objectives, self._trainable = objectives, trainable
        self._packs = settings.packs_per_step
        self.pack_flops: dict[str, float] = {}

    def count(self, objective: str, params: Params, packs: Pack) -> None:
        """Count an objective's products, which traces it: only the first time, and only where the peak is known."""
        if not self._peak or objective in self.pack_flops:
            return

        def total(trainable: Params, params: Params, packs: Pack) -> jax.Array:
            pack = jax.tree.map(lambda rows: rows[0], packs)
            training = Training.of(0, jnp.int32(1), jnp.int32(0))
            outcome = self._objectives[objective].loss(params | trainable, pack, training)
            return jnp.asarray(sum(term.total for term in outcome.terms.values()))

        inputs = ({path: params[path] for path in self._trainable}, params, packs)
        shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), inputs)
        self.pack_flops[objective] = product_flops(jax.make_jaxpr(jax.grad(total))(*shapes).jaxpr)

    def seconds_at_peak(self, info: StepInfo) -> float:
        """Return how long a step's real tokens would take at the devices' peak, or 0 where that is unknown."""
        if not self._peak:
            return 0
        return self.pack_flops[info.objective] * self._packs * info.tokens / info.slots / self._peak


def product_flops(program: core.Jaxpr) -> float:
    """Return the FLOPs of a program's matrix products."""
    return sum(2.0 * outputs * terms for outputs, terms in _products(program))


def product_outputs(program: core.Jaxpr) -> int:
    """Return how many elements a program's matrix products give in all, which is a measure of its activations."""
    return sum(outputs for outputs, _ in _products(program))


def _products(program: core.Jaxpr, times: int = 1) -> Iterator[tuple[int, int]]:
    """Yield each product's count of outputs, and of the terms in each. A loop whose length is not fixed counts once."""
    for operation in program.eqns:
        if operation.primitive is jax.lax.dot_general_p:
            (summed, _), _ = operation.params["dimension_numbers"]
            left, result = (cast(Any, x.aval).shape for x in (operation.invars[0], *operation.outvars))
            yield times * math.prod(result), math.prod(left[axis] for axis in summed)
        for inner in core.jaxprs_in_params(operation.params):
            yield from _products(inner, times * operation.params.get("length", 1))
