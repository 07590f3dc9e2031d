"""The training state, the compiled step that advances it, and the choice of that step's attention kernel.

A fused kernel must first agree with XLA's in outputs and gradients. Both have the same dropout masks. Evaluation always
uses XLA's attention.

In float16, each objective's loss scale stays between 1 and 2**24, and is halved on an overflow. In 16 bits, scores
between towers, transport costs and crops each sum three products, which doubles their digits.
"""

import functools
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from vlp_jax.console import log
from vlp_jax.data.packing import Pack, round_up
from vlp_jax.nn.attention import Attend, plain_attention
from vlp_jax.nn.parameters import Params
from vlp_jax.precision import activation_dtype
from vlp_jax.train import memory
from vlp_jax.train.distributed import hosts
from vlp_jax.train.distributed.mesh import AXIS, WeightSharding, local_rows, pack_numbers, replicated, shard_packs
from vlp_jax.train.extra_losses import ExtraLosses, check_objectives
from vlp_jax.train.gradients import StepGradient
from vlp_jax.train.optimizers import LossScale, make_optimizer, make_schedule, squared_norms, trainable_rules
from vlp_jax.train.profiling import FlopMeter
from vlp_jax.train.recipe import Objective, Outcome, ParameterRule, Proposal, Training
from vlp_jax.train.settings import Settings

_WEIGHT_COPIES = 6  # the weights, two moments, a group's gradient, the sum of those, and room for other work
_OUTPUT_COPIES = 4  # A pass is taken to keep so many activations for each output of a product. Ours keep two or three.


class State(NamedTuple):
    """The state that a run keeps on the devices."""

    params: Params
    moments: Any
    loss_scales: dict[str, LossScale]  # by objective; empty unless in float16
    step: jax.Array
    skipped: jax.Array
    skipped_in_a_row: jax.Array
    fixed: Params  # the recipe's `fixed_weights`, which checkpoints leave out


class StepReport(NamedTuple):
    """What one step tells the host."""

    outcome: Outcome  # summed over the step's packs
    rate: jax.Array
    grad_norm: jax.Array  # before clipping
    loss_scale: jax.Array  # for this objective's next step
    skipped: jax.Array
    skipped_in_a_row: jax.Array  # 0 if this step was applied


class Stepper:
    """The compiled training steps, one for each objective.

    `steps[objective](state, packs)` gives the next state and a report, and consumes `state`. It runs two programs:
    the objective's gradient, and then the update, which all objectives share and so compile only once.
    """

    def __init__(
        self, objectives: Mapping[str, Objective], rules: Mapping[str, ParameterRule], settings: Settings, mesh: Mesh
    ) -> None:
        check_objectives(settings.extra_losses, objectives)
        self._objectives, self._settings, self._mesh = objectives, settings, mesh
        self.layout = WeightSharding(mesh, settings.fsdp, settings.remat)
        self._device_bytes = min(hosts.all_gather(memory.accelerator_bytes(mesh)))
        self._attend = choose_attention(settings, mesh)
        self.trainable = trainable_rules(rules, settings.optimizer)
        self._optimizer = make_optimizer(settings.optimizer, self.trainable)
        self._schedule = make_schedule(settings.optimizer, settings.steps)
        self.proposers = {
            name: Proposer(name, objective.proposal, settings.seed, mesh)
            for name, objective in objectives.items()
            if objective.proposal
        }
        self.gradient_programs = {name: self._gradient_program(name) for name in objectives}
        self._update_program = jax.jit(self._update, donate_argnums=0)
        self.meter = FlopMeter(objectives, self.trainable, settings, mesh)
        self.steps = {name: functools.partial(self._step, name) for name in objectives}

    def initial_state(self, params: Params) -> State:
        """Return the state before the first step, sharded as `params` are."""

        def without_params(trainable: Params) -> State:
            scale = LossScale(jnp.float32(self._settings.stability.loss_scale), jnp.int32(0))
            scales = dict.fromkeys(self._objectives, scale) if self._settings.precision == "float16" else {}
            return State({}, self._optimizer.init(trainable), scales, jnp.int32(0), jnp.int32(0), jnp.int32(0), {})

        trainable = {path: params[path] for path in self.trainable}
        shardings = self.layout.shardings(jax.eval_shape(without_params, trainable))
        state = jax.jit(without_params, out_shardings=shardings)(trainable)
        return state._replace(params=params)

    def abstract_state(self, shapes: Mapping[str, jax.ShapeDtypeStruct], fixed: Mapping[str, Any]) -> State:
        """Return the state with shapes, types and shardings in place of arrays."""
        return self.layout.abstract(jax.eval_shape(self.initial_state, shapes)._replace(fixed=dict(fixed)))

    def abstract_packs(self, objective: str, state: State, pack: Pack) -> Pack:
        """Return the shapes, types and shardings of a step's packs, from one pack. A proposal's verdict is included."""
        count = round_up(self._settings.packs_per_step, self._mesh.size)
        sharding = NamedSharding(self._mesh, P(AXIS))

        def stacked(array: np.ndarray) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((count, *np.shape(array)), jax.dtypes.result_type(array), sharding=sharding)

        packs = jax.tree.map(stacked, pack)
        if proposer := self.proposers.get(objective):
            proposed = jax.eval_shape(proposer.program, state.params | state.fixed, state.step, packs)
            blank = jax.tree.map(lambda rows: np.zeros(rows.shape[1:], rows.dtype), proposed)
            packs = packs | {"judged": jax.tree.map(stacked, proposer.judge(blank))}
        return packs

    def compile(self, state: State, samples: Mapping[str, Pack]) -> None:
        """Compile the steps of several objectives side by side, given one pack of each. `steps` then finds them ready.

        XLA compiles a program mostly on one core. Tracing stays in this thread, in the same order on every host.
        """
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            compiling = []
            for objective, pack in samples.items():
                packs = self.abstract_packs(objective, state, pack)
                compiling += [pool.submit(program.compile) for program in self.lowered(objective, state, packs)]
                self.meter.count(objective, state.params | state.fixed, packs)
            compiling.append(pool.submit(self.lowered_update(state).compile))
            for program in compiling:
                program.result()

    def lowered(self, objective: str, state: State, packs: Pack) -> Iterator[jax.stages.Lowered]:
        """Yield the programs of an objective, ready to compile: its proposal if it has one, and its gradient."""
        if proposer := self.proposers.get(objective):
            unjudged = {name: value for name, value in packs.items() if name != "judged"}
            yield proposer.program.lower(state.params | state.fixed, state.step, unjudged)
        yield self.gradient_programs[objective].lower(state, packs)

    def lowered_update(self, state: State) -> jax.stages.Lowered:
        """Return the program of the update, ready to compile."""
        grads = {path: state.params[path] for path in self.trainable}
        inputs = self.layout.abstract((grads, jax.ShapeDtypeStruct((), jnp.float32)))
        scale = next(iter(state.loss_scales.values()), None)
        return self._update_program.lower(state._replace(loss_scales={}), scale, *inputs)

    def gradients(self, objective: str, state: State, packs: Pack) -> tuple[Params, Outcome]:
        """Return the gradient of the step's loss for the trainable parameters, and the step's outcome."""
        scale = state.loss_scales[objective].value if state.loss_scales else jnp.float32(1)
        weights = state.params | state.fixed
        axes = {path: self.layout.axis(weight.shape) for path, weight in weights.items()}
        on_device = StepGradient(
            objective=self._objectives[objective],
            trainable=tuple(self.trainable),
            seed=self._settings.seed,
            pack_mean_divisor=self._settings.optimizer.pack_mean_divisor,
            axes={path: axis for path, axis in axes.items() if axis is not None},
            remat=self.layout.remat,
            attend=self._attend,
            extra_losses=ExtraLosses(objective, self._settings.extra_losses),
            packs_at_once=self._settings.packs_at_once,
            room=self._room_beside(weights),
        )
        specs = self.layout.specs(weights)
        sharded = jax.shard_map(
            on_device,
            mesh=self._mesh,
            in_specs=(specs, P(), P(), P(AXIS)),
            out_specs=({path: specs[path] for path in self.trainable}, P()),
        )
        grads, outcome = sharded(weights, state.step + 1, scale, packs)
        if state.loss_scales:
            grads = jax.tree.map(lambda grad: grad / scale, grads)
        return grads, outcome

    def _room_beside(self, weights: Params) -> int:
        """Return how many outputs of products a pass may have, in the memory that the weights leave on a device."""
        if self.layout.remat:  # Such a run is short of memory.
            return 0
        spare_bytes = self._device_bytes - _WEIGHT_COPIES * optax.tree.size(weights) * jnp.float32.dtype.itemsize
        return spare_bytes // (_OUTPUT_COPIES * activation_dtype(self._settings.precision).itemsize)

    def _step(self, objective: str, state: State, packs: Pack) -> tuple[State, StepReport]:
        if proposer := self.proposers.get(objective):
            packs = packs | {"judged": proposer(state.params | state.fixed, state.step, packs)}
        self.meter.count(objective, state.params | state.fixed, packs)
        grads, loss, outcome = self.gradient_programs[objective](state, packs)
        # The update gets only this objective's loss scale, and not its name or outcome, so all objectives can share it.
        scales = state.loss_scales
        state, scale, report = self._update_program(state._replace(loss_scales={}), scales.get(objective), grads, loss)
        if scales:
            state = state._replace(loss_scales=scales | {objective: scale})
        return state, report._replace(outcome=outcome)

    def _gradient_program(self, objective: str) -> Any:
        def program(state: State, packs: Pack) -> tuple[Params, jax.Array, Outcome]:
            grads, outcome = self.gradients(objective, state, packs)
            loss = jnp.asarray(sum(term.total for term in outcome.terms.values()), jnp.float32)
            shardings = self.layout.shardings(grads), replicated(self._mesh), replicated(self._mesh)
            return jax.lax.with_sharding_constraint((grads, loss, outcome), shardings)

        program.__name__ = f"train_{objective}"  # The name in profiles and compilation logs.
        return jax.jit(program, compiler_options=self.layout.compiler_options)

    def _update(
        self, state: State, scale: LossScale | None, grads: Params, loss: jax.Array
    ) -> tuple[State, LossScale | None, StepReport]:
        """Apply the gradient, or skip the step if it or the loss is not finite.

        Return the next state, the objective's next scale, and a report whose outcome is empty.
        """
        step = state.step + 1
        norm = jnp.sqrt(squared_norms(grads).sum())
        finite = jnp.isfinite(norm + loss)
        rate = jnp.asarray(self._schedule(step))
        trainable = {path: state.params[path] for path in self.trainable}
        updates, moments = self._optimizer.update(grads, state.moments, trainable, rate=rate)
        proposed = optax.apply_updates(trainable, updates), moments
        current = trainable, state.moments
        trainable, moments = jax.tree.map(lambda new, old: jnp.where(finite, new, old), proposed, current)

        if scale:
            scale = scale.after(finite, self._settings.stability.growth_interval)
        skipped = state.skipped + ~finite
        in_a_row = jnp.where(finite, 0, state.skipped_in_a_row + 1)
        after = State(state.params | trainable, moments, {}, step, skipped, in_a_row, state.fixed)
        report = StepReport(Outcome({}, {}), rate, norm, scale.value if scale else jnp.float32(1), skipped, in_a_row)
        results = after, scale, report
        return jax.lax.with_sharding_constraint(results, self.layout.shardings(results))


class Proposer:
    """The part of a step that comes before its loss: the model proposes on the devices, and the host judges."""

    def __init__(self, name: str, proposal: Proposal, seed: int, mesh: Mesh) -> None:
        def on_device(params: Params, done: jax.Array, packs: Pack) -> Any:
            def on_pack(numbered: tuple[jax.Array, Pack]) -> Any:
                number, pack = numbered
                return proposal.propose(params, pack, Training.of(seed, done + 1, ~number))

            return jax.lax.map(on_pack, (pack_numbers(packs), packs))

        on_device.__name__ = f"propose_{name}"
        # Slices are gathered first: devices leave a decoding loop at different turns, so it can hold no collective.
        self.program = jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=(P(), P(), P(AXIS)), out_specs=P(AXIS)))
        self.judge = proposal.judge
        self._mesh = mesh

    def __call__(self, params: Params, done: jax.Array, packs: Pack) -> Pack:
        """Return the verdicts on the packs of the step after `done`. Each process judges those of its own devices."""
        proposals = local_rows(self.program(params, done, packs))
        return shard_packs([self.judge(proposed) for proposed in proposals], self._mesh)


def choose_attention(settings: Settings, mesh: Mesh) -> Attend:
    """Return the attention that training runs. A fused kernel must first agree with XLA's, on this very device.

    Each shape that the model turns out to have is checked once, while the first step with it is traced.
    """
    wanted = settings.precision != "float32" if settings.attention == "auto" else settings.attention == "fused"
    if not wanted or mesh.devices.flat[0].platform != "gpu":
        return plain_attention
    from vlp_jax.nn import fused  # Importing Pallas is slow.

    @functools.cache
    def checked_kernel(case: fused.AttentionCase) -> Attend:
        kernel = fused.fused_kernel(case)
        if kernel is plain_attention:
            return kernel
        # Every process must compile the same program.
        faults = [fault for fault in hosts.all_gather(fused.self_check(kernel, case)) if fault]
        if faults:
            log.warning(f"The fused attention failed its check at {case}, so XLA's is used there: {faults[0]}")
            return plain_attention
        return kernel

    def attend(query_BHQE: jax.Array, key_BHKE: Any, value_BHKE: Any, visible_BQK: Any, rate: float, key: Any) -> Any:
        case = fused.AttentionCase.of(query_BHQE, key_BHKE, visible_BQK, rate)
        with ThreadPoolExecutor(1) as untraced:  # In this thread, the check would become a part of the step.
            kernel = untraced.submit(checked_kernel, case).result()
        return kernel(query_BHQE, key_BHKE, value_BHKE, visible_BQK, rate, key)

    return attend
