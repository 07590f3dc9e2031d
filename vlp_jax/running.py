"""From a config to a run, for the command and for `vlp_jax.fit`."""

import multiprocessing
import os
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from vlp_jax import catalogue, console, gpus
from vlp_jax.errors import Stopped, UserError, closest
from vlp_jax.train import checking, config, evaluating, memory, run
from vlp_jax.train.checkpoint import reading
from vlp_jax.train.custom import CustomRecipe
from vlp_jax.train.custom_adapter import adapted
from vlp_jax.train.distributed import mesh
from vlp_jax.train.recipe import Recipe
from vlp_jax.train.run import Scores
from vlp_jax.train.settings import Settings


class Job(NamedTuple):
    mode: str
    recipe: type[Recipe]
    settings: Settings
    workdir: Path

    def run(self, profile: int | None = None) -> Scores:
        gpus.require_given_gpus()
        devices = mesh.make_mesh()
        arguments = self.recipe, self.settings, self.workdir, devices
        with memory.explained(self.settings, devices.size):
            if self.mode == "check":
                checking.check(*arguments)
                return {}
            return run.train(*arguments, profile) if self.mode == "train" else evaluating.evaluate(*arguments)


def make_job(mode: str, spec: str | Mapping[str, Any], overrides: Mapping[str, Any], workdir: Path | None) -> Job:
    """It touches no device."""
    values = config.read_config(spec, overrides)
    recipe, name = _recipe(values.get("recipe"))
    settings = config.check_settings(recipe.settings_type, values | {"recipe": name})
    if isinstance(spec, str):
        file, preset = config.split_preset(spec)
        name = f"{Path(file).stem}-{preset or 'demo'}"
    workdir = (workdir or Path("runs") / name).expanduser()
    if mode == "eval" and isinstance(spec, str) and "init" not in overrides and reading.saved_steps(workdir):
        settings = settings.model_copy(update={"init": ""})  # A preset's init is where training starts.
    return Job(mode, recipe, settings, workdir)


def _recipe(named: Any) -> tuple[type[Recipe], str]:
    if isinstance(named, type) and issubclass(named, CustomRecipe):
        return adapted(named), named.name or named.__name__
    if not isinstance(named, str) or named not in catalogue.recipes():
        raise UserError(f"config.recipe={named} is not a recipe. {closest(str(named), catalogue.recipes())}")
    return catalogue.recipes()[named], named


def from_code(mode: str, spec: Any, overrides: Mapping[str, Any], workdir: Any, verbose: bool) -> Scores:
    if getattr(multiprocessing.current_process(), "_inheriting", False):  # A worker is importing the user's script.
        raise UserError('With config.data.workers, put your script\'s work under `if __name__ == "__main__":`.')
    if not jax.config.values["jax_compilation_cache_dir"]:
        mesh.cache_compilations()
    if isinstance(spec, os.PathLike):
        spec = os.fspath(spec)
    elif isinstance(spec, type):
        spec = {"recipe": spec}
    with console.printing(verbose):
        try:
            return make_job(mode, spec, config.flatten(overrides), workdir and Path(workdir)).run()
        except Stopped as stop:
            signal.raise_signal(stop.signal)  # The run is saved, so now the program's own handler has its turn.
            raise SystemExit(128 + stop.signal) from None
