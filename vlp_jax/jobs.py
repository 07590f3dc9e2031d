"""A job: a config, resolved to a recipe and its settings, and run in one mode. The command and `vlp_jax.fit` use it."""

import multiprocessing
import os
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
from ml_collections import ConfigDict

from vlp_jax import catalogue, console, gpus
from vlp_jax.errors import Stopped, UserError, closest
from vlp_jax.heads.head import Head
from vlp_jax.heads.recipe import head_recipe
from vlp_jax.train import check_mode, config, eval_mode, memory, trainer
from vlp_jax.train.checkpoint import storage
from vlp_jax.train.custom_recipe import CustomRecipe, adapt
from vlp_jax.train.distributed import mesh
from vlp_jax.train.recipe import Recipe
from vlp_jax.train.settings import Settings
from vlp_jax.train.workdir.scores import Scores


class Job(NamedTuple):
    """What one start of the command is to do."""

    mode: str  # train, eval or check
    recipe: type[Recipe]
    settings: Settings
    workdir: Path

    def run(self, profile: int | None = None) -> Scores:
        """Run on all devices, and return the final scores. `profile` is the value of `--profile`."""
        gpus.require_given_gpus()
        devices = mesh.make_mesh()
        with memory.explain_out_of_memory(self.settings, devices.size):
            if self.mode == "train":
                return trainer.train(self.recipe, self.settings, self.workdir, devices, profile)
            if self.mode == "eval":
                return eval_mode.evaluate(self.recipe, self.settings, self.workdir, devices)
            check_mode.check(self.recipe, self.settings, self.workdir, devices)
            return {}


def make_job(
    mode: str, spec: str | Mapping[str, Any] | ConfigDict, overrides: Mapping[str, Any], workdir: Path | None
) -> Job:
    """Read and check a config, and choose the workdir if none is given. This touches no device."""
    values = config.read_config(spec, overrides)
    recipe, name = _find_recipe(values.get("recipe"))
    settings = config.check_settings(recipe.settings_type, values | {"recipe": name})
    if isinstance(spec, str):
        file, preset = config.split_preset(spec)
        name = f"{Path(file).stem}-{preset or 'demo'}"
    workdir = (workdir or Path("runs") / name).expanduser()
    if mode == "eval" and isinstance(spec, str) and "init" not in overrides and storage.saved_steps(workdir):
        settings = settings.model_copy(update={"init": ""})  # A preset's init is where training starts.
    return Job(mode, recipe, settings, workdir)


def run_from_python(
    mode: str,
    spec: str | os.PathLike[str] | Mapping[str, Any] | ConfigDict | type[CustomRecipe | Head],
    overrides: Mapping[str, Any],
    workdir: str | os.PathLike[str] | None,
    verbose: bool,
) -> Scores:
    """Run a job inside a user's own program, for `vlp_jax.fit` and `vlp_jax.evaluate`."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):  # A worker is importing the user's script.
        raise UserError('With config.data.workers, put your script\'s work under `if __name__ == "__main__":`.')
    if not jax.config.values["jax_compilation_cache_dir"]:
        mesh.cache_compilations()
    if isinstance(spec, os.PathLike):
        spec = os.fspath(spec)
    elif isinstance(spec, type | Head):
        spec = {"recipe": spec}
    with console.printing(verbose):
        try:
            return make_job(mode, spec, config.flatten(overrides), Path(workdir) if workdir else None).run()
        except Stopped as stop:
            signal.raise_signal(stop.signal)  # The run is saved, so now the program's own handler has its turn.
            raise SystemExit(128 + stop.signal) from None


def _find_recipe(value: object) -> tuple[type[Recipe], str]:
    """Return the recipe that the value of `config.recipe` stands for, and its name."""
    if isinstance(value, type) and issubclass(value, CustomRecipe):
        return adapt(value), value.name or value.__name__
    if isinstance(value, Head) or (isinstance(value, type) and issubclass(value, Head)):
        recipe = head_recipe(value, catalogue.trunks(), catalogue.families())
        return recipe, recipe.__name__
    recipes = catalogue.recipes()
    if not isinstance(value, str) or value not in recipes:
        raise UserError(f"config.recipe={value} is not a recipe. {closest(str(value), recipes)}")
    return recipes[value], value
