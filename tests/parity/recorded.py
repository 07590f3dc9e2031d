"""What the comparisons with the originals' recordings have in common."""

import dataclasses
import functools
import json

import jax
import numpy as np
from safetensors.numpy import load_file

from vlp_jax import catalogue
from vlp_jax.data.corpus import open_corpus
from vlp_jax.data.packing import PackShape, Rows, plan_packs
from vlp_jax.data.regions import Regions
from vlp_jax.nn.parameters import complete
from vlp_jax.regiontext.packs import Example, Selection, lay_out
from vlp_jax.train.config import check_settings, read_config
from vlp_jax.train.distributed.mesh import make_mesh, replicated, shard_packs
from vlp_jax.train.pack_runner import PackRunner, add_outcomes, means
from vlp_jax.train.recipe import Training
from vlp_jax.train.settings import OptimizerSettings, Settings
from vlp_jax.train.step import Stepper
from vlp_jax.weights.convert import load_tokenizer
from vlp_jax.weights.tables import export_tensors

close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)
TRAINING = Training(np.int32(1), jax.random.key(0))


class Recording:
    """A folder of what an original computed: tensors in `case`, and its settings and other results in `meta`."""

    def __init__(self, folder, tensors="case.safetensors"):
        self.folder = folder
        self.meta = json.loads((folder / "meta.json").read_text())
        self.case = load_file(folder / tensors)

    def under(self, prefix, *, optional=False):
        """Return the tensors under a prefix, without it. There must be some, or a loop would check nothing."""
        tensors = {name.removeprefix(prefix): value for name, value in self.case.items() if name.startswith(prefix)}
        assert tensors or optional, f"{self.folder} records nothing under {prefix}"
        return tensors


def base_settings(recipe, overrides):
    """Return the settings of a recipe's `base` preset, which has the original's quirks."""
    return check_settings(catalogue.recipes()[recipe].settings_type, read_config(f"{recipe}:base", overrides))


def start_training(model, weights, rule, objectives, settings, devices=1):
    """Return the real stepper of a model, its first state and its mesh. `rule` gives a path's `ParameterRule`."""
    mesh = make_mesh(devices)
    params = complete(model, weights, 0, replicated(mesh))
    stepper = Stepper(objectives, {path: rule(path) for path in params}, settings, mesh)
    return stepper, stepper.initial_state(params), mesh


def start_recipe(recipe, devices=1):
    """Return `start_training` of a recipe to which a test has attached its `weights`."""
    return start_training(
        recipe.model, recipe.weights, recipe.parameter_rule, recipe.objectives, recipe.settings, devices
    )


def as_stated(trunk, stated):
    """Return a trunk's config with the recorded activation and epsilon, which a file of weights does not hold."""
    return dataclasses.replace(trunk, activation=stated["hidden_act"], norm_eps=stated["layer_norm_eps"])


def recorded_examples(batch, tokens, counts, ids, features, geometry, masks=None):
    """Return the examples that a padded batch was made from, with its masks. A single row stands for all rows."""
    rows, examples = len(tokens), []
    if features is not None:
        features, geometry = (np.broadcast_to(a, (rows, *a.shape[1:])).copy() for a in (features, geometry))
        probs = np.zeros((*features.shape[:2], batch["label_targets"].shape[1] if "label_targets" in batch else 0))
        if "feat_targets" in batch:
            features[masks] = batch["feat_targets"]
        if "label_targets" in batch:
            probs[masks] = batch["label_targets"]
            features[masks] = 7  # The original zeroes these, so their values must not matter.
    for row, count in enumerate(counts):
        regions = scored = labels = None
        if features is not None:
            place = geometry[row, :count]
            regions = Regions(features[row, :count], place[:, :4], probs[row, :count], sizes_R2=place[:, 4:6])
        if "txt_labels" in batch:
            scored = np.flatnonzero(batch["txt_labels"][row] != -1)
            labels = batch["txt_labels"][row, scored]
        elif masks is not None:
            scored = np.flatnonzero(masks[row])
        examples.append(
            Example(row, None if ids is None else ids[row % len(ids), : tokens[row]], regions, scored, labels)
        )
    return examples


def packs_of(batches, view, group=1):
    """Return a pack for each list of examples, in one shape with several examples to a row and some room to spare."""

    def needs(examples):
        tokens, count = (np.array([getattr(e, name) for e in examples]) for name in ("tokens", "region_count"))
        sizes = {"text": tokens, "regions": 1 + count, "joint": tokens + count, "tokens": tokens, "region_count": count}
        for name in ("scored", "generated"):
            sizes[name] = np.array([0 if getattr(e, name) is None else len(getattr(e, name)) for e in examples])
        return {name: size.reshape(-1, group) if group > 1 else size for name, size in sizes.items()}

    most = max(map(len, batches))
    longest = {name: max(int(needs(batch)[name].max()) for batch in batches) for name in needs(batches[0])}
    shape = PackShape(
        2 * most // group + 1,
        {name: Rows(most // 2 + 2, 2 * longest[name] + 1) for name in view.streams},
        {"scored": 2 * most * longest["scored"]} if view.masked else {},
        {name: longest[name] + 1 for name in ("tokens", "region_count") if view.padded},
    )
    placements = [plan_packs(needs(batch), shape) for batch in batches]
    return [
        lay_out(batch, one.starts, shape, view.class_probs) for batch, (one,) in zip(batches, placements, strict=True)
    ]


class RecordedBatches:
    """A task whose examples are whole packs."""

    shape = PackShape(1, {"batch": Rows(1, 1)})

    def __init__(self, packs):
        self.packs = packs

    def __len__(self):
        return len(self.packs)

    def draw(self, examples, rng):
        return {"number": examples, "batch": np.ones_like(examples)}

    def load(self, plan, rng):
        return self.packs[plan.drawn["number"][0]]


def runner_of(weights):
    return PackRunner(make_mesh(1)).using(weights)


def sample_stores(golden):
    """Return the training split of the original's own LMDB stores."""
    root = golden / "uniter" / "data"
    tokenizer = load_tokenizer(str(root / "vocab.txt"))
    return Selection(open_corpus(str(root)).pairs("train", tokenizer, 1000), tokenizer, 510, True)


@dataclasses.dataclass
class Trainer:
    """The real step of one model, with checks against UNITER's or LightningDOT's recordings."""

    recording: Recording
    model: object
    weights: dict
    table: list
    rule: object
    fixed: dict = dataclasses.field(default_factory=dict)

    def start(self, objectives, settings, devices=1):
        stepper, state, mesh = start_training(self.model, self.weights, self.rule, objectives, settings, devices)
        return stepper, state._replace(fixed=self.fixed), mesh

    def check_gradients(self, case, objective, pack, names=None):
        expected = self.recording.under(f"{case}.")
        stepper, state, mesh = self.start({case: objective}, Settings(recipe=""))
        grads, outcome = jax.jit(functools.partial(stepper.gradients, case))(state, shard_packs([pack], mesh))
        close(means(outcome)["loss"], expected["loss"])

        grads = export_tensors({path: np.zeros_like(w) for path, w in state.params.items()} | grads, self.table)
        names = names or self.recording.meta["param_names"]
        norms = np.array([np.linalg.norm(grads[name]) for name in names])
        close(norms, expected["grad_norms"])
        # A tensor may be reached and still have no gradient, as key biases have none.
        assert not norms[~expected["has_grad"]].any() and norms[expected["grad_norms"] > 1e-6].all()
        for name, gradient in self.recording.under(f"{case}.grad.").items():
            close(grads[name], gradient, err_msg=name)
        return outcome

    def check_trajectory(self, key, objectives, optimizer, updates, devices=1):
        """Compare several updates with the recorded ones. `updates` lists each one's objective and packs."""
        expected = self.recording.under(f"traj.{key}.")
        stepper, state, mesh = self.start(
            objectives, Settings(recipe="", steps=len(updates), optimizer=optimizer), devices
        )
        losses = {name: jax.jit(objective.loss) for name, objective in objectives.items()}
        for update, (name, packs) in enumerate(updates):
            each = [jax.device_get(losses[name](jax.device_get(state.params), pack, TRAINING)) for pack in packs]
            close([means(outcome)["loss"] for outcome in each], expected["loss"].reshape(len(updates), -1)[update])
            state, report = stepper.steps[name](state, shard_packs(packs, mesh))
            close(means(report.outcome)["loss"], means(functools.reduce(add_outcomes, each))["loss"])
            close(report.rate, expected["lr"][update], atol=0)
            close(report.grad_norm, expected["grad_norm"][update])

        final = jax.device_get(state.params)
        first, final = (export_tensors(weights, self.table) for weights in (final | self.weights, final))
        for i, name in enumerate(self.recording.meta["param_names"]):
            if not name.endswith("attention.self.key.bias"):  # Its true gradient is 0, so Adam follows rounding noise.
                close(np.linalg.norm(final[name]), expected["final_norms"][i], err_msg=name)
                close(np.linalg.norm(final[name] - first[name]), expected["delta_norms"][i], err_msg=name)
        for name, tensor in self.recording.under(f"traj.{key}.final.").items():
            close(final[name], tensor, err_msg=name)

    def check_zero_trajectory(self, objective, packs, mask, devices):
        """Compare the pre-training updates for which the recording zeroed row 0 of the mask embedding, at `mask`.

        `objective` and `packs` are functions of a task's name.
        """
        recorded = self.recording.meta["trajectory"]
        assert len(recorded["tasks"]) == recorded["num_train_steps"]
        optimizer = OptimizerSettings(
            name=recorded["optim"],
            clip_norm=max(0, recorded["grad_norm"]),
            pack_mean_divisor=1,
            **{k: recorded[k] for k in ("learning_rate", "betas", "weight_decay", "warmup_steps", "decay", "eps")},
        )
        zeroed = dataclasses.replace(self, weights=self.weights | {mask: self.weights[mask] * np.float32([[0], [1]])})
        objectives = {task: objective(task) for task in set(recorded["tasks"])}
        zeroed.check_trajectory("zero", objectives, optimizer, [(t, packs(t)) for t in recorded["tasks"]], devices)
