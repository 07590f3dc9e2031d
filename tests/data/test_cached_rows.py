import shutil

import numpy as np
import pytest

from vlp_jax.data.cached_rows import CachedRows, require_room
from vlp_jax.errors import UserError

ROWS = np.arange(66, dtype=np.float32).reshape(11, 2, 3)


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("VLP_JAX_CACHE", str(tmp_path))
    return CachedRows("test", "inputs", len(ROWS), (2, 3), np.float32)


@pytest.mark.parametrize("written", [0, 5, 24, 4 * 24, 7 * 24 + 1, 11 * 24])
def test_filling_goes_on_from_the_last_whole_batch(table, written):
    table.path.with_suffix(".partial").write_bytes(ROWS.tobytes()[:written])
    firsts = []
    for _ in range(2):
        table.fill(lambda first: firsts.append(first) or [ROWS[first:]], batch=4)
    assert firsts == [written // 96 * 4]
    np.testing.assert_array_equal(table.read(np.array([10, 0, 6]), 4), [*ROWS[[10, 0, 6]], 0 * ROWS[0]])


def test_a_table_that_was_cut_short_is_refused_and_then_rebuilt(table):
    table.fill(lambda first: [ROWS], batch=4)
    table.path.write_bytes(ROWS[:3].tobytes())
    with pytest.raises(UserError, match="cut short"):
        table.read(np.array([5]), 1)
    table.fill(lambda first: [ROWS], batch=4)
    np.testing.assert_array_equal(table.read(np.array([5]), 1), ROWS[5:6])


def test_a_disk_without_room_is_refused_before_any_work(table, monkeypatch):
    assert require_room([table], "") == ROWS.nbytes
    usage = shutil.disk_usage(table.path.parent)._replace(free=ROWS.nbytes - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(UserError, match=r"VLP_JAX_CACHE.*Or else"):
        require_room([table], "Or else.")
