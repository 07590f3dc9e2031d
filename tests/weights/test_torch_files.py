"""Reading and writing safetensors and `torch.save` files, without PyTorch."""

import argparse
import contextlib
import pickle
import stat
import zipfile
from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from vlp_jax.data.pickles import STORAGE_DTYPES, read_torch_file
from vlp_jax.errors import UserError
from vlp_jax.weights.sources import open_checkpoint
from vlp_jax.weights.tables import Entry, import_tensors
from vlp_jax.weights.torch_files import read_tensors, write_safetensors, write_torch_file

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


def _training_state():
    """What training scripts save beside their weights."""
    import collections
    import datetime
    import decimal
    import enum
    import functools
    import types

    import torch

    layer = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(layer.parameters())
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    return {
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
        "objects": [scheduler, optimizer, layer, layer.forward, torch.nn.Linear, functools.partial(max, 1)],
        "containers": [{1, 2}, frozenset({(3, 4)}), collections.deque([1], 5), range(3), b"", bytearray(b"ab"), 1j],
        "types": [torch.float16, torch.complex64, torch.strided, np.float32, np.dtype("i4"), enum.FlagBoundary.KEEP],
        "values": [datetime.datetime.now(datetime.UTC), decimal.Decimal(1), Path("a"), types.SimpleNamespace(a=1)],
        "random": [np.random.get_state(), np.random.default_rng(0), torch.get_rng_state()],
        "tensors": [torch.ones(3, dtype=torch.complex64), torch.eye(2).to_sparse(), torch.empty(2, device="meta")],
        "by_object": {torch.float32: 1, Path("a"): 2, datetime.date.today(): 3},
        "defaults": collections.defaultdict(list, a=[1]),
    }


@pytest.mark.torch
@pytest.mark.parametrize("container", ["zip", "legacy", "zip without checksums", "zip of protocol 5"])
@pytest.mark.parametrize("wrapper", ["model_state_dict", "module", "generator"])
def test_weights_are_read_from_among_other_objects(container, wrapper, tmp_path):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.LayerNorm(2))
    wrapped = torch.compile(torch.nn.DataParallel(torch.compile(model)))
    options = {
        "_use_new_zipfile_serialization": container != "legacy",
        "pickle_protocol": 5 if "5" in container else 2,
    }
    torch.serialization.set_crc32_options("without" not in container)
    try:
        torch.save(
            {"model": {"name": "a"}, wrapper: wrapped.state_dict()} | _training_state(), tmp_path / "m.pt", **options
        )
    finally:
        torch.serialization.set_crc32_options(True)
    source = open_checkpoint(str(tmp_path / "m.pt"))
    assert (source.wrapper, source.spellings["0.bias"]) == (wrapper, "_orig_mod.module._orig_mod.0.bias")
    np.testing.assert_equal(source.tensors, {name: tensor.numpy() for name, tensor in model.state_dict().items()})


@pytest.mark.torch
@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "uint16"])
def test_newer_number_types_are_read_and_written_as_in_torch(name, tmp_path):
    import safetensors.torch
    import torch

    tensor = (torch.arange(24.0).reshape(4, 6) / 3).to(getattr(torch, name))[1:].T
    torch.save({"w": tensor}, tmp_path / "zip")
    torch.save({"w": tensor}, tmp_path / "legacy", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file({"w": tensor.contiguous()}, tmp_path / "safetensors")
    for file in ("zip", "legacy", "safetensors"):
        found = read_tensors(tmp_path / file)
        assert (found["w"].dtype.name, found["w"].astype(float).tolist()) == (name, tensor.double().tolist())
    write_torch_file(tmp_path / "ours.pt", found)
    write_safetensors(tmp_path / "ours.safetensors", found)
    for again in (torch.load(tmp_path / "ours.pt"), safetensors.torch.load_file(tmp_path / "ours.safetensors")):
        assert (again["w"].dtype, again["w"].double().tolist()) == (tensor.dtype, tensor.double().tolist())


@pytest.mark.torch
@pytest.mark.parametrize("place", ["whole", "model", "sparse"])
def test_weights_that_only_code_could_build_are_refused(place, tmp_path):
    import torch

    layer = torch.nn.Linear(2, 2)
    content = {
        "whole": layer,
        "model": {"model": layer, "loss": torch.tensor(1.0)},
        "sparse": {"a.bias": layer.bias, "a.weight": layer.weight.detach().to_sparse()},
    }
    torch.save(content[place], tmp_path / "m.pt")
    with pytest.raises(UserError, match=r"wants to run torch\..*model\.state_dict\(\)"):
        read_tensors(tmp_path / "m.pt")


def test_a_call_beside_the_weights_is_passed_over_and_never_made(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    write_torch_file(
        tmp_path / "m.pt", {"state_dict": {"a.weight": np.ones(2)}, "hook": Touch(), "seen": Counter("aab")}
    )
    np.testing.assert_equal(read_tensors(tmp_path / "m.pt"), {"a.weight": np.ones(2)})
    assert not (tmp_path / "ran").exists()


def test_of_several_state_dicts_with_unusual_keys_none_is_guessed(tmp_path):
    write_torch_file(tmp_path / "m.pt", {key: {"a.weight": np.ones(2)} for key in ("student", "teacher")})
    with pytest.raises(UserError, match=r"several state dicts \(student, teacher\)"):
        read_tensors(tmp_path / "m.pt")


def test_float8_is_imported_unless_it_needs_a_scale():
    table, weight = [Entry("kernel", "a.weight")], np.array([0.5, 2]).astype(ml_dtypes.float8_e4m3fn)
    assert import_tensors({"a.weight": weight}, table, {"kernel": (2,)}, "m").weights["kernel"].tolist() == [0.5, 2]
    for quantised in ({"a.weight": weight, "a.weight_scale": np.ones(1)}, {"a.weight": np.ones(2, np.int8)}):
        with pytest.raises(UserError, match=r"a\.weight is quantised"):
            import_tensors(quantised, table, {"kernel": (2,)}, "m")


def drawn_tensors():
    """Of every type, with up to four axes that may be empty, and in any order in memory."""
    rng, tensors = np.random.default_rng(0), {}
    for number, dtype in enumerate(list(STORAGE_DTYPES.values()) * 30):
        tensor = np.array(rng.uniform(0, 99, rng.integers(5, size=rng.integers(5))), dtype)
        tensors[f"层 {number}.weight"] = tensor.transpose(rng.permutation(tensor.ndim))
    return tensors


def listed(tensors):
    return {name: (t.dtype.name, t.shape, t.astype(float).tolist()) for name, t in tensors.items()}


@pytest.mark.parametrize("write", [write_torch_file, write_safetensors])
def test_any_tensors_read_back(write, tmp_path):
    write(tmp_path / "file", drawn_tensors())
    assert listed(read_tensors(tmp_path / "file")) == listed(drawn_tensors())
    (tmp_path / "plain").touch()
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == stat.S_IMODE((tmp_path / "plain").stat().st_mode)


def test_safetensors_are_read_in_one_order_so_that_an_export_is_reproducible(tmp_path):
    write_safetensors(tmp_path / "file", drawn_tensors())
    assert list(read_tensors(tmp_path / "file")) == sorted(drawn_tensors())


def test_a_tied_tensor_is_stored_once(tmp_path):
    table = np.ones((100, 100), np.float32)
    write_torch_file(tmp_path / "file", {"a": table, "b": table, "c": table})
    assert table.nbytes < (tmp_path / "file").stat().st_size < 1.1 * table.nbytes


def test_flags_read_back(tmp_path):
    write_torch_file(tmp_path / "file", argparse.Namespace(length=70, tags=True, mask="CLR"))
    assert read_torch_file(tmp_path / "file") == {"length": 70, "tags": True, "mask": "CLR"}


@pytest.mark.torch
@pytest.mark.parametrize("weights_only", [True, False])
def test_torch_opens_it(weights_only, tmp_path):
    import torch

    tensors = drawn_tensors()
    tensors["one"] = tensors["other"] = np.ones(3, np.float32)
    write_torch_file(tmp_path / "file", {"state_dict": tensors})
    found = torch.load(tmp_path / "file", weights_only=weights_only)["state_dict"]
    assert list(found) == list(tensors)
    described = {n: (str(t.dtype).removeprefix("torch."), t.shape, t.double().tolist()) for n, t in found.items()}
    assert described == listed(tensors)
    assert found["one"].data_ptr() == found["other"].data_ptr()
