"""Runs an objective's proposal: its program on the devices, and then its judge on the host."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from vlp_jax.data.layout import Pack
from vlp_jax.models.parameters import Params
from vlp_jax.train.mesh import AXIS, deal, pack_numbers
from vlp_jax.train.recipe import Proposal, Training


def proposer(name: str, proposal: Proposal, seed: int, mesh: Mesh) -> Callable[[Params, jax.Array, Pack], Pack]:
    """Gives a function from the parameters, the number of steps done and a step's packs, to the judged packs."""

    def on_device(params: Params, done: jax.Array, packs: Pack) -> Any:
        def on_pack(numbered: tuple[jax.Array, Pack]) -> Any:
            return proposal.propose(params, numbered[1], Training.of(seed, done + 1, ~numbered[0]))

        return jax.lax.map(on_pack, (pack_numbers(packs), packs))

    on_device.__name__ = f"propose_{name}"
    program = jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=(P(), P(), P(AXIS)), out_specs=P(AXIS)))

    def judged(params: Params, done: jax.Array, packs: Pack) -> Pack:
        leaves, structure = jax.tree.flatten(jax.device_get(program(params, done, packs)))
        verdicts = [proposal.judge(jax.tree.unflatten(structure, of_pack)) for of_pack in zip(*leaves, strict=True)]
        return packs | {"judged": deal(verdicts, mesh)}

    return judged
