"""A warning that our own code causes fails the test, also in a command that the test launches."""

import subprocess
import sys

import pytest

WARN = "import warnings; warnings.warn_explicit('soon', {}, 'file.py', 1, module={!r})"


@pytest.mark.parametrize("category", [FutureWarning, DeprecationWarning, RuntimeWarning])
def test_our_warning_is_an_error(category):
    with pytest.raises(category):
        exec(WARN.format(category.__name__, "vlp_jax.recipes.oscar.tasks"))


@pytest.mark.parametrize(("module", "status"), [("vlp_jax.recipes.oscar.tasks", 1), ("another_library", 0)])
def test_only_our_warning_ends_a_launched_command(module, status):
    ran = subprocess.run([sys.executable, "-c", WARN.format("FutureWarning", module)], capture_output=True, text=True)
    assert (ran.returncode, "FutureWarning: soon" in ran.stderr) == (status, True)
