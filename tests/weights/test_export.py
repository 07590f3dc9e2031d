"""Export gives the originals' files, and import takes them back."""

import dataclasses
import json
import shutil
import sys
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest
import yaml

from vlp_jax import catalogue
from vlp_jax.data.pickles import read_torch_file
from vlp_jax.errors import UserError
from vlp_jax.nn.parameters import variables
from vlp_jax.recipes.affection.settings import VARIANTS
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.weights.convert import Hints, convert
from vlp_jax.weights.export import export_to_folder
from vlp_jax.weights.family import family_named
from vlp_jax.weights.folder import read_model, save_model
from vlp_jax.weights.torch_files import read_tensors, read_wrapped

FILES = ("model.safetensors", "pytorch_model.bin")
# As the originals wrote them, in the layout that a model of ours also gets.
USUAL = [
    "affection/run-calo/ckpt/model_step_4.pt",
    "clip4mc/clip_hf/model.safetensors",
    "clip4mc/mineclip_official/avg.pth",
    "clip4mc/model/pytorch_model.bin.0",
    "clip4mc/motion_2023/CLIP4MC.pt",
    "lightningdot/checkpoints/biencoder.last.pt",
    "lightningdot/checkpoints/model_step_10.pt",
    "mabsa/checkpoint/finetuned_2022_legacy.bin.gz",
    "mabsa/checkpoint/pytorch_model.bin.gz",
    "oscar/caption/checkpoint-0-10/pytorch_model.bin",
    "oscar/caption_2020/checkpoint-0-10/pytorch_model.bin",
    "oscar/retrieval/checkpoint-0-10/pytorch_model.bin",
    "uniter/checkpoints/model_step_10.pt",
]
OTHERS = [
    "affection/run-slide/ckpt/model_step_4.pt",
    "clip4mc/clip_open_clip/epoch_1.pt",
    "clip4mc/clip_openai/ViT-tiny.pt",
    "clip4mc/mineclip_official/attn.pth",
    "lightningdot/checkpoints/bert_gamma_beta.pt",
    "lightningdot/checkpoints/uniter_bert_prefix.pt",
    "mabsa/bart/model.safetensors",
]
_RECORDINGS = (
    *("affection/backbone", "clip4mc/model", "clip4mc/motion_2023"),
    *("lightningdot/finetune", "lightningdot/pretrain", "mabsa", "oscar/caption", "oscar/caption_2020"),
    *("oscar/retrieval", "uniter/pretrain", "uniter/retrieval"),
)
RECORDED = [
    *(f"{folder}/weights.safetensors" for folder in _RECORDINGS),
    *("lightningdot/pretrain/weights_teacher.safetensors", "uniter/pretrain/weights_nce.safetensors"),
]
OF_VARIANTS = [f"affection/{name}/weights.safetensors" for name in VARIANTS]
# All that may pass through without being one of our parameters.
CARRIED = (
    *("position_ids", "enlarged_candidates", "loss_fct.weight", "decoder.mapping", "decoder.causal_masks"),
    *("input_resolution", "context_length", "vocab_size", "seq_relationship.weight", "seq_relationship.bias"),
)


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(found[name], tensor, err_msg=name, strict=True)


def described(card):
    return json.loads(json.dumps(card.as_json())), card.tokenizer


def as_the_original_reads(folder):
    """The model that the original's files hold, without our own."""
    (folder / "vlp_jax.json").unlink()
    return load_model(str(folder), catalogue.families())


def run(model, method):
    family = family_named(model.card.kind, catalogue.families())
    module = family.build(family.config_of(model.card))
    return jax.jit(lambda weights: module.apply(variables(weights), method=method))(model.weights)


def assert_computes_the_same(one, other, method):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-4), run(one, method), run(other, method))


def changed(folder, out, weights=(), **config):
    model = read_model(Path(folder))
    card = dataclasses.replace(model.card, config=model.card.config | config)
    save_model(dataclasses.replace(model, card=card, weights=model.weights | dict(weights)), out)
    return out


def test_every_golden_checkpoint_is_covered(golden):
    patterns = ("weights*.safetensors", "model.safetensors", "*.pt", "*.pth", "*.bin.*", "pytorch_model.bin")
    found = {str(path.relative_to(golden)) for pattern in patterns for path in golden.rglob(pattern)}
    checkpoints = {name for name in found if "/data/" not in name and "/expected/" not in name}
    runs = ("oscar/pretrain/", "oscar/vqa/", "oscar/gqa/", "uniter/answering/")  # Their recipes' tests export them.
    checkpoints = {name for name in checkpoints if not name.startswith(runs)}
    assert checkpoints == {*USUAL, *OTHERS, *RECORDED, *OF_VARIANTS}


@pytest.mark.parametrize("name", [*USUAL, *OTHERS, *slow(*RECORDED, *OF_VARIANTS)])
def test_import_then_export_is_exact(name, checkpoint, golden_model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    tensors, wrapper = read_wrapped(checkpoint(name))
    save_model(golden_model(name), tmp_path / "model")
    model = read_model(tmp_path / "model")
    assert not [name for name in model.origin.unused if not name.endswith(CARRIED)]
    out = tmp_path / "out"
    export_to_folder(name, model, out, catalogue.families(), None)
    for file in FILES:
        assert_same(read_tensors(out / file), tensors)
    assert read_wrapped(out / FILES[1])[1] == wrapper

    if name in USUAL:  # The table alone also gives it, as for a model that was trained.
        out = tmp_path / "usual"
        export_to_folder(name, dataclasses.replace(model, origin=None), out, catalogue.families(), None)
        found, found_wrapper = read_wrapped(out / FILES[1])
        assert_same(found, {n: t.astype(np.float32) if t.dtype == np.float16 else t for n, t in tensors.items()})
        assert found_wrapper == wrapper


@pytest.mark.parametrize("name", slow(*USUAL, *OTHERS))
def test_an_exported_checkpoint_imports_as_the_same_model(name, golden_model, tmp_path):
    model = golden_model(name)
    export_to_folder(name, model, tmp_path / "out", catalogue.families(), None)
    again = load_model(str(tmp_path / "out"), catalogue.families())
    assert described(again.card) == described(model.card)
    assert_same(again.weights, model.weights)


@pytest.mark.parametrize("case", ["caption", "caption_2020", "retrieval"])
def test_oscars_config_and_flags_are_the_originals(case, golden, export):
    source = golden / "oscar" / case / "checkpoint-0-10"
    out = export(source)
    assert {path.name for path in source.iterdir()} <= {path.name for path in out.iterdir()}
    for file in ("config.json", "special_tokens_map.json"):
        assert json.loads((source / file).read_text()).items() <= json.loads((out / file).read_text()).items()
    theirs, ours = (read_torch_file(folder / "training_args.bin") for folder in (source, out))
    restored = {"max_seq_length", "max_seq_a_length", "max_img_seq_length", "add_od_labels", "do_lower_case"}
    assert {key: ours[key] for key in restored & theirs.keys()} == {
        key: theirs[key] for key in restored & theirs.keys()
    }


def test_clip4mcs_config_has_the_originals_sizes(golden, export, tmp_path):
    stated = json.loads((golden / "clip4mc" / "model" / "meta.json").read_text())["config"]
    (tmp_path / "sizes.json").write_text(json.dumps({"image_size": stated["image_size"]}))
    hints = Hints(model_config=tmp_path / "sizes.json", heads=(stated["vision_heads"], stated["text_heads"]))
    save_model(
        convert(str(golden / "clip4mc" / "model" / "pytorch_model.bin.0"), catalogue.families(), hints),
        tmp_path / "model",
    )
    found = yaml.safe_load((export(tmp_path / "model") / "config.yaml").read_text())
    for section, side in (("vit_config", "vision"), ("gpt_config", "text")):
        assert all(found[section][size] == stated[f"{side}_{size}"] for size in ("width", "layers", "heads"))
    temporal = [found["temporal_encoder_config"][key] for key in ("depth", "num_heads", "max_seq_len")]
    assert temporal == [stated[f"temporal_{key}"] for key in ("depth", "heads", "max_len")]
    assert found["vit_config"]["image_resolution"] == stated["image_size"]


def test_tied_copies_that_disagree_go_back_as_they_were(golden, export, tmp_path):
    from safetensors.numpy import save_file

    tensors = dict(read_tensors(golden / "uniter" / "pretrain" / "weights.safetensors"))
    tensors["feat_regress.weight"] = tensors["feat_regress.weight"] + 1
    save_file(tensors, tmp_path / "in.safetensors")
    assert_same(read_tensors(export(tmp_path / "in.safetensors") / FILES[1]), tensors)


@pytest.mark.parametrize(
    "recipe",
    [
        "uniter_retrieval",
        *slow(*sorted(catalogue.recipes().keys() - {"pretrain", "retrieval", "uniter_retrieval"})),
    ],
)
def test_export_then_import_gives_the_same_model(recipe, shared_model, export):
    plain = {
        "oscar": {"model.standardise_features": False},
        "affection": {"model.variant": "compose-masked"},
        "clip4mc": {"model.normalisation": "minecraft"},
    }
    folder = shared_model(recipe, plain.get(recipe.partition("_")[0], {}))
    model, out = load_model(folder, catalogue.families()), export(folder)
    for file in FILES:
        again = load_model(str(out / file), catalogue.families())
        assert described(again.card) == described(model.card)
        assert_same(again.weights, model.weights)

    bare = as_the_original_reads(out)
    assert_same(bare.weights, model.weights)
    unsaid = ("idle_heads", "max_regions", "seconds")
    ours, theirs = ({k: v for k, v in described(m.card)[0]["config"].items() if k not in unsaid} for m in (model, bare))
    if recipe in ("uniter_vqa", "uniter_classify"):  # Those files have no head for regions, and name no loss or task.
        for config in (ours, theirs):
            config |= {"classes": None, "answering": config["answering"] | {"loss": None, "task": None}}
    assert theirs == ours


@pytest.fixture(scope="module")
def earlier_release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(Path(__file__).parents[1] / "stored" / "1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize(
    "name", ["run@2", *slow("run", "models/mabsa", "models/uniter", "models/affection", "models/oscar")]
)
def test_a_run_or_a_model_of_an_earlier_release_exports(name, earlier_release, export):
    stored = earlier_release / name
    model, again = (load_model(str(path), catalogue.families()) for path in (stored, export(stored)))
    assert model.step == {"run@2": 2, "run": 3}.get(name, 0)
    assert (again.card.features, again.card.tokenizer) == (model.card.features, model.card.tokenizer)
    folded = ("trunk/regions/", "image/trunk/embeddings/", "mlm_head/bias", "idioms")
    ours, theirs = ({p: w for p, w in m.weights.items() if not p.startswith(folded)} for m in (model, again))
    assert_same(theirs, ours)


def test_oscars_standardisation_is_folded_into_the_projection(shared_model, export, tmp_path):
    rng = np.random.default_rng(0)
    statistics = {f"trunk/regions/fixed_{name}": rng.uniform(0.2, 3, 20).astype("f4") for name in ("mean", "deviation")}
    folder = changed(
        shared_model("oscar_caption", {"model.standardise_features": True}), tmp_path / "model", statistics
    )
    model, out = read_model(folder), export(folder)
    assert described(load_model(str(out), catalogue.families()).card)[0]["config"] == model.card.config | {
        "standardised": False
    }
    features_TF, geometry_T7 = rng.uniform(0, 4, (5, 20)).astype("f4"), rng.random((5, 7), "f4")
    assert_computes_the_same(model, as_the_original_reads(out), lambda m: m.trunk.regions(features_TF, geometry_T7))


@pytest.mark.slow
def test_lightningdots_image_token_is_folded_and_its_cosine_is_told(shared_model, export, capsys):
    folder = shared_model("pretrain")
    model, out = load_model(folder, catalogue.families()), export(folder)
    pieces = len(model.card.tokenizer)
    assert pieces <= 101 and model.card.config["score"] == "cosine"
    assert "Divide both towers' vectors by their lengths" in capsys.readouterr().err
    again = load_model(str(out), catalogue.families()).card
    assert (again.config["score"], again.features) == ("cosine", model.card.features)
    assert json.loads((out / "img_config.json").read_text())["output_hidden_states"] is False

    rng, slots = np.random.default_rng(0), np.arange(4)
    regions = {"features": rng.random((4, 20), "f4"), "geometry": rng.random((4, 7), "f4"), "is_region": slots > 0}

    def outputs(module):
        states_TD = module.image(regions | {"segments": np.ones((1, 4), int)}, None)
        return states_TD, jax.nn.softmax(module.mlm_head(states_TD, module.image.trunk.embeddings.words))[:, :pieces]

    theirs = as_the_original_reads(out)
    assert theirs.card.config["image_token"] == 101
    assert_computes_the_same(model, theirs, outputs)


@pytest.mark.slow
def test_a_text_only_mabsa_gets_the_originals_positions_and_parts(shared_model, export, golden, capsys):
    folder = shared_model("mabsa_finetune", {"text_only": True})
    model, out = load_model(folder, catalogue.families()), export(folder)
    assert "--text_only 1" in capsys.readouterr().err
    shapes = json.loads((golden / "mabsa" / "meta.json").read_text())["finetune_state_dict_shapes"]
    assert {name for name in read_tensors(out / FILES[1]) if ".layers." not in name} == shapes.keys()

    def encoded(module):
        (words_TD,) = module.trunk.look_up(np.arange(6))
        return module.trunk.encoder(words_TD, module.config.text_start + np.arange(6), np.ones((1, 6, 6), bool))

    again, theirs = load_model(str(out), catalogue.families()), as_the_original_reads(out)
    assert again.weights.keys() == model.weights.keys()
    assert [one.card.config["text_start"] for one in (model, again, theirs)] == [0, 38, 38]
    assert_computes_the_same(model, theirs, encoded)


@pytest.mark.slow
def test_latent_idioms_get_the_rows_of_their_ids(shared_model, export):
    folder = shared_model("affection", {"model.variant": "max-pooling-masked-latent-idiom"})
    model, out = load_model(folder, catalogue.families()), export(folder)
    assert load_model(str(out), catalogue.families()).card.config["candidate_texts"] == tuple(
        model.card.config["candidate_texts"]
    )
    theirs = as_the_original_reads(out)
    assert len(theirs.weights["idioms"]) == json.loads((out / "hps.json").read_text())["len_idiom_vocab"] == 33237
    assert_computes_the_same(model, theirs, "probe")


@pytest.mark.slow
def test_a_calo_model_without_emotions_gets_that_head_untrained(golden, golden_model, export, tmp_path, capsys):
    name = "affection/run-calo/ckpt/model_step_4.pt"
    model = golden_model(name)
    card = dataclasses.replace(model.card, config=model.card.config | {"heads": model.card.config["heads"][1:]})
    weights = {path: weight for path, weight in model.weights.items() if not path.startswith("fine_emotion")}
    save_model(dataclasses.replace(model, card=card, weights=weights, origin=None), tmp_path / "model")
    out = export(tmp_path / "model")
    assert "fine_emotion_head, which this model lacks" in capsys.readouterr().err
    assert read_tensors(out / FILES[1]).keys() == read_tensors(golden / name).keys()
    assert_same(load_model(str(out), catalogue.families()).weights, weights)


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "adapter"), [([], 2), (["--layout", "MineCLIP"], 3)])
def test_clips_normalisation_is_folded_into_minecrafts(flags, adapter, shared_model, export):
    folder = shared_model("clip4mc", {"model.normalisation": "clip", "model.video_adapter_layers": adapter})
    model, out = load_model(folder, catalogue.families()), export(folder, *flags)
    stated = yaml.safe_load((out / "config.yaml").read_text())
    if flags:
        assert (stated["pool_type"], stated["mlp_adapter_spec"]) == ("attn.d1.nh1.glusw", "v0-3.t0")
    else:
        assert stated["video_adapter_config"]["adapter_layers"] == 2
    frames = np.random.default_rng(0).integers(256, size=(1, 2, 8, 16, 3))
    assert_computes_the_same(model, as_the_original_reads(out), lambda module: module.frame_features(frames))


@pytest.mark.parametrize(
    ("source", "layout"),
    [
        ("lightningdot/checkpoints/uniter_bert_prefix.pt", "lightningdot"),
        ("clip4mc/mineclip_official/attn.pth", "mineclip"),
    ],
)
def test_a_named_layout_is_the_originals(source, layout, golden, export):
    found = read_tensors(export(golden / source, "--layout", layout) / FILES[1])
    assert_same(found, {name: tensor.astype(np.float32) for name, tensor in read_tensors(golden / source).items()})


@pytest.mark.parametrize(
    ("recipe", "overrides", "part", "flags", "reason"),
    [
        ("uniter_pretrain", {}, {"trunk": {"norm_eps": 1e-5}}, [], "the epsilon 1e-12, not 1e-05"),
        ("clip4mc", {"model.video_adapter_layers": 3}, {}, [], "adapter layers would share one matrix"),
        ("clip4mc", {}, {"text": {"activation": "gelu"}}, [], "the activation quick_gelu, not gelu"),
        ("affection", {"model.variant": "compose-masked", "model.gate": True}, {}, [], "not among its 13 variants"),
        ("oscar_caption", {}, {"trunk": {"activation": "quick_gelu"}}, [], "lacks the activation quick_gelu"),
        ("oscar_caption", {}, {}, ["--layout", "mineclip"], "does not fit"),
    ],
)
def test_what_the_original_cannot_run_is_refused(
    recipe, overrides, part, flags, reason, shared_model, export, tmp_path, capsys
):
    folder = shared_model(recipe, overrides)
    config = read_model(Path(folder)).card.config
    folder = changed(folder, tmp_path / "model", **{key: config[key] | own for key, own in part.items()})
    export(folder, *flags, status=2)
    assert reason in capsys.readouterr().err
    backbone = load_model(str(export(folder, "--layout", "transformers", "--partial")), catalogue.families())
    assert backbone.card.kind == ("clip" if recipe == "clip4mc" else "bert")


def test_faults_are_named(golden_model, export, tmp_path, capsys):
    model = tmp_path / "model"
    save_model(golden_model("mabsa/bart/model.safetensors"), model)
    (model / "origin.json").write_text((model / "origin.json").read_text().replace("trunk/words", "trunk/other"))
    export(model, status=2)
    assert "origin.json does not fit its weights" in capsys.readouterr().err

    (model / "origin.json").unlink()
    export(
        changed(model, tmp_path / "nan", {"trunk/words": read_model(model).weights["trunk/words"] * np.nan}), status=2
    )
    assert "NaN or infinity in trunk/words" in capsys.readouterr().err
    export(tmp_path / "absent", status=2)
    assert "does not exist" in capsys.readouterr().err


def test_our_settings_hold_only_for_the_weights_that_they_came_with(shared_model, golden, export, messages):
    out = export(shared_model("uniter_pretrain"))
    shutil.copy(golden / "uniter" / "checkpoints" / "model_step_10.pt", out / "other.pt")
    (out / "config.json").rename(out / "aside.json")
    (out / "vocab.txt").unlink()
    assert load_model(str(out / "other.pt"), catalogue.families()).card.features.kind == "bottom-up-attention"
    assert "describes another model" in messages.text
    assert convert(str(out), catalogue.families(), Hints(heads=(4,))).card.config["trunk"]["heads"] == 4

    companion = json.loads((out / "vlp_jax.json").read_text())
    companion["config"]["trunk"]["layers"] += 1
    (out / "vlp_jax.json").write_text(json.dumps(companion))
    with pytest.raises(UserError, match=r"vlp_jax\.json describes a larger model"):
        load_model(str(out), catalogue.families())
