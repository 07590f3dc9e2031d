"""A finished workdir, made by the `run` fixture of the module that asks for it."""

import shutil

import pytest


@pytest.fixture(scope="module")
def unbroken(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert run(folder) == 0
    return folder


@pytest.fixture
def finished(unbroken, tmp_path):
    """A copy that the test may change."""
    return shutil.copytree(unbroken, tmp_path / "run")
