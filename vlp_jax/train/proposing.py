"""Runs an objective's proposal: its program on the devices, and then its judge on the host."""

from typing import Any

import jax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from vlp_jax.data.layout import Pack
from vlp_jax.models.parameters import Params
from vlp_jax.train.mesh import AXIS, deal, own_rows, pack_numbers
from vlp_jax.train.recipe import Proposal, Training


class Proposer:
    """From the parameters, the number of steps done and a step's packs, to the verdicts on them."""

    def __init__(self, name: str, proposal: Proposal, seed: int, mesh: Mesh) -> None:
        def on_device(params: Params, done: jax.Array, packs: Pack) -> Any:
            def on_pack(numbered: tuple[jax.Array, Pack]) -> Any:
                return proposal.propose(params, numbered[1], Training.of(seed, done + 1, ~numbered[0]))

            return jax.lax.map(on_pack, (pack_numbers(packs), packs))

        on_device.__name__ = f"propose_{name}"
        # Slices are gathered first: devices leave a decoding loop at different turns, so it can hold no collective.
        self.program = jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=(P(), P(), P(AXIS)), out_specs=P(AXIS)))
        self.judge, self._mesh = proposal.judge, mesh

    def __call__(self, params: Params, done: jax.Array, packs: Pack) -> Pack:
        """Each process judges the packs of its own devices."""
        return deal([self.judge(proposed) for proposed in own_rows(self.program(params, done, packs))], self._mesh)
