import errno
import itertools
import shutil
import threading
from multiprocessing.shared_memory import SharedMemory

import jax
import numpy as np
import pytest

from vlp_jax.data.streams import Mixture, Position
from vlp_jax.errors import UserError
from vlp_jax.train.distributed.mesh import make_mesh, shard_packs
from vlp_jax.train.loader import PackReceiver, load_steps


def steps_of(sources, workers, start=None):
    with load_steps(Mixture(sources, 0, 2, start or Position(), 25), workers, make_mesh(3)) as steps:
        return [(jax.device_get(packs), contents) for packs, contents in steps]


def test_any_number_of_workers_gives_the_same_steps(tiny_recipe):
    sources = tiny_recipe()[0].sources()
    alone = steps_of(sources, 0)
    assert len(alone) == 25
    assert max(cursor.epoch for cursor in alone[-1][1].after.cursors.values()) > 0
    for packs, contents in alone:
        assert packs["real"].sum(1).astype(bool).tolist() == [True, True, False]
        assert contents.examples == packs["real"].sum()
        assert contents.tokens == sum((packs[stream]["segments"] > 0).sum() for stream in ("text", "regions"))

    for expected, found in ((alone, steps_of(sources, 1)), (alone[7:], steps_of(sources, 3, alone[6][1].after))):
        assert [contents for _, contents in found] == [contents for _, contents in expected]
        jax.tree.map(np.testing.assert_array_equal, [packs for packs, _ in found], [packs for packs, _ in expected])


def test_a_workers_error_reaches_the_user_as_it_is(tiny_recipe, make_dataset):
    path = make_dataset(seed=9)
    sources = tiny_recipe({"data.path": path})[0].sources()
    shutil.copy(f"{path}/dataset.json", f"{path}/train/00000/images.array_record")
    with pytest.raises(UserError, match=r"images\.array_record is damaged"):
        steps_of(sources, 1)


def test_later_steps_reach_the_devices_while_the_loop_is_busy_with_one(tiny_recipe, monkeypatch):
    dealt, two_more = [], threading.Event()

    def watched(packs, mesh):
        dealt.append((threading.current_thread(), shard_packs(packs, mesh)))
        if len(dealt) == 3:
            two_more.set()
        return dealt[-1][1]

    monkeypatch.setattr("vlp_jax.train.loader.shard_packs", watched)
    with load_steps(Mixture(tiny_recipe()[0].sources(), 0, 2, Position(), 25), 0, make_mesh(2)) as steps:
        next(steps)
        assert two_more.wait(120)  # The limit only keeps a failure from hanging.
        for (thread, early), (packs, _) in zip(dealt[1:3], steps, strict=False):
            assert thread is not threading.current_thread()
            assert packs["real"] is early["real"]
            assert len(packs["real"].devices()) == 2


def test_a_block_is_used_again_only_once_it_has_been_read():
    def pack(value, size=5):
        return {"a": {"b": np.full((size, 3), value, np.float16).T}, "c": np.array(value), "none": np.zeros((0, 2))}

    receiver = PackReceiver()
    sender, other = receiver.sender(), receiver.sender()
    first, second = sender.send(pack(1)), other.send(pack(2))
    with receiver.opened([first, second]) as packs:
        third = sender.send(pack(3))
        jax.tree.map(np.testing.assert_array_equal, packs, [pack(1), pack(2)])
    large, fourth = sender.send(pack(5, 100_000)), sender.send(pack(4))
    assert fourth.block == first.block
    with receiver.opened([third, fourth, large]) as packs:
        jax.tree.map(np.testing.assert_array_equal, packs, [pack(3), pack(4), pack(5, 100_000)])
    receiver.remove_blocks()


def test_full_shared_memory_is_named_with_its_remedy(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.posix_fallocate", full)
    receiver = PackReceiver()
    with pytest.raises(UserError, match=r"/dev/shm has no room .* --shm-size"):
        receiver.sender().send({"a": np.zeros(9)})
    receiver.remove_blocks()


def test_stopping_early_leaves_no_shared_memory(tiny_recipe, monkeypatch):
    receiver = PackReceiver()
    monkeypatch.setattr("vlp_jax.train.loader.PackReceiver", lambda: receiver)
    with load_steps(Mixture(tiny_recipe()[0].sources(), 0, 2, Position(), 1000), 2, make_mesh(2)) as steps:
        list(itertools.islice(steps, 3))
        SharedMemory(f"{receiver._prefix}0")
    for number in range(40):
        with pytest.raises(FileNotFoundError):
            SharedMemory(f"{receiver._prefix}{number}")
