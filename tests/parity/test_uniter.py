"""UNITER against the original's recorded outputs and its own stores, through the converter, the packer and the step."""

import dataclasses
import functools
import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.parity.recorded import (
    RecordedBatches,
    Recording,
    Trainer,
    as_stated,
    close,
    packs_of,
    recorded_examples,
    runner_of,
    sample_stores,
)
from vlp_jax import catalogue, cli
from vlp_jax.backbones.uniter.model import UniterWithHeads
from vlp_jax.backbones.uniter.weights import UNITER, key_table
from vlp_jax.data.corpus import open_corpus
from vlp_jax.errors import UserError
from vlp_jax.metrics.relevance import Relevance
from vlp_jax.metrics.retrieval import matrix_recall
from vlp_jax.nn.losses import cosine_cost, cross_entropy, kl_terms, transport_plan
from vlp_jax.nn.parameters import variables
from vlp_jax.recipes.uniter import objectives
from vlp_jax.recipes.uniter.tasks import with_nce_targets
from vlp_jax.regiontext.cross import pair_scorer, region_slots, token_slots
from vlp_jax.regiontext.objectives import masked_objective, masked_outputs
from vlp_jax.regiontext.packs import BOTH, View, masked_view
from vlp_jax.regiontext.recipe import region_text_rule, validation_figures
from vlp_jax.train.optimizers import make_schedule
from vlp_jax.train.settings import OptimizerSettings
from vlp_jax.weights.convert import Hints, convert, load_tokenizer
from vlp_jax.weights.tables import export_tensors

UNLIMITED = 10_000
MASKED_CASES = ["mlm", "mrfr", "mrc", "mrckl", "mlm_blind", "mrfr_only_i", "mrc_only_i", "mrckl_only_i"]
PAIRS = View(joint=BOTH, padded=True)


class Golden(Recording):
    def __init__(self, folder, file=None):
        super().__init__(folder)
        stated = self.meta["config"]
        model = convert(
            str(file or folder / "weights.safetensors"),
            catalogue.families(),
            Hints(heads=(stated["num_attention_heads"],)),
        )
        config = UNITER.config_of(model.card)
        self.model, self.weights = (
            UniterWithHeads(dataclasses.replace(config, trunk=as_stated(config.trunk, stated))),
            model.weights,
        )
        rule = functools.partial(region_text_rule, blocks=config.trunk.layers)
        self.trainer = Trainer(self, self.model, self.weights, key_table(config), rule)

    def examples(self, batch):
        b = self.under(f"{batch.replace('mrckl', 'mrc')}.")
        lengths, ids = b["attn_masks"].sum(1), b.get("input_ids")
        tokens = np.broadcast_to(0 if ids is None else (ids != 0).sum(1), lengths.shape)
        arrays = (b.get(key) for key in ("img_feat", "img_pos_feat", "img_masks"))
        examples = recorded_examples(b, tokens, lengths - tokens, ids, *arrays)
        if "targets" in b:
            return [dataclasses.replace(e, described=e.image if b["targets"][e.image] else -1) for e in examples]
        return examples

    def packs(self, name, batches=("batch",)):
        view = PAIRS if name == "itm" else masked_view(name)
        return packs_of([self.examples(f"{batch}.{name}") for batch in batches], view)

    def objective(self, name):
        if name == "itm":
            return objectives.itm_objective(self.model, self.meta["itm_ot_lambda"], ot_pos_only=False)
        return masked_objective(self.model, name)

    def run(self, function):
        """Return the result of a function of the bound model."""
        return jax.device_get(jax.jit(lambda weights: function(self.model.bind(variables(weights))))(self.weights))

    def check_states(self, name, pack, states):
        for row, expected in enumerate(self.case[f"hidden.{name}"]):
            own = pack["joint"]["segments"].ravel() == row + 1
            assert own.sum() == self.case[f"batch.{name}.attn_masks"][row].sum()
            close(states[own], expected[: own.sum()])


@pytest.fixture(scope="module")
def gold(golden):
    return Golden(golden / "uniter" / "pretrain")


@pytest.fixture(scope="module")
def ranker(golden):
    return Golden(golden / "uniter" / "retrieval")


@pytest.mark.slow
@pytest.mark.parametrize("case", MASKED_CASES)
def test_masked_task(gold, case):
    task, (pack,), expected = gold.meta["cases"][case]["task"], gold.packs(case), gold.under(f"{case}.")
    real = pack["scored"]["real"]
    states, output = gold.run(lambda model: (model.trunk.encode(pack["joint"]), masked_outputs(model, task, pack)))
    gold.check_states(gold.meta["cases"][case]["batch"], pack, states)
    close(output[real], expected["output"])
    if task == "mlm":
        close(cross_entropy(output, pack["labels"])[real], expected["loss_terms"])
    if task == "mrckl":
        close(kl_terms(output, pack["class_probs"])[real], expected["loss_terms"])
    outcome = gold.trainer.check_gradients(case, gold.objective(case), pack)
    close(outcome.terms[task].total, expected["loss_terms"].reshape(real.sum(), -1).mean(1).sum())


def test_itm_and_optimal_transport(gold):
    (pack,), expected, matches = gold.packs("itm"), gold.under("itm_ot."), gold.case["batch.itm.targets"] == 1

    def forward(model):
        states, real = model.trunk.encode(pack["joint"]), pack["has_tokens"][:, :, None] & pack["has_regions"][:, None]
        cost = cosine_cost(states[token_slots(pack)], states[region_slots(pack)], real)
        return states, model.match_logits(states[pack["joint"]["first"]]), cost, transport_plan(cost, real)

    states, logits, cost, plan = gold.run(forward)
    gold.check_states("itm", pack, states)
    close(logits[pack["real"]], expected["output"])
    cost, plan = (array[tuple(map(slice, expected["cost"].shape))] for array in (cost, plan))
    close(cost, expected["cost"])
    close(plan.swapaxes(1, 2), expected["plan"])
    distances = (cost * plan).sum((1, 2))
    close(distances[matches], expected["ot_pos"])
    close(distances[~matches], expected["ot_neg"])


@pytest.mark.slow
@pytest.mark.parametrize("case", ["itm", "itm_ot", "itm_ot_pos_only"])
def test_itm_gradients(gold, case):
    objective = objectives.itm_objective(gold.model, gold.meta["itm_ot_lambda"] * (case != "itm"), "pos_only" in case)
    outcome = gold.trainer.check_gradients(case, objective, *gold.packs("itm"))
    close(outcome.terms["itm"].total, gold.case["itm.loss_terms"].sum())


@pytest.mark.slow
def test_mrm_nce(gold, tmp_path):
    tensors = load_file(gold.folder / "weights.safetensors") | load_file(gold.folder / "weights_nce.safetensors")
    save_file(tensors, tmp_path / "both.safetensors")
    nce, b = Golden(gold.folder, tmp_path / "both.safetensors"), gold.under("batch.nce.")
    (pack,) = packs_of([nce.examples("batch.nce")], masked_view("mrfr"))
    hidden, seen = b["img_masks_in"][b["img_masks"]], b["img_feat"][b["img_masks"]]
    swapped = ~hidden & (seen != b["feat_targets"]).any(1)
    pack = with_nce_targets(pack, hidden, swapped, b["neg_feats"], len(b["neg_feats"]) + 3)

    logits, real_columns, _, _ = nce.run(lambda model: objectives.nce_logits(model, pack))
    logits, expected = logits[pack["scored"]["real"]][:, real_columns], gold.case["nce_no_pad.output"]
    listed = len(hidden) + len(b["neg_feats"])  # The other regions follow in the order of the pack's slots.
    close(logits[:, :listed], expected[:, :listed])
    close(np.sort(logits[:, listed:]), np.sort(expected[:, listed:]))
    names = gold.meta["param_names"] + gold.meta["nce_extra_param_names"]
    nce.trainer.check_gradients("nce_no_pad", objectives.nce_objective(nce.model, gold.meta["nce_temp"]), pack, names)


@pytest.mark.slow
@pytest.mark.parametrize(
    "batches", [["itm"], ["mlm", "mlm_blind"], ["mrfr", "mrfr_only_i"], ["mrckl", "mrckl_only_i"]], ids=lambda b: b[0]
)
def test_validation_figures(gold, batches):
    task, packs = batches[0], RecordedBatches([gold.packs(name)[0] for name in batches])
    figures = validation_figures(runner_of(gold.weights), task, gold.objective(task), packs)
    expected = {f"{task}/{name}": value for name, value in gold.meta["validation"][task].items()}
    assert figures == pytest.approx(expected, rel=1e-4, abs=1e-4)


@pytest.mark.slow
def test_zero_trajectory(gold):
    packs = functools.partial(gold.packs, batches=("batch", "batch2"))
    gold.trainer.check_zero_trajectory(gold.objective, packs, "trunk/regions/mask", devices=2)


def test_ranking_loss(ranker):
    size, margin = int(ranker.case["batch.rank.sample_size"]), ranker.meta["margin"]
    (pack,) = packs_of([ranker.examples("batch.rank")], View(joint=BOTH), size)
    scores = ranker.run(lambda model: model.rank_scores(pack["joint"]))[pack["real"]]
    close(scores, ranker.case["rank.scores"][:, 0])
    close(objectives.hinge_terms(scores.reshape(-1, size), margin), ranker.case["rank.loss_terms"])
    ranker.trainer.check_gradients("rank", objectives.rank_objective(ranker.model, size, margin), pack)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["hn_t", "hn_i"])
def test_hard_negatives(ranker, case):
    pool = ranker.examples(f"batch.{case}")
    (pack,) = packs_of([pool], PAIRS, len(pool))
    close(ranker.run(lambda model: model.rank_scores(pack["joint"]))[pack["real"]], ranker.case[f"{case}.scores"][:, 0])
    objective = objectives.hard_rank_objective(
        ranker.model, len(pool), ranker.meta["hard_neg_size"], ranker.meta["margin"]
    )
    ranker.trainer.check_gradients(case, objective, pack)


@pytest.mark.parametrize("zero_shot", [False, True])
def test_every_pair_of_the_stores(ranker, golden, tmp_path, zero_shot):
    tensors = load_file(ranker.folder / "weights.safetensors")
    save_file({k: t for k, t in tensors.items() if not (zero_shot and "rank_output" in k)}, tmp_path / "w.safetensors")
    scorer, data, order = (
        Golden(ranker.folder, tmp_path / "w.safetensors"),
        sample_stores(golden),
        ranker.meta["matrix"],
    )
    pairs = pair_scorer(scorer.model, data, 8)
    scores = pairs.matrix(runner_of(scorer.weights), *pairs.whole_split())
    assert [name for name, _ in data.pairs.captions()] == order["txt_ids"]
    columns = [data.pairs.image_names().index(name) for name in order["img_ids"]]
    close(scores[:, columns], ranker.case["matrix.zero_shot_scores" if zero_shot else "matrix.scores"])


def test_recall(ranker):
    scores, expected = ranker.case["metrics.scores"], ranker.meta["metrics_correct"]
    relevance = Relevance(ranker.case["metrics.txt2img"], scores.shape[1])
    figures = matrix_recall(scores, relevance, *map(np.arange, scores.shape))
    del figures["chance_mean_recall"]
    ways = {"text_to_image": "img", "image_to_text": "txt"}
    keys = {f"{ours}_r{k}": f"{theirs}_r{k}" for ours, theirs in ways.items() for k in (1, 5, 10)}
    assert figures == pytest.approx({ours: 100 * expected[k] for ours, k in (keys | {"mean_recall": "r_mean"}).items()})


@pytest.mark.parametrize("decay", ["linear", "invsqrt"])
def test_schedules(stores, decay):
    recorded, expected = stores.meta["sched"], stores.case[f"sched.{decay}"]
    settings = OptimizerSettings(decay=decay, **{key: recorded[key] for key in ("learning_rate", "warmup_steps")})
    close(make_schedule(settings, recorded["num_train_steps"])(np.arange(1, len(expected) + 1)), expected, atol=0)


def test_the_checkpoint_and_the_key_table_give_back_the_weights(gold, ranker, golden):
    legacy = Golden(gold.folder, golden / "uniter" / "checkpoints" / "model_step_10.pt")
    for model in (gold, legacy, ranker):
        original = load_file(model.folder / "weights.safetensors")
        table = [entry for entry in model.trainer.table if entry.ours in model.weights]
        exported = export_tensors(model.weights, table)
        for name, tensor in original.items():
            np.testing.assert_array_equal(exported[name], tensor, err_msg=name)


class StoreGolden:
    def __init__(self, root):
        self.root, self.case = root, load_file(root / "case.safetensors")
        self.meta = json.loads((root / "meta.json").read_text())
        self.rule = {key: self.meta[key] for key in ("conf_th", "min_bb", "max_bb")}
        self.tokenizer = load_tokenizer(str(root / "vocab.txt"))

    def described(self, folder, images, **options):
        splits = {"train": {"text": [str(self.root / "txt.db")], "images": [str(images)]}}
        (folder / "stores.json").write_text(json.dumps({"splits": splits} | options))
        return str(folder / "stores.json")

    def pairs(self, path):
        corpus = open_corpus(path)
        assert (corpus.features.width, corpus.features.classes) == (self.meta["img_dim"], self.meta["img_label_dim"])
        assert corpus.features.kind == "bottom-up-attention"
        return corpus.pairs("train", self.tokenizer, UNLIMITED)

    def check_images(self, pairs, prefix="img"):
        assert pairs.image_names() == self.meta["img_ids"]
        for number, name in enumerate(self.meta["img_ids"]):
            regions = pairs.regions(number)
            assert (regions.features_RD.dtype, pairs.region_counts[number]) == (np.float16, len(regions))
            np.testing.assert_array_equal(regions.features_RD, self.case[f"{prefix}.{name}.feat"])
            np.testing.assert_array_equal(regions.geometry_R7, self.case[f"{prefix}.{name}.pos"])
            if prefix == "img":
                np.testing.assert_array_equal(regions.class_probs_RC, self.case[f"img.{name}.soft_labels"])


@pytest.fixture(scope="module")
def stores(golden):
    return StoreGolden(golden / "uniter" / "data")


@pytest.mark.parametrize("form", ["{}", "{}/txt.db", "{0}/txt.db:{0}/img"])
def test_captions_and_lengths_with_each_form_of_path(stores, form):
    pairs, ids = stores.pairs(form.format(stores.root)), stores.meta["txt_ids"]
    assert [caption_id for caption_id, _ in pairs.captions()] == ids
    first, last = stores.tokenizer.ids["[CLS]"], stores.tokenizer.ids["[SEP]"]
    for number, caption_id in enumerate(ids):
        assert [first, *pairs.pieces(number), last] == stores.case[f"txt.{caption_id}"].tolist()
    lengths = pairs.caption_lengths + pairs.region_counts[pairs.caption_images]
    np.testing.assert_array_equal(lengths, stores.case["lens"])
    short = np.flatnonzero(pairs.caption_lengths <= stores.meta["filter"]["max_txt_len"])
    assert [ids[number] for number in short] == stores.meta["filter"]["kept_ids"]
    stores.check_images(pairs)


@pytest.mark.parametrize(("folder", "compressed"), [("img", False), ("img", True), ("img_all", False)])
def test_stores_by_threshold(stores, tmp_path, folder, compressed):
    path = stores.described(tmp_path, stores.root / folder, compressed_db=compressed, **stores.rule)
    stores.check_images(stores.pairs(path))


@pytest.mark.parametrize("folder", ["img", "img_all"])
def test_stores_with_a_fixed_count(stores, tmp_path, folder):
    path = stores.described(tmp_path, stores.root / folder, conf_th=-1, num_bb=stores.meta["num_bb"])
    stores.check_images(stores.pairs(path), prefix="fixed")


def test_without_the_nbb_file_the_untrimmed_store_gives_the_same(stores, tmp_path):
    shutil.copytree(stores.root, tmp_path / "copy", ignore=shutil.ignore_patterns("nbb_*"))
    pairs = stores.pairs(str(tmp_path / "copy"))
    stores.check_images(pairs)
    assert pairs.fingerprint == stores.pairs(str(stores.root)).fingerprint


def test_the_records_pieces_expose_another_vocabulary_of_the_same_size(stores):
    vocab, words = stores.tokenizer.vocab, stores.tokenizer.ordinary_ids.start + 1
    other = dataclasses.replace(stores.tokenizer, vocab=(*vocab[:words], *reversed(vocab[words:])))
    with pytest.raises(UserError, match="it reads the caption"):
        open_corpus(str(stores.root)).pairs("train", other, UNLIMITED)


def test_the_npz_files_prepare_to_what_the_stores_hold(stores, tmp_path):
    options = [f"--{key.replace('_', '-')}={value}" for key, value in stores.rule.items()]
    paths = [stores.root / "flickr_annotations.json", "--features", stores.root / "npz", "--out", tmp_path / "out"]
    assert cli.main(["prepare", *map(str, paths), *options, "--val-fraction=0", "--test-fraction=0"]) == 0
    pairs = stores.pairs(str(tmp_path / "out"))
    assert len(pairs.image_names()) == len(stores.meta["img_ids"])
    for number, picture in enumerate(pairs.image_names()):
        (name,) = [name for name in stores.meta["img_ids"] if name.endswith(f"_{int(picture[:-4]):012}.npz")]
        regions = pairs.regions(number)
        np.testing.assert_array_equal(regions.features_RD, stores.case[f"img.{name}.feat"])
        np.testing.assert_array_equal(regions.class_probs_RC, stores.case[f"img.{name}.soft_labels"])
        # The stores round boxes to float16, and we keep float32.
        np.testing.assert_allclose(regions.geometry_R7, stores.case[f"img.{name}.pos"], atol=1e-3)
    for number, (caption_id, _) in enumerate(pairs.captions()):
        assert pairs.pieces(number).tolist() == stores.case[f"txt.{caption_id}"][1:-1].tolist()
