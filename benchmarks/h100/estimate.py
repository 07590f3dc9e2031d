"""A preset's training steps, compiled for H100s, and the figures that follow from them."""

import functools
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.h100.compiler import Program, as_on_gpu, compile_program, h100_mesh, pallas_flops, usable_bytes
from benchmarks.h100.roofline import CAUTIOUS, PEAK_FLOPS, ROOFLINE
from benchmarks.h100.workloads import WORKLOADS, Overrides
from vlp_jax import catalogue
from vlp_jax.data.packing import Pack
from vlp_jax.data.streams import Cursor, PackStream
from vlp_jax.train import config
from vlp_jax.train.check_mode import held_bytes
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
    """A run of a preset on H100s, with shapes in place of weights."""

    def __init__(self, name: str, gpus: int, overrides: Overrides, folder: Path, card_gb: float = 80) -> None:
        """`name` is RECIPE:PRESET, and `overrides` include those of its workload. Nothing is written to `folder`."""
        recipe_name, _ = config.split_preset(name)
        mesh, recipe_type = h100_mesh(gpus), catalogue.recipes()[recipe_name]
        values = config.read_config(name, overrides)
        settings = config.check_settings(recipe_type.settings_type, values)
        self.usable_bytes = usable_bytes(card_gb)
        with as_on_gpu(self.usable_bytes):
            plan = make_plan(recipe_type, settings, folder / "run", mesh)
        self.settings, self.gpus = plan.settings, gpus
        self.tasks = {source.objective: source.task for source in plan.sources}
        self.mix = {source.objective: source.weight for source in plan.sources}
        self._plan, self._workload = plan, WORKLOADS[recipe_name]
        self._state = plan.stepper.abstract_state(plan.shapes, plan.fixed)

    def step(self, objective: str) -> Step:
        """Compile an objective's step, and count what its real tokens need."""
        with as_on_gpu(self.usable_bytes):
            program = self._compile(objective)
            return Step(program, self._input_bytes(objective) + program.working_bytes, self._needed_flops(objective))

    def memory_bytes(self, objective: str) -> int:
        """Compile an objective's step, and return all that it needs on one GPU."""
        with as_on_gpu(self.usable_bytes):
            return self._input_bytes(objective) + self._compile(objective).working_bytes

    def _compile(self, objective: str) -> Program:
        """Compile an objective's step, with its proposal if it has one."""
        stepper, state, packs = self._plan.stepper, self._state, self._packs(objective)
        recipe: Any = self._plan.recipe
        # Some caption of a pack nearly always takes all of the decoding loop's turns.
        trips = recipe.lengths.generated - 1 if objective in stepper.proposers else 1
        in_pallas = pallas_flops(stepper.gradient_programs[objective].trace(state, packs).jaxpr.jaxpr)
        programs = (compile_program(lowered, in_pallas, trips) for lowered in stepper.lowered(objective, state, packs))
        return functools.reduce(Program.then, programs).then(self._update)

    @functools.cached_property
    def _update(self) -> Program:
        """The update, which all objectives share. Its room includes the gradient."""
        stepper = self._plan.stepper
        program = compile_program(stepper.lowered_update(self._state), {}, 1)
        gradient_bytes = held_bytes([self._state.params[path] for path in stepper.trainable])
        return program._replace(working_bytes=program.working_bytes + gradient_bytes)

    def _input_bytes(self, objective: str) -> int:
        """Return the size of the state and of a step's packs, on one GPU."""
        return held_bytes((self._state, self._packs(objective)))

    def _needed_flops(self, objective: str) -> float:
        """Return the FLOPs that one GPU's real tokens need in a step, if its packs are like an epoch's mean one."""
        stream = self._stream(objective)
        plans = [stream.plan(cursor) for cursor in stream.first_epoch()]
        if formula := self._workload.needed_flops:
            per_pack = statistics.fmean(formula(self._plan.recipe, objective, plan) for plan in plans)
        else:
            meter = self._plan.stepper.meter
            meter.count(objective, self._state.params | self._state.fixed, self._packs(objective))
            fill = statistics.fmean(plan.tokens for plan in plans) / stream.task.shape.slots
            per_pack = fill * meter.pack_flops[objective]
        return per_pack * self.settings.packs_per_step / self.gpus

    def _stream(self, objective: str) -> PackStream:
        return PackStream(self.tasks[objective], objective, self.settings.seed)

    def _packs(self, objective: str) -> Pack:
        return self._plan.stepper.abstract_packs(objective, self._state, self._stream(objective).load(Cursor()))
