"""CLIP4MC, MineCLIP and CLIP against what the original PyTorch code recorded."""

import dataclasses
import functools
import json

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.parity.recorded import Recording, base_settings, close, start_training
from vlp_jax import catalogue
from vlp_jax.backbones.clip.config import TowerConfig
from vlp_jax.backbones.clip.model import TowerState
from vlp_jax.backbones.clip.weights import POSITIONS, with_grid
from vlp_jax.data.clips.opening import open_clips
from vlp_jax.data.packing import pad
from vlp_jax.data.tokenizers.clip_pairs import clip_pairs_from_merges
from vlp_jax.metrics.relevance import Relevance
from vlp_jax.nn.parameters import complete, shapes_of
from vlp_jax.recipes.clip4mc.evaluation import video_text_figures
from vlp_jax.recipes.clip4mc.model import Clip4mc, Clip4mcConfig, TemporalConfig
from vlp_jax.recipes.clip4mc.objectives import VideoText, floored_cross_entropy
from vlp_jax.recipes.clip4mc.recipe import Clip4mcRecipe, video_text_rule
from vlp_jax.recipes.clip4mc.settings import Swap
from vlp_jax.recipes.clip4mc.weights import key_table, video_config
from vlp_jax.train.distributed.mesh import make_mesh, shard_packs
from vlp_jax.train.optimizers import make_schedule, trainable_rules
from vlp_jax.train.pack_runner import means
from vlp_jax.train.recipe import bound
from vlp_jax.train.step import Stepper
from vlp_jax.weights.convert import Hints, convert
from vlp_jax.weights.tables import export_tensors
from vlp_jax.weights.torch_files import read_tensors

roughly = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-5)
MEAN, STD = np.float32([0.3331, 0.3245, 0.3051]), np.float32([0.2439, 0.2493, 0.2873])
DECAYS = {"warmup_cosine": "whole_cosine", "warmup_constant": "constant", "warmup_linear": "linear"}
UNFROZEN = {"video_freeze_layer": 0, "text_freeze_layer": 0}


@pytest.fixture(scope="module")
def recording(golden):
    return functools.cache(lambda name: Recording(golden / "clip4mc" / name))


@pytest.fixture(scope="module")
def imported(recording, tmp_path_factory):
    """Converts a file to a model and weights, with the heads and the picture's size, which such files do not hold."""

    def make(case, file):
        stated = recording(case).meta["config"]
        config = tmp_path_factory.mktemp("config") / "config.json"
        config.write_text(json.dumps({"image_size": stated["image_size"]}))
        hints = Hints(model_config=config, heads=(stated["vision_heads"], stated["text_heads"]))
        model = convert(str(recording(case).folder / file), catalogue.families(), hints)
        assert model.card.kind == "clip4mc"
        return Clip4mc(video_config(model.card)), model.weights

    return make


def frames_of(video_BTCHW):
    """Return the values up to 255 that normalise to a recorded input."""
    return 255 * (np.moveaxis(video_BTCHW, 2, -1) * STD + MEAN)


def packs_of(batch, count=1, draws=None):
    """Return the batch in `count` packs, each with a spare row."""
    rows = len(batch["text"])
    whole = {
        "frames": frames_of(batch["video"]),
        "ids": batch["text"].astype(np.int32),
        "clip": np.arange(1, rows + 1, dtype=np.int32),
        "entity_size": batch["size"].max(1) if "size" in batch else np.ones(rows, np.float32),
        "swap_draw": np.zeros((rows, 2), np.float32) if draws is None else draws.T,
        "target_draw": np.zeros((rows, 2), np.float32),
    }
    parts = np.array_split(np.arange(rows), count)
    return [{key: pad(a[part], len(parts[0]) + 1, a.dtype) for key, a in whole.items()} for part in parts]


def settings_of(run):
    """Return the base preset, with the flags of a recorded run."""
    keys = {
        "lr": "optimizer.learning_rate",
        "layer_wise_lr_decay": "optimizer.layer_decay",
        "weight_decay": "optimizer.weight_decay",
        "warmup_proportion": "optimizer.warmup_fraction",
        "max_grad_norm": "optimizer.clip_tensor_norm",
        "t_total": "steps",
    } | {key: key for key in UNFROZEN}
    flags = {keys[name]: value for name, value in run.items() if name in keys}
    flags["optimizer.decay"] = DECAYS[run.get("schedule_name", "warmup_cosine")]
    return base_settings("clip4mc", flags)


def swap_of(recording, loss):
    stated = recording.meta.get("swap")
    return (
        Swap(threshold=stated["size_threshold"], most=stated["max_swap_prob"], target="first")
        if loss == "swap"
        else None
    )


def start(model, weights, swap, settings, devices=1):
    rule = functools.partial(video_text_rule, config=model.config, settings=settings)
    return start_training(model, weights, rule, {"loss": VideoText(model, swap).objective()}, settings, devices)


def gradients(model, weights, swap, settings, packs, devices=1):
    stepper, state, mesh = start(model, weights, swap, settings, devices)
    grads, outcome = jax.device_get(
        jax.jit(functools.partial(stepper.gradients, "loss"))(state, shard_packs(packs, mesh))
    )
    return grads, means(outcome)


def outputs(model, weights, frames_BTHWC, ids_BL):
    @jax.jit
    def run(weights):
        own = bound(model, weights, None)
        features = own.frame_features(frames_BTHWC)
        video, text = own.video_vectors(features), own.text_vectors(TowerState.of_texts(ids_BL))
        return {f"{name}_embedding": vector for name, vector in own.branches(features).items()} | {
            "frame_features": features,
            "temporal_pooled": own.pooled(features),
            "video_adapted": own.video_adapter(own.pooled(features)),
            "eval_video_features": own.scale() * video,
            "text_features": own.text(TowerState.of_texts(ids_BL)).states,
            "text_embedding": text,
            "cosines": video @ text.T,
            "logits": own.scale() * video @ text.T,
        }

    return run(weights)


def test_outputs(recording, imported):
    case = recording("model").case
    found = outputs(*imported("model", "pytorch_model.bin.0"), frames_of(case["video"]), case["text"])
    video = ("frame_features", "temporal_pooled", "video_adapted", "video_embedding", "eval_video_features")
    for name in (*video, "text_features", "text_embedding", "logits"):
        close(found[name], case[name], err_msg=name)


@pytest.mark.parametrize(("case", "file"), [("model", "pytorch_model.bin.0"), ("motion_2023", "CLIP4MC.pt")])
def test_a_round_trip_is_exact(recording, imported, case, file):
    model, weights = imported(case, file)
    np.testing.assert_equal(
        export_tensors(weights, key_table(model.config)), read_tensors(recording(case).folder / file)
    )
    np.testing.assert_equal(weights, imported(case, "weights.safetensors")[1])


@pytest.mark.parametrize("loss", ["plain", "swap"])
def test_gradients(recording, imported, loss):
    recorded, (model, weights) = recording("model"), imported("model", "weights.safetensors")
    packs = packs_of(recorded.case, draws=recorded.case["swap/uniform"])
    grads, figures = gradients(model, weights, swap_of(recorded, loss), settings_of(UNFROZEN), packs)
    close(figures["loss"], recorded.case[f"{loss}/loss"])
    if loss == "swap":
        targets = recorded.case["swap/target"]
        close(figures["swapped"], (targets != np.arange(targets.shape[1])).mean())
    grads = export_tensors(grads, key_table(model.config))
    assert grads.keys() == recorded.under(f"{loss}/grad_norm/").keys()
    for name, norm in recorded.under(f"{loss}/grad_norm/").items():
        roughly(np.linalg.norm(grads[name]), norm, err_msg=name)
    for name, gradient in recorded.under(f"{loss}/grad/").items():
        close(grads[name], gradient, err_msg=name)


@pytest.mark.slow
def test_the_gradient_on_four_devices_and_with_caching_equals_that_of_one_pack(recording, imported):
    recorded, (model, weights) = recording("model"), imported("model", "weights.safetensors")
    settings, rows = settings_of(recorded.meta["trajectories"]["swap"]), len(recorded.case["text"])

    def gradient_of(pack_count, devices):
        packs = packs_of(recorded.case, pack_count, recorded.case["swap/uniform"])
        grads, figures = gradients(model, weights, swap_of(recorded, "swap"), settings, packs, devices)
        close(figures["loss"], recorded.case["swap/loss"])
        return grads

    expected = gradient_of(1, devices=1)
    assert any(gradient.any() for gradient in expected.values())
    for pack_count in (min(4, rows), rows):
        jax.tree.map(close, gradient_of(pack_count, devices=4), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "packs", "devices"), [("plain", 1, 1), ("swap", 3, 2), ("clamp", 2, 1)])
def test_trajectories(recording, imported, name, packs, devices):
    recorded, (model, stored) = recording("model"), imported("model", "weights.safetensors")
    trajectory = Recording(recorded.folder, "trajectory.safetensors")
    run, steps = recorded.meta["trajectories"][name], trajectory.case
    batches = [recorded.case, *({k: steps[f"batch{i}/{k}"] for k in ("text", "size", "video")} for i in (1, 2))]
    weights = stored | {"logit_scale": np.float32(run.get("initial_logit_scale", stored["logit_scale"]))}
    stepper, state, mesh = start(model, weights, swap_of(recorded, run["loss"]), settings_of(run), devices)
    for step, loss in enumerate(steps[f"{name}/loss"]):
        dealt = shard_packs(packs_of(batches[step % 3], packs, steps["swap/uniform"][step]), mesh)
        state, report = stepper.steps["loss"](state, dealt)
        roughly(means(report.outcome)["loss"], loss)
        close(report.rate, steps[f"{name}/lr"][step], atol=1e-9)
        roughly(report.grad_norm, steps[f"{name}/grad_norm"][step])
        close(state.params["logit_scale"], steps[f"{name}/logit_scale"][step])

    first, final = (export_tensors(one, key_table(model.config)) for one in (stored, jax.device_get(state.params)))
    changes = trajectory.under(f"{name}/delta_norm/")
    assert final.keys() == changes.keys()
    for key, norm in changes.items():
        roughly(np.linalg.norm(final[key] - first[key]), norm, err_msg=key)
    for key, tensor in trajectory.under(f"{name}/final/").items():
        close(final[key], tensor, err_msg=key)


def check_rates(model, settings, path):
    expected, shapes = json.loads(path.read_text()), shapes_of(model)
    rules = {path: video_text_rule(path, model.config, settings) for path in shapes}
    optimizer, table = settings.optimizer, key_table(model.config)
    stepper = Stepper({}, rules, settings, make_mesh(1))
    moments = jax.eval_shape(stepper.initial_state, shapes).moments
    assert moments.first.keys() == moments.second.keys() == trainable_rules(rules, optimizer).keys()
    assert {entry.theirs for entry in table} == expected.keys()
    for entry in table:
        own, rule, trained = expected[entry.theirs], rules[entry.ours], entry.ours in moments.first
        assert trained == own["trainable"], entry.theirs
        assert shapes[entry.ours].size * entry.part[1] == np.prod(own["shape"])
        rate = optimizer.learning_rate * optimizer.layer_decay ** (rule.top - rule.layer)
        assert trained * rate == pytest.approx(own["lr"]), entry.theirs
        assert trained * rule.decayed * optimizer.weight_decay == own["weight_decay"]


@pytest.mark.parametrize("name", ["plain", "clamp"])
def test_each_parameter_has_its_rate_and_a_frozen_one_has_no_state(recording, imported, name):
    recorded, (model, _) = recording("model"), imported("model", "weights.safetensors")
    check_rates(model, settings_of(recorded.meta["trajectories"][name]), recorded.folder / f"param_table_{name}.json")


def test_the_rates_at_full_size(recording):
    towers = TowerConfig(768, 12, 12, 3072), TowerConfig(512, 12, 8, 2048)
    model = Clip4mc(Clip4mcConfig(*towers, 512, 16, (10, 16), 49408, temporal=TemporalConfig(), video_adapter=2))
    recorded = recording("functions")
    check_rates(
        model, settings_of(recorded.meta["param_table_full_size"]), recorded.folder / "param_table_full_size.json"
    )


def test_the_loss_has_its_floor(recording):
    case = recording("functions").case
    loss = jax.value_and_grad(lambda logits: floored_cross_entropy(logits, np.arange(len(logits))).mean())
    for found, name in zip(loss(case["loss/logits"]), ("value", "grad"), strict=True):
        close(found, case[f"loss/{name}"])


@pytest.mark.parametrize("name", DECAYS)
def test_schedules(recording, name):
    recorded = recording("functions")
    settings = settings_of(recorded.meta["schedule"] | {"schedule_name": name, "lr": 1.0})
    rates = make_schedule(settings.optimizer, settings.steps)(recorded.case["schedule/step"].astype(np.int32) + 1)
    close(np.maximum(rates, 0), recorded.case[f"schedule/{name}"], atol=1e-6)


@pytest.mark.parametrize("name", ["distinct", "ties", "constant"])
def test_metrics(recording, name):
    scores = recording("functions").case[f"metrics/{name}"]
    relevance = Relevance(np.arange(len(scores)), len(scores))
    found = video_text_figures(np.eye(len(scores), dtype=scores.dtype), scores, relevance, ties="repeated")
    for way, theirs in (("video_to_text", "v2t"), ("text_to_video", "t2v")):
        for key, value in recording("functions").meta["metrics"][name][theirs].items():
            own = {"MedianR": "median_rank", "MeanR": "mean_rank"}.get(key, key.lower())
            assert found[f"{way}_{own}"] == pytest.approx(value)


def test_positions_are_resampled_as_in_pytorch(recording):
    recorded = recording("functions")
    table, grids = recorded.case["resize/input"], recorded.meta["resize"]
    found = with_grid({POSITIONS: np.concatenate([table[:1], table])}, grids["old_grid"], grids["new_grid"])
    close(found[POSITIONS], np.concatenate([table[:1], recorded.case["resize/output"]]))


def features(config, weights, case, key):
    @jax.jit
    def run(weights):
        own = bound(Clip4mc(config), weights, None)
        image, text = TowerState.of_images(np.moveaxis(case[key], 1, -1)), TowerState.of_texts(case["text"])
        return own.image(image).states, own.text(text).states, own.scale()

    return run(weights)


@pytest.mark.parametrize("case", ["clip_openai", "clip_hf", "clip_open_clip"])
def test_clips_own_containers(recording, case):
    recorded = recording(case)
    model = convert(
        str(recorded.folder if case == "clip_hf" else next(recorded.folder.glob("*.pt"))), catalogue.families(), Hints()
    )
    assert (model.card.kind, model.card.heads_assumed) == ("clip", False)
    image, text, scale = features(video_config(model.card), model.weights, recorded.case, "image")
    close(image, recorded.case["image_features"])
    close(text, recorded.case["text_features"])
    image, text = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (image, text))
    close(scale * image @ text.T, recorded.case["logits"])


def test_a_run_starts_from_clip_as_the_original_does(recording, make_clips, tiny_settings):
    recorded = recording("clip_openai")
    data = make_clips(size=tuple(recorded.meta["config"]["image_size"]))
    model = Clip4mcRecipe.starting_model(
        tiny_settings({"init": str(next(recorded.folder.glob("*.pt"))), "data.path": data}, "clip4mc")
    )
    config = video_config(model.card)
    params = complete(Clip4mc(config), model.weights, 0)
    close(params[POSITIONS], recorded.case["imported/vit.pos_embed"])
    close(params["logit_scale"], recorded.case["imported/logit_scale"])
    close(features(config, params, recorded.case, "imported/image")[0], recorded.case["imported/image_features"])


@pytest.mark.parametrize("pooling", ["attn", "avg"])
def test_official_mineclip(recording, imported, pooling):
    recorded = recording("mineclip_official")
    frames = np.moveaxis(recorded.case["video_uint8"], 2, -1)
    found = outputs(*imported("mineclip_official", f"{pooling}.pth"), frames, recorded.case["text"])
    for name, expected in recorded.under(f"{pooling}/").items():
        close(found[name], expected, err_msg=name)


def test_the_rekeyed_copy_of_mineclip_is_the_same_model(recording, imported, tmp_path):
    renames = {
        "clip_model.vision_model.": "image_encoder.",
        "clip_model.text_model.": "text_encoder.",
        "clip_model.logit_scale": "logit_scale",
        "temporal_encoder.attn.": "temporal_encoder.",
        "reward_head.video_adapter.3": "reward_adapter.video_adapter.2",
        "reward_head.video_adapter.0": "reward_adapter.video_adapter.0",
        "reward_head.video_residual": "reward_adapter.video_residual",
    }
    tensors = {
        new + name.removeprefix(f"model.{old}"): tensor.copy()
        for name, tensor in read_tensors(recording("mineclip_official").folder / "attn.pth").items()
        for old, new in renames.items()
        if name.startswith(f"model.{old}")
    }
    save_file(tensors, tmp_path / "adjust.pth")
    np.testing.assert_equal(*(imported("mineclip_official", f)[1] for f in (tmp_path / "adjust.pth", "attn.pth")))


@pytest.mark.slow
@pytest.mark.parametrize("motion", ["full", "simple"])
def test_the_motion_model_of_2023(recording, imported, motion, tmp_path):
    recorded, file = recording("motion_2023"), "CLIP4MC.pt"
    if motion == "simple":
        tensors = read_tensors(recorded.folder / file).items()
        kept = {k: v.copy() for k, v in tensors if not k.startswith(("temporal_encoder2.", "trans_layernorm."))}
        save_file(kept, file := tmp_path / "simple.pt")
    model, weights = imported("motion_2023", file)
    assert model.config.motion == motion
    found = outputs(model, weights, frames_of(recorded.case["video"]), recorded.case["text"])
    for name in ("video_embedding", "text_embedding"):
        close(found[name], recorded.case[name])
    close(found["motion_embedding"], recorded.case[f"{motion}/motion_embedding"])
    close(found["logits" if motion == "full" else "cosines"], recorded.case[f"{motion}/eval_similarity"])

    grads, figures = gradients(model, weights, None, settings_of(UNFROZEN), packs_of(recorded.case))
    close(figures["loss"], recorded.case[f"{motion}/loss"])
    grads, norms = export_tensors(grads, key_table(model.config)), recorded.under(f"{motion}/grad_norm/")
    for name, norm in norms.items():
        roughly(np.linalg.norm(grads[name]), norm, err_msg=name)


def test_the_originals_pickles_and_crops(recording):
    recorded, tower = recording("data"), TowerConfig(1, 1, 1, 1)
    data = open_clips(str(recorded.folder / "log.json"), "bgr")
    config = Clip4mcConfig(tower, tower, 1, 1, tuple(recorded.meta["image_size"]), 1, normalisation="minecraft")
    seen = []
    for clips in map(data.split, data.splits):
        for number, name in enumerate(clips.names()):
            expected, ids = recorded.under(f"{name}/"), clips.tokens(None, 77)["ids"][number]
            np.testing.assert_equal(ids[: ids.argmax() + 1], expected["tokens"][: expected["tokens"].argmax() + 1])
            assert clips.entity_sizes[number] == expected["size"].max()
            crop = expected["crop"][None].astype(np.int32) if "crop" in expected else None
            pixels = Clip4mc(config).pictures(clips.frames(number, 16)[None], crop).states
            levels = np.abs(pixels - np.moveaxis(expected["video"][:16], 1, -1)) * 255 * STD
            assert levels.max() < (0.01 if crop is None else 1.01) and levels.mean() < 0.01
            seen.append(name)
    assert sorted(seen) == sorted(recorded.meta["captions"])


def test_tokens(golden):
    cases = json.loads((golden / "clip4mc" / "tokenizer" / "cases.json").read_text())
    ranks, *pairs = zip(*cases["merges_subset"], strict=True)
    few = clip_pairs_from_merges(list(zip(*pairs, strict=True)), "the subset")
    real_ids = [*range(512), *(512 + rank for rank in ranks), 49406, 49407]
    for sentence in cases["sentences"]:
        (ids,) = few.encode([sentence["text"]], len(sentence["ids"]))
        assert pad([real_ids[i] for i in ids], len(sentence["ids"]), int).tolist() == sentence["ids"], sentence["text"]


@pytest.mark.torch
def test_a_full_size_vit_b_16_gives_the_features_of_transformers(tmp_path):
    import torch
    from transformers import CLIPConfig, CLIPModel

    torch.manual_seed(0)
    theirs, rng = CLIPModel(CLIPConfig(vision_config={"patch_size": 16})).eval(), np.random.default_rng(0)
    case = {"image": rng.standard_normal((2, 3, 224, 224), np.float32), "text": rng.integers(49406, size=(3, 77))}
    case["text"][[0, 1, 2], [5, 30, 76]] = 49407
    with torch.no_grad():
        for parameter in theirs.parameters():  # Or biases and norms would not matter.
            parameter += 0.02 * torch.randn_like(parameter)
        expected = theirs(torch.from_numpy(case["text"]), torch.from_numpy(case["image"]))
    theirs.save_pretrained(tmp_path)
    clip_pairs_from_merges([], "").save(tmp_path)  # so that no tokeniser is looked for on the hub

    model = convert(str(tmp_path), catalogue.families(), Hints())
    config = video_config(model.card)
    assert dataclasses.astuple(config.image)[:4] == (768, 12, 12, 3072) and config.grid == (14, 14)
    *found, scale = features(config, model.weights, case, "image")
    image, text = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in found)
    close(image, expected.image_embeds, atol=1e-5)
    close(text, expected.text_embeds, atol=1e-5)
    close(scale * image @ text.T, expected.logits_per_image)
