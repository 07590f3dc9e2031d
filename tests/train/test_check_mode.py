import re

import numpy as np
import pytest

from tests.train.runs import arguments
from vlp_jax.main import main


@pytest.mark.parametrize("recipe", ["oscar_retrieval", pytest.param("oscar_scst", marks=pytest.mark.slow)])
def test_check_prints_the_size_and_writes_nothing(recipe, tiny_config, tiny_recipe, random_weights, tmp_path, capsys):
    flags = arguments(recipe, tmp_path / "run", tiny_config({"packs_per_step": 4}, recipe))
    assert main([*flags, "--mode=check"]) == 0
    said = capsys.readouterr().out
    count = sum(map(np.size, random_weights(tiny_recipe((), recipe)[0].model).values()))
    assert f"{count:,} parameters" in said and f"{4 * count / 1e6:.2f} MB of weights" in said
    examples = int(re.search(r"([\d,]+) examples; a pack", said)[1])
    assert f"An epoch is {examples / 24:.1f} steps" in said
    assert 0.3 < float(re.search(r"fill ([\d.]+)", said)[1]) <= 1
    assert not (tmp_path / "run").exists()
    assert main([*flags, "--mode=check", "--config.eval_split=dev"]) == 2
    assert "has no split 'dev'" in capsys.readouterr().err
