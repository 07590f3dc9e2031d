"""The estimate for an H100: what it counts in a compiled program, and what our step compiles to."""

import importlib.util
import json
import subprocess
import sys

import pytest

from benchmarks.h100 import hlo
from benchmarks.h100.fit import first_that_fits, savings
from benchmarks.h100.kernels import Kernel, launches_of
from benchmarks.h100.roofline import CAUTIOUS, ROOFLINE
from benchmarks.h100.workloads import GPUS, published
from vlp_jax import catalogue
from vlp_jax.errors import UserError
from vlp_jax.train.config import check_settings, read_config

MODULE = """
%lookup (table: f32[1000,8], ids: s32[10]) -> f32[10,8] {
  %table = f32[1000,8]{1,0} parameter(0)
  %ids = s32[10]{0} parameter(1)
  %rows = f32[10,8]{1,0} gather(%table, %ids), slice_sizes={1,8}
  ROOT %negated = f32[10,8]{1,0} negate(%rows)
}

%body (x: bf16[4,16]) -> bf16[4,16] {
  %x = bf16[4,16]{1,0} parameter(0)
  %w = bf16[16,16]{1,0} constant({...})
  %both = (bf16[4,16]{1,0}, s8[9999]{0}) custom-call(%x, %w), custom_call_target="__cublas$lt$matmul", \
backend_config={"gemm_backend_config":{"dot_dimension_numbers":{"lhs_contracting_dimensions":["1"]}}}
  ROOT %y = bf16[4,16]{1,0} get-tuple-element(%both), index=0
}

ENTRY %main (a: f32[1000,8], b: s32[10], c: bf16[4,16]) -> f32[10,8] {
  %a = f32[1000,8]{1,0} parameter(0)
  %b = s32[10]{0} parameter(1)
  %c = bf16[4,16]{1,0} parameter(2)
  %loop = bf16[4,16]{1,0} while(%c), condition=%unused, body=%body, backend_config={"known_trip_count":{"n":"3"}}
  %found = f32[10,8]{1,0} fusion(%a, %b), kind=kLoop, calls=%lookup
  ROOT %sum = f32[10,8]{1,0} all-reduce(%found), to_apply=%unused
}
"""


def test_a_loop_counts_each_trip_and_a_lookup_only_the_rows_that_it_reads():
    launches = launches_of(hlo.parse(MODULE))
    assert [(kernel.kind, kernel.launches, kernel.flops, kernel.bytes) for kernel in launches.kernels] == [
        ("cuBLAS", 3, 2 * 4 * 16 * 16, 2 * (4 * 16 + 16 * 16 + 4 * 16)),
        ("gather", 1, 0, 4 * (10 * 8 + 10 + 10 * 8)),
    ]
    assert (launches.collective_bytes, launches.caveats) == (4 * 10 * 8, set())


def test_a_kernel_takes_as_long_as_its_scarcest_resource():
    product = Kernel("", "", "", launches=2, bytes=3.35e9, flops=3 * 989e9)
    copy = Kernel("", "", "", launches=1, bytes=3.35e9)
    assert ROOFLINE.seconds([product, copy]) == pytest.approx(2 * 3e-3 + 1e-3)
    assert CAUTIOUS.seconds([Kernel("", "", "", launches=1000, bytes=0)]) == pytest.approx(3e-3)


def settings_of(name):
    kind = catalogue.recipes()[name.partition(":")[0]].settings_type
    return check_settings(kind, read_config(name, {"data.path": "data"}))


def test_every_recipe_has_its_published_presets():
    assert {name.partition(":")[0] for name in GPUS} == set(catalogue.recipes())
    assert published("clip") == "clip:base"
    with pytest.raises(UserError, match="not a published preset"):
        published("clip:demo")


def test_smaller_packs_come_last_and_keep_the_step_and_its_loss():
    candidates = list(savings(settings_of("oscar_caption:base"), gpus=4))
    assert candidates[:2] == [{"remat": True}, {"remat": True, "fsdp": True}]
    halved = {"examples_per_pack": 32, "packs_per_step": 8, "optimizer.pack_mean_divisor": 8}
    assert candidates[2] == candidates[1] | halved

    assert first_that_fits(iter(candidates), lambda changes: 10**9 * (10 if "fsdp" in changes else 20))[0]["fsdp"]
    with pytest.raises(UserError, match="No settings"):
        first_that_fits(iter(candidates), lambda changes: 20 * 10**9)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs the h100 extra")
def test_a_step_compiles_for_an_h100_with_its_packs_at_once_and_its_work_fused(tmp_path):
    flags = ["uniter_pretrain", "--objective=mlm", "--layers=2", "--config.precision=bfloat16", f"--hlo={tmp_path}"]
    ended = subprocess.run([sys.executable, "-m", "benchmarks.h100", *flags], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    figures = json.loads(ended.stdout.splitlines()[-1])
    assert 0.75 < figures["needed_tflop"] / figures["product_tflop"] < 1

    text = (tmp_path / "uniter_pretrain-base-mlm.hlo").read_text()
    assert '"epilogue":"BIAS_GELU_AUX"' in text
    gradient, update = (launches_of(hlo.parse(f"HloModule{module}")) for module in text.split("HloModule")[1:])
    kernels = (gradient + update).kernels
    assert sum("triton" in kernel.kind for kernel in kernels) == 4  # Two layers attend, forward and backward.
    assert all(kernel.launches == 1 for kernel in kernels)  # No loop over the six packs is left.
    assert ",144,144]{" not in text.replace("23,144,144]", "")  # Rows have masks, and no head has scores.
    assert "[6,29000,768]" not in text  # The packs share one gradient of the word table.
