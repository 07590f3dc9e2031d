"""No job that was given GPUs falls back to the CPU, and predicting takes their memory on demand."""

import os

import jax
import pytest

import vlp_jax
from vlp_jax import cli, gpus
from vlp_jax.errors import UserError
from vlp_jax.train.distributed import mesh

PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


@pytest.fixture
def unusable_gpu(monkeypatch, tmp_path):
    if jax.default_backend() != "cpu":
        pytest.skip("there is an accelerator")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.chdir(tmp_path)
    before = jax.config.jax_platforms
    jax.config.update("jax_platforms", "")
    yield
    jax.config.update("jax_platforms", before)


@pytest.mark.parametrize(
    "command",
    [
        "convert model.pt out",
        "index model photos --out index",
        "search index dog",
        "predict model photo.jpg",
        "prepare captions.csv --images . --out data --detector absent.pt",
    ],
)
def test_no_command_falls_back_to_the_cpu(command, unusable_gpu, tmp_path, capsys):
    from PIL import Image

    for number in range(12):
        Image.new("RGB", (32, 32), (20 * number, 0, 0)).save(tmp_path / f"{number}.jpg")
    (tmp_path / "captions.csv").write_text("image,caption\n" + "".join(f"{n}.jpg,red {n}\n" for n in range(12)))
    assert cli.main(command.split()) == 2
    assert "JAX finds none and would use the CPU" in capsys.readouterr().err


@pytest.mark.parametrize("function", ["fit", "evaluate", "load"])
def test_python_does_not_fall_back_to_the_cpu(function, unusable_gpu):
    with pytest.raises(UserError, match="JAX finds none and would use the CPU"):
        getattr(vlp_jax, function)("pretrain")


@pytest.mark.parametrize(
    ("own", "expected"),
    [({}, "false"), ({PREALLOCATE: "true"}, "true"), ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}, None)],
)
def test_predicting_takes_memory_on_demand_unless_the_user_says_otherwise(own, expected, monkeypatch, tmp_path):
    others = {name: value for name, value in os.environ.items() if name not in gpus._MEMORY_VARIABLES}
    monkeypatch.setattr(os, "environ", others | own)
    cli.main(["search", str(tmp_path / "absent"), "a dog"])
    assert os.environ.get(PREALLOCATE) == expected


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="there is an accelerator")
@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "SLURM_JOB_GPUS"])
def test_a_job_with_gpus_does_not_use_the_cpu_unless_told_to(variable):
    before = jax.config.jax_platforms
    try:
        jax.config.update("jax_platforms", "")
        gpus.require_given_gpus({variable: ""})
        with pytest.raises(UserError, match=rf"{variable}=0,1.*make setup CUDA=1"):
            gpus.require_given_gpus({variable: "0,1"})
        jax.config.update("jax_platforms", "cpu")
        gpus.require_given_gpus({variable: "0,1"})
    finally:
        jax.config.update("jax_platforms", before)


@pytest.mark.parametrize(
    ("has_plugin", "platforms", "shares_one_arena"), [(True, "", False), (True, "cpu", True), (False, "", True)]
)
def test_a_gpus_compiler_keeps_the_allocators_arenas(has_plugin, platforms, shares_one_arena, monkeypatch):
    asked = []
    monkeypatch.setattr(gpus.importlib.util, "find_spec", lambda name: object() if has_plugin else None)
    monkeypatch.setattr(mesh, "cache_compilations", lambda: None)
    monkeypatch.setattr(mesh, "keep_freed_memory", lambda of_any_size: asked.append(of_any_size))
    monkeypatch.setattr(type(jax.config), "jax_platforms", platforms)
    mesh.tune_process()
    assert asked == [shares_one_arena]
