"""Oscar against recordings of both releases, through the converter, the readers, packs and the real step."""

import dataclasses
import functools
import json
import re
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

from tests.parity.recorded import TRAINING, Recording, base_settings, close, packs_of, runner_of, start_recipe
from vlp_jax import catalogue
from vlp_jax.data.packing import pad
from vlp_jax.data.pickles import read_torch_file
from vlp_jax.data.regions import Regions
from vlp_jax.decoding.decoder import Shaping
from vlp_jax.decoding.strategies import choose_greedily, draw_sequences, score_sequences
from vlp_jax.main import main
from vlp_jax.metrics.captions import METRICS, Frequencies, bleu, caption_scores, cider, rouge_l
from vlp_jax.metrics.relevance import Relevance
from vlp_jax.metrics.retrieval import DEPTHS, Standing, matrix_standings, recall_figures
from vlp_jax.metrics.words import tokenize
from vlp_jax.nn.parameters import variables
from vlp_jax.recipes.oscar import retrieval
from vlp_jax.recipes.oscar.generation import references_of
from vlp_jax.recipes.oscar.model import caption_mask, match_mask
from vlp_jax.recipes.oscar.objectives import policy_outcome
from vlp_jax.recipes.oscar.rewards import cider_rewards, compared_form, frequencies_of, read_frequencies
from vlp_jax.recipes.oscar.settings import CaptionDecodingSettings
from vlp_jax.recipes.oscar.tasks import CAPTION, TAG, CaptionView, ContextView, MatchView, caption_numbers
from vlp_jax.recipes.oscar.weights import OSCAR, key_table
from vlp_jax.regiontext.evaluation import candidate_figures
from vlp_jax.regiontext.packs import Example, Selection
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.train.distributed.mesh import shard_packs
from vlp_jax.train.pack_runner import means
from vlp_jax.weights.tables import export_tensors

RELEASES = ("caption", "caption_2020")
WAYS = {"i2t": "image_to_text", "t2i": "text_to_image"}


class Case(Recording):
    def __init__(self, folder):
        super().__init__(folder)
        (self.checkpoint,) = folder.glob("checkpoint-*")
        self.captions = folder.name != "retrieval"
        self.data = folder.parent / "data" / ("coco_caption" if self.captions else "coco_ir")
        self.loaded = load_model(str(self.checkpoint), catalogue.families())
        self.weights, self.tokenizer = self.loaded.weights, self.loaded.card.tokenizer
        self.plain = self.recipe()
        self.model, self.lengths = self.plain.model, self.plain.model.config.lengths

    def recipe(self, overrides=(), name=None, new_run=False):
        """Return a new run's recipe, or else one around the model as it was converted."""
        name = name or ("oscar_caption" if self.captions else "oscar_retrieval")
        given = {"init": str(self.checkpoint), "data.path": str(self.data), "model.dropout": 0, "packs_per_step": 1}
        given |= {"optimizer.pack_mean_divisor": 1, "data.held_out": 0} | dict(overrides)
        settings = base_settings(name, given)
        start = catalogue.recipes()[name].starting_model(settings) if new_run else self.loaded
        recipe = catalogue.recipes()[name](settings, start.card)
        recipe.weights = start.weights
        return recipe

    def selection(self, split="train"):
        pairs = self.plain.main.pairs(split, self.tokenizer, self.model.config.max_regions)
        return Selection(pairs, self.tokenizer, self.plain.limits.caption_pieces, True, split)

    def real(self, batch):
        mask = self.case[f"{batch}/attention_mask"]
        return (mask if mask.ndim == 2 else mask.diagonal(0, 1, 2)).astype(bool)

    def examples(self, name):
        """Return the recorded rows without their padding."""
        batch, examples = self.under(f"{name}/"), []
        for row, real in enumerate(self.real(name)):
            text = batch["input_ids"].shape[1]
            slots, stored = np.flatnonzero(real[:text]), batch["img_feats"][row, real[text:]]
            regions = Regions(stored[:, :-6], stored[:, -6:-2], sizes_R2=stored[:, -2:])
            parts = np.where(batch["token_type_ids"][row, slots], TAG, CAPTION)
            example = Example(row, batch["input_ids"][row, slots], regions, positions=slots, parts=parts)
            if "labels" in batch:
                example = dataclasses.replace(example, described=row if batch["labels"][row] else -1)
            elif "masked_ids" in batch:
                scored = np.flatnonzero(batch["masked_pos"][row])
                example = dataclasses.replace(example, scored=scored, labels=batch["masked_ids"][row, : len(scored)])
            examples.append(example)
        return examples

    def packs(self, *names):
        return packs_of([self.examples(name) for name in names], CaptionView() if self.captions else MatchView())

    def made(self, view, data, item, image):
        bare = Example(image, regions=data.pairs.regions(image))
        example = view.complete(data, bare, item, 1, np.random.default_rng(0))
        assert example.tokens == view.tokens(data, np.array(item), np.array(image))
        return example

    def contexts(self, tags=True):
        """Return all images of the sample data in one pack, as decoding reads them."""
        view, data = ContextView(lengths=dataclasses.replace(self.lengths, tags=tags)), self.selection()
        examples = [self.made(view, data, image, image) for image in range(len(data.pairs.region_counts))]
        return packs_of([examples], view)[0], examples

    def check_gradients(self, key, recipe, pack):
        stepper, state, mesh = start_recipe(recipe)
        (name,) = recipe.objectives
        grads, outcome = jax.jit(functools.partial(stepper.gradients, name))(state, shard_packs([pack], mesh))
        close(means(outcome)["loss"], self.case[f"{key}/loss"])
        table = [dataclasses.replace(e, copies=()) for e in key_table(recipe.model.config) if e.ours in grads]
        grads, norms = export_tensors(grads, table), self.under(f"{key}/grad_norm/")
        assert grads.keys() == norms.keys()
        for name, norm in norms.items():
            close(np.linalg.norm(grads[name]), norm, err_msg=name)
        for name, gradient in self.under(f"{key}/grad/", optional=True).items():
            close(grads[name], gradient, err_msg=name)
        return means(outcome)


@pytest.fixture(scope="module")
def cases(golden):
    return functools.cache(lambda name: Case(golden / "oscar" / name))


@pytest.fixture(scope="module")
def metrics(golden):
    return json.loads((golden / "oscar" / "metrics.json").read_text(encoding="utf-8"))


def same_inputs(ours, theirs, fields=("ids", "positions", "parts")):
    for name in fields:
        np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name), err_msg=name)
    np.testing.assert_array_equal(ours.regions.features_RD, theirs.regions.features_RD)
    np.testing.assert_array_equal(ours.regions.geometry_R7, theirs.regions.geometry_R7)


def slots_of(pack, examples):
    return [
        first + np.arange(e.tokens + e.region_count) for first, e in zip(pack["joint"]["first"], examples, strict=False)
    ]


def check_mask(case, batch, visible_BLL, pack, examples):
    """Compare an attention mask with the recorded one, and check that no example sees outside itself."""
    length, recorded = visible_BLL.shape[1], case.case[f"{batch}/attention_mask"]
    for slots, real, mask in zip(slots_of(pack, examples), case.real(batch), recorded, strict=True):
        ours, theirs = (
            np.asarray(visible_BLL)[slots[0] // length, slots % length],
            np.broadcast_to(mask, (len(mask),) * 2),
        )
        np.testing.assert_array_equal(ours[:, slots % length], theirs[real][:, real])
        assert ours.sum() == theirs[real].sum()


@pytest.mark.parametrize("name", [*RELEASES, "retrieval"])
def test_a_checkpoint_imports_whole_with_its_release_and_lengths(cases, name):
    case = cases(name)
    config, stated, lengths = case.model.config, case.meta["config"], case.meta["lengths"]
    stored = safetensors.numpy.load_file(case.folder / "weights.safetensors")
    exported = export_tensors(case.weights, key_table(config))
    assert exported.keys() == stored.keys()
    for key, tensor in stored.items():
        np.testing.assert_array_equal(exported[key], tensor, err_msg=key)
    heads = {"caption": "tied" if stated.get("tie_weights") else "untied", "caption_2020": "2020", "retrieval": None}
    assert (config.head, config.trunk.heads) == (heads[name], stated["num_attention_heads"])
    assert config.region_norm_eps == (stated["img_layer_norm_eps"] if stated.get("use_img_layernorm") else None)
    assert (config.lengths.text, config.max_regions) == (lengths["max_seq_length"], lengths["max_img_seq_length"])
    if case.captions:
        assert (config.lengths.caption, config.lengths.generated) == (
            lengths["max_seq_a_length"],
            lengths["max_gen_length"],
        )


def test_word_pieces_and_their_text(cases, metrics):
    case = cases("caption")
    for one in metrics["wordpiece"]:
        assert case.plain.generator.text(one["ids"]) == one["decoded"]
        if not any(special in one["text"] for special in case.meta["special_ids"]):  # With us, those stay text.
            assert case.tokenizer.encoder()([one["text"]]) == [one["ids"]]


def test_training_examples_from_the_files_are_the_recorded_ones(cases):
    case, stated = cases("caption"), cases("caption").meta["lengths"]
    data = case.selection()
    task = case.recipe({key: stated[key] for key in ("mask_prob", "max_masked_tokens")}).task("caption", data, True)
    counts = dict(zip(task.items, task.draw(np.arange(len(task)), np.random.default_rng(0))["scored"], strict=True))
    for batch in ("batch0", "batch1", "batch2"):
        for caption, theirs in zip(case.case[f"{batch}/caption_index"], case.examples(batch), strict=True):
            ours = case.made(task.view, data, caption, data.pairs.caption_images[caption])
            for example in (ours, theirs):
                example.ids[example.scored] = example.labels
            same_inputs(ours, theirs)
            assert counts[caption] == len(theirs.scored)


@pytest.mark.parametrize("name", RELEASES)
def test_decoding_examples_from_the_files_are_the_recorded_ones(cases, name):
    case = cases(name)
    for ours, theirs in zip(case.contexts()[1], case.examples("gen"), strict=True):
        same_inputs(ours, theirs, ())
        np.testing.assert_array_equal(ours.ids[ours.parts == TAG], theirs.ids[theirs.parts == TAG])


def test_the_encoder_and_its_mask(cases):
    case = cases("caption")
    (pack,), examples, model = case.packs("batch0"), case.examples("batch0"), case.model.bind(variables(case.weights))
    check_mask(case, "batch0", caption_mask(pack["joint"]), pack, examples)
    slots = np.concatenate(slots_of(pack, examples))
    close(model.trunk.embed(pack["joint"])[slots], case.case["enc/embeddings"][case.real("batch0")])
    close(model.caption_states(pack["joint"], slots), case.case["enc/hidden"][case.real("batch0")])


@pytest.mark.parametrize("name", RELEASES)
def test_logits_at_masked_slots(cases, name):
    case = cases(name)
    (pack,), model = case.packs("batch0"), case.model.bind(variables(case.weights))
    logits = model.word_logits(model.caption_states(pack["joint"], pack["joint"]["scored"]))
    close(logits[pack["scored"]["real"]], case.case["xe/logits"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "key"), [("caption_2020", "xe"), *(("caption", k) for k in ("xe", "xe_smooth", "xe_drop"))]
)
def test_caption_loss_and_gradients(cases, name, key):
    case = cases(name)
    case.check_gradients(key, case.recipe(case.meta.get("xe", {}).get(key, {})), *case.packs("batch0"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "key", "devices"), [("caption", "traj", 1), ("caption", "traj_frozen", 2), ("retrieval", "traj", 1)]
)
def test_trajectory(cases, name, key, devices):
    case = cases(name)
    recorded, expected = case.meta["trajectories"][key], case.under(f"{key}/")
    ours = {"adam_epsilon": "eps", "max_grad_norm": "clip_norm", "scheduler": "decay"}
    flags = {
        f"optimizer.{ours.get(k, k)}": recorded[k] for k in (*ours, "learning_rate", "weight_decay", "warmup_steps")
    }
    flags |= {k: recorded[k] for k in recorded if k.startswith(("label_", "drop_worst", "freeze_"))}
    recipe = case.recipe(flags | {"steps": recorded["t_total"]}, new_run=True)
    (stepper, state, mesh), (objective,) = start_recipe(recipe, devices), recipe.objectives
    packs = case.packs(*(f"batch{number}" for number in recorded["batch_order"]))
    for update, pack in enumerate(packs):
        state, report = stepper.steps[objective](state, shard_packs([pack], mesh))
        close(means(report.outcome)["loss"], expected["loss"][update])
        close(report.grad_norm, expected["grad_norm"][update])
        close(report.rate, expected["lr"][update] or 1e-8, atol=0)  # Our rate in place of zero.

    final = export_tensors(jax.device_get(state.params), key_table(recipe.model.config))
    for kind, measure in (("final_norm", np.linalg.norm), ("final", np.asarray)):
        for tensor, value in case.under(f"{key}/{kind}/").items():
            # A key bias's true gradient is 0, so Adam follows rounding noise.
            if not tensor.endswith("attention.self.key.bias"):
                close(measure(final[tensor]), value, err_msg=tensor)


@pytest.mark.slow
@pytest.mark.parametrize("name", RELEASES)
def test_greedy_and_beam_search_give_the_same_tokens(cases, name):
    case, generator = cases(name), cases(name).plain.generator
    searches = {key: options for key, options in case.meta["generation"].items() if not options.get("do_sample")}
    assert searches
    for key, options in searches.items():
        settings = CaptionDecodingSettings(
            **{k: v for k, v in options.items() if k in CaptionDecodingSettings.model_fields}
        )
        pack, _ = case.contexts(options.get("add_od_labels", True))
        found = jax.device_get(jax.jit(functools.partial(generator.search, settings))(case.weights, pack))
        ids, scores = (array[pack["real"]] for array in found)
        np.testing.assert_array_equal(ids, case.case[f"{key}/ids"], err_msg=key)
        if name == "caption_2020" and settings.num_beams == 1:  # That release reports the sum, and we the mean.
            scores = scores * (1 + np.asarray(generator.symbols.ends(ids[..., 1:])).argmax(-1))
        close(np.maximum(scores, -1e5), case.case[f"{key}/logprob"], err_msg=key)
        assert [generator.text(one) for one in ids.reshape(-1, ids.shape[-1])] == options["captions"]


def test_cached_steps_and_one_pass_give_the_uncached_logits(cases):
    case, generator = cases("caption"), cases("caption").plain.generator
    (pack, _), expected = case.contexts(), case.case["greedy/step_logits"]

    @jax.jit
    def both_ways(weights, pack):
        decoder = generator.decoder(weights, pack, 1)
        ids_NKG = draw_sequences(decoder, choose_greedily, Shaping()).ids_NKG

        def step(state, id_NK):
            logits_NKV, cache = decoder.step(*state)
            return (cache, state[1].extended(id_NK)), logits_NKV[:, 0]

        stepped = jax.lax.scan(step, (decoder.cache, decoder.begin()), ids_NKG.transpose(2, 0, 1)[1:])[1]
        return stepped.swapaxes(0, 1), generator.all_logits(weights, pack, ids_NKG)[:, 0]

    for logits_NTV in both_ways(case.weights, pack):
        close(logits_NTV[: len(expected), : expected.shape[1]], expected)


def test_top_k_and_top_p(cases):
    case = cases("caption")
    for name, expected in case.under("filter/keep_").items():
        given = {part[0]: int(part[1:]) for part in name.split("_")}
        shaping = Shaping(top_k=given.get("k", 0), top_p=given.get("p", 100) / 100)
        np.testing.assert_array_equal(shaping.allowed_tokens(case.case["filter/logits"]), expected)


def by_image(rows, pack):
    return pad(
        rows.reshape(pack["real"].sum(), -1, *rows.shape[1:]), len(pack["real"]), np.int32 if rows.ndim > 1 else "f4"
    )


def test_sampling_along_the_recorded_draws(cases):
    case, generator = cases("caption"), cases("caption").plain.generator
    options, (pack, _) = case.meta["generation"]["sample"], case.contexts()
    shaping = Shaping(**{k: v for k, v in options.items() if k in Shaping.__dataclass_fields__})
    drawn_NKG = jax.numpy.asarray(by_image(case.case["sample/drawn_ids"], pack))

    @jax.jit
    def both_ways(weights, pack):
        decoder = generator.decoder(weights, pack, drawn_NKG.shape[1])
        stepped = draw_sequences(decoder, lambda _, position: drawn_NKG[:, :, position], shaping)
        at_once = score_sequences(generator.all_logits(weights, pack, drawn_NKG), drawn_NKG, shaping, generator.symbols)
        return [drawn.closed(generator.symbols) for drawn in (stepped, at_once)]

    for ids, scores in both_ways(case.weights, pack):
        np.testing.assert_array_equal(ids[pack["real"]].ravel(), case.case["sample/ids"].ravel())
        close(scores[pack["real"]].ravel(), case.case["sample/logprob"].ravel())


@pytest.mark.slow
@pytest.mark.parametrize("baseline", ["greedy", "sample"])
def test_scst_rewards_loss_and_gradients(cases, baseline):
    case, stated = cases("caption"), cases("caption").meta["scst"]
    flags = {"sc_baseline_type": baseline, "sc_train_sample_n": stated["samples_per_image"]}
    recipe, (pack, _) = case.recipe(flags, "oscar_scst"), case.contexts()
    recipe.sources()
    assert case.selection().pairs.image_names() == stated["image_keys"]

    # Our own greedy captions, and the recorded draws in place of ours.
    pack["dataset"], samples = np.int32(0), stated["samples_per_image"]
    proposal = jax.tree.map(np.array, jax.jit(recipe.critic.propose)(case.weights, pack, TRAINING))
    proposal["drawn"], proposal["captions"][:, :samples] = (
        by_image(case.case[f"scst/{k}"], pack) for k in ("drawn_ids", "ids")
    )
    judged = recipe.critic.judge(proposal)
    close(judged["reward"][pack["real"]].ravel(), case.case["scst/reward"])
    if baseline == "greedy":
        close(judged["baseline"][pack["real"], 0], case.case["scst/greedy_reward"])
    figures = case.check_gradients(f"scst_{baseline}", recipe, pack | {"judged": judged})
    close(figures["reward"], case.case[f"scst_{baseline}/score"])


def test_the_scst_criterion_of_2020(cases):
    case, stated = cases("caption_2020"), cases("caption_2020").meta["scst"]
    critic = case.recipe({"reward": "2020", "sc_train_sample_n": 1}, "oscar_scst").critic
    captions = list(zip(stated["sample_captions"], stated["greedy_captions"], strict=True))
    pack = {"judged": critic.against_baseline(cider_rewards(captions, stated["references"], "2020", None))}
    figures = means(policy_outcome(case.case["scst/logprob"][:, None], pack | {"real": np.ones(len(captions), bool)}))
    close([figures["loss"], figures["baseline"]], [case.case["scst/loss"], case.case["scst/score"]])
    assert critic.summed


def test_rewards_and_document_frequencies(cases, metrics):
    case, stated = cases("caption"), metrics["reward"]
    stored = read_frequencies(case.data / "coco-train-words.p")
    assert {" ".join(gram): count for gram, count in stored.counts.items()} == stated["document_frequency"]
    assert references_of(case.selection().pairs) == stated["references"]
    for one in stated["cases"]:
        assert compared_form(one["candidate"], "2021").split() == one["wrapped"].split()
        close(
            cider_rewards([[one["candidate"]]], [stated["references"][one["image"]]], "2021", stored), [[one["reward"]]]
        )

    built = frequencies_of(stated["references"])
    # The convention leaves open what becomes of a word such as "man's", so its sentence's n-grams may differ.
    odd = [text.lower() for texts in stated["references"] for text in texts if re.search(r"[^\w .,]|[.,]\w", text)]
    doubtful = " ".join([*odd, *(re.sub(r"[^\w ]", "", text) for text in odd), "<eos>"])
    plain = [gram for gram in stored.counts if any(word not in doubtful for word in gram)]
    assert built.images == stored.images == stated["ref_len"]
    assert plain and [built.counts.get(gram) for gram in plain] == [stored.counts[gram] for gram in plain]


def test_ptb_tokens(metrics):
    for raw, tokens in metrics["ptb"] + metrics["ptb_exotic"]:
        assert tokenize(raw) == tokens


def test_caption_metrics(metrics):
    images = metrics["images"]
    scores = caption_scores([one["candidate"] for one in images], [one["references"] for one in images])
    close([scores[name] for name in METRICS], [metrics["corpus"][name] for name in METRICS], rtol=1e-6, atol=1e-9)
    frequencies = Frequencies.of(one["references_ptb"] for one in images)
    for one in images:
        text, texts = one["candidate_ptb"], one["references_ptb"]
        ours = [*bleu([text], [texts]), rouge_l(text, texts), *cider([text], texts, frequencies) * 2]
        close(ours, [one[name] for name in (*METRICS, "CIDErD")], rtol=1e-6, atol=1e-9)


def evaluated(case, recipe, workdir, **flags):
    flags = {"init": case.checkpoint, "data.path": case.data, "eval_split": "test"} | flags
    arguments = [f"--config.{key}={value}" for key, value in flags.items()]
    assert main([f"--config={recipe}:base", "--mode=eval", f"--workdir={workdir}", *arguments]) == 0
    return json.loads((workdir / "eval.json").read_text())[flags["eval_split"]]


@pytest.mark.slow
def test_evaluating_the_checkpoint_writes_the_original_s_results(cases, tmp_path):
    case = cases("caption")
    (scores,), (table,), (results,) = (
        case.folder.glob(f"expected/*{end}") for end in (".eval.json", ".tsv", "_format.json")
    )
    beams = next(part.removeprefix("beam") for part in table.name.split(".") if part.startswith("beam"))
    figures = evaluated(case, "oscar_caption", tmp_path, **{"decoding.num_beams": beams})
    close([figures[name] for name in METRICS], [json.loads(scores.read_text())[name] for name in METRICS])
    assert json.loads((tmp_path / "predictions/test_coco_format.json").read_text()) == json.loads(results.read_text())

    def rows(path):
        return [
            (key, *json.loads(cell)[0].values())
            for key, cell in (line.split("\t") for line in path.read_text().splitlines())
        ]

    for ours, theirs in zip(rows(tmp_path / "predictions/test.tsv"), rows(table), strict=True):
        assert ours == (*theirs[:2], pytest.approx(theirs[2], abs=1e-4))


def test_retrieval_examples_from_the_files_are_the_recorded_ones(cases):
    case, data = cases("retrieval"), cases("retrieval").selection()
    images = {name: number for number, name in enumerate(data.pairs.image_names())}
    captions = {
        key: n for n, key in enumerate(zip(data.pairs.caption_images, caption_numbers(data.pairs), strict=True))
    }
    for batch, rows in case.meta["pairs"].items():
        for (image, owner, number), theirs in zip(rows, case.examples(batch), strict=True):
            ours = case.made(
                MatchView(lengths=case.lengths), data, captions[images[str(owner)], number], images[str(image)]
            )
            same_inputs(ours, theirs)
            assert (ours.image == ours.described) == (theirs.image == theirs.described)


def check_classifier(case, key, recipe):
    (pack,) = case.packs("batch0")
    logits = jax.jit(functools.partial(recipe.model.apply, method="match_logits"))(
        variables(recipe.weights), pack["joint"]
    )
    close(logits[pack["real"]], case.case[f"{key}/logits"])
    close(means(jax.jit(recipe.objectives["match"].loss)(recipe.weights, pack, None))["loss"], case.case[f"{key}/loss"])


@pytest.mark.parametrize("mask", ["CLR", "CL", "CR", "LR"])
def test_each_mask_type(cases, mask):
    case = cases("retrieval")
    (pack,) = case.packs("batch0")
    check_mask(case, mask, match_mask(pack["joint"], mask), pack, case.examples("batch0"))
    check_classifier(case, mask, case.recipe({"model.att_mask_type": mask}, new_run=True))


@pytest.mark.slow
def test_retrieval_states_and_gradients(cases):
    case = cases("retrieval")
    (pack,), trunk = case.packs("batch0"), case.model.bind(variables(case.weights)).trunk
    states = trunk.encoder(trunk.embed(pack["joint"]), match_mask(pack["joint"], "CLR"))
    close(states[np.concatenate(slots_of(pack, case.examples("batch0")))], case.case["CLR/hidden"][case.real("CLR")])
    close(trunk.pool(states[pack["joint"]["first"][pack["real"]]]), case.case["CLR/pooled"])
    case.check_gradients("CLR", case.plain, pack)


@pytest.mark.parametrize("key", ["mlp", "mse"])
def test_other_classifiers_import(cases, key, tmp_path):
    case = cases("retrieval")
    folder = shutil.copytree(case.checkpoint, tmp_path / key, ignore=shutil.ignore_patterns("pytorch_model.bin"))
    folder.chmod(0o755)
    stored = safetensors.numpy.load_file(case.folder / "weights.safetensors")
    trunk = {name: tensor for name, tensor in stored.items() if not name.startswith("classifier.")}
    safetensors.numpy.save_file(trunk | case.under(f"{key}/param/"), folder / "model.safetensors")
    assert (
        OSCAR.config_of(load_model(str(folder), catalogue.families()).card).classifier != case.model.config.classifier
    )
    check_classifier(case, key, case.recipe({"init": str(folder)}, new_run=True))


def recorded_recalls(case, key):
    """Return the recorded recalls, without a fault of the original's.

    It gives a list of c that lacks the image's captions the rank c, and so finds it in any deeper top.
    """
    if key != "rerank":
        return case.meta["eval"][key]
    size, recalls = case.case["rerank/scores"].shape[1], case.meta["eval"][key]["i2t_retrieval"]
    lacking = np.mean(case.case["rerank/i2t_ranks"] == size)
    return {"i2t_retrieval": {f"R@{k}": recalls[f"R@{k}"] - lacking * (k > size) for k in DEPTHS}}


def check_recalls(figures, expected, prefix=""):
    directions = [direction for direction in WAYS if f"{direction}_retrieval" in expected]
    assert directions
    for direction in directions:
        recalls = expected[f"{direction}_retrieval"]
        close([figures[f"{prefix}{WAYS[direction]}_r{k}"] for k in DEPTHS], [100 * recalls[f"R@{k}"] for k in DEPTHS])


@pytest.mark.parametrize("key", ["cross", "subset", "rank"])
def test_cross_ranks(cases, key):
    case = cases("retrieval")
    scores_NM = case.case[f"{key}/scores"].T
    captions, images = scores_NM.shape
    relevance = Relevance(np.arange(images).repeat(captions // images), images)
    standings = matrix_standings(scores_NM, relevance, np.arange(captions), np.arange(images))
    for theirs, ours in WAYS.items():
        np.testing.assert_array_equal(standings[ours].ahead, case.case[f"{key}/{theirs}_ranks"])
    check_recalls(recall_figures(standings), case.meta["eval"][key])


@pytest.mark.parametrize("key", ["cross", "subset"])
def test_cross_scores(cases, key):
    case, data = cases("retrieval"), cases("retrieval").selection("test")
    expected_MN = case.case[f"{key}/scores"]
    image_M = np.arange(len(data.pairs.region_counts))
    if key == "subset":
        image_M = retrieval.listed_images(data, next(case.data.glob("test_img_keys*")))
    caption_N = retrieval.first_captions(data, image_M, expected_MN.shape[1] // len(expected_MN))
    scores_NM = case.plain.pair_scorer(data).matrix(runner_of(case.weights), caption_N, image_M)
    close(jax.nn.sigmoid(scores_NM.T), expected_MN)
    if key == "cross":
        flat = read_torch_file(next(case.folder.glob("expected/*.results.pt")))
        close(jax.nn.sigmoid(scores_NM.T).ravel(), [flat[number] for number in range(len(flat))])


def test_candidate_lists(cases):
    case, data = cases("retrieval"), cases("retrieval").selection("minival")
    expected_MK, image_M = case.case["rerank/scores"], np.arange(len(data.pairs.region_counts))
    caption_MK = retrieval.listed_captions(
        data, next(case.data.glob("minival_caption_index*")), image_M, expected_MK.shape[1]
    )
    scores_MK = retrieval.list_scores(runner_of(case.weights), case.plain.pair_scorer(data), image_M, caption_MK)
    close(jax.nn.sigmoid(scores_MK), expected_MK)
    own_MK = data.pairs.caption_images[caption_MK] == image_M[:, None]
    ranks_M = Standing.of(expected_MK, own_MK).expected_ranks()
    np.testing.assert_array_equal(ranks_M, case.case["rerank/i2t_ranks"])
    figures = candidate_figures("image_to_text", expected_MK, data, caption_MK, image_M[:, None])
    check_recalls(figures, recorded_recalls(case, "rerank"), "candidates/")


@pytest.mark.slow
@pytest.mark.parametrize("key", ["subset", "rerank"])
def test_evaluating_the_retrieval_checkpoint(cases, key, tmp_path):
    case, (images, columns) = cases("retrieval"), cases("retrieval").case[f"{key}/scores"].shape
    if key == "subset":
        flags = {
            "eval_img_keys_file": next(case.data.glob("test_img_keys*")).name,
            "num_captions_per_img_val": columns // images,
        }
    else:
        lists = next(case.data.glob("minival_caption_index*")).name
        flags = {"eval_split": "minival", "eval_caption_index_file": lists, "num_captions_per_img_val": columns}
    figures = evaluated(case, "oscar_retrieval", tmp_path, **flags)
    check_recalls(figures, recorded_recalls(case, key), "candidates/" if key == "rerank" else "")
