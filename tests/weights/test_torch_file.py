import contextlib
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest

from vlp_jax.errors import UserError
from vlp_jax.weights.torch_file import read_tensors

GOLDEN = Path(__file__).parents[1] / "golden" / "lightningdot"
FILES = ["checkpoints/uniter_bert_prefix.pt", "checkpoints/biencoder.last.pt", "pretrain/weights_teacher.safetensors"]


@pytest.mark.parametrize("name", FILES)
def test_a_file_cut_anywhere_is_a_clear_error(name, tmp_path):
    data = (GOLDEN / name).read_bytes()
    for length in [0, 1, 9, 20, len(data) - 1, *np.random.default_rng(0).integers(len(data), size=40)]:
        (tmp_path / "cut").write_bytes(data[:length])
        with pytest.raises(UserError, match=r"cut is (truncated or damaged|neither)"):
            read_tensors(tmp_path / "cut")


@pytest.mark.parametrize("name", FILES)
def test_a_changed_byte_is_read_or_refused_and_never_crashes(name, tmp_path):
    original, rng, read = (GOLDEN / name).read_bytes(), np.random.default_rng(0), 0
    for _ in range(150):
        data = bytearray(original)
        data[rng.integers(8000)] = rng.integers(256)
        (tmp_path / "changed").write_bytes(data)
        with contextlib.suppress(UserError):
            read += all(isinstance(tensor.copy(), np.ndarray) for tensor in read_tensors(tmp_path / "changed").values())
    assert read < 150


@pytest.mark.parametrize("container", ["legacy", "zip"])
def test_a_pickle_that_wants_to_run_code_is_refused(container, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    payload = pickle.dumps({"weight": Touch()}, protocol=2)
    if container == "zip":
        with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
            archive.writestr("archive/data.pkl", payload)
    else:
        header = b"".join(pickle.dumps(part, protocol=2) for part in (0x1950A86A20F9469CFC6C, 1001, {}))
        (tmp_path / "model.pt").write_bytes(header + payload)
    with pytest.raises(UserError, match=r"wants to run _?io\.open; nothing was run"):
        read_tensors(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "neither a safetensors nor a torch.save file"),
        (pickle.dumps({"a": 1}), "a plain pickle"),
    ],
)
def test_other_files_are_recognised(content, message, tmp_path):
    (tmp_path / "model.pt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_tensors(tmp_path / "model.pt")


@pytest.mark.torch
@pytest.mark.parametrize("zipped", [True, False])
def test_views_types_and_wrappers_read_as_in_torch(zipped, tmp_path):
    import argparse

    import torch

    base = torch.arange(24.0).reshape(4, 6)
    tensors = {
        "transposed": base.T,
        "slice": base[1:3, ::2],
        "expanded": torch.arange(3).expand(2, 3),
        "scalar": torch.tensor(2.5, dtype=torch.float64),
        "empty": torch.zeros(0, 3),
        "bfloat16": base.bfloat16(),
        "parameter": torch.nn.Parameter(base.half()),
    }
    extras = {"args": argparse.Namespace(device=torch.device("cpu")), "best": np.float64(0.5)}
    torch.save({"state_dict": tensors} | extras, tmp_path / "m.pt", _use_new_zipfile_serialization=zipped)
    found = read_tensors(tmp_path / "m.pt")
    assert {k: (v.shape, v.astype(float).tolist()) for k, v in found.items()} == {
        k: (tuple(v.shape), v.double().tolist()) for k, v in tensors.items()
    }
