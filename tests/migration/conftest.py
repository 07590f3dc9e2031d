"""Fixtures that run `vlp-jax migrate` in an empty folder."""

import dataclasses
import itertools
import json
from pathlib import Path

import pytest

from vlp_jax import catalogue
from vlp_jax.cli import main
from vlp_jax.train.config import check_settings, flatten, read_config


@dataclasses.dataclass
class Migrated:
    """A config that the command wrote, and what the command printed."""

    path: Path
    said: str  # the warnings and then the rest, on one line
    settings: dict

    def __getitem__(self, key):
        return self.settings[key]

    @property
    def batch(self):
        return self["examples_per_pack"], self["packs_per_step"], self["optimizer.pack_mean_divisor"]


def settings_of(config):
    values = read_config(str(config), {})
    return flatten(check_settings(catalogue.recipes()[values["recipe"]].settings_type, values).model_dump())


@pytest.fixture
def attempt(tmp_path, monkeypatch, capsys):
    """A function that runs the command, with `options` in their.json, and returns its status, output and config."""
    monkeypatch.chdir(tmp_path)
    numbers = itertools.count()

    def run(system, command=(), options=None, ours=()):
        out = Path(f"config{next(numbers)}.py")
        words = [command] if isinstance(command, str) else command
        if options is not None:
            Path("their.json").write_text(json.dumps(options))
            if not any("their.json" in word for word in words):
                ours = ["their.json", *ours]
        status = main(["migrate", system, *map(str, ours), "--out", str(out), "--", *words])
        return status, " ".join("".join(reversed(capsys.readouterr())).split()), out

    return run


@pytest.fixture
def migrate(attempt):
    def run(*args, **kwargs):
        status, said, out = attempt(*args, **kwargs)
        assert status == 0, said
        return Migrated(out, said, settings_of(out))

    return run


@pytest.fixture
def refusal(attempt):
    """A function that returns the message of a command that must fail, and write nothing."""

    def run(*args, **kwargs):
        status, said, out = attempt(*args, **kwargs)
        assert status == 2, said
        assert not list(Path().glob(f"{out.stem}.*"))
        return said

    return run
