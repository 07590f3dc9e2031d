"""VLP-MABSA against its recordings, through the converter, the readers, packs and the real step."""

import dataclasses
import functools
import gzip
import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

from tests.cases import in_turn
from tests.parity.recorded import Recording, base_settings, close, runner_of, start_recipe
from vlp_jax import catalogue
from vlp_jax.backbones.bart.weights import BART, WORDS
from vlp_jax.data.posts.opening import open_posts
from vlp_jax.data.posts.post import REGIONS, Post, Span
from vlp_jax.data.regions import Regions
from vlp_jax.data.streams import PackStream
from vlp_jax.data.tokenizers.byte_pairs import BytePairs
from vlp_jax.nn.parameters import shapes_of, variables
from vlp_jax.recipes.mabsa import examples
from vlp_jax.recipes.mabsa.evaluation import DecodingTask, aspect_scores, decode, evaluate_aspects
from vlp_jax.recipes.mabsa.examples import PostInputs
from vlp_jax.recipes.mabsa.model import TEXT_START, Mabsa
from vlp_jax.recipes.mabsa.predictor import InMemoryPosts
from vlp_jax.recipes.mabsa.recipe import MabsaFinetune, MabsaPretrain
from vlp_jax.recipes.mabsa.settings import AspectDecodingSettings
from vlp_jax.recipes.mabsa.tasks import TrainingTask
from vlp_jax.recipes.mabsa.tokens import (
    ADDED_TOKENS,
    END_CLASS,
    FIRST_POINTER,
    PREFIX,
    TOKEN_NAMES,
    AddedTokens,
    extend_word_table,
)
from vlp_jax.recipes.mabsa.weights import MABSA, key_table
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.train.distributed.mesh import shard_packs
from vlp_jax.train.pack_runner import means
from vlp_jax.weights.convert import Hints, convert, load_tokenizer
from vlp_jax.weights.tables import export_tensors
from vlp_jax.weights.torch_files import read_tensors

PRETRAINING = {"MLM": "mlm", "MRM": "mrm", "Sentiment": "sentiment", "ANP_generate": "anp", "AE_OE": "ae_oe"}
TUNED = {
    "aesc": ("jmasa", "2023"),
    "mate": ("mate", "2023"),
    "aesc2022": ("jmasa", "2022"),
    "masc2022": ("masc", "2022"),
}
PREFIXES = {"MLM": "mlm", "MRM": "mrm", "Sentiment": "senti", "ANP_generate": "anp_generate"}
NO_DROPOUT = {f"model.{name}": 0 for name in ("dropout", "pointer_dropout", "pointer_mlp_dropout")}


@dataclasses.dataclass
class RecordedTask(TrainingTask):
    """The posts of a recorded batch, with its masks in place of drawn ones."""

    recorded: dict = None

    @functools.cached_property
    def shape(self):
        """One shape for every batch of a split, with several posts to a row and room to spare."""
        everything = np.arange(len(self.inputs.posts))
        return TrainingTask(self.inputs, everything, 2 * self.per_pack, self.objective, 1).shape

    def draw(self, numbers, rng):
        drawn = super().draw(numbers, rng)
        if self.objective == "mrm":
            hidden = self.recorded["mrm_masks"][numbers, 2:].astype(bool)
            drawn |= {"hidden": hidden, "scored": hidden.sum(1), "decoder": np.full(len(numbers), 2 + REGIONS)}
        return drawn

    def example(self, number, hidden, rng):
        reading, target = super().example(number, hidden, rng)
        if self.objective == "mlm":
            row = self.items.tolist().index(number)
            reading = dataclasses.replace(reading, ids=self.recorded["input_ids"][row, : len(reading.ids)])
        return reading, target

    def pack(self):
        """Return the one pack, and the batch's rows in the order in which that pack holds them."""
        stream = PackStream(self, "recorded", 0)
        (cursor,) = stream.first_epoch()
        return stream.load(cursor), [self.items.tolist().index(post) for post in stream.plan(cursor).drawn["post"]]


class Case(Recording):
    def __init__(self, folder, scratch):
        super().__init__(folder)
        for packed in (folder / "checkpoint").glob("*.gz"):
            (scratch / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
        for beside in ("checkpoint/config.json", "bart/vocab.json", "bart/merges.txt"):
            shutil.copy(folder / beside, scratch)
        self.scratch, self.loaded = scratch, load_model(str(scratch / "pytorch_model.bin"), catalogue.families())
        self.config, self.tokenizer = MABSA.config_of(self.loaded.card), self.loaded.card.tokenizer

    def data(self, name):
        return str(self.folder / "data" / ("MVSA_info.json" if name in PRETRAINING else "twitter_info.json"))

    def settings(self, name, overrides=()):
        recipe = "mabsa_pretrain" if name in PRETRAINING else "mabsa_finetune"
        given = NO_DROPOUT | {"init": str(self.scratch), "data.path": self.data(name), "data.held_out": 0}
        given |= ({"task": TUNED[name][0]} if name in TUNED else {}) | dict(overrides)
        return base_settings(recipe, given)

    def recipe(self, name, overrides=()):
        """Return a new run from the pre-trained file. The recordings of 2022 read its rows in that year's order."""
        settings = self.settings(name, overrides)
        recipe_type = catalogue.recipes()[settings.recipe]
        start = recipe_type.starting_model(settings)
        layout = {"layout": TUNED[name][1]} if name in TUNED else {}
        recipe = recipe_type(settings, dataclasses.replace(start.card, config=start.card.config | layout))
        recipe.weights = start.weights
        return recipe

    def posts(self, name, batch):
        """Return a batch's posts. The recorded features are MVSA's, and then those of Twitter's training split."""
        before = 0 if name in PRETRAINING else len(open_posts(self.data("MLM")).split("train"))
        return self.case[f"{name}.b{batch}.image_rows"] - before

    def task(self, recipe, name, batch=0):
        posts, objective = self.posts(name, batch), PRETRAINING.get(name) or TUNED[name][0]
        return RecordedTask(recipe.inputs("train"), posts, len(posts), objective, 0, self.under(f"{name}.b{batch}."))

    def exported(self, recipe, tensors):
        """Return tensors under the original's names, in the order of its parameters."""
        names = self.meta[
            "pretrain_param_names" if recipe.model.config.task == "pretraining" else "finetune_param_names"
        ]
        exported = export_tensors(tensors, [e for e in key_table(recipe.model.config) if e.ours in tensors])
        return {name: exported[name] for name in names}

    def decoding(self, recipe, name, options):
        posts = np.concatenate([self.posts(name, batch) for batch in (0, 1)])
        settings = AspectDecodingSettings(**recipe.settings.decoding.model_dump() | options)  # from those of `base`
        return DecodingTask(recipe.inputs("train"), posts, 4, settings, name == "masc2022")

    def bodies(self, *keys):
        return [body_of(row) for key in keys for row in self.case[key].tolist()]


def body_of(classes):
    return classes[len(PREFIX) : [*classes, END_CLASS].index(END_CLASS)]


@pytest.fixture(scope="module")
def case(golden, tmp_path_factory):
    return Case(golden / "mabsa", tmp_path_factory.mktemp("mabsa"))


@pytest.fixture(scope="module")
def real_vocab(golden):
    return json.loads((golden / "mabsa" / "real_vocab.json").read_text(encoding="utf-8"))


def test_the_pretrained_file_converts_and_goes_back_exactly(case):
    stated, config = case.meta["config"], case.config
    assert (config.task, config.layout, config.base_vocab) == ("pretraining", "2023", stated["base_vocab_size"])
    assert (config.classes, config.trunk.decoder.heads) == (stated["num_labels"], stated["decoder_attention_heads"])
    theirs = read_tensors(case.scratch / "pytorch_model.bin")
    ours = export_tensors(case.loaded.weights, key_table(config))
    assert theirs.keys() - ours.keys() == {"span_decoder.mapping", "span_decoder.causal_masks"}
    for name, tensor in ours.items():
        np.testing.assert_array_equal(tensor, theirs[name], err_msg=name)

    once = convert(str(case.folder / "weights.safetensors"), catalogue.families(), Hints()).weights
    assert once.keys() == case.loaded.weights.keys()
    assert all(np.array_equal(once[path], case.loaded.weights[path]) for path in once)


def test_a_finetuned_file_of_2022_is_told_apart_and_keeps_the_meaning_of_its_rows(case):
    path = str(case.scratch / "finetuned_2022_legacy.bin")
    model = load_model(path, catalogue.families())
    assert (model.card.config["task"], model.card.config["layout"]) == ("jmasa", "2022")
    assert model.weights.keys() == shapes_of(Mabsa(MABSA.config_of(model.card))).keys()
    assert all(np.array_equal(weight, case.loaded.weights[name]) for name, weight in model.weights.items())

    same, other = (MabsaFinetune.starting_model(case.settings(n, {"init": path})) for n in ("aesc", "mate"))
    assert (same.card.config["layout"], other.card.config["layout"]) == ("2022", "2023")
    np.testing.assert_array_equal(same.weights[WORDS], model.weights[WORDS])
    for token, row in case.meta["special_tokens"]["2023"].items():
        earlier = case.meta["special_tokens"]["2022"][token]
        np.testing.assert_array_equal(other.weights[WORDS][row], model.weights[WORDS][earlier], err_msg=token)


@pytest.mark.parametrize("rows", [14, 23, 30])
def test_an_early_file_with_other_rows_and_keys_can_be_started_from(case, tmp_path, messages, rows):
    tensors, base = safetensors.numpy.load_file(case.folder / "weights.safetensors"), case.config.base_vocab
    words = np.resize(tensors["encoder.embed_tokens.weight"], (base + rows, case.config.trunk.width))
    tensors |= {name: np.zeros((1, base + rows), "f4") for name in tensors if name.endswith("final_logits_bias")}
    tensors |= {"encoder.embed_tokens.weight": words, "anp_decoder.anp_head.weight": np.ones((2, 2), "f4")}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    for beside in ("config.json", "vocab.json", "merges.txt"):
        shutil.copy(case.scratch / beside, tmp_path)
    ours = case.recipe("aesc", {"init": str(tmp_path)}).weights[WORDS]
    assert "anp_decoder.anp_head.weight" in messages.text and "keeps the first 14" in messages.text
    np.testing.assert_array_equal(ours[AddedTokens(base, "2023")["NEG"]], words[AddedTokens(base, "2022")["NEG"]])
    close(ours[AddedTokens(base, "2023")["AESC"]], words[case.tokenizer.encode("AESC")].mean(0))


def test_tokens_and_classes(case):
    for layout, ids in case.meta["special_tokens"].items():
        assert {f"<<{name}>>": AddedTokens(case.config.base_vocab, layout)[name] for name in TOKEN_NAMES[layout]} == ids
    for name, fed in case.meta["class_to_token"].items():
        task, layout = TUNED.get(name, ("pretraining", "2023"))
        assert list(AddedTokens(case.config.base_vocab, layout).classes(task).fed) == fed


def test_new_rows(case):
    bart, base = str(case.folder / "bart"), case.config.base_vocab
    words = load_model(bart, catalogue.families()).weights[WORDS]
    close(
        extend_word_table(words, case.tokenizer, "2022", 0, True, 0)[: base + ADDED_TOKENS],
        case.case["init.embed_tokens_2022"],
    )
    ours = {o: case.recipe("aesc", {"init": bart, "model.overwrite_pieces": o}).weights[WORDS] for o in (True, False)}
    close(ours[True][: base + ADDED_TOKENS], case.case["init.embed_tokens_2023"])
    np.testing.assert_array_equal(ours[False][:base], words)
    close(ours[False][base + 2], words[case.tokenizer.encode("mrm")].mean(0))


def check_example(name, recorded, row, reading, target):
    np.testing.assert_array_equal(reading.ids, np.compress(recorded["attention_mask"][row], recorded["input_ids"][row]))
    np.testing.assert_array_equal(reading.positions, np.arange(len(reading.ids)))
    if name not in PREFIXES:
        np.testing.assert_array_equal(target.scored + 1, np.flatnonzero(recorded["masks"][row]))
        np.testing.assert_array_equal(target.labels, np.array(recorded["labels"][row])[target.scored + 1])
        return
    fed, labels = recorded[f"{PREFIXES[name]}_decoder_input_ids"][row], recorded.get(f"{PREFIXES[name]}_labels")
    np.testing.assert_array_equal(target.ids, fed[: len(target.ids)])
    if name == "MRM":
        np.testing.assert_array_equal(target.scored, np.flatnonzero(recorded["mrm_masks"][row]))
    else:
        np.testing.assert_array_equal(target.labels, [label for label in np.ravel(labels[row]) if label != -100])


@pytest.mark.parametrize("name", [*PRETRAINING, *TUNED])
def test_the_files_give_the_recorded_batches(case, name):
    recipe, bank = case.recipe(name), case.under("features.")
    for batch in (0, 1):
        task, probabilities = case.task(recipe, name, batch), []
        for row, post in enumerate(task.items.tolist()):
            hidden = np.flatnonzero(task.recorded["mrm_masks"][row, 2:]).tolist() if name == "MRM" else []
            reading, target = task.example(post, hidden, np.random.default_rng(0))
            check_example(name, task.recorded, row, reading, target)
            image, features = task.recorded["image_rows"][row], np.zeros_like(reading.features_RF)
            np.put_along_axis(features, bank["index"][image], bank["value"][image], 1)
            features[hidden] = 0
            close(reading.features_RF, features)
            probabilities.append(target.labels)
        if name == "MRM":
            close(np.concatenate(probabilities), task.recorded["mrm_labels"])


@pytest.mark.slow
@pytest.mark.parametrize("name", [*PRETRAINING, *TUNED])
def test_logits_losses_and_gradients(case, name):
    recipe, expected = case.recipe(name), case.under(f"{name}.")
    task = case.task(recipe, name)
    (pack, order), (stepper, state, mesh) = task.pack(), start_recipe(recipe)
    grads, outcome = jax.jit(functools.partial(stepper.gradients, task.objective))(state, shard_packs([pack], mesh))
    close(means(outcome)["loss"], expected["loss"])
    grads = case.exported(recipe, jax.device_get(grads))
    close([np.linalg.norm(gradient) for gradient in grads.values()], expected["grad_norms"])
    for parameter, gradient in case.under(f"{name}.grad.").items():
        close(grads[parameter], gradient, err_msg=parameter)

    logits = jax.jit(lambda w: recipe.model.apply(variables(w), task.objective, pack, method="logits"))(recipe.weights)
    rows = np.take(order, pack["scored"]["post"][pack["scored"]["real"]])
    ours, theirs = np.asarray(logits)[np.argsort(rows, kind="stable")], expected["logits"]
    if name in ("MLM", "ANP_generate"):
        theirs = theirs[task.recorded[f"{PREFIXES[name]}_labels"] != -100]
    elif name not in PREFIXES:
        theirs = theirs[task.recorded["masks"][:, 1:] > 0]
    width = max(ours.shape[1], theirs.shape[1])
    close(*(np.pad(x, ((0, 0), (0, width - x.shape[1])), constant_values=-1e9).clip(-1e9) for x in (ours, theirs)))


def test_text_only_has_no_slot_for_the_image(case):
    recipe = case.recipe("aesc", {"text_only": True})
    pack, _ = case.task(recipe, "aesc").pack()
    assert (pack["encoder"]["segments"] > 0).sum() == case.case["aesc.text_only_attention_mask"].sum()
    assert "features" not in pack and not any(path.startswith("regions/") for path in recipe.weights)
    outcome = jax.jit(recipe.objectives["jmasa"].loss)(recipe.weights, pack, None)
    close(means(outcome)["loss"], case.case["aesc.text_only_loss"])


def check_trajectory(case, key, recipe, updates, devices=1):
    """Compare several updates with the recorded ones. `updates` has each one's recorded task and batch."""
    expected, (stepper, state, mesh) = case.under(f"{key}."), start_recipe(recipe, devices)
    for update, (name, batch) in enumerate(updates):
        task = case.task(recipe, name, batch)
        state, report = stepper.steps[task.objective](state, shard_packs([task.pack()[0]], mesh))
        close(means(report.outcome)["loss"], expected["loss"][update])
        close(report.rate, expected["lr"][update], atol=2e-8)  # Our rate has a floor.
        close(report.grad_norm, expected.get("grad_norm_before_clip", expected["grad_norm"])[update])

    first, final = (case.exported(recipe, weights) for weights in (recipe.weights, jax.device_get(state.params)))
    for i, name in enumerate(final):
        if not name.endswith("k_proj.bias"):  # Its true gradient is 0, so Adam follows rounding noise.
            close(np.linalg.norm(final[name]), expected["final_norms"][i], err_msg=name)
            close(np.linalg.norm(final[name] - first[name]), expected["delta_norms"][i], err_msg=name)
    for name, tensor in case.under(f"{key}.final.").items():
        close(final[name], tensor, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("key", in_turn(["pretrain_traj", "pretrain_traj_skip"], always=["pretrain_traj"]))
def test_pretraining_trajectories(case, key):
    recorded = case.meta["pretrain_traj"]
    updates = [(name, turn % 2) for turn in range(recorded["iterations"]) for name in recorded["tasks"]]
    options = {"optimizer.learning_rate": recorded["lr"], "optimizer.skip_unreached": key.endswith("skip")}
    recipe = case.recipe("MLM", options | {"steps": len(updates)})
    assert [source.objective for source in recipe.sources()] == [PRETRAINING[name] for name in recorded["tasks"]]
    check_trajectory(case, key, recipe, updates)


@pytest.mark.slow
def test_finetuning_trajectory(case):
    recorded = case.meta["finetune_traj"]
    options = {
        "learning_rate": recorded["lr"],
        "warmup_fraction": recorded["warmup"],
        "clip_value": recorded["grad_clip"],
    }
    steps = recorded["epochs"] * recorded["steps_per_epoch"]
    recipe = case.recipe("aesc", {f"optimizer.{key}": value for key, value in options.items()} | {"steps": steps})
    check_trajectory(case, "finetune_traj", recipe, [("aesc", step % 2) for step in range(steps)], devices=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", TUNED)
def test_decoded_sequences_and_their_scores(case, name):
    recipe = case.recipe(name)
    for setting, figures in case.meta["generation"][name].items():
        task = case.decoding(recipe, name, case.meta["generation_settings"].get(setting, {}))
        runner = runner_of(recipe.weights)
        expected = case.bodies(*(f"{name}.b{batch}.pred_{setting}" for batch in (0, 1)))
        assert decode(runner, recipe.model, task) == expected, setting
        assert evaluate_aspects(runner, recipe.model, task, "train").items() >= figures.items(), setting


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["greedy", "beam2", "beam4"])
def test_decoding_where_beams_matter_and_where_the_end_comes_first(case, setting):
    recipe = case.recipe("aesc")
    task, runner = case.decoding(recipe, "aesc", case.meta["generation_settings"][setting]), runner_of({})
    norm = f"trunk/decoder/layer_{case.config.trunk.decoder.layers - 1}/ffn_norm/"
    for percent in (25, 10):
        flat = {
            path: w * np.float32(percent / 100) if path.startswith(norm) else w for path, w in recipe.weights.items()
        }
        expected = case.bodies(*(f"flat{percent}.b{batch}.pred_{setting}" for batch in (0, 1)))
        assert decode(runner.using(flat), recipe.model, task) == expected
    if (key := f"eos_first.pred_{setting}") in case.case:
        words, expected = recipe.weights[WORDS].copy(), case.bodies(key)
        words[2] = case.case["eos_first.embed_row_2"]
        assert decode(runner.using(recipe.weights | {WORDS: words}), recipe.model, task)[: len(expected)] == expected


@pytest.mark.parametrize("name", ["aesc", "mate"])
def test_metrics_of_malformed_sequences(golden, name):
    recorded = json.loads((golden / "mabsa" / "metrics.json").read_text())[name]
    predicted, gold = ([body_of(row) for row in recorded[key]] for key in ("pred", "labels"))
    assert aspect_scores(predicted, gold, FIRST_POINTER, name == "aesc").items() >= recorded["result"].items()


@pytest.mark.hub
def test_collation_with_the_real_vocabulary(case, real_vocab, hub_model):
    tokenizer = load_tokenizer(hub_model(real_vocab["vocabulary"]), BytePairs)
    regions = Regions(np.zeros((REGIONS, 1)), np.zeros((REGIONS, 4)), np.zeros((REGIONS, 1)))
    tuned = {"AESC": "jmasa", "TWITTER_AE": "mate", "TWITTER_SC": "masc"}
    for row, example in enumerate(real_vocab["examples"]):
        aspects, opinions = ([Span(a, b + 1) for a, b in example[f"{key}_spans"]] for key in ("aspect", "opinion"))
        post = Post(
            "", example["sentence"].split(), None, aspects, opinions, example["sentiment"], example["ANP_words"]
        )
        for name, objective in (PRETRAINING | tuned).items():
            config = dataclasses.replace(case.config, base_vocab=len(tokenizer), task=tuned.get(name, "pretraining"))
            own = (
                dataclasses.replace(post, aspects=[Span(*s) for s in example["aesc_spans"]]) if name in tuned else post
            )
            inputs = PostInputs(InMemoryPosts([own], [regions]), tokenizer, config, 1000, True)
            made = TrainingTask(inputs, np.arange(1), 1, objective).example(0, [], np.random.default_rng(0))
            check_example(name, real_vocab | real_vocab[name], row, *made)
            assert made[0].text_slot == TEXT_START == examples.image_slots(REGIONS)


@pytest.mark.slow
@pytest.mark.hub
def test_new_rows_and_size_with_the_real_bart(case, real_vocab, hub_model):
    bart, expected = load_model(hub_model(real_vocab["vocabulary"]), catalogue.families()), real_vocab["init"]
    tokenizer, before = bart.card.tokenizer, bart.weights[WORDS]
    words = extend_word_table(before, tokenizer, "2023", 0, True, 0)
    assert {name: tokenizer.encode(name[2:-2]) for name in expected["pieces"]} == expected["pieces"]
    assert np.flatnonzero((words[: len(before)] != before).any(1)).tolist() == expected["overwritten_base_rows"]
    for row, values in expected["first4_after_init_2023"].items():
        close(words[int(row), :4], values, atol=1e-6)
    trunk = dataclasses.replace(BART.config_of(bart.card), vocab_size=len(words))
    shapes = shapes_of(Mabsa(dataclasses.replace(case.config, trunk=trunk, feature_width=2048, classes=1601)))
    assert sum(s.size for s in shapes.values()) - 2 * len(words) == expected["pretrain_parameter_count"]


@pytest.mark.hub
@pytest.mark.torch
def test_the_real_bart_gives_the_hidden_states_of_transformers(real_vocab, hub_model, tmp_path):
    import torch
    import transformers

    name, sentences = hub_model(real_vocab["vocabulary"]), [example["sentence"] for example in real_vocab["examples"]]
    (tmp_path / "train.json").write_text(json.dumps([{"words": text.split(), "aspects": []} for text in sentences]))
    given = {"init": name, "data.path": str(tmp_path), "data.held_out": 0, "mlm_probability": 0}
    settings = base_settings("mabsa_pretrain", given)
    start = MabsaPretrain.starting_model(settings)
    recipe = MabsaPretrain(settings, start.card)
    stream = PackStream(recipe.task("mlm", "train"), "mlm", 0)
    pack = stream.load(next(stream.first_epoch()))
    weights = start.weights | {"mlm_head/bias": np.zeros((1, len(start.weights[WORDS])), np.float32)}
    _, seen = recipe.model.apply(variables(weights), "mlm", pack, method="logits", capture_intermediates=True)
    encoder, decoder = (seen["intermediates"]["trunk"][half]["__call__"][0] for half in ("encoder", "decoder"))

    theirs, words = transformers.BartModel.from_pretrained(name).eval(), torch.tensor(weights[WORDS])
    assert pack["encoder"]["segments"].max() > 1
    for post in range(pack["encoder"]["segments"].max()):
        own, fed = (pack[half]["segments"].ravel() == post + 1 for half in ("encoder", "decoder"))
        with torch.no_grad():
            ids, prompt = torch.tensor(pack["encoder"]["ids"][own])[None], words[pack["decoder"]["ids"][fed]][None]
            output = theirs(input_ids=ids.long(), decoder_inputs_embeds=prompt, use_cache=False)
        close(encoder[own], output.encoder_last_hidden_state[0])
        close(decoder[pack["scored"]["real"] & (pack["scored"]["post"] == post)], output.last_hidden_state[0, 1:])
