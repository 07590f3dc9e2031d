"""The gradient of a step's loss, as one device computes it inside `shard_map`.

A device's packs go through the model in groups, one group after another. On a CPU each pack is a group. An accelerator
takes as many at once as its memory allows, because every pass reads all weights and writes all their gradients.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp

from vlp_jax.data.packing import Pack
from vlp_jax.nn.attention import Attend, plain_attention
from vlp_jax.nn.parameters import Params
from vlp_jax.train.distributed.mesh import AXIS, GatheredParams, model_params, pack_numbers
from vlp_jax.train.extra_losses import ExtraLosses
from vlp_jax.train.profiling import product_outputs
from vlp_jax.train.recipe import Encoded, Objective, Outcome, Training

_Weighing = Callable[[dict[str, jax.Array]], dict[str, jax.Array]]  # from each term's counts by pack, to its weights


@dataclasses.dataclass(frozen=True)
class StepGradient:
    """The function from one device's packs to the step's gradient and outcome, both summed over all devices."""

    objective: Objective
    trainable: Collection[str]
    seed: int
    pack_mean_divisor: float | None
    axes: dict[str, int] = dataclasses.field(default_factory=dict)  # of the parameters that a device has a slice of
    remat: bool = False
    attend: Attend = plain_attention
    extra_losses: ExtraLosses = dataclasses.field(default_factory=ExtraLosses)
    packs_at_once: int = 0  # the most in a group; with 0, `room` decides
    room: int = 0  # for so many outputs of a group's products; a single pack may have more

    def __call__(self, params: Params, step: jax.Array, scale: jax.Array, packs: Pack) -> tuple[Params, Outcome]:
        # Marking the parameters as varying keeps `grad` from summing over devices once per pack.
        params = params | jax.lax.pcast(self._unsliced(params), AXIS, to="varying")
        grads, outcome = self._of_local_packs(params, step, scale, packs)
        # A slice's gradient is summed already, as the transpose of its gathering.
        sums, outcome = jax.lax.psum((self._unsliced(grads), outcome), AXIS)
        return grads | sums, outcome

    def _unsliced(self, params: Params) -> Params:
        """Return the parameters that are not sliced."""
        return {path: value for path, value in params.items() if path not in self.axes}

    def _of_local_packs(self, params: Params, step: jax.Array, scale: jax.Array, packs: Pack) -> tuple[Params, Outcome]:
        """Return the gradient and the outcome, summed over this device's packs alone."""
        for_model = functools.partial(model_params, axes=self.axes, remat=self.remat, attend=self.attend)
        trainable = {path: params[path] for path in self.trainable}
        numbers = pack_numbers(packs)

        def on_pack(function: Callable[[Params, Pack, Training], Any]) -> Callable[..., Any]:
            @jax.jit  # So that the model is traced once, although it is used several times.
            def run(trainable: Params, number: jax.Array, pack: Pack) -> Any:
                return function(for_model(params | trainable), pack, Training.of(self.seed, step, number))

            return run

        def weigh(counts: dict[str, jax.Array]) -> dict[str, jax.Array]:
            return {name: scale / self._divisors(per_pack) for name, per_pack in counts.items()}

        def loss(weights: Params, pack: Pack, training: Training) -> Outcome:
            outcome = self.objective.loss(weights, pack, training)
            return self.extra_losses.add_to(outcome, GatheredParams(weights), step)

        if contrast := self.objective.contrast:

            def compare(trainable: Params, all_packs: Encoded, number: jax.Array) -> Outcome:
                weights = for_model(params | trainable)
                outcome = contrast.compare(weights, all_packs, number)
                return self.extra_losses.add_to(outcome, GatheredParams(weights), step)

            encode = on_pack(contrast.encode)
            size = self._group_size(encode, trainable, numbers, packs)
            if (advance := contrast.advance) and len(numbers) > size:
                frozen = {path: value for path, value in params.items() if path not in trainable}
                packs = jax.lax.map(lambda pack: advance(for_model(frozen), pack, self.trainable), packs)
            return _cached_gradient(_on_group(encode), compare, weigh, trainable, *_grouped((numbers, packs), size))
        pack_loss = on_pack(loss)
        size = self._group_size(pack_loss, trainable, numbers, packs)
        return _accumulated_gradient(_on_group(pack_loss), weigh, trainable, *_grouped((numbers, packs), size))

    def _group_size(self, on_pack: Callable[..., Any], trainable: Params, numbers: jax.Array, packs: Pack) -> int:
        """Return how many packs go through the model at once: the most that fit, among the divisors of their count."""
        count = len(numbers)
        most = self.packs_at_once
        if not most and count > 1 and self.room > 0:
            forward = jax.make_jaxpr(on_pack)(trainable, *_first((numbers, packs)))
            most = self.room // max(1, product_outputs(forward.jaxpr))
        return max((size for size in range(1, count + 1) if count % size == 0 and size <= most), default=1)

    def _divisors(self, counts: jax.Array) -> jax.Array:
        """Return what to divide the total of each of this device's packs by."""
        if self.pack_mean_divisor:
            return jnp.maximum(counts, 1) * self.pack_mean_divisor
        return jnp.zeros_like(counts) + jnp.maximum(jax.lax.psum(counts.sum(), AXIS), 1)


def _accumulated_gradient(
    loss: Callable[..., Outcome], weigh: _Weighing, trainable: Params, numbers: jax.Array, packs: Pack
) -> tuple[Params, Outcome]:
    """Add up the gradients of the groups of packs, one group at a time."""
    # Counts do not depend on the parameters, so nothing of the model is left in this pass once it is compiled.
    weights = weigh(jax.lax.map(lambda row: _counts(loss(trainable, *row)), (numbers, packs)))

    def share(trainable: Params, numbers: jax.Array, group: Pack, weights: Any) -> tuple[jax.Array, Outcome]:
        outcomes = loss(trainable, numbers, group)
        return _weighted(outcomes, weights), _summed(outcomes)

    gradient = functools.partial(jax.grad(share, has_aux=True), trainable)
    if len(numbers) == 1:  # No accumulator to allocate and add to.
        return gradient(*_first((numbers, packs, weights)))
    total, outcomes = _add_gradients(gradient, jax.tree.map(jnp.zeros_like, trainable), (numbers, packs, weights))
    return total, _summed(outcomes)


def _cached_gradient(
    encode: Callable[..., Encoded],
    compare: Callable[..., Outcome],
    weigh: _Weighing,
    trainable: Params,
    numbers: jax.Array,
    packs: Pack,
) -> tuple[Params, Outcome]:
    """Compute a contrastive loss's gradient by gradient caching (Gao et al., 2021).

    Only one group's activations exist at a time, and the result is exact. The first pass encodes every pack and keeps
    the vectors alone. The loss gives the gradient of each vector. The second pass encodes each group again, with the
    same dropout, and carries that gradient back to the parameters.
    """

    def step_loss(trainable: Params, vectors: Any, labels: Any) -> tuple[jax.Array, Outcome]:
        all_packs = jax.lax.all_gather(_ungrouped(Encoded(vectors, labels)), AXIS, tiled=True)
        # Recomputed for the gradient, so that only one pack's rows of the score matrix exist at a time.
        outcomes = jax.lax.map(jax.checkpoint(lambda number: compare(trainable, all_packs, number)), numbers.ravel())
        return _weighted(outcomes, weigh(_counts(outcomes))), _summed(outcomes)

    if len(numbers) == 1:  # With one group to a device, nothing has to be encoded twice.

        def single_pass(trainable: Params) -> tuple[jax.Array, Outcome]:
            encoded = encode(trainable, *_first((numbers, packs)))
            return step_loss(trainable, *jax.tree.map(lambda array: array[None], encoded))

        return jax.grad(single_pass, has_aux=True)(trainable)

    encoded = jax.lax.map(lambda row: encode(trainable, *row), (numbers, packs))
    (direct, by_vector), outcome = jax.grad(step_loss, (0, 1), has_aux=True)(trainable, *encoded)

    def carried_back(numbers: jax.Array, group: Pack, cotangent: Any) -> tuple[Params, None]:
        _, pull_back = jax.vjp(lambda trainable: encode(trainable, numbers, group).vectors, trainable)
        return pull_back(cotangent)[0], None

    return _add_gradients(carried_back, direct, (numbers, packs, by_vector))[0], outcome


def _on_group(on_pack: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a function of the parameters, a pack's number and the pack into one of a group, with stacked results."""

    def on_group(trainable: Params, numbers: jax.Array, group: Pack) -> Any:
        if len(numbers) > 1:
            return jax.vmap(on_pack, (None, 0, 0))(trainable, numbers, group)
        # Without the further axis, a CPU's products keep the forms that they are tuned for.
        return jax.tree.map(lambda array: array[None], on_pack(trainable, *_first((numbers, group))))

    return on_group


def _grouped(rows: Any, size: int) -> Any:
    return jax.tree.map(lambda array: array.reshape(len(array) // size, size, *array.shape[1:]), rows)


def _ungrouped(groups: Any) -> Any:
    return jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), groups)


def _summed(outcomes: Outcome) -> Outcome:
    return jax.tree.map(lambda rows: rows.sum(0), outcomes)


def _counts(outcome: Outcome) -> dict[str, jax.Array]:
    return {name: term.count for name, term in outcome.terms.items()}


def _weighted(outcome: Outcome, weights: dict[str, jax.Array]) -> jax.Array:
    return jnp.asarray(sum(jnp.sum(term.total * weights[name]) for name, term in outcome.terms.items()))


def _first(rows: Any) -> Any:
    return jax.tree.map(lambda array: array[0], rows)


def _add_gradients(gradient: Callable[..., tuple[Params, Any]], total: Params, inputs: Any) -> tuple[Params, Any]:
    """Return `total` plus `gradient(*row)` for each row of `inputs`, and the rows' other results."""

    def add(total: Params, row: Any) -> tuple[Params, Any]:
        grads, other = gradient(*row)
        return jax.tree.map(jnp.add, total, grads), other

    return jax.lax.scan(add, total, inputs)
