"""LightningDOT against the original's recorded outputs, through the converter, the packer and the real step."""

import dataclasses
import functools
import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from vlp_jax.catalogue import KINDS
from vlp_jax.data.planning import PackShape, Rows, plan_packs
from vlp_jax.data.regions import Regions
from vlp_jax.models.parameters import complete, variables
from vlp_jax.nn.losses import cross_entropy, kl_terms
from vlp_jax.recipes.lightningdot.evaluation import validation_figures
from vlp_jax.recipes.lightningdot.model import TwoTowers
from vlp_jax.recipes.lightningdot.objectives import make_objective
from vlp_jax.recipes.lightningdot.packs import Example, lay_out
from vlp_jax.recipes.lightningdot.pretrain import role_of
from vlp_jax.recipes.lightningdot.tasks import view_of
from vlp_jax.recipes.lightningdot.weights import LIGHTNINGDOT, key_table
from vlp_jax.train.evaluation import PackRunner, means, merge
from vlp_jax.train.mesh import deal, make_mesh, replicated
from vlp_jax.train.settings import OptimizerSettings, Settings
from vlp_jax.train.step import Stepper
from vlp_jax.weights.convert import Hints, convert
from vlp_jax.weights.tables import export_tensors

MASKED_TASKS = ["mlm", "mrfr", "mrc", "mrckl"]
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)


class Golden:
    def __init__(self, folder):
        self.folder = folder
        self.meta = json.loads((folder / "meta.json").read_text())
        self.case = load_file(folder / "case.safetensors")
        self.heads = tuple(self.meta[f"{tower}_config"]["num_attention_heads"] for tower in ("txt", "img"))
        self.config, self.weights = self.convert(folder / "weights.safetensors")

    def convert(self, path):
        model = convert(str(path), KINDS, Hints(heads=self.heads))
        config = LIGHTNINGDOT.config_of(model.card)
        stated = {
            tower: dataclasses.replace(
                getattr(config, tower),
                activation=self.meta[key]["hidden_act"],
                norm_eps=self.meta[key]["layer_norm_eps"],
            )
            for tower, key in (("text", "txt_config"), ("image", "img_config"))
        }
        return dataclasses.replace(config, **stated), model.weights

    def examples(self, task, batch="batch"):
        """A recorded collation as the examples it was made from, with its masks."""
        prefix = f"{batch}.{'mrc' if task == 'mrckl' else task}."
        b = {name.removeprefix(prefix): value for name, value in self.case.items() if name.startswith(prefix)}
        features = b["imgs.img_feat"].copy()
        if "feat_targets" in b:
            features[b["imgs.img_masks"]] = b["feat_targets"]
        probs = np.zeros((*features.shape[:2], self.meta["img_label_dim"]), np.float32)
        if "label_targets" in b:
            probs[b["imgs.img_masks"]] = b["label_targets"]
            features[b["imgs.img_masks"]] = 7  # The original zeroes these, so their values must not matter.
        examples = []
        for row in range(len(features)):
            tokens, count = b["txts.attention_mask"][row].sum(), b["imgs.attention_mask"][row].sum() - 1
            regions = RecordedRegions(features[row, :count], b["imgs.img_pos_feat"][row, :count], probs[row, :count])
            scored = labels = None
            if "txt_labels" in b:
                scored = np.flatnonzero(b["txt_labels"][row] != -1)
                labels = b["txt_labels"][row, scored]
            elif "imgs.img_masks" in b:
                scored = np.flatnonzero(b["imgs.img_masks"][row])
            examples.append(Example(row, b["txts.input_ids"][row, :tokens], regions, scored, labels))
        return examples

    def pack(self, objective, fused=True, batch="batch"):
        """In a shape that fits both recorded batches, with several examples to a row and some room to spare."""
        task, view = objective.partition("_")[0], view_of(objective, fused)
        both = {name: self.examples(task, name) for name in ("batch", "batch2")}
        needs = {name: needs_of(examples) for name, examples in both.items()}
        most = max(map(len, both.values()))
        longest = {name: max(int(need[name].max()) for need in needs.values()) for name in needs[batch]}
        streams = {name: Rows(most // 2 + 2, 2 * longest[name] + 1) for name in view.streams}
        shape = PackShape(2 * most + 1, streams, {"scored": 2 * most * longest["scored"]} if view.masked else {})
        (placement,) = plan_packs(needs[batch], shape)
        return lay_out(both[batch], placement.starts, shape, view.class_probs)

    def model(self, fusion="add"):
        return TwoTowers(dataclasses.replace(self.config, cls_concat=fusion))


class RecordedRegions(Regions):
    """The goldens' widths and heights were rounded to float16 apart from their corners, so all seven are given."""

    @property
    def geometry_R7(self):
        return self.boxes_R4


def needs_of(examples):
    return {
        "text": np.array([len(example.ids) for example in examples]),
        "regions": np.array([1 + len(example.regions) for example in examples]),
        "scored": np.array([0 if example.scored is None else len(example.scored) for example in examples]),
    }


def start(model, weights, objectives, settings, devices=1):
    mesh = make_mesh(devices)
    params = complete(model, weights, 0, replicated(mesh))
    roles = {path: role_of(path, model.config) for path in params}
    stepper = Stepper({name: make_objective(model, name, True) for name in objectives}, roles, settings, mesh)
    return stepper, stepper.initial_state(params), mesh


def check_gradients(gold, case, model, weights, objective, pack):
    stepper, state, mesh = start(model, weights, [objective], Settings(recipe="pretrain"))
    grads, outcome = jax.jit(functools.partial(stepper.gradients, objective))(state, deal([pack], mesh))
    close(means(outcome)["loss"], gold.case[f"{case}.loss"])

    grads = export_tensors({path: np.zeros_like(w) for path, w in weights.items()} | grads, key_table(model.config))
    names = [name for name in gold.meta["param_names"] if model.config.project_dim or "encode_proj" not in name]
    norms = np.array([np.linalg.norm(grads[name]) for name in names])
    close(norms, gold.case[f"{case}.grad_norms"])
    informative = np.array([not name.endswith("key.bias") for name in names])  # Its true gradient is 0.
    np.testing.assert_array_equal((norms > 0)[informative], gold.case[f"{case}.has_grad"][informative])
    whole = [name for name in gold.case if name.startswith(f"{case}.grad.")]
    assert whole
    for name in whole:
        close(grads[name.removeprefix(f"{case}.grad.")], gold.case[name], err_msg=name)
    return outcome


@pytest.fixture(scope="module")
def gold(golden):
    return Golden(golden / "lightningdot" / "pretrain")


def test_sizes_are_read_from_the_tensors(gold):
    for tower, stated in ((gold.config.text, gold.meta["txt_config"]), (gold.config.image, gold.meta["img_config"])):
        keys = ("vocab_size", "hidden_size", "num_hidden_layers", "intermediate_size", "max_position_embeddings")
        assert (tower.vocab_size, tower.width, tower.layers, tower.ffn_width, tower.positions) == tuple(
            map(stated.get, keys)
        )
    sizes = (gold.config.project_dim, gold.config.feature_width, gold.config.classes)
    assert sizes == (gold.meta["project_dim"], gold.meta["img_dim"], gold.meta["img_label_dim"])


@pytest.mark.parametrize("task", ["itm", "mlm", "mrfr", "mrc"])
def test_hidden_states(gold, task):
    pack = gold.pack(task)
    both = jax.jit(
        functools.partial(
            gold.model().apply, method=lambda m, p: (m.text(p["text"], None), m.image(p["regions"], None))
        )
    )(variables(gold.weights), pack)
    for stream, key, states in zip(("text", "regions"), ("txt", "img"), both, strict=True):
        for row, expected in enumerate(gold.case[f"hidden.{task}.{key}"]):
            own = pack[stream]["segments"].ravel() == row + 1
            assert own.sum() == gold.case[f"batch.{task}.{key}s.attention_mask"][row].sum()
            close(np.asarray(states)[own], expected[: own.sum()])


@pytest.mark.parametrize("fusion", ["add", "multiply", "none"])
@pytest.mark.parametrize("task", MASKED_TASKS)
def test_masked_task(gold, task, fusion):
    model, pack, case = gold.model(fusion), gold.pack(task, fused=fusion != "none"), f"{task}.{fusion}"
    method = {"mlm": "word_logits", "mrfr": "region_features"}.get(task, "region_logits")
    real = pack["scored"]["real"]
    output = np.asarray(jax.jit(functools.partial(model.apply, method=method))(variables(gold.weights), pack))[real]
    close(jax.nn.log_softmax(output) if task == "mrckl" else output, gold.case[f"{case}.output"])
    if task == "mlm":
        close(cross_entropy(output, pack["labels"][real]), gold.case[f"{case}.loss_terms"])
    if task == "mrckl":
        close(kl_terms(output, pack["class_probs"][real]), gold.case[f"{case}.loss_terms"])
    check_gradients(gold, case, model, gold.weights, task, pack)


@pytest.mark.parametrize("objective", ["mlm_blind", "mrfr_only_i", "mrc_only_i", "mrckl_only_i"])
def test_variants_equal_no_fusion_whatever_the_model_fuses(gold, objective):
    loss = make_objective(gold.model("multiply"), objective, True).loss
    outcome = jax.jit(loss)(gold.weights, gold.pack(objective), None)
    close(means(outcome)["loss"], gold.case[f"{objective.partition('_')[0]}.none.loss"])


def test_itm(gold):
    model, pack = gold.model(), gold.pack("itm")
    for stream, key in (("text", "txt_vec"), ("regions", "img_vec")):
        vectors = jax.jit(functools.partial(model.apply, stream=stream, method="vectors"))(
            variables(gold.weights), pack
        )
        close(np.asarray(vectors)[pack["real"]], gold.case[f"itm.{key}"])
    outcome = check_gradients(gold, "itm", model, gold.weights, "itm", pack)
    close(outcome.terms["itm"].total, gold.case["itm.loss_terms"].sum())
    close(outcome.metrics["acc"].total, gold.case["itm.n_correct"])


def test_itm_without_projection(gold, tmp_path):
    tensors = load_file(gold.folder / "weights.safetensors")
    save_file({name: t for name, t in tensors.items() if "encode_proj" not in name}, tmp_path / "bare.safetensors")
    config, weights = gold.convert(tmp_path / "bare.safetensors")
    assert config.project_dim == 0
    check_gradients(gold, "itm_noproj", TwoTowers(config), weights, "itm", gold.pack("itm"))


@pytest.mark.parametrize("task", ["itm", "mlm", "mrfr", "mrckl"])
def test_validation_figures(gold, task):
    packs = [gold.pack(task, batch=batch) for batch in ("batch", "batch2")]

    class RecordedBatches:
        """A task whose two examples are the two recorded batches, each of which fills a pack."""

        shape = PackShape(1, {"batch": Rows(1, 1)})

        def __len__(self):
            return len(packs)

        def draw(self, examples, rng):
            return {"number": examples, "batch": np.ones_like(examples)}

        def load(self, plan, rng):
            return packs[plan.drawn["number"][0]]

    runner = PackRunner(make_mesh())
    runner.params = gold.weights
    figures = validation_figures(runner, task, make_objective(gold.model(), task, True), RecordedBatches())
    expected = gold.meta["validation"]["itm_correct" if task == "itm" else task]
    assert figures == pytest.approx({f"{task}/{name}": value for name, value in expected.items()}, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("devices", [1, 2])
def test_zero_trajectory(gold, devices):
    """On one device the two micro-batches are accumulated, and on two they are summed across devices."""
    recorded, model = gold.meta["trajectory"], gold.model(gold.meta["trajectory"]["cls_concat"])
    optimizer = OptimizerSettings(
        name=recorded["optim"],
        clip_norm=max(0, recorded["grad_norm"]),
        pack_mean_divisor=1,
        **{key: recorded[key] for key in ("learning_rate", "betas", "weight_decay", "warmup_steps", "decay", "eps")},
    )
    settings = Settings(recipe="pretrain", steps=recorded["num_train_steps"], optimizer=optimizer)
    weights = {path: weight.copy() for path, weight in gold.weights.items()}
    weights["image/trunk/regions/mask"][0] = 0
    stepper, state, mesh = start(model, weights, set(recorded["tasks"]), settings, devices)
    losses = {task: jax.jit(make_objective(model, task, True).loss) for task in set(recorded["tasks"])}

    for update, task in enumerate(recorded["tasks"]):
        packs = [gold.pack(task, batch=batch) for batch in ("batch", "batch2")]
        each = [jax.device_get(losses[task](jax.device_get(state.params), pack, None)) for pack in packs]
        close([means(outcome)["loss"] for outcome in each], gold.case["traj.zero.loss"][2 * update : 2 * update + 2])
        state, report = stepper.steps[task](state, deal(packs, mesh))
        close(means(report.outcome)["loss"], means(merge(*each))["loss"])
        close(report.rate, gold.case["traj.zero.lr"][update], atol=0)
        close(report.grad_norm, gold.case["traj.zero.grad_norm"][update])

    table = key_table(model.config)
    first, final = export_tensors(weights, table), export_tensors(jax.device_get(state.params), table)
    for i, name in enumerate(gold.meta["param_names"]):
        if not name.endswith("attention.self.key.bias"):
            close(np.linalg.norm(final[name]), gold.case["traj.zero.final_norms"][i], err_msg=name)
            close(np.linalg.norm(final[name] - first[name]), gold.case["traj.zero.delta_norms"][i], err_msg=name)
    whole = [name for name in gold.case if name.startswith("traj.zero.final.")]
    assert whole
    for name in whole:
        close(final[name.removeprefix("traj.zero.final.")], gold.case[name], err_msg=name)


@pytest.mark.parametrize(
    ("file", "kind", "equals", "our_prefix"),
    [
        ("model_step_10.pt", "lightningdot", "pretrain/weights.safetensors", ""),
        ("biencoder.last.pt", "lightningdot", "finetune/weights.safetensors", ""),
        ("uniter_bert_prefix.pt", "uniter", "pretrain/weights_teacher.safetensors", ""),
        ("bert_gamma_beta.pt", "bert", "pretrain/weights.safetensors", "text/"),
    ],
)
def test_checkpoint_containers(golden, file, kind, equals, our_prefix):
    model = convert(str(golden / "lightningdot" / "checkpoints" / file), KINDS, Hints())
    expected = convert(str(golden / "lightningdot" / equals), KINDS, Hints()).weights
    assert model.card.kind == kind
    found = {our_prefix + path: weight for path, weight in model.weights.items()}
    if our_prefix:
        expected, found = ({p: w for p, w in side.items() if p.startswith("text/trunk/")} for side in (expected, found))
    assert found.keys() == expected.keys()
    for path, weight in expected.items():
        np.testing.assert_array_equal(found[path], weight, err_msg=path)


def test_the_key_table_gives_back_the_file(gold):
    original = load_file(gold.folder / "weights.safetensors")
    exported = export_tensors(gold.weights, key_table(gold.config))
    assert exported.keys() == original.keys()
    for name, tensor in original.items():
        np.testing.assert_array_equal(exported[name], tensor, err_msg=name)
