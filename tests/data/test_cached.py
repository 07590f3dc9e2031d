import os

import numpy as np
import pytest

from vlp_jax import files
from vlp_jax.data.cached import CachedArrays
from vlp_jax.errors import UserError


@pytest.mark.parametrize("size", [0, 20, 200, None])
def test_a_damaged_index_names_its_folder(size):
    index = CachedArrays("numbers", size, lambda: {"all": np.arange(100)})
    path = files.cache_dir("index") / index.name / "all.npy"
    if size is None:
        path.unlink()
    else:
        os.truncate(path, size)
    with pytest.raises(UserError, match=f"{index.name} is damaged.*Delete that folder"):
        index["all"]
