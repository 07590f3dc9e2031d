"""Idiom affection against recordings of ChengyuBERT. The `solo` values are those of each example run alone."""

import csv
import dataclasses
import functools
import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.parity.recorded import Recording, close, start_training
from vlp_jax.cli import main as cli
from vlp_jax.data.idioms.inventory import read_inventory
from vlp_jax.data.idioms.opening import open_idioms
from vlp_jax.data.packing import PackShape, Rows, plan_packs
from vlp_jax.main import main
from vlp_jax.nn.parameters import shapes_of
from vlp_jax.recipes.affection.model import LATENT, Affection
from vlp_jax.recipes.affection.objectives import example_losses, focal_loss, objective, outcome
from vlp_jax.recipes.affection.recipe import AffectionRecipe
from vlp_jax.recipes.affection.report import build_tree, tree_text
from vlp_jax.recipes.affection.settings import VARIANTS, AffectionSettings
from vlp_jax.recipes.affection.tasks import UNKNOWN, IdiomExample, node_needs, pack_examples
from vlp_jax.recipes.affection.weights import AFFECTION
from vlp_jax.train.distributed.mesh import shard_packs
from vlp_jax.train.pack_runner import means
from vlp_jax.train.recipe import ParameterRule, bound
from vlp_jax.train.settings import OptimizerSettings, Settings
from vlp_jax.weights.convert import load_tokenizer
from vlp_jax.weights.sources import TorchCheckpoint
from vlp_jax.weights.tables import export_tensors, import_tensors

COLUMNS = {"calo": {LATENT: 0, "fine_emotion": 2, "sentiment": 3}, "slide": {LATENT: 0, "sentiment": 1}}
TREES = [name for name, variant in VARIANTS.items() if variant.reader == "compose"]


class Case(Recording):
    def __init__(self, root, variant):
        super().__init__(root / variant)
        self.tensors = load_file(root / "backbone/weights.safetensors") | load_file(self.folder / "weights.safetensors")
        options = json.loads((root / "backbone/meta.json").read_text())["config"] | self.meta
        reading = AFFECTION.read(TorchCheckpoint(variant, self.tensors, options, lambda name: None), ())
        self.config, self.table, self.model = reading.config, reading.table, Affection(reading.config)
        shapes = {path: leaf.shape for path, leaf in shapes_of(self.model).items()}
        self.weights = import_tensors(self.tensors, self.table, shapes, variant, ()).weights
        self.widths = self.case["in/widths"]
        (self.pack,) = packs_of(self.config, [examples_of(self.config, self.under("in/"), self.widths)])

    def check_gradient(self, grads, prefix, term="total"):
        grads = export_tensors(grads, self.table)
        norms = [np.linalg.norm(grads[name]) for name in self.meta["param_names"]]
        close(norms, self.case[f"{prefix}/grad_norms/{term}"], err_msg=term)
        if term == "total":
            for name, gradient in self.under(f"{prefix}/grad/").items():
                close(grads[name], gradient, err_msg=name)


def examples_of(config, batch, widths):
    """Return the examples that a padded batch was made from."""
    ids, real = (
        np.reshape(batch[name], (len(config.views), len(widths), -1)) for name in ("input_ids", "attention_mask")
    )
    starts, targets = np.reshape(batch["positions"], (len(widths), -1)), np.array(batch["targets"])
    columns = {name: at for name, at in COLUMNS[config.project].items() if name != LATENT or config.variant.latent}
    return [
        IdiomExample(
            {view: ids[v, row, : real[v, row].sum()] for v, view in enumerate(config.views)},
            dict(zip(config.views, starts[row].tolist(), strict=True)),
            int(width),
            {name: int(max(UNKNOWN, targets[row, at])) for name, at in columns.items()},
        )
        for row, width in enumerate(widths)
    ]


def packs_of(config, batches):
    """Return a pack for each list of examples, in one shape with several examples to a row and some room to spare."""
    places = max(one.width for batch in batches for one in batch)
    needs = [
        {view: np.array([len(one.ids[view]) for one in batch]) for view in config.views}
        | node_needs(config, np.array([one.width for one in batch]), places)
        for batch in batches
    ]
    longest = {view: max(int(need[view].max()) for need in needs) for view in config.views}
    lists = {name: 2 + max(int(need[name].sum()) for need in needs) for name in needs[0].keys() - longest}
    most = max(map(len, batches))
    rows = {view: Rows(most // 2 + 1, 2 * length + 1) for view, length in longest.items()}
    shape = PackShape(most + 2, rows, lists, longest | {"idiom": places})
    placements = [plan_packs(need, shape) for need in needs]
    return [pack_examples(config, batch, one.starts, shape) for batch, (one,) in zip(batches, placements, strict=True)]


@pytest.fixture(scope="module")
def root(golden):
    return golden / "affection"


@pytest.fixture(scope="module")
def case_of(root):
    return functools.cache(functools.partial(Case, root))


def recorded_name(head):
    return "over" if head == LATENT else head


def nested(tree):
    return tree if isinstance(tree, str) else [tree.label(), *map(nested, tree)]


@pytest.mark.parametrize("name", VARIANTS)
def test_outputs_gradients_and_trees(case_of, name):
    case, heads = case_of(name), sorted(case_of(name).pack["targets"])
    assert case.config.variant == VARIANTS[name] and case.meta["model"] == f"affection-{name}"
    recorded_heads = {key.removesuffix("_logits") for key in case.under("solo/") if key.endswith("_logits")}
    assert set(map(recorded_name, heads)) == recorded_heads
    exported = export_tensors(case.weights, case.table)
    for key in {*case.meta["param_names"], *exported}:
        np.testing.assert_array_equal(exported[key], case.tensors[key], err_msg=key)

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def gradient(params, shares):
        terms = outcome(case.model, params, case.pack, None, None).terms
        loss = sum(share * terms[f"{head}_loss"].compute() for head, share in zip(heads, shares, strict=True))
        prediction = bound(case.model, params, None)(case.pack)
        return loss, (loss, prediction, example_losses(case.config, prediction, case.pack))

    grads, (loss, prediction, each) = gradient(case.weights, np.ones(len(heads)))
    close(loss, case.case["solo/loss"])
    case.check_gradient(grads, "solo")
    for head, shares in zip(heads, np.eye(len(heads)), strict=True):
        close(prediction.logits[head][: len(case.widths)], case.case[f"solo/{recorded_name(head)}_logits"])
        close(each[head][: len(case.widths)], case.case[f"solo/{recorded_name(head)}_loss"])
        case.check_gradient(gradient(case.weights, shares)[0], "solo", recorded_name(head))

    assert (prediction.merges_NK is not None) == (name in TREES)
    for row, expected in enumerate(case.meta["solo_trees"] if name in TREES else ()):
        merges = prediction.merges_NK[row, : case.widths[row] - 1].tolist()
        assert merges[:-1] == [merge for merge in case.case["solo/merges"][row] if merge >= 0]
        if expected:
            tree = build_tree(expected["nested"][0].split(), merges)
            assert nested(tree) == expected["nested"]
            assert tree_text(tree).split("\n") == [line.rstrip() for line in expected["text"].splitlines()]


@pytest.mark.parametrize("name", TREES)
def test_training_with_fixed_noise(case_of, name):
    case = case_of(name)
    pairs, rows = len(case.pack["places"]) - 1, len(case.widths)
    gumbel = np.zeros((pairs, len(case.pack["width"]), pairs), np.float32)
    for level, noise in case.under("train_solo/gumbel/").items():
        gumbel[int(level), :rows, : noise.shape[1]] = noise

    def loss(params):
        terms = outcome(case.model, params, case.pack, None, gumbel).terms
        return sum(term.compute() for term in terms.values()), bound(case.model, params, None)(case.pack, gumbel)

    (value, prediction), grads = jax.jit(jax.value_and_grad(loss, has_aux=True))(case.weights)
    close(value, case.case["train_solo/loss"])
    case.check_gradient(grads, "train_solo")
    for level, masks in case.under("train_solo/select_masks/").items():
        chose = case.widths - 2 > int(level)
        np.testing.assert_array_equal(prediction.merges_NK[:rows, int(level)][chose], masks.argmax(1)[chose])


@pytest.mark.parametrize(
    ("project", "adam", "devices"),
    [("calo", "adamw", 1), ("slide", "adamw", 2), ("slide", "adam", 1), ("slide", "adamax", 1)],
)
def test_trajectory(root, case_of, project, adam, devices):
    recorded = Recording(root / f"trajectory-{project}")
    case, given = case_of(recorded.meta["start_weights"].removeprefix("../")), recorded.meta["hparams"]
    batches = [
        recorded.under(f"in/{n}/") for n in sorted({key.split("/")[0] for key in recorded.under("in/")}, key=int)
    ]
    widths = [np.full(*batch["gather_index"].shape[-2:]) for batch in batches]
    packs = packs_of(case.config, [examples_of(case.config, *pair) for pair in zip(batches, widths, strict=True)])
    same = {key: given[key] for key in ("learning_rate", "betas", "weight_decay", "warmup_steps")}
    optimizer = OptimizerSettings(
        name=adam, eps=given["adam_epsilon"], clip_norm=given["grad_norm"], pack_mean_divisor=1, **same
    )
    settings = Settings(recipe="", steps=given["num_train_steps"], optimizer=optimizer)
    rule = functools.partial(ParameterRule.in_stack, blocks=case.config.trunk.layers, unused=AffectionRecipe.unused)
    weights = jax.tree.map(np.copy, case.weights)
    objectives = {"affection": objective(case.model)}
    stepper, state, mesh = start_training(case.model, weights, rule, objectives, settings, devices)

    expected = recorded.under(f"{adam}/")
    for update, numbers in enumerate(np.arange(len(expected["loss"])).reshape(settings.steps, -1)):
        state, report = stepper.steps["affection"](
            state, shard_packs([packs[number % len(packs)] for number in numbers], mesh)
        )
        sizes = [len(widths[number % len(packs)]) for number in numbers]
        close(means(report.outcome)["loss"], np.average(expected["loss"][numbers], weights=sizes))
        close(report.rate, expected["lr"][update], atol=0)
        close(report.grad_norm, expected["grad_norm"][update])
    final = export_tensors(jax.device_get(state.params), case.table)
    close([np.linalg.norm(final[name]) for name in recorded.meta["param_names"]], expected["final_norms"])
    for name, tensor in recorded.under(f"{adam}/final/").items():
        close(final[name], tensor, err_msg=name)


def test_focal_loss(root, case_of):
    recorded = Recording(root / "focal").case
    close(focal_loss(recorded["logits"], recorded["labels"]), recorded["elementwise"].sum(1))

    case = case_of("max-pooling-masked-latent-idiom")
    prediction = jax.jit(lambda params: bound(case.model, params, None)(case.pack))(case.weights)
    plain, focal = (
        example_losses(dataclasses.replace(case.config, focal=on), prediction, case.pack) for on in (False, True)
    )
    target = case.pack["targets"]["sentiment"]
    close(focal["sentiment"], focal_loss(prediction.logits["sentiment"], target["label"]) * target["known"])
    close(focal[LATENT], plain[LATENT])


@pytest.fixture(scope="module", params=["calo", "slide"])
def project(request):
    return request.param


@pytest.fixture(scope="module")
def expected(root, project):
    return json.loads((root / "data" / f"{project}_expected.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def options(root, project):
    return json.loads((root / "data" / f"{project}.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def bert(root, options):
    return root / "data" / options["pretrained_model_name_or_path"]


@pytest.fixture(scope="module")
def stores(root, options):
    return root / "data" / "txt" / options["pretrained_model_name_or_path"] / options["train_txt_db"]


@pytest.fixture(scope="module")
def annotations(root, project):
    return root / "data" / "annotations" / ("slide" if project == "slide" else "")


@pytest.fixture(scope="module", params=["stores", "prepared"])
def data(request, project, stores, annotations, tmp_path_factory):
    if request.param == "stores":
        return stores
    out = tmp_path_factory.mktemp("idioms") / project
    assert cli(["prepare", str(annotations), "--out", str(out)]) == 0
    return out


def test_idioms_have_the_originals_ids_and_labels(annotations, expected):
    idioms = {idiom.number: idiom for idiom in read_inventory(annotations).idioms}
    assert {idioms[number].text: number for number in expected["idiom_vocab"].values()} == expected["idiom_vocab"]
    for number in expected["idiom_vocab"].values():
        labels = expected["labels"].get(str(number), {})
        labels = labels if isinstance(labels, dict) else {"sentiment": labels}
        assert idioms[number].labels == {head: labels[head] for head in ("fine_emotion", "sentiment") if head in labels}


def test_records(bert, data, expected):
    opened, tokenizer = open_idioms(str(data)), load_tokenizer(str(bert))
    for split, records in expected["records"].items():
        uses, members, found = opened.uses(split, tokenizer), opened.members(split), []
        for key, idiom, start, left, width, right in zip(
            *(uses[name].tolist() for name in ("key", "idiom", "start", "left", "width", "right")), strict=True
        ):
            pieces = uses["pieces"][start : start + left + width + right].tolist()
            ids = [*pieces[:left], tokenizer.ids["[MASK]"], *pieces[left + width :]]
            found += [(members[idiom].number, ids, left)] * bool(key)
        assert sorted(found) == sorted((one["idiom"], one["input_ids"], one["position"]) for one in records.values())


def test_examples_candidates_and_class_weights(bert, options, data, expected):
    def described(example):
        return [ids.tolist() for ids in example.ids.values()], list(example.starts.values()), example.targets

    for dataset in expected["datasets"]:
        settings = AffectionSettings(
            recipe="affection",
            tokenizer=str(bert),
            class_weights="original",
            data={"path": str(data), "max_txt_len": options["max_txt_len"], "use_unlabeled": dataset["use_unlabeled"]},
            model={"masked": dataset["masked"], "latent": dataset["masked"], "use_context": dataset["use_context"]},
        )
        recipe = AffectionRecipe(settings, AffectionRecipe.starting_model(settings).card)
        config, (selection, examples) = recipe.model.config, recipe.examples(dataset["split"])
        ours = [described(examples.example(number)) for number in range(len(examples))]
        recorded = list(map(described, examples_of(config, dataset["batch"], np.ones(len(dataset["ids"])))))
        if data.suffix == ".db":  # A prepared set keeps an idiom's passages together.
            assert [key.decode() for key in selection.uses["key"][selection.items]] == dataset["ids"]
            assert ours == recorded
        assert sorted(ours, key=repr) == sorted(recorded, key=repr)
        assert list(config.candidates) == (dataset["candidates"] if dataset["masked"] else [])
        for head in config.heads if dataset["split"] == "train" else ():
            close(head.weights, dataset[f"{head.name}_weights"])


def rows_of(path):
    return list(csv.reader(path.read_text(encoding="utf-8-sig").splitlines()))


def test_a_converted_run_gives_the_originals_result_files(root, project, bert, stores, tmp_path):
    run, model = root / f"run-{project}", tmp_path / "model"
    meta = json.loads((run / "meta.json").read_text())
    hints = ["--model-config", str(bert / "config.json"), "--tokenizer", str(bert)]
    assert cli(["convert", str(run), str(model), *hints]) == 0
    flags = [f"--config.init={model}", f"--config.data.path={stores}"]
    assert main(["--config=affection:base", "--mode=eval", f"--workdir={tmp_path / 'run'}", *flags]) == 0

    written = tmp_path / "run" / "predictions"
    originals = {
        path.name.replace(f"_{meta['step']}", "_0"): rows_of(path) for path in (run / "results_solo").iterdir()
    }
    assert {path.name for path in written.glob("*.csv")} == originals.keys()
    for name, rows in originals.items():
        ours = rows_of(written / name)
        assert ours[0] == rows[0] and [row[:2] for row in ours] == [row[:2] for row in rows]
        close(*(np.array([row[2:] for row in table[1:]], float) for table in (ours, rows)))

    scores = json.loads((tmp_path / "run" / "eval.json").read_text())["val"]
    close(scores["acc"], 100 * meta["log_solo"]["val/acc"])
    for head in COLUMNS[project].keys() - {LATENT}:
        close(scores[f"{head}/idiom_acc"], meta["log_solo"][f"val/{head}"])
