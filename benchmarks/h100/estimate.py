"""A preset's training steps, compiled for H100s, and the figures that follow from them."""

import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.h100.compiler import Program, compile_program, h100_mesh
from benchmarks.h100.roofline import CAUTIOUS, PEAK_FLOPS, ROOFLINE
from benchmarks.h100.workloads import WORKLOADS
from vlp_jax import catalogue
from vlp_jax.data.streams import Cursor, PackStream
from vlp_jax.train import config
from vlp_jax.train.check_mode import abstract_packs, held_bytes
from vlp_jax.train.run_plan import make_plan


class Step(NamedTuple):
    """One objective's step on one GPU."""

    program: Program
    memory_bytes: int  # of the state, the packs and the room to work in
    needed_flops: float  # by the real tokens, forward and backward

    def figures(self) -> dict[str, float]:
        """Return the figures that can be averaged over a mix of objectives."""
        kernels = self.program.launches.kernels
        return {
            "launches": sum(kernel.launches for kernel in kernels),
            "needed_tflop": self.needed_flops / 1e12,
            "product_tflop": sum(kernel.launches * kernel.flops for kernel in kernels) / 1e12,
            "other_gb": sum(kernel.launches * kernel.bytes for kernel in kernels if not kernel.flops) / 1e9,
            "collective_gb": self.program.launches.collective_bytes / 1e9,
            "product_ms": 1e3 * ROOFLINE.seconds(kernel for kernel in kernels if kernel.flops),
            "roofline_ms": 1e3 * ROOFLINE.seconds(kernels),
            "cautious_ms": 1e3 * CAUTIOUS.seconds(kernels),
        }


def summary(steps: Mapping[str, Step], mix: Mapping[str, float]) -> dict[str, float]:
    """Return the figures of a mean step, with the most memory that any needs, and the estimated utilisation."""
    rows, weights = [step.figures() for step in steps.values()], [mix[name] for name in steps]
    mean = {key: statistics.fmean([row[key] for row in rows], weights) for key in rows[0]}
    ms_at_peak = 1e3 * mean["needed_tflop"] * 1e12 / PEAK_FLOPS
    return {
        "memory_gb": max(step.memory_bytes for step in steps.values()) / 1e9,
        **mean,
        "estimated_utilisation": ms_at_peak / mean["roofline_ms"],
        "cautious_utilisation": ms_at_peak / mean["cautious_ms"],
    }


class AbstractRun:
    """A run of a preset in bfloat16, with shapes in place of weights."""

    def __init__(self, name: str, gpus: int, folder: Path, layers: int | None, overrides: Mapping[str, Any]) -> None:
        """`name` is RECIPE:PRESET. The made-up data is written into `folder`."""
        recipe_name, _ = config.split_preset(name)
        mesh, recipe_type = h100_mesh(gpus), catalogue.recipes()[recipe_name]
        self._workload = WORKLOADS[recipe_name]
        values = self._workload.write(folder, layers) | {"precision": "bfloat16"} | dict(overrides)
        settings = config.check_settings(recipe_type.settings_type, config.read_config(name, values))
        self._plan = plan = make_plan(recipe_type, settings, folder / "run", mesh)
        self.settings = plan.settings
        self.tasks = {source.objective: source.task for source in plan.sources}
        self.mix = {source.objective: source.weight for source in plan.sources}
        self._state = plan.stepper.abstract_state(plan.shapes, plan.fixed)
        self._gpus = gpus

    def compile(self, objective: str) -> Step:
        """Compile an objective's step. Its real tokens are those of an epoch's mean pack."""
        stream = PackStream(self.tasks[objective], objective, self.settings.seed)
        packs = abstract_packs(self._plan, objective, self._state, stream.load(Cursor()))
        program = compile_program(self._plan.stepper.updates[objective], self._state, packs)
        plans = map(stream.plan, stream.first_epoch())
        per_pack = statistics.fmean(self._workload.needed_flops(self._plan.recipe, objective, plan) for plan in plans)
        memory = held_bytes((self._state, packs)) + program.working_bytes
        return Step(program, memory, per_pack * self.settings.packs_per_step / self._gpus)
