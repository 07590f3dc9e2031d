import argparse
import stat

import numpy as np
import pytest

from vlp_jax.data.pickles import STORAGE_DTYPES, read_saved
from vlp_jax.weights.torch_files import read_tensors, write_safetensors, write_saved


def drawn_tensors():
    """Of every type, with up to four axes that may be empty, and in any order in memory."""
    rng, tensors = np.random.default_rng(0), {}
    for number, dtype in enumerate(list(STORAGE_DTYPES.values()) * 30):
        tensor = np.array(rng.uniform(0, 99, rng.integers(5, size=rng.integers(5))), dtype)
        tensors[f"层 {number}.weight"] = tensor.transpose(rng.permutation(tensor.ndim))
    return tensors


def listed(tensors):
    return {name: (t.dtype.name, t.shape, t.astype(float).tolist()) for name, t in tensors.items()}


@pytest.mark.parametrize("write", [write_saved, write_safetensors])
def test_any_tensors_read_back(write, tmp_path):
    write(tmp_path / "file", drawn_tensors())
    assert listed(read_tensors(tmp_path / "file")) == listed(drawn_tensors())
    (tmp_path / "plain").touch()
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == stat.S_IMODE((tmp_path / "plain").stat().st_mode)


def test_a_tied_tensor_is_stored_once(tmp_path):
    table = np.ones((100, 100), np.float32)
    write_saved(tmp_path / "file", {"a": table, "b": table, "c": table})
    assert table.nbytes < (tmp_path / "file").stat().st_size < 1.1 * table.nbytes


def test_flags_read_back(tmp_path):
    write_saved(tmp_path / "file", argparse.Namespace(length=70, tags=True, mask="CLR"))
    assert read_saved(tmp_path / "file") == {"length": 70, "tags": True, "mask": "CLR"}


@pytest.mark.torch
@pytest.mark.parametrize("weights_only", [True, False])
def test_torch_opens_it(weights_only, tmp_path):
    import torch

    tensors = drawn_tensors()
    tensors["one"] = tensors["other"] = np.ones(3, np.float32)
    write_saved(tmp_path / "file", {"state_dict": tensors})
    found = torch.load(tmp_path / "file", weights_only=weights_only)["state_dict"]
    assert list(found) == list(tensors)
    described = {n: (str(t.dtype).removeprefix("torch."), t.shape, t.double().tolist()) for n, t in found.items()}
    assert described == listed(tensors)
    assert found["one"].data_ptr() == found["other"].data_ptr()
