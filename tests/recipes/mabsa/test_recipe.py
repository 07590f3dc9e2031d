"""VLP-MABSA's recipes: what the recordings do not cover."""

import dataclasses
import itertools
import json

import jax
import numpy as np
import pytest

from vlp_jax.data.packing import empty_pack_like
from vlp_jax.data.posts.reading import read_posts
from vlp_jax.data.streams import PackStream
from vlp_jax.data.tokenizers.byte_pairs import END, START, BytePairs, learn_byte_pairs
from vlp_jax.errors import UserError
from vlp_jax.recipes.mabsa import generation
from vlp_jax.recipes.mabsa.evaluation import DecodingTask, aspect_scores, decode, decode_spans
from vlp_jax.recipes.mabsa.settings import AspectDecodingSettings
from vlp_jax.recipes.mabsa.tokens import FIRST_POINTER, FIRST_TAG
from vlp_jax.train.distributed.mesh import make_mesh
from vlp_jax.train.pack_runner import PackRunner
from vlp_jax.train.run_plan import with_steps
from vlp_jax.weights.sources import file_finder

PRETRAIN, FINETUNE = "mabsa_pretrain", "mabsa_finetune"


def packs_of(task):
    stream = PackStream(task, "test", 0)
    return [(stream.plan(cursor), stream.load(cursor)) for cursor in stream.first_epoch()]


def entries(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def write_posts(folder, posts):
    for split in ("train", "dev"):
        (folder / f"{split}.json").write_text(json.dumps(posts))
    return {"data.path": str(folder)}


@pytest.mark.slow
def test_pretraining_takes_turns_validates_and_says_what_the_data_lacks(tiny_run, make_posts, tmp_path, capsys):
    data = make_posts(without=("pair", "opinions"), splits=("train",))
    options = {"data.path": data, "data.held_out": 0.2, "tasks.mrm": False, "steps": 4, "log_every": 1}
    assert tiny_run(PRETRAIN, tmp_path / "pre", options) == 0
    said = capsys.readouterr()
    assert "anp is not trained" in said.err and "ae_oe is not trained" in said.err and "mrm" not in said.err
    assert "6 training posts are held out" in said.out
    turns = [{key.split("/")[1] for key in entry if key.endswith("/main/loss")} for entry in entries(tmp_path / "pre")]
    assert turns == [{"mlm"}, {"sentiment"}] * 2
    scores = json.loads((tmp_path / "pre" / "eval.json").read_text())["val"]
    assert scores["loss"] == pytest.approx(scores["mlm/loss"] + scores["sentiment/loss"])


@pytest.mark.slow
def test_finetuning_closes_with_the_checkpoint_that_is_best_on_validation(tiny_run, tiny_model, tmp_path, capsys):
    options = {"init": tiny_model(PRETRAIN), "task": "MASC", "eval_every": 2, "final_splits": "test"}
    options |= {"final_checkpoint": "best", "optimizer.learning_rate": 0.03}
    assert tiny_run(FINETUNE, tmp_path, options) == 0
    history = {entry["step"]: entry["val/sc_acc"] for entry in entries(tmp_path) if "val/sc_acc" in entry}
    best, scores = max(history, key=history.get), json.loads((tmp_path / "eval.json").read_text())
    assert best < max(history) and scores["val"]["sc_acc"] == history[best]
    assert f"Scores after step {best}, the best" in capsys.readouterr().out
    assert scores["test"]["ae_f"] == 100  # The spans are given.
    predicted = read_posts(tmp_path / "predictions" / "test.json")
    assert sum(len(post.aspects) for post in predicted) == scores["test"]["sc_all_num"]

    assert tiny_run(FINETUNE, tmp_path, options | {"eval_split": "test"}, "eval") == 0
    assert f"the weights of step {best}" in capsys.readouterr().out
    assert json.loads((tmp_path / "eval.json").read_text()) == scores


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["mlm", "mrm", "sentiment", "ae_oe"])
def test_a_posts_loss_does_not_depend_on_its_pack(tiny_recipe, random_weights, objective):
    """Some of the posts have no image, and the others few regions."""
    recipe, _ = tiny_recipe({}, PRETRAIN)
    weights, loss = random_weights(recipe.model), jax.jit(recipe.objectives[objective].loss)
    task = recipe.task(objective, "val", rate=objective == "mrm")

    def total(packs):
        return sum(float(loss(weights, pack, None).terms[objective].total) for pack in packs)

    alone = [dataclasses.replace(task, items=task.items[[i]]) for i in range(len(task))]
    for one in alone:
        one.shape = task.shape
    packs = [pack for _, pack in packs_of(task)]
    assert len(packs) < len(task) and total(packs) > 0 and total([empty_pack_like(packs[0])]) == 0
    assert total(packs) == pytest.approx(total(packs_of(one)[0][1] for one in alone), rel=1e-5)


def test_every_objective_reads_each_usable_post_once_in_the_room_that_was_planned(tiny_recipe):
    recipes = [tiny_recipe({"data.max_txt_len": 6, "mrm_probability": 0.4}, PRETRAIN)[0]]
    recipes += [tiny_recipe({"data.max_txt_len": 6, "task": task}, FINETUNE)[0] for task in ("jmasa", "mate", "masc")]
    for source in (source for recipe in recipes for source in recipe.sources()):
        packs = packs_of(source.task)
        assert sorted(post for plan, _ in packs for post in plan.drawn["post"]) == source.task.items.tolist()
        assert (len(source.task) < 30) == (source.objective == "mrm")
        for plan, pack in packs:
            assert pack["scored"]["real"].sum() == plan.drawn["scored"].sum()
            for stream in ("encoder", "decoder"):
                assert np.bincount(pack[stream]["segments"].ravel())[1:].tolist() == plan.drawn[stream].tolist()


def test_an_epoch_of_data_smaller_than_a_pack_is_a_step_for_each_objective(tiny_recipe):
    recipe, settings = tiny_recipe({"examples_per_pack": 64, "epochs": 3}, PRETRAIN)
    assert with_steps(settings, recipe.sources()).steps == 15


def test_masking_has_its_rates(tiny_recipe):
    recipe, rng = tiny_recipe({}, PRETRAIN)[0], np.random.default_rng(0)
    task, mask = recipe.task("mlm", "train", 0.5), recipe.model.config.base_vocab - 1
    made = [task.example(number % 30, [], rng) for number in range(900)]
    read = np.concatenate([reading.ids[reading.text_slot + 1 : -1] for reading, _ in made])
    clean = np.concatenate([target.labels[:-1] for _, target in made])
    assert [np.mean(read == mask), np.mean(read == clean)] == pytest.approx([0.4, 0.55], abs=0.02)
    drawn = recipe.task("mrm", "train", 0.3).sample()
    assert drawn["scored"].sum() / drawn["regions"].sum() == pytest.approx(0.3, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("task", "beams"), [("jmasa", 3), ("mate", 1)])
def test_constrained_decoding_gives_only_well_formed_spans(tiny_recipe, random_weights, task, beams):
    recipe, _ = tiny_recipe({"task": task}, FINETUNE)
    inputs, weights = recipe.inputs("train"), random_weights(recipe.model)
    inputs = dataclasses.replace(inputs, tokenizer=learn_byte_pairs([]))  # Every word has several pieces.
    runner, size = PackRunner(make_mesh(2)).using(weights), 3 if task == "jmasa" else 2

    def faults(constrained):
        settings = AspectDecodingSettings(num_beams=beams, constrained=constrained, max_len=10, max_len_a=0.1)
        bodies = decode(runner, recipe.model, DecodingTask(inputs, np.arange(30), 8, settings, False))
        assert any(bodies)
        return [
            decode_spans(body, FIRST_POINTER, task == "jmasa")[1]
            or any(a[1] >= b[0] for a, b in itertools.pairwise(sorted(zip(body[::size], body[1::size], strict=False))))
            or len(body) % size
            or not {*body} <= {*range(FIRST_TAG, FIRST_POINTER), *(FIRST_POINTER + inputs.text(post).firsts)}
            for body, post in zip(bodies, inputs.posts, strict=True)
        ]

    assert any(faults(False)) and not any(faults(True))


@pytest.mark.slow
def test_a_cache_that_grows_decodes_as_a_whole_one(tiny_recipe, random_weights, monkeypatch):
    recipe, _ = tiny_recipe({}, FINETUNE)
    settings = AspectDecodingSettings(num_beams=2, constrained=True, max_len=12, max_len_a=0)

    def bodies(room):
        monkeypatch.setattr(generation, "_INITIAL_ROOM", room)
        runner = PackRunner(make_mesh(1)).using(random_weights(recipe.model))
        return decode(runner, recipe.model, DecodingTask(recipe.inputs("train"), np.arange(30), 8, settings, False))

    whole = bodies(100)
    assert max(map(len, whole)) > 2 and bodies(2) == whole


def test_macro_f1_is_the_mean_of_each_polaritys_f1():
    gold, predicted = ([[7, 7, tag] for tag in tags] for tags in ([3, 3, 3, 4], [3, 4, 4, 4]))
    scores = aspect_scores(predicted, gold, FIRST_POINTER, True)
    assert (scores["sc_macro_f"], scores["sc_f"]) == (50, 66.67)


def test_control_tokens_and_spaces_in_words_stay_text(tiny_recipe, tmp_path):
    words = ["</s>", "<<POS>>", "New York", "<mask>", "<s>", "soup"]
    data = write_posts(tmp_path, [{"words": words, "aspects": [{"from": 5, "to": 6, "polarity": "POS"}]}])
    recipe, _ = tiny_recipe(data, FINETUNE)
    reading, target = recipe.sources()[0].task.example(0, [], None)
    assert (reading.ids[0], reading.ids[-1]) == (START, END)
    assert reading.ids[1:-1].min() > 3 and reading.ids.max() < len(recipe.tokenizer) - 1
    assert reading.ids[target.labels[0] - FIRST_POINTER : -1].tolist() == recipe.tokenizer.encode(" soup")


def test_the_stored_texts_are_those_of_the_tokeniser(tiny_recipe):
    inputs = tiny_recipe({}, FINETUNE)[0].inputs("train")
    inputs = dataclasses.replace(inputs, tokenizer=learn_byte_pairs([]), limit=9)  # Most texts are cut.
    for number, post in enumerate(inputs.posts):
        np.testing.assert_equal(vars(inputs.text_at(number)), vars(inputs.text(post)))


def test_byte_pairs_survive_saving_whatever_the_text(tmp_path):
    rng, alphabet = np.random.default_rng(0), [*"ab #<>\t\u0085é中😡", "\ud83d"]
    words = ["".join(alphabet[i] for i in rng.integers(len(alphabet), size=rng.integers(1, 6))) for _ in range(300)]
    learn_byte_pairs(words).save(tmp_path)
    tokenizer = BytePairs.read(file_finder(str(tmp_path)))
    pieces, firsts = tokenizer.encode_words(words)
    assert tokenizer == learn_byte_pairs(words) and tokenizer.merges
    for word, own in zip(words, np.split(pieces, firsts[1:]), strict=True):
        assert own.tolist() == tokenizer.encode_words([word])[0].tolist() != []


@pytest.mark.parametrize(
    ("recipe", "posts", "options", "message"),
    [
        (FINETUNE, [{"words": ["a"], "sentiment": "positive"}], {}, "No post in train .* has aspects with polarities"),
        (FINETUNE, [{"words": ["a"], "aspects": [{"from": 0, "to": 1}]}], {}, "has aspects with polarities"),
        (FINETUNE, [{"words": ["a"], "aspects": [{"from": 0, "to": 2, "polarity": "POS"}]}], {}, "train.json"),
        (PRETRAIN, [{"words": ["a"], "aspects": []}], {"tasks.mlm": False}, "serves none of config.tasks"),
        (PRETRAIN, [{"words": ["a"], "aspects": []}], {"model.heads": 5}, "does not divide"),
    ],
)
def test_data_that_cannot_serve_is_refused(tiny_recipe, tmp_path, recipe, posts, options, message):
    with pytest.raises(UserError, match=message):
        tiny_recipe(write_posts(tmp_path, posts) | options, recipe)[0].sources()


def test_a_model_that_does_not_fit_is_refused(tiny_run, tiny_model, tiny_recipe, make_posts, tmp_path, capsys):
    pretrained, tuned, wide = tiny_model(PRETRAIN), tiny_model(FINETUNE, {"task": "mate"}), make_posts(width=24)
    for recipe, mode, options, message in [
        (FINETUNE, "eval", {"init": pretrained}, "Fine-tune it first"),
        (FINETUNE, "eval", {"init": tuned}, "Set --config.task=mate"),
        (PRETRAIN, "eval", {"init": tuned}, "is a fine-tuned model"),
        (PRETRAIN, "eval", {"init": pretrained, "data.path": wide}, "24-wide features, but the model reads 20"),
        (FINETUNE, "train", {"init": pretrained, "data.path": wide}, "--config.model.reinit=feature_projection"),
        (FINETUNE, "train", {"eval_split": "dev2"}, "has no split 'dev2'"),
    ]:
        assert tiny_run(recipe, tmp_path, options, mode) == 2
        assert message in capsys.readouterr().err
    fitted = tiny_recipe({"init": pretrained, "data.path": wide, "model.reinit": "feature_projection"}, FINETUNE)[0]
    assert fitted.model.config.feature_width == 24
