"""The training state, and the compiled step that advances it."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from vlp_jax.data.layout import Pack
from vlp_jax.nn.parameters import Params
from vlp_jax.train.distributed.mesh import AXIS, WeightSharding, deal, own_rows, pack_numbers, replicated
from vlp_jax.train.extra_losses import ExtraLosses, check_objectives
from vlp_jax.train.gradients import StepGradient
from vlp_jax.train.kernels import chosen_attention
from vlp_jax.train.optimizers import make_optimizer, make_schedule, squared_norms, trainable_rules
from vlp_jax.train.precision import LossScale
from vlp_jax.train.profiling import Meter
from vlp_jax.train.recipe import Objective, Outcome, ParameterRule, Proposal, Training
from vlp_jax.train.settings import Settings


class State(NamedTuple):
    params: Params
    moments: Any
    loss_scales: dict[str, LossScale]  # by objective; empty unless in float16
    step: jax.Array
    skipped: jax.Array
    skipped_in_a_row: jax.Array
    fixed: Params  # the recipe's `fixed_weights`, which checkpoints leave out


class Report(NamedTuple):
    outcome: Outcome  # summed over the step's packs
    rate: jax.Array
    grad_norm: jax.Array  # before clipping
    loss_scale: jax.Array  # for this objective's next step
    skipped: jax.Array
    skipped_in_a_row: jax.Array  # 0 if this step was applied


class Stepper:
    """`steps[objective](state, packs)` gives the next state and a report, and consumes `state`."""

    def __init__(
        self, objectives: Mapping[str, Objective], rules: Mapping[str, ParameterRule], settings: Settings, mesh: Mesh
    ) -> None:
        check_objectives(settings.extra_losses, objectives)
        self._objectives, self._settings, self._mesh = objectives, settings, mesh
        self.layout = WeightSharding(mesh, settings.fsdp, settings.remat)
        self._attend = chosen_attention(settings)
        self.trainable = trainable_rules(rules, settings.optimizer)
        self._optimizer = make_optimizer(settings.optimizer, self.trainable)
        self._schedule = make_schedule(settings.optimizer, settings.steps)
        self.proposers = {
            name: Proposer(name, one.proposal, settings.seed, mesh) for name, one in objectives.items() if one.proposal
        }
        self.updates = {name: self._compiled(name) for name in objectives}
        self.meter = Meter(objectives, self.trainable, settings, mesh)
        self.steps = {name: functools.partial(self._step, name) for name in objectives}

    def initial_state(self, params: Params) -> State:
        def rest(trainable: Params) -> State:
            scale = LossScale(jnp.float32(self._settings.stability.loss_scale), jnp.int32(0))
            scales = dict.fromkeys(self._objectives, scale) if self._settings.precision == "float16" else {}
            return State({}, self._optimizer.init(trainable), scales, jnp.int32(0), jnp.int32(0), jnp.int32(0), {})

        trainable = {path: params[path] for path in self.trainable}
        state = jax.jit(rest, out_shardings=self.layout.shardings(jax.eval_shape(rest, trainable)))(trainable)
        return state._replace(params=params)

    def abstract_state(self, shapes: Mapping[str, jax.ShapeDtypeStruct], fixed: Mapping[str, Any]) -> State:
        """With shapes, types and shardings in place of arrays."""
        return self.layout.abstract(jax.eval_shape(self.initial_state, shapes)._replace(fixed=dict(fixed)))

    def gradients(self, objective: str, state: State, packs: Pack) -> tuple[Params, Outcome]:
        """The gradient of the step's loss, for the trainable parameters."""
        scale = state.loss_scales[objective].value if state.loss_scales else jnp.float32(1)
        seed, divisor = self._settings.seed, self._settings.optimizer.pack_mean_divisor
        weights, layout, trainable = state.params | state.fixed, self.layout, tuple(self.trainable)
        axes = {path: axis for path, weight in weights.items() if (axis := layout.axis(weight.shape)) is not None}
        extra_losses = ExtraLosses(objective, self._settings.extra_losses)
        on_device = StepGradient(
            self._objectives[objective], trainable, seed, divisor, axes, layout.remat, self._attend, extra_losses
        )
        specs = layout.specs(weights)
        inputs, outputs = (specs, P(), P(), P(AXIS)), ({path: specs[path] for path in trainable}, P())
        sharded = jax.shard_map(on_device, mesh=self._mesh, in_specs=inputs, out_specs=outputs)
        grads, outcome = sharded(weights, state.step + 1, scale, packs)
        return jax.tree.map(lambda grad: grad / scale, grads) if state.loss_scales else grads, outcome

    def _step(self, objective: str, state: State, packs: Pack) -> tuple[State, Report]:
        if proposer := self.proposers.get(objective):
            packs = packs | {"judged": proposer(state.params | state.fixed, state.step, packs)}
        self.meter.count(objective, state.params | state.fixed, packs)
        return self.updates[objective](state, packs)

    def _compiled(self, objective: str) -> Any:
        def step(state: State, packs: Pack) -> tuple[State, Report]:
            after, report = self._update(objective, state, *self.gradients(objective, state, packs))
            shardings = self.layout.shardings(after), replicated(self._mesh)
            return jax.lax.with_sharding_constraint((after, report), shardings)

        step.__name__ = f"train_{objective}"  # The name in profiles and compilation logs.
        return jax.jit(step, donate_argnums=0, compiler_options=self.layout.compiler_options)

    def _update(self, objective: str, state: State, grads: Params, outcome: Outcome) -> tuple[State, Report]:
        step, norm = state.step + 1, jnp.sqrt(squared_norms(grads).sum())
        finite = jnp.isfinite(norm + sum(term.total for term in outcome.terms.values()))
        rate = jnp.asarray(self._schedule(step))
        trainable = {path: state.params[path] for path in self.trainable}
        updates, moments = self._optimizer.update(grads, state.moments, trainable, rate=rate)
        proposed, current = (optax.apply_updates(trainable, updates), moments), (trainable, state.moments)
        trainable, moments = jax.tree.map(lambda new, old: jnp.where(finite, new, old), proposed, current)

        scales = dict(state.loss_scales)
        if scales:
            scales[objective] = scales[objective].after(finite, self._settings.stability.growth_interval)
        skipped, in_a_row = state.skipped + ~finite, jnp.where(finite, 0, state.skipped_in_a_row + 1)
        report = Report(outcome, rate, norm, scales[objective].value if scales else jnp.float32(1), skipped, in_a_row)
        return State(state.params | trainable, moments, scales, step, skipped, in_a_row, state.fixed), report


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
