"""Every recipe's step, lowered for a GPU: 16-bit products, no call to the host, and one sum of the gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from tests.train.lowered import PRODUCTS, operations, reduces_once, shapes, wide_products
from vlp_jax import catalogue
from vlp_jax.data.streams import Cursor, PackStream
from vlp_jax.nn.block import is_in_block
from vlp_jax.train.distributed.mesh import AXIS, make_mesh
from vlp_jax.train.run_plan import make_plan

DEVICES, PACKS = 2, 8
STEP = {"precision": "bfloat16", "packs_per_step": PACKS, "examples_per_step": None, "packs_at_once": 2}
# The objectives and the parts with products of their own that a demo leaves out.
FURTHER = {
    "pretrain": {"tasks.mrc": 1, "tasks.mlm_blind": 1},
    "retrieval": {"negatives": "step"},
    "uniter_pretrain": {"tasks.mrc": 1, "tasks.mrm_nce": 1, "tasks.mrfr_only_i": 1, "neg_size": 2},
    "oscar_retrieval": {"model.cls_hidden_scale": 2},
    "clip4mc": {"data.crop": True, "loss": "swap", "model.text_adapter_layers": 1},
}
CASES = {name: (name, FURTHER.get(name, {})) for name in catalogue.recipes()} | {
    "coattention": ("affection", {"model.variant": "coattention-masked-full-latent-idiom"}),
    "hard_negatives": ("uniter_retrieval", {"negative_size": 2, "hard_neg_size": 1}),
}


def programs(plan):
    """Yield each objective's name, and the operations of its step and of its proposal, if it has one."""
    stepper = plan.stepper
    state = stepper.abstract_state(plan.shapes, plan.fixed)
    for source in plan.sources:
        packs = stepper.abstract_packs(source.objective, state, PackStream(source.task, source.name, 0).load(Cursor()))
        step, proposing = operations(stepper.gradient_programs[source.objective], state, packs), []
        if proposer := stepper.proposers.get(source.objective):
            del packs["judged"]
            proposing = operations(proposer.program, state.params | state.fixed, state.step, packs)
        yield source.objective, step, proposing


@pytest.fixture
def planned(tiny_settings, tmp_path, monkeypatch):
    """Makes a plan whose steps are traced with a GPU's dense layers and activations, and with XLA's attention."""

    def make(recipe, overrides):
        settings = tiny_settings(STEP | overrides, recipe)
        plan = make_plan(catalogue.recipes()[recipe], settings, tmp_path, make_mesh(DEVICES))
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        return plan

    jax.clear_caches()  # A block's trace is shared, and does not record the backend that it was made for.
    yield make
    jax.clear_caches()


def assert_fit_for_a_gpu(plan):
    for objective, step, proposing in programs(plan):
        assert any(op.name in PRODUCTS and op.in_loop for op in step), objective
        assert not (wide := {op.place for op in wide_products(step + proposing)}), (objective, wide)
        assert reduces_once(step, [plan.shapes[path] for path in plan.stepper.trainable]), objective
        assert all(op.name in PRODUCTS for op in proposing), "devices leave a decoding loop at different turns"


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_step_is_fit_for_a_gpu(planned, case):
    assert_fit_for_a_gpu(planned(*CASES[case]))


@pytest.mark.slow
def test_a_step_with_a_teacher_is_fit_for_a_gpu(planned, tiny_model):
    assert_fit_for_a_gpu(planned("retrieval", {"teacher.model": tiny_model("uniter_retrieval"), "teacher.images": 2}))


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "remat"), [("oscar_caption", True), ("retrieval", False)])
def test_fsdp_gathers_weights_and_scatters_their_gradients(planned, recipe, remat):
    plan = planned(recipe, {"fsdp": True, "remat": remat})
    ((_, step, _),), layout = programs(plan), plan.stepper.layout
    trained = [plan.shapes[path] for path in plan.stepper.trainable]
    sliced = {weight.shape for weight in trained if layout.axis(weight.shape) is not None}
    in_blocks = {weight.shape for path, weight in plan.shapes.items() if is_in_block(path)} & sliced
    assert in_blocks
    for shape in in_blocks:
        assert shapes(step, "reduce_scatter")[shape]
        assert shapes(step, "all_gather")[layout.shardings(np.empty(shape)).shard_shape(shape)]
    assert reduces_once(step, [weight for weight in trained if weight.shape not in sliced])
    assert not reduces_once(step, trained)
    assert not {op.place for op in wide_products(step)}


def test_float32_products_are_found_in_either_pass():
    def scores(x):
        return jnp.matmul(x, x, preferred_element_type=jnp.float32).sum()

    def convolved(x):
        return jax.lax.conv(x[None, None], x[None, None], (1, 1), "SAME")

    narrow, wide = jnp.ones((2, 2), jnp.bfloat16), jnp.ones((2, 2))
    assert not wide_products(operations(jax.jit(scores), narrow))
    for function, x in ((scores, wide), (jax.grad(scores), narrow), (convolved, wide)):
        assert wide_products(operations(jax.jit(function), x))


@pytest.mark.parametrize(
    "call", [lambda x: jax.pure_callback(np.sin, x, x), lambda x: jax.debug.print("{}", x)], ids=["pure", "print"]
)
def test_a_call_to_the_host_is_refused(call):
    with pytest.raises((NotImplementedError, ValueError), match=r"callback|different from the lowering platform"):
        operations(jax.jit(call), jnp.ones(2))


@pytest.mark.parametrize(("before", "inside", "after"), [(0, 0, 1), (0, 1, 0), (0, 0, 0), (1, 0, 1)])
def test_a_sum_in_the_loop_or_one_too_many_or_few_is_found(before, inside, after):
    def summed(x, wanted):
        return jax.lax.pcast(jax.lax.psum(x, AXIS), AXIS, to="varying") if wanted else x

    def on_device(x):
        in_a_call = jax.jit(lambda x: summed(x, inside))
        return summed(jax.lax.fori_loop(0, 2, lambda _, x: in_a_call(x), summed(x, before)), after)

    function = jax.jit(jax.shard_map(on_device, mesh=make_mesh(DEVICES), in_specs=P(AXIS), out_specs=P(AXIS)))
    found = operations(function, jax.ShapeDtypeStruct((3 * DEVICES,), jnp.float32))
    assert reduces_once(found, [np.ones(3)]) == ((before, inside, after) == (0, 0, 1))
    assert not shapes(found, "all_gather") + shapes(found, "reduce_scatter")
