"""`--mode=check`: does all that comes before the first step, and says what the run would take."""

import itertools
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vlp_jax.console import log
from vlp_jax.data.layout import Pack
from vlp_jax.data.streams import Cursor, PackStream, Source
from vlp_jax.train import memory, workdir
from vlp_jax.train.distributed.mesh import AXIS
from vlp_jax.train.plan import RunPlan, make_plan
from vlp_jax.train.recipe import Recipe
from vlp_jax.train.settings import Settings
from vlp_jax.train.step import State

_SAMPLED_PACKS = 512


def check(recipe_type: type[Recipe], settings: Settings, folder: Path, mesh: Mesh) -> None:
    workdir.require_usable(folder, recipe_type.report_files)
    plan = make_plan(recipe_type, settings, folder, mesh)
    log.info(f"An epoch is {plan.steps_per_epoch:,.1f} steps.")
    packs = {source.objective: _sample(source, plan.settings.seed) for source in plan.sources}

    state = plan.stepper.abstract_state(plan.shapes, plan.fixed)
    weights, total = memory.held_bytes((state.params, state.fixed)), memory.held_bytes(state)
    log.info(f"Memory per device: {_size(weights)} of weights, and {_size(total - weights)} of optimiser state")
    peak = 0
    for objective, pack in packs.items():
        inputs, work = _step_bytes(plan, objective, state, pack)
        log.info(
            f"  {objective}: with {_size(inputs)} of packs and {_size(work)} to work in, {_size(total + inputs + work)}"
        )
        peak = max(peak, total + inputs + work)
    if jax.default_backend() == "cpu":
        log.info("  The room to work in is that of the CPU's compiler. An accelerator's differs.")
    if peak > (room := memory.available_bytes(mesh)):
        log.warning(
            f"A step needs {_size(peak)}, and a device here has {_size(room)}. {memory.remedies(settings, mesh.size)}"
        )
    done = plan.progress.position.step
    log.info(f"All is in order. Training would {f'continue after step {done}' if done else 'start'} in {folder}.")


def _sample(source: Source, seed: int) -> Pack:
    """Reports the fill, and reads the first pack."""
    stream = PackStream(source.task, source.name, seed)
    plans = [stream.plan(cursor) for cursor in itertools.islice(stream.first_epoch(), _SAMPLED_PACKS)]
    fill, held = (np.mean([getattr(plan, name) for plan in plans]) for name in ("tokens", "examples"))
    log.info(f"  {source.name}: fill {fill / source.task.shape.slots:.3f}, {held:.1f} examples in a pack")
    return stream.load(Cursor(), plans[0])


def _step_bytes(plan: RunPlan, objective: str, state: State, pack: Pack) -> tuple[int, int]:
    """Of a device's packs, and of the work on them. It compiles the step, but runs nothing."""
    stepper, mesh = plan.stepper, plan.stepper.layout.mesh
    count, dealt = -(-plan.settings.packs_per_step // mesh.size) * mesh.size, NamedSharding(mesh, PartitionSpec(AXIS))

    def stacked(one: Pack) -> Any:
        def shaped(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((count, *np.shape(x)), jax.dtypes.result_type(x), sharding=dealt)

        return jax.tree.map(shaped, one)

    packs, proposing = stacked(pack), 0
    if proposer := stepper.proposers.get(objective):
        inputs = (state.params | state.fixed, state.step, packs)
        proposing = memory.working_bytes(proposer.program, *inputs)
        nothing = jax.tree.map(lambda x: np.zeros(x.shape[1:], x.dtype), jax.eval_shape(proposer.program, *inputs))
        packs = packs | {"judged": stacked(proposer.judge(nothing))}
    return memory.held_bytes(packs), max(proposing, memory.working_bytes(stepper.updates[objective], state, packs))


def _size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e8 else f"{count / 1e6:.2f} MB"
