import functools
import gzip
import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from vlp_jax import catalogue, cli
from vlp_jax.weights.convert import Hints, convert


@pytest.fixture(scope="session")
def checkpoint(golden, tmp_path_factory):
    """Gives a golden checkpoint as a file that converts. Some are recorded compressed, or in two parts."""

    @functools.cache
    def make(name):
        path = golden / name
        folder = tmp_path_factory.mktemp("source")
        if path.suffix == ".gz":
            for beside in ("checkpoint/config.json", "bart/vocab.json", "bart/merges.txt"):
                shutil.copy(golden / "mabsa" / beside, folder)
            (folder / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
            return folder / path.stem
        if path.name == "weights_nce.safetensors":
            rest = path.with_name("weights.safetensors")
        elif name.startswith("affection/") and path.suffix == ".safetensors" and "backbone" not in name:
            rest = golden / "affection" / "backbone" / "weights.safetensors"
            options = json.loads(path.with_name("meta.json").read_text())
            stated = json.loads(rest.with_name("meta.json").read_text())["config"]
            (folder / "config.json").write_text(json.dumps(stated | {k: options[k] for k in ("model", "use_context")}))
        else:
            return path
        save_file(load_file(rest) | load_file(path), folder / "model.safetensors")
        return folder / "model.safetensors"

    return make


@pytest.fixture(scope="session")
def golden_model(checkpoint):
    """Converts a golden checkpoint, once for all tests. They must not change the model."""
    return functools.cache(lambda name: convert(str(checkpoint(name)), catalogue.families(), Hints()))


@pytest.fixture(scope="session")
def shared_model(tiny_model):
    """Writes a `tiny_model`, once for all tests. They must not change its folder."""
    make = functools.cache(lambda recipe, overrides: tiny_model(recipe, json.loads(overrides)))
    return lambda recipe, overrides=(): make(recipe, json.dumps(dict(overrides), sort_keys=True))


@pytest.fixture
def export(tmp_path):
    """Runs the command, and returns the folder that it wrote."""

    def run(model, *flags, status=0, out="exported"):
        assert cli.main(["export", str(model), "--out", str(tmp_path / out), *flags]) == status
        assert (tmp_path / out).exists() == (status == 0)
        assert not list(tmp_path.glob(".*.tmp"))
        return tmp_path / out

    return run
