"""A run's weights between the disk, the host and the devices. The frozen ones make that way only once."""

import dataclasses
from pathlib import Path

import jax

from vlp_jax.nn import parameters
from vlp_jax.nn.parameters import Params
from vlp_jax.train.checkpoint import start_file, storage
from vlp_jax.train.checkpoint.start_file import StartFile
from vlp_jax.train.distributed import hosts
from vlp_jax.train.distributed.mesh import replicated
from vlp_jax.train.run_plan import RunPlan
from vlp_jax.train.step import State
from vlp_jax.weights.tables import Weights


class RunWeights:
    """The source of the state that a run trains, and of the parameters that it scores.

    It takes the starting weights out of the plan, and lets go of those that only the devices still need.
    """

    def __init__(self, plan: RunPlan, workdir: Path) -> None:
        self._plan = plan
        self._workdir = workdir
        self._replicated = replicated(plan.stepper.layout.mesh)
        self._start = plan.start.weights  # on the host
        self._frozen: Params = {}  # on the devices, unless the training state has them
        plan.start = dataclasses.replace(plan.start, weights={})

    def store_start(self) -> None:
        """Write a new run's starting weights to its workdir, and note the file in the plan's progress."""
        plan = self._plan
        self._complete_start()
        written = hosts.once(lambda: start_file.write(self._workdir, self._start))
        saved = StartFile(written, self._untrained, plan.settings.start_share)
        plan.progress = dataclasses.replace(plan.progress, start=saved)

    def untrained_on_host(self) -> Weights:
        """Return the parameters that are not trained, as NumPy arrays. Call it before `training_state`."""
        plan = self._plan
        done = plan.progress.position.step
        if done and not plan.progress.start:
            weights = storage.read_params(self._workdir, done, plan.shapes)
        else:
            self._complete_start()
            weights = self._start
        return {path: weights[path] for path in self._untrained}

    def training_state(self) -> State:
        """Return the state of the last checkpoint, or else that before the first step."""
        plan = self._plan
        stepper, shardings = plan.stepper, plan.stepper.layout.shardings(plan.shapes)
        frozen = self._frozen or self._frozen_on_host()
        if done := plan.progress.position.step:
            like = stepper.abstract_state(plan.shapes, {})
            stored = {path: like.params[path] for path in self._stored}
            state = storage.read_state(self._workdir, done, like._replace(params=stored))
            state = state._replace(params=state.params | parameters.put_on_devices(frozen, shardings))
        else:
            params = parameters.complete(plan.recipe.model, self._start, plan.settings.seed, shardings, plan.shapes)
            state = stepper.initial_state(params)
        fixed = parameters.put_on_devices(plan.fixed, stepper.layout.shardings(plan.fixed))

        # The devices have the weights now, and the first step consumes their arrays.
        needs_start = plan.settings.start_share or plan.settings.best.from_start
        self._start = {path: self._start[path] for path in self._stored} if needs_start else {}
        self._frozen = {}
        plan.fixed = {}
        return state._replace(fixed=fixed)

    def keep_frozen(self, params: Params) -> None:
        """Take the frozen parameters back from the last training state, for the final scores."""
        self._frozen = {path: params[path] for path in self._plan.progress.frozen}

    def to_score(self, params: Params, step: int) -> Params:
        """Return the model that the training state's parameters stand for: the very one that `of_step` would give."""
        saved = self._plan.progress.start
        if not (saved and saved.share and step):
            return params
        trained = parameters.put_on_devices({path: params[path] for path in self._stored}, self._replicated)
        return params | parameters.put_on_devices(
            saved.averaged(self._start, jax.device_get(trained)), self._replicated
        )

    def of_step(self, step: int) -> Params:
        """Return the model of a checkpoint, or for step 0 the starting model, whole on every device."""
        plan = self._plan
        if step:
            weights = storage.read_params(self._workdir, step, {path: plan.shapes[path] for path in self._stored})
            if plan.progress.start:
                weights = plan.progress.start.averaged(self._start, weights)
        else:
            weights = {path: self._start[path] for path in self._stored}
        self._frozen = parameters.put_on_devices(self._frozen or self._frozen_on_host(), self._replicated)
        return self._frozen | parameters.put_on_devices(weights, self._replicated)

    @property
    def _untrained(self) -> list[str]:
        return [path for path in self._plan.shapes if path not in self._plan.stepper.trainable]

    @property
    def _stored(self) -> list[str]:
        """The paths of the parameters that each checkpoint holds."""
        return sorted(self._plan.shapes.keys() - set(self._plan.progress.frozen))

    def _frozen_on_host(self) -> Weights:
        return {path: self._start[path] for path in self._plan.progress.frozen}

    def _complete_start(self) -> None:
        """Add the parameters that start afresh to the starting weights."""
        plan = self._plan
        fresh = parameters.initialise_missing(plan.recipe.model, self._start, plan.settings.seed, paths=plan.shapes)
        self._start = self._start | jax.device_get(fresh)
