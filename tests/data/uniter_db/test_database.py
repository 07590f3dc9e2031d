import io
import zipfile

import numpy as np
import pytest

from vlp_jax.data.uniter_db.database import RecordError, decode_arrays

TABLE = np.arange(35, dtype=np.float16).reshape(7, 5)
ARRAYS = {"by_row": TABLE, "by_column": np.asfortranarray(TABLE), "flat": np.arange(7.0), "empty": TABLE[:0]}


def archive(method=zipfile.ZIP_DEFLATED, version=(1, 0), comment=b""):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as packed:
        packed.comment = comment
        for name, array in ARRAYS.items():
            with packed.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, version)
    return buffer.getvalue()


@pytest.mark.parametrize("rows", [None, 1, 7, 9])
@pytest.mark.parametrize("form", [{}, {"method": zipfile.ZIP_STORED}, {"version": (2, 0)}, {"comment": b"mine"}])
def test_every_form_of_archive_gives_its_first_rows(form, rows, monkeypatch):
    monkeypatch.setattr("vlp_jax.data.uniter_db.database._ALWAYS_CHECKED", 0)
    found = decode_arrays(memoryview(archive(**form)), [*ARRAYS, "absent"], rows)
    assert list(found) == list(ARRAYS)
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(found[name], array[:rows], strict=True)


@pytest.mark.filterwarnings("ignore:.*created on Python 2")
@pytest.mark.parametrize("rows", [None, 1])
def test_damage_anywhere_is_refused_or_changes_no_value(rows):
    whole = archive()
    for place in range(2, len(whole)):
        for record in (whole[:place], whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :]):
            try:
                found = decode_arrays(memoryview(record), list(ARRAYS), rows)
            except RecordError:
                continue
            assert all(np.array_equal(array, ARRAYS[name][:rows]) for name, array in found.items())
