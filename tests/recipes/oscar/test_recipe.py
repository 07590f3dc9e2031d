"""Oscar's recipes: what the recordings do not cover."""

import base64
import functools
import json
import pickle
import shutil
import types
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.parity.recorded import base_settings, packs_of
from vlp_jax import catalogue
from vlp_jax.data.packing import pad
from vlp_jax.data.streams import Cursor, PackStream
from vlp_jax.data.tokenizers.wordpiece import learn_word_pieces
from vlp_jax.errors import UserError
from vlp_jax.nn.parameters import variables
from vlp_jax.recipes.oscar import weights
from vlp_jax.recipes.oscar.caption import OscarCaption, OscarScst
from vlp_jax.recipes.oscar.generation import references_of
from vlp_jax.recipes.oscar.inputs import trimmed
from vlp_jax.recipes.oscar.objectives import _without_worst
from vlp_jax.recipes.oscar.retrieval import OscarRetrieval
from vlp_jax.recipes.oscar.rewards import cider_rewards, read_frequencies
from vlp_jax.recipes.oscar.settings import CaptionDecodingSettings
from vlp_jax.recipes.oscar.tasks import QUERY, TAG, ContextView, caption_numbers
from vlp_jax.regiontext.packs import Example
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.train.config import check_settings, read_config

GOLDEN = Path(__file__).parents[2] / "golden" / "oscar"
CAPTION_DATA = str(GOLDEN / "data" / "coco_caption")
CAPTIONER, OLD_CAPTIONER, MATCHER = (
    str(GOLDEN / c / "checkpoint-0-10") for c in ("caption", "caption_2020", "retrieval")
)


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    """Oscar's caption files, with images that lack tags, regions, both, or a caption with words."""
    folder, rng = tmp_path_factory.mktemp("sparse"), np.random.default_rng(0)
    images = {"whole": (3, "a dog"), "no tags": (2, ""), "no regions": (0, "cat"), "nothing": (0, ""), "mute": (1, "a")}
    captions = {
        "whole": ["a dog runs", ""],
        "no tags": ["a cat"],
        "no regions": ["a cat sits"],
        "nothing": ["a"],
        "mute": [" "],
    }
    features = labels = ""
    for key, (count, tags) in images.items():
        encoded = base64.b64encode(rng.random((count, 22), np.float32)).decode()
        features += f"{key}\t{json.dumps({'num_boxes': count, 'features': encoded})}\n"
        labels += f"{key}\t{json.dumps([{'class': tag} for tag in tags.split()])}\n"
    listed = [(key, text) for key, texts in captions.items() for text in texts]
    (folder / "c.json").write_text(
        json.dumps([{"image_id": k, "id": i, "caption": t} for i, (k, t) in enumerate(listed)])
    )
    (folder / "f.tsv").write_text(features)
    (folder / "l.tsv").write_text(labels)
    for split in ("train", "val"):
        (folder / f"{split}.yaml").write_text("feature: f.tsv\nlabel: l.tsv\ncaption: c.json\n")
    return folder


def started(name, **overrides):
    given = {"data.path": CAPTION_DATA, "data.held_out": 0} | overrides
    return catalogue.recipes()[name].starting_model(base_settings(name, given))


@pytest.mark.parametrize("name", ["oscar_caption", "oscar_scst", "oscar_retrieval"])
def test_every_preset_is_valid(name):
    for preset in ("demo", "small", "base", "vinvl", "large"):
        settings = check_settings(catalogue.recipes()[name].settings_type, read_config(f"{name}:{preset}", {}))
        assert settings.optimizer.pack_mean_divisor == (
            None if preset in ("demo", "small") else settings.packs_per_step
        )


@pytest.mark.slow
def test_captioning_trains_on_sparse_data_and_writes_its_results(tiny_run, sparse, tmp_path, capsys):
    flags = {"data.path": sparse, "steps": 6, "eval_every": 2, "score_every_token": False, "decoding.num_beams": 2}
    assert tiny_run("oscar_caption", tmp_path, flags | {"drop_worst_ratio": 0.9}) == 0
    said = capsys.readouterr().out
    assert all(fact in said for fact in ("2 captions are empty", "2 images have no regions", "2 images have no tags"))
    entries = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert not any(entry["train/skipped_steps"] for entry in entries)

    logs, scores = json.loads((tmp_path / "eval_logs.json").read_text()), [entry["val/CIDEr"] for entry in entries]
    assert [(entry["global_step"], entry["epoch"]) for entry in logs] == [(2, 0), (4, 1), (6, 2)]  # two packs each
    assert [(e["CIDEr"], e["best_CIDEr"]) for e in logs] == list(
        zip(scores, np.maximum.accumulate(scores), strict=True)
    )
    results, coco = (
        json.loads((tmp_path / f"predictions/val_{n}.json").read_text()) for n in ("coco_format", "references")
    )
    judged = ["whole", "no tags", "no regions", "nothing"]
    assert (
        [r["image_id"] for r in results]
        == [i["id"] for i in coco["images"]]
        == [a["image_id"] for a in coco["annotations"]]
        == judged
    )
    assert [row.split("\t")[0] for row in (tmp_path / "predictions/val.tsv").read_text().splitlines()] == [
        *judged,
        "mute",
    ]


def test_a_tsv_that_is_cut_off_is_named_with_its_row(tiny_run, sparse, tmp_path, capsys):
    folder = shutil.copytree(sparse, tmp_path / "data")
    (folder / "f.tsv").write_bytes((folder / "f.tsv").read_bytes()[:-30])
    assert tiny_run("oscar_caption", tmp_path / "run", {"data.path": folder}) == 2
    assert "f.tsv, row 5" in capsys.readouterr().err


@pytest.mark.slow
def test_retrieval_trains_on_sparse_data(tiny_run, sparse, tmp_path):
    flags = {"data.path": sparse, "steps": 2, "model.att_mask_type": "CL", "eval_candidates": 3}
    assert tiny_run("oscar_retrieval", tmp_path, flags) == 0
    (entry,) = json.loads((tmp_path / "eval_logs.json").read_text())
    scores = json.loads((tmp_path / "eval.json").read_text())
    assert entry["R1"] == entry["best_R1"] == pytest.approx(scores["val"]["candidates/text_to_image_r1"] / 100)
    assert weights.OSCAR.config_of(load_model(str(tmp_path), catalogue.families()).card).classifier.mask == "CL"


@pytest.mark.slow
def test_beams_and_queries_score_as_the_uncached_model_does(tiny_recipe):
    """The queries of `score_every_token` see no cache, and the parity tests tie their mask's code to the original."""
    options = {"model": {}, "init": CAPTIONER, "data.path": CAPTION_DATA, "data.held_out": 0}
    recipe, _ = tiny_recipe(options, "oscar_caption")
    params, task = load_model(CAPTIONER, catalogue.families()).weights, recipe.sources()[0].task

    def example(view, data, item):
        return view.complete(data, Example(item, regions=task.pairs.regions(item)), item, 0, None)

    view, search = (
        ContextView(lengths=recipe.lengths),
        CaptionDecodingSettings(num_beams=4, num_keep_best=4, length_penalty=0.5),
    )
    (pack,) = packs_of([[example(view, task.data, image) for image in range(6)]], view)
    ids_NKG, score_NK = jax.device_get(jax.jit(functools.partial(recipe.generator.search, search))(params, pack))

    examples, expected = [], []
    for image, beam in np.ndindex(6, 4):
        length = ids_NKG[image, beam].tolist().index(recipe.tokenizer.ids["[SEP]"])
        if length < recipe.lengths.generated - 1:  # One that was cut off is scored with a token that it no longer has.
            words = ids_NKG[image, beam, 1:length]
            data = types.SimpleNamespace(**vars(task.data), pieces=lambda item, words=words: words)
            examples.append(example(task.view, data, image))
            expected.append(score_NK[image, beam] * length**0.5)
    (pack,), model = packs_of([examples], task.view), recipe.model.bind(variables(jax.device_put(params)))
    logits_MV = jax.jit(lambda s: model.word_logits(model.caption_states(s, s["scored"])))(pack["joint"])
    own_M = np.asarray(jax.nn.log_softmax(logits_MV))[np.arange(len(logits_MV)), pack["labels"]]
    assert max(len(one.scored) for one in examples) > 3 and QUERY in examples[0].parts
    np.testing.assert_allclose(
        np.bincount(pack["scored"]["example"], own_M * pack["scored"]["real"]), expected, rtol=1e-4
    )


@pytest.mark.parametrize("seed", range(3))
def test_masking_counts_and_spares_the_tags(tiny_recipe, seed):
    task = tiny_recipe({"score_every_token": False, "mask_prob": 0.25}, "oscar_caption")[0].sources()[0].task
    plan = PackStream(task, "test", seed).plan(Cursor())
    for caption, example in zip(plan.drawn["item"], task.sample(plan, np.random.default_rng(seed)), strict=True):
        true = [*task.pairs.pieces(caption), task.data.tokenizer.ids["[SEP]"]]
        assert len(set(example.scored)) == min(max(round(0.25 * (len(true) + 1)), 1), 3)
        assert example.labels.tolist() == [true[place - 1] for place in example.scored] and example.scored.min() > 0
        assert example.ids[example.parts == TAG][:-1].tolist() == task.pairs.tags(example.image).tolist()


@pytest.mark.parametrize(
    ("count", "ratio", "kept"), [(0, 0.2, 0), (1, 0.2, 1), (5, 0.2, 4), (10, 0.9, 1), (20, 0.9, 1), (90, 0.3, 62)]
)
def test_drop_worst_keeps_the_smallest_and_at_least_one(count, ratio, kept):
    loss_M, real_M = np.append(np.arange(count, 0, -1.0), [-5, 500]), np.arange(count + 2) < count
    assert jax.tree.leaves(_without_worst(jax.numpy.asarray(loss_M), real_M, ratio, True)) == [
        kept * (kept + 1) / 2,
        kept,
    ]


def test_negatives_change_the_caption_or_the_image_and_a_long_caption_drops_the_tags(tiny_recipe):
    recipe, _ = tiny_recipe({"num_captions_per_img_train": 1, "model.max_seq_length": 8}, "oscar_retrieval")
    task = recipe.sources()[0].task
    caption_N2, image_N2 = task.choose(np.arange(len(task)).repeat(20), np.random.default_rng(0))
    assert ((task.pairs.caption_images[caption_N2] == image_N2) == [True, False]).all()
    assert ((caption_N2[:, 0] == caption_N2[:, 1]) != (image_N2[:, 0] == image_N2[:, 1])).all()
    assert 0.4 < (image_N2[:, 0] == image_N2[:, 1]).mean() < 0.6 and not caption_numbers(task.pairs)[caption_N2].any()
    plan = PackStream(task, "test", 0).plan(Cursor())
    examples = task.sample(plan, np.random.default_rng(0))
    assert [one.tokens for one in examples] == plan.drawn["tokens"].ravel().tolist() and plan.drawn["tokens"].max() == 8
    assert [TAG in one.parts for one in examples] == (
        task.pairs.caption_lengths[plan.drawn["item"].ravel()] < 6
    ).tolist()


def test_evaluation_follows_settings_that_change_the_inputs_and_says_so(messages):
    flags = {"data.path": str(GOLDEN / "data/coco_ir"), "model.att_mask_type": "LR", "model.add_od_labels": False}
    settings = base_settings("oscar_retrieval", flags)
    config = OscarRetrieval(settings, load_model(MATCHER, catalogue.families()).card).model.config
    assert (config.classifier.mask, config.lengths.tags, config.lengths.text) == ("LR", False, 20)
    assert "trained with att_mask_type=CLR" in messages.text and "max_seq_length" not in messages.text


def test_scst_rewards_an_image_by_its_own_data_set(tiny_recipe, make_dataset):
    recipe, _ = tiny_recipe({"data.more.other.path": make_dataset(seed=1)}, "oscar_scst")
    sources = recipe.sources()
    encode, symbols = recipe.tokenizer.encoder(), recipe.generator.symbols
    for source in sources:
        pack = PackStream(source.task, "test", 0).load(Cursor())
        references = references_of(source.task.pairs)
        texts = [max(references[image], key=len) for image in pack["image"]]
        ids_NKG = np.array([[pad([symbols.start, *ids, symbols.end], 20, int)] * 5 for ids in encode(texts)])
        reward_N = recipe.critic.judge(pack | {"drawn": ids_NKG, "captions": ids_NKG})["reward"][pack["real"], 0]
        assert np.median(reward_N) >= 5  # A copy of one of two references, if it has four words.
    assert len(sources) == 2


def test_standardised_features_are_measured_once_and_stay_fixed(tiny_settings, tiny_model, make_dataset):
    flags = {"data.path": make_dataset(scale=30.0), "model.standardise_features": True}
    settings = tiny_settings(flags, "oscar_caption")
    start = OscarCaption.starting_model(settings)
    recipe = OscarCaption(settings, start.card)
    pairs = recipe.sources()[0].task.pairs
    features_RF = np.concatenate([pairs.regions(image).features_RD for image in range(30)], dtype=float)
    fixed = {path: start.weights[f"trunk/regions/fixed_{path}"] for path in ("mean", "deviation")}
    np.testing.assert_allclose(list(fixed.values()), [features_RF.mean(0), features_RF.std(0)], atol=1e-3)
    assert not any(recipe.parameter_rule(f"trunk/regions/fixed_{path}").used for path in fixed)

    folder = tiny_model("oscar_caption", flags)
    later = OscarScst.starting_model(tiny_settings({"init": folder}, "oscar_scst"))
    assert later.card.config["standardised"]
    jax.tree.map(np.testing.assert_array_equal, later.weights, load_model(folder, catalogue.families()).weights)


def test_only_the_normalised_reward_sees_through_case_and_commas():
    references = [["A Dog, running fast ."], ["two cats sit down"]]
    found = {
        style: cider_rewards([["a dog running fast"], ["x"]], references, style, None)[0, 0]
        for style in ("normalised", "2021")
    }
    assert found["normalised"] == pytest.approx(10) and found["2021"] < 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([1], "lacks document_frequency"),
        ({"document_frequency": {"a": 1.0}, "ref_len": 3}, "tuples of words"),
        ({"document_frequency": {("a",): 9.0}, "ref_len": 2.19}, "not the number of images"),
    ],
)
def test_a_wrong_file_of_frequencies_is_named(content, message, tmp_path):
    (tmp_path / "words.p").write_bytes(pickle.dumps(content))
    with pytest.raises(UserError, match=rf"words\.p.*{message}"):
        read_frequencies(tmp_path / "words.p")


def test_a_run_from_the_2020_head_keeps_its_matrix_and_refuses_to_tie_it():
    old = load_model(OLD_CAPTIONER, catalogue.families()).weights
    untied = started("oscar_scst", init=OLD_CAPTIONER)
    assert (untied.card.config["head"], untied.weights["mlm_head/bias"].any()) == ("untied", False)
    np.testing.assert_array_equal(untied.weights["decoder"], old["decoder"])
    with pytest.raises(UserError, match="tie_weights=None"):
        started("oscar_scst", init=OLD_CAPTIONER, **{"model.tie_weights": True})
    fresh = started("oscar_caption", init=MATCHER, **{"model.max_seq_length": 30, "model.max_seq_a_length": 20})
    np.testing.assert_array_equal(fresh.weights["decoder"], fresh.weights["trunk/embeddings/words"])


@pytest.mark.parametrize(("folder", "text"), [(CAPTIONER, 22), (OLD_CAPTIONER, 20)])
def test_the_tag_budget_of_a_checkpoint_that_scst_saved(folder, text, monkeypatch):
    read = weights.read_torch_file
    monkeypatch.setattr(weights, "read_torch_file", lambda path: read(path) | {"scst": True, "do_lower_case": False})
    card = load_model(folder, catalogue.families()).card
    assert (card.config["lengths"]["text"], card.tokenizer.lowercase) == (text, False)


def test_a_trimmed_vocabulary_cuts_the_training_texts_alike_and_spells_the_rest(tiny_recipe):
    recipe, _ = tiny_recipe({}, "oscar_caption")
    texts = list(recipe.main.texts("train"))
    whole = learn_word_pieces([*texts, "zebra zebra"])
    tokenizer, kept = trimmed(whole, [recipe.main])
    assert set(whole.vocab) - set(tokenizer.vocab) == {"zebra"}
    assert [kept[ids].tolist() for ids in tokenizer.encoder()(texts)] == whole.encoder()(texts)
    assert tokenizer.decode(tokenizer.encoder()(["zebra"])[0]) == "zebra"


@pytest.mark.parametrize(
    ("recipe", "mode", "flags", "message"),
    [
        ("oscar_caption", "eval", {"init": MATCHER}, "was trained for retrieval, so it has no head for captioning"),
        ("oscar_retrieval", "eval", {"init": OLD_CAPTIONER}, "no head for retrieval"),
        ("oscar_scst", "train", {"init": MATCHER}, "is not a caption model"),
        (
            "oscar_scst",
            "train",
            {"sc_train_sample_n": 1, "sc_baseline_type": "sample"},
            "Raise config.sc_train_sample_n",
        ),
        ("oscar_scst", "train", {"cider_cached_tokens": "absent.p"}, "Cannot read absent.p"),
        ("oscar_caption", "train", {"decoding.num_keep_best": 2}, "num_keep_best=2 is above num_beams=1"),
        ("oscar_caption", "train", {"model.max_seq_length": 40}, "leaves no room for tags"),
        ("oscar_caption", "train", {"max_gen_length": 500}, "need 530 positions"),
        ("oscar_caption", "eval", {"init": CAPTIONER}, "20-wide features, but the model reads 16"),
        (
            "oscar_retrieval",
            "train",
            {"eval_img_keys_file": GOLDEN / "data/coco_ir/test_img_keys_subset.tsv"},
            "that val lacks",
        ),
        (
            "oscar_retrieval",
            "train",
            {"eval_caption_index_file": GOLDEN / "data/coco_ir/minival_caption_indexs_top4.pt"},
            "no candidates for val0",
        ),
    ],
)
def test_a_fault_is_named(tiny_run, tmp_path, capsys, recipe, mode, flags, message):
    assert tiny_run(recipe, tmp_path, flags, mode) == 2
    assert message in capsys.readouterr().err
