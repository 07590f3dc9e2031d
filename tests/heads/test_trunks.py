"""A head of one's own on each family of pretrained models."""

import functools
import json
import signal
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import vlp_jax
from tests.cases import in_turn
from tests.heads.own_heads import Classifier, Everything, fit, validation_inputs
from tests.train.runs import entries, outputs, signalled, without_timings
from vlp_jax import catalogue
from vlp_jax.backbones.bert.model import Bert
from vlp_jax.backbones.bert.weights import BERT
from vlp_jax.heads.model import HEAD, PREFIX
from vlp_jax.nn.parameters import variables
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.train.recipe import layer_number

DUAL = ["lightningdot", "clip", "siglip", "clip4mc"]
FAMILIES = ["uniter", "oscar", *DUAL]
CASES = [
    *((family, "both") for family in FAMILIES),
    ("roberta", "text"),
    *(
        (family, inputs)
        for family in ("uniter", "oscar", "lightningdot", "clip", "clip4mc")
        for inputs in ("text", "pictures")
    ),
]
ALWAYS = [("oscar", "both"), ("lightningdot", "both"), ("siglip", "both")]
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=2e-5)


def weights(name):
    return load_model(str(name), [HEAD, *catalogue.families()]).weights


@pytest.fixture(scope="module")
def probed(pretrained, tmp_path_factory):
    """Trains `Everything` on a frozen trunk, and applies the loaded model to the inputs of val."""

    @functools.cache
    def make(family, inputs="both"):
        start, folder = pretrained(family), tmp_path_factory.mktemp("probe")
        scores = fit(Everything, start, folder / "run", {"freeze_trunk": True, "model.inputs": inputs, "steps": 2})
        stored = load_model(start.model, catalogue.families())
        texts, images = validation_inputs(family, start.data, stored.card.tokenizer, folder)
        given = {"both": {"texts": texts, "images": images}, "text": {"texts": texts}, "pictures": {"images": images}}
        model = vlp_jax.load(folder / "run", head=Everything)
        found = model(**given[inputs])
        return SimpleNamespace(
            start=start, stored=stored, run=folder / "run", scores=scores, model=model, given=given[inputs], found=found
        )

    return make


@pytest.mark.parametrize(("family", "inputs"), in_turn([case for case in CASES if case[0] in DUAL], always=ALWAYS))
def test_a_dual_encoder_gives_the_head_its_own_vectors(family, inputs, probed):
    probe = probed(family, inputs)
    encoder = vlp_jax.load(probe.start.model)
    vectors = {}
    if inputs != "pictures":
        vectors["text"] = encoder.embed_texts(probe.given["texts"])
    if inputs != "text":
        vectors["image"] = encoder.embed_media(probe.given["images"])
    for name, expected in vectors.items():
        close(probe.found[name], expected)
    close(probe.found["pooled"], np.concatenate(list(vectors.values()), 1))
    assert family != "lightningdot" or encoder.config.shortcut


@pytest.mark.parametrize(("family", "head"), [("uniter", "rank_head"), ("oscar", "match_head/output")])
def test_a_cross_encoder_gives_the_head_what_its_own_head_reads(family, head, probed):
    probe = probed(family)
    logits = probe.found["pooled"] @ probe.stored.weights[f"{head}/kernel"] + probe.stored.weights[f"{head}/bias"]
    score = logits[:, 0] if family == "uniter" else logits[:, 1] - logits[:, 0]
    close(score, vlp_jax.load(probe.start.model).logits(**probe.given))
    assert probe.found["region_count"][:, 0].tolist() == list(map(len, probe.given["images"]))
    close(probe.found["image"], probe.found["region_mean"])


def test_a_text_encoder_gives_the_head_its_states(probed):
    probe = probed("roberta", "text")
    card, tokenizer = probe.stored.card, probe.stored.card.tokenizer
    params = variables({path.removeprefix("trunk/"): weight for path, weight in probe.stored.weights.items()})
    ids = np.array([tokenizer.cls_id, *tokenizer.encoder()(probe.given["texts"])[3], tokenizer.sep_id])
    states = Bert(BERT.config_of(card)).apply(params, ids, np.arange(len(ids)), np.ones((1, len(ids)), int))
    close(probe.found["text"][3], states.mean(0))
    assert probe.found["token_count"][3] == len(ids)
    assert "has no pooler" in (probe.run / "log.txt").read_text()


@pytest.mark.parametrize(("family", "inputs"), in_turn(CASES, always=ALWAYS))
def test_the_loaded_model_reproduces_the_evaluation_packed_or_alone(family, inputs, probed):
    probe = probed(family, inputs)
    (file,) = (probe.run / "predictions").rglob("*.jsonl")
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    # With pictures alone, each is scored once, and the caller has given it once for each of its texts.
    firsts = np.sort(np.unique(probe.found["pooled"].round(3), axis=0, return_index=True)[1])
    found = jax.tree.map(lambda array: array[firsts], probe.found) if inputs == "pictures" else probe.found
    for name, array in found.items():
        close(array, [row["output"][name] for row in rows])
    lengths = np.array([1 + len(row["text"]) for row in rows])
    expected = {"loss": np.mean((found["guess"] / lengths - 1) ** 2), "worst": np.abs(found["guess"] - lengths).max()}
    assert probe.scores["val"] == pytest.approx(expected, rel=1e-4)
    assert entries(probe.run)[-1]["train/skipped_steps"] == 0

    alone = probe.model(**{name: values[4:5] for name, values in probe.given.items()})
    jax.tree.map(lambda one, packed: close(one[0], packed[4]), alone, probe.found)


@pytest.mark.parametrize("family", ["lightningdot", "siglip"])
def test_one_text_goes_with_every_picture_and_no_input_gives_no_rows(family, probed):
    probe = probed(family)
    texts, images = probe.given.values()
    found = probe.model(texts[:1], images)
    close(found["image"], probe.found["image"])
    close(found["text"], probe.found["text"][[0] * len(images)])
    assert probe.model([], [])["text"].shape == (0, found["text"].shape[1])
    with pytest.raises(vlp_jax.UserError, match="There are 2 texts and 3 images"):
        probe.model(texts[:2], images[:3])
    with pytest.raises(vlp_jax.UserError, match=r"Call model\(texts, images\)"):
        probe.model(texts)
    with pytest.raises(vlp_jax.UserError, match="The texts are one str"):
        probe.model(texts[0], images)


def test_a_run_keeps_only_the_tower_that_it_reads(probed):
    assert {path.partition("/")[0] for path in weights(probed("clip", "pictures").run)} == {"image", "own_head"}


@pytest.mark.parametrize("family", in_turn(FAMILIES, always=["uniter"]))
def test_frozen_layers_stay_and_the_others_move_at_their_decayed_rate(family, pretrained, tmp_path):
    """Adam's first update moves each element by its rate, whatever its gradient."""
    start = pretrained(family)
    optimizer = {"name": "adam", "decay": "constant", "weight_decay": 0, "eps": 1e-12, "layer_decay": 0.5}
    optimizer |= {"freeze_below": 1, "freeze": "*/ffn_in"}
    fit(Classifier, start, tmp_path, {"steps": 1, "optimizer": optimizer, "best.from_start": True})
    before, after = weights(f"{tmp_path}@0"), weights(f"{tmp_path}@1")
    original = weights(start.model)
    moved = {path: np.abs(after[path] - before[path]).max() / 0.01 for path in after}
    for path in after:
        if path.startswith(PREFIX):
            assert moved[path] == pytest.approx(1, rel=1e-3), path
            continue
        np.testing.assert_array_equal(before[path], original[path])
        tower = path.rpartition("layer_")[0]
        if (layer_number(path, 9) == 0 and not path.startswith("shortcut")) or "/ffn_in/" in path:
            assert moved[path] == 0, path
        elif path.endswith("ffn_out/kernel") and tower and not path.startswith("temporal"):
            blocks = sum(other.startswith(tower + "layer_") and other.endswith("ffn_out/kernel") for other in after)
            above = {"text/": 1, "image/": 2}[tower] if family == "clip4mc" else 0  # adapters, the temporal encoder
            assert moved[path] == pytest.approx(0.5 ** (blocks + 1 + above - layer_number(path, blocks)), rel=1e-3)
    assert all(moved[path] == 0 for path in after if "fixed_" in path)
    assert sum(path.endswith("ffn_out/kernel") and moved[path] > 0 for path in after) >= 1


@pytest.mark.slow
@pytest.mark.parametrize("family", in_turn(FAMILIES, always=["lightningdot"]))
def test_a_resumed_run_equals_an_unbroken_one(family, pretrained, tmp_path, request):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    train = functools.partial(fit, Classifier, pretrained(family), overrides={"optimizer.freeze_below": 1})
    expected = train(tmp_path / "whole")
    with signalled(2, signal.SIGINT), pytest.raises(KeyboardInterrupt):
        train(tmp_path / "cut")
    assert train(tmp_path / "cut") == expected
    assert "Resuming" in (tmp_path / "cut/log.txt").read_text()
    jax.tree.map(np.testing.assert_array_equal, weights(tmp_path / "cut"), weights(tmp_path / "whole"))
    assert without_timings(tmp_path / "cut") == without_timings(tmp_path / "whole")
    assert outputs(tmp_path / "cut") == outputs(tmp_path / "whole")
    assert train(tmp_path / "cut", call=vlp_jax.evaluate) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "head"), in_turn([("uniter", Everything), ("clip", Classifier)], always=[("uniter", Everything)])
)
def test_several_devices_train_as_one_does(family, head, pretrained, tmp_path):
    """The fourth device gets an empty pack."""
    settings = {"packs_per_step": 3, "steps": 2, "optimizer.eps": 1e-3}
    one = fit(head, pretrained(family), tmp_path / "one", settings)
    four = fit(head, pretrained(family), tmp_path / "four", settings | {"fsdp": True, "remat": True}, devices=4)
    assert four["val"] == pytest.approx(one["val"], rel=1e-3)
    assert entries(tmp_path / "four")[-1]["train/skipped_steps"] == 0
    jax.tree.map(close, weights(tmp_path / "four"), weights(tmp_path / "one"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "head", "frozen"),
    in_turn(
        [
            ("siglip", Classifier, {"freeze_trunk": True}),
            ("clip", Everything, {"freeze_trunk": True}),
            ("clip4mc", Everything, {"optimizer.freeze_below": 2}),
        ]
    ),
)
def test_cached_frozen_layers_score_as_the_whole_model(family, head, frozen, pretrained, tmp_path):
    settings = frozen | {"cache_frozen": True, "steps": 2}
    cached = fit(head, pretrained(family), tmp_path, settings)
    assert "Running the frozen layers once" in (tmp_path / "log.txt").read_text()
    whole = fit(head, pretrained(family), tmp_path / "again", {"init": str(tmp_path)}, call=vlp_jax.evaluate)
    assert whole["val"] == pytest.approx(cached["val"], rel=1e-4)
