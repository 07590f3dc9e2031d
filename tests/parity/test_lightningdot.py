"""LightningDOT against the original's recorded outputs, through the converter, the packer and the real step."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.parity.recorded import (
    RecordedBatches,
    Recording,
    Trainer,
    as_stated,
    base_settings,
    close,
    packs_of,
    recorded_examples,
    runner_of,
    sample_stores,
)
from vlp_jax import catalogue
from vlp_jax.metrics.relevance import Relevance
from vlp_jax.metrics.reranking import Rescored
from vlp_jax.metrics.retrieval import nearest, retrieval_recall, top_items
from vlp_jax.nn.losses import cross_entropy, kl_terms
from vlp_jax.nn.parameters import variables
from vlp_jax.recipes.lightningdot.evaluation import retrieval_figures
from vlp_jax.recipes.lightningdot.model import TwoTowers
from vlp_jax.recipes.lightningdot.objectives import ContrastiveMatching, Distiller
from vlp_jax.recipes.lightningdot.recipe import Pretrain, Retrieval, tower_rule, view_of
from vlp_jax.recipes.lightningdot.settings import Teacher
from vlp_jax.recipes.lightningdot.weights import LIGHTNINGDOT, key_table
from vlp_jax.regiontext.cross import CrossModel
from vlp_jax.regiontext.objectives import masked_objective, masked_outputs
from vlp_jax.regiontext.packs import BOTH, View
from vlp_jax.regiontext.recipe import validation_figures
from vlp_jax.regiontext.vectors import SplitVectors
from vlp_jax.train.pack_runner import means
from vlp_jax.weights.convert import Hints, convert
from vlp_jax.weights.tables import export_tensors

MASKED_TASKS = ["mlm", "mrfr", "mrc", "mrckl"]
WAYS = {"text_to_image": "image_retrieval", "image_to_text": "text_retrieval"}


class Golden(Recording):
    def __init__(self, folder):
        super().__init__(folder)
        self.heads = tuple(self.meta[f"{tower}_config"]["num_attention_heads"] for tower in ("txt", "img"))
        self.config, self.weights = self.convert(folder / "weights.safetensors")

    def convert(self, path):
        model = convert(str(path), catalogue.families(), Hints(heads=self.heads))
        config = LIGHTNINGDOT.config_of(model.card)
        text, image = as_stated(config.text, self.meta["txt_config"]), as_stated(config.image, self.meta["img_config"])
        return dataclasses.replace(config, text=text, image=image), model.weights

    def examples(self, batch):
        b = self.under(f"{batch.replace('mrckl', 'mrc')}.")
        tokens, counts = b["txts.attention_mask"].sum(1), b["imgs.attention_mask"].sum(1) - 1
        arrays = (b.get(key) for key in ("txts.input_ids", "imgs.img_feat", "imgs.img_pos_feat", "imgs.img_masks"))
        examples = recorded_examples(b, tokens, counts, *arrays)
        if "caps.input_ids" in b:
            captions = (ids[real > 0] for ids, real in zip(b["caps.input_ids"], b["caps.attention_mask"], strict=True))
            return [dataclasses.replace(e, generated=ids) for e, ids in zip(examples, captions, strict=True)]
        return examples

    def packs(self, objective, fused=True, taught=False):
        batches = [self.examples(f"{batch}.{objective.partition('_')[0]}") for batch in ("batch", "batch2")]
        return packs_of(batches, view_of(objective, fused=fused, taught=taught))

    def pack(self, objective, **options):
        return self.packs(objective, **options)[0]

    def model(self, fusion="add"):
        return TwoTowers(dataclasses.replace(self.config, cls_concat=fusion))

    def trainer(self, model, recipe=Pretrain, weights=None, fixed=None):
        table = key_table(model.config, "bert." if recipe is Pretrain else "")
        rule = functools.partial(tower_rule, config=model.config, unused=recipe.unused)
        return Trainer(self, model, weights or self.weights, table, rule, fixed or {})


def objective_of(model, name):
    return (
        ContrastiveMatching(model, same_image_negatives=True).objective(False)
        if name == "itm"
        else masked_objective(model, name)
    )


def as_recorded(figures):
    """Return our percentages as the original's fractions."""
    return {theirs: {k: figures[f"{ours}_r{k}"] / 100 for k in ("1", "5", "10")} for ours, theirs in WAYS.items()}


@pytest.fixture(scope="module")
def gold(golden):
    return Golden(golden / "lightningdot" / "pretrain")


@pytest.fixture(scope="module")
def tuned(golden):
    return Golden(golden / "lightningdot" / "finetune")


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


@pytest.mark.slow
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
    gold.trainer(model).check_gradients(case, objective_of(model, task), pack)


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["mlm_blind", "mrfr_only_i", "mrc_only_i", "mrckl_only_i"])
def test_variants_equal_no_fusion_whatever_the_model_fuses(gold, objective):
    loss = objective_of(gold.model("multiply"), objective).loss
    outcome = jax.jit(loss)(gold.weights, gold.pack(objective), None)
    close(means(outcome)["loss"], gold.case[f"{objective.partition('_')[0]}.none.loss"])


def test_itm(gold):
    model, pack = gold.model(), gold.pack("itm")
    for stream, key in (("text", "txt_vec"), ("regions", "img_vec")):
        vectors = jax.jit(functools.partial(model.apply, stream=stream, method="vectors"))(
            variables(gold.weights), pack
        )
        close(np.asarray(vectors)[pack["real"]], gold.case[f"itm.{key}"])
    outcome = gold.trainer(model).check_gradients("itm", objective_of(model, "itm"), pack)
    close(outcome.terms["itm"].total, gold.case["itm.loss_terms"].sum())
    close(outcome.metrics["acc"].total, gold.case["itm.n_correct"])


@pytest.mark.slow
def test_itm_without_projection(gold, tmp_path):
    tensors = load_file(gold.folder / "weights.safetensors")
    save_file({name: t for name, t in tensors.items() if "encode_proj" not in name}, tmp_path / "bare.safetensors")
    config, weights = gold.convert(tmp_path / "bare.safetensors")
    assert config.project_dim == 0
    model, names = TwoTowers(config), [name for name in gold.meta["param_names"] if "encode_proj" not in name]
    gold.trainer(model, weights=weights).check_gradients(
        "itm_noproj", objective_of(model, "itm"), gold.pack("itm"), names
    )


@pytest.mark.slow
@pytest.mark.parametrize("task", ["itm", "mlm", "mrfr", "mrckl"])
def test_validation_figures(gold, task):
    batches = RecordedBatches(gold.packs(task))
    figures = validation_figures(runner_of(gold.weights), task, objective_of(gold.model(), task), batches)
    expected = gold.meta["validation"]["itm_correct" if task == "itm" else task]
    assert figures == pytest.approx({f"{task}/{name}": value for name, value in expected.items()}, rel=1e-4, abs=1e-4)


@pytest.mark.slow
def test_zero_trajectory(gold):
    """Each update's two micro-batches are accumulated on one device. UNITER's test sums them across two."""
    model = gold.model(gold.meta["trajectory"]["cls_concat"])
    objective = functools.partial(objective_of, model)
    gold.trainer(model).check_zero_trajectory(objective, gold.packs, "image/trunk/regions/mask", devices=1)


@pytest.mark.slow
@pytest.mark.parametrize("task", MASKED_TASKS)
def test_distillation(gold, task):
    recorded, hints = gold.meta["kd"], Hints(heads=(gold.meta["teacher_config"]["num_attention_heads"],))
    teacher = CrossModel.of(
        "", convert(str(gold.folder / "weights_teacher.safetensors"), catalogue.families(), hints), np.float32
    )
    distiller = Distiller(
        teacher, Teacher(temperature=recorded["T"], weight=recorded["kd_loss_weight"], mean="element")
    )
    model, pack = gold.model(recorded["cls_concat"]), gold.pack(task, taught=True)

    output = jax.jit(lambda: masked_outputs(teacher.module.bind(variables(teacher.weights)), task, pack))()
    output = np.asarray(output)[pack["scored"]["real"]]
    close(jax.nn.log_softmax(output) if task == "mrckl" else output, gold.case[f"kd.{task}.teacher_output"])
    objective = masked_objective(model, task, distiller.masked_term)
    outcome = gold.trainer(model, fixed=distiller.weights).check_gradients(f"kd.{task}", objective, pack)
    # The term is small beside the task's loss, so it is also compared alone.
    added = gold.case[f"kd.{task}.loss"] - gold.case[f"{task}.{recorded['cls_concat']}.loss"]
    close(means(outcome)["distillation"], added, atol=2e-6, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["plain", "hn", "hn_cap"])
def test_fine_tuning(tuned, case):
    examples, pairs, expected = (
        tuned.examples(f"batch.{case}"),
        tuned.case[f"batch.{case}.sample_size"],
        tuned.under(f"{case}."),
    )
    # The original lists all positives first, and we list each one with its negatives.
    order = np.column_stack([np.arange(pairs), np.arange(pairs, len(examples)).reshape(pairs, -1)])
    streams = {"text": "txt_vec", "regions": "img_vec"} | ({"generated": "cap_vec"} if "cap_vec" in expected else {})
    (pack,) = packs_of([[examples[row] for row in order.ravel()]], View(tuple(streams)), order.shape[1])
    matching = ContrastiveMatching(tuned.model(), True, order.shape[1], tuned.meta["caption_score_weight"])

    encoded = jax.jit(matching.encode)(tuned.weights, pack, None)
    for stream, key in streams.items():
        close(np.asarray(encoded.vectors[stream])[pack["real"]], expected[key][order.ravel()])
    scores = matching.scores(jax.tree.map(lambda array: np.array(array)[None], encoded), 0)
    for ours, key in zip(scores, ("scores_t2i", "scores_i2t"), strict=True):
        close(np.asarray(ours)[:pairs, : order.size], expected[key][:, order.ravel()])
    outcome = tuned.trainer(matching.model, Retrieval).check_gradients(case, matching.objective(True), pack)
    if case == "plain":  # The others have exact ties.
        close(outcome.metrics["acc"].total, expected["n_correct"])


@pytest.mark.slow
def test_fine_tuning_trajectory(tuned):
    recorded, model = tuned.meta["trajectory"], tuned.model()
    published = base_settings("retrieval", {}).optimizer
    assert int(published.warmup_fraction * recorded["total_updates"]) == recorded["warmup"]
    changes = {key: recorded[key] for key in ("learning_rate", "betas", "eps", "weight_decay")}
    optimizer = published.model_copy(update=changes | {"clip_norm": recorded["max_grad_norm"]})
    packs = packs_of([tuned.examples(f"batch.{name}") for name in ("plain", "plain2")], View(BOTH))
    updates = [("itm", [packs[update % 2]]) for update in range(recorded["total_updates"])]
    objectives = {"itm": ContrastiveMatching(model, True).objective(True)}
    tuned.trainer(model, Retrieval).check_trajectory("accum1", objectives, optimizer, updates)


def test_evaluation_on_the_originals_stores(tuned, golden):
    data, recorded, runner = sample_stores(golden), tuned.meta["eval"], runner_of(tuned.weights)
    assert ([name for name, _ in data.pairs.captions()], data.pairs.image_names()) == (
        recorded["txt_ids"],
        recorded["img_ids"],
    )
    vectors = SplitVectors(tuned.model(), data, recorded["valid_batch_size"])
    for ours, key in zip(vectors(runner), ("txt_vec", "img_vec"), strict=True):
        close(ours, tuned.case[f"eval.{key}"])
    for way, recalls in as_recorded(retrieval_figures(runner, vectors)).items():
        assert recalls == pytest.approx(recorded[way])


def test_ranking_and_re_ranking(golden):
    ranking = Recording(golden / "lightningdot" / "ranking")
    text, images, image_of, cross = (ranking.case[key] for key in ("txt_vec", "img_vec", "txt2img", "cross_scores"))
    for key, queries, items in (("t2i", text, images), ("i2t", images, text)):
        np.testing.assert_array_equal(top_items(queries, items, 10), ranking.case[f"top10.{key}"])
        np.testing.assert_array_equal([nearest(query, items, 10)[0] for query in queries], ranking.case[f"top10.{key}"])
    for way, recalls in as_recorded(retrieval_recall(text, images, Relevance(image_of, len(images)))).items():
        assert recalls == pytest.approx(ranking.meta["eval"][way])

    first = ranking.meta["first_stage"]
    for depth in first["image_retrieval"]:
        found_image = (top_items(text, images, int(depth)) == image_of[:, None]).any(1)
        found_text = (image_of[top_items(images[image_of], text, int(depth))] == image_of[:, None]).any(1)
        expected = (first["image_retrieval"][depth], first["text_retrieval_per_caption"][depth])
        assert (found_image.mean(), found_text.mean()) == pytest.approx(expected)

    depths = [int(depth) for depth in ranking.meta["rerank"]["image_retrieval"]]
    rescored = Rescored.of(text, images, Relevance(image_of, len(images)), max(depths), lambda n, m: cross[n, m])
    for depth in depths:
        for way, recalls in as_recorded(rescored.recall(depth, weight=1)).items():
            assert recalls == pytest.approx(ranking.meta["rerank"][way][str(depth)]), (way, depth)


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
    model = convert(str(golden / "lightningdot" / "checkpoints" / file), catalogue.families(), Hints())
    expected = convert(str(golden / "lightningdot" / equals), catalogue.families(), Hints()).weights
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
