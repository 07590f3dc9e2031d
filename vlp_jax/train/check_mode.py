"""`--mode=check`: do all that comes before the first step, and say how much memory the run would take."""

import itertools
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from vlp_jax.console import log
from vlp_jax.data.packing import Pack
from vlp_jax.data.streams import Cursor, PackStream, Source
from vlp_jax.train import memory
from vlp_jax.train.recipe import Recipe
from vlp_jax.train.run_plan import RunPlan, make_plan
from vlp_jax.train.settings import Settings
from vlp_jax.train.workdir import ownership

_SAMPLED_PACKS = 512


def check(recipe_type: type[Recipe], settings: Settings, workdir: Path, mesh: Mesh) -> None:
    """Plan a run and compile its steps, but run none, and write nothing to the workdir."""
    ownership.require_usable(workdir, recipe_type.report_files)
    plan = make_plan(recipe_type, settings, workdir, mesh)
    log.info(f"An epoch is {plan.steps_per_epoch:,.1f} steps.")
    packs = {source.objective: _sample(source, plan.settings.seed) for source in plan.sources}

    peak, room = _report_memory(plan, packs), _available_bytes(mesh)
    if peak > room:
        remedies = memory.remedies(settings, mesh.size)
        log.warning(f"A step needs {_size(peak)}, and a device here has {_size(room)}. {remedies}")
    done = plan.progress.position.step
    action = f"continue after step {done}" if done else "start"
    log.info(f"All is in order. Training would {action} in {workdir}.")


def _sample(source: Source, seed: int) -> Pack:
    """Report how full a source's packs are, and return the first."""
    stream = PackStream(source.task, source.name, seed)
    plans = [stream.plan(cursor) for cursor in itertools.islice(stream.first_epoch(), _SAMPLED_PACKS)]
    fill = np.mean([plan.tokens for plan in plans]) / source.task.shape.slots
    examples = np.mean([plan.examples for plan in plans])
    log.info(f"  {source.name}: fill {fill:.3f}, {examples:.1f} examples in a pack")
    return stream.load(Cursor(), plans[0])


def _report_memory(plan: RunPlan, packs: dict[str, Pack]) -> int:
    """Report what each objective's step needs on a device, given one of its packs, and return the most."""
    state = plan.stepper.abstract_state(plan.shapes, plan.fixed)
    weights, total = held_bytes((state.params, state.fixed)), held_bytes(state)
    log.info(f"Memory per device: {_size(weights)} of weights, and {_size(total - weights)} of optimiser state")
    gradient = held_bytes([state.params[path] for path in plan.stepper.trainable])
    updating = gradient + working_bytes(plan.stepper.lowered_update(state).compile())
    peak = 0
    for objective, pack in packs.items():
        inputs = plan.stepper.abstract_packs(objective, state, pack)
        data = held_bytes(inputs)
        programs = plan.stepper.lowered(objective, state, inputs)
        work = max(updating, *(working_bytes(program.compile()) for program in programs))
        needed = total + data + work
        log.info(f"  {objective}: with {_size(data)} of packs and {_size(work)} to work in, {_size(needed)}")
        peak = max(peak, needed)
    if jax.default_backend() == "cpu":
        log.info("  The room to work in is that of the CPU's compiler. An accelerator's differs.")
    return peak


def held_bytes(tree: Any) -> int:
    """Return how much of a tree's arrays lies on one device."""
    return sum(int(np.prod(x.sharding.shard_shape(x.shape))) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def working_bytes(program: jax.stages.Compiled) -> int:
    """Return what a program needs on a device besides its inputs, by the compiler's analysis."""
    analysis: Any = program.memory_analysis()
    return analysis.temp_size_in_bytes + analysis.output_size_in_bytes - analysis.alias_size_in_bytes


def _available_bytes(mesh: Mesh) -> int:
    """Return the memory of one device. CPU devices share the machine's."""
    machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return memory.accelerator_bytes(mesh) or machine // len(mesh.local_devices)


def _size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e8 else f"{count / 1e6:.2f} MB"
