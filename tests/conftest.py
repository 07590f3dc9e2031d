import importlib.util
import os
import tempfile
from pathlib import Path

import pytest

# Set before JAX starts. Commands that tests launch inherit both.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("VLP_JAX_CACHE", tempfile.mkdtemp(prefix="vlp_jax_tests_"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("torch") and not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        pytest.skip("needs the bench extra (torch and transformers)")


@pytest.fixture(scope="session")
def golden():
    return Path(os.environ.get("VLP_GOLDEN", Path(__file__).parent / "golden"))


@pytest.fixture(scope="session")
def hub_model():
    """Returns the name it is given, or skips the test if that model cannot be had."""
    from vlp_jax import hub
    from vlp_jax.errors import UserError

    def require(name):
        try:
            hub.fetch(name, "config.json")
            hub.fetch(name, "model.safetensors")
        except UserError as error:
            pytest.skip(f"needs the hub: {error}")
        return name

    return require
