"""An export or a conversion computes what the model does, or is refused."""

import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import vlp_jax
from vlp_jax import catalogue, cli
from vlp_jax.errors import UserError
from vlp_jax.nn.parameters import variables
from vlp_jax.recipes.clip4mc.model import Clip4mc
from vlp_jax.recipes.clip4mc.weights import video_config
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.weights.convert import Hints, convert
from vlp_jax.weights.sources import open_checkpoint

TRANSFORMERS = ("--layout", "transformers")
PLAIN_CLIP = {"model.temporal_layers": 0, "model.video_adapter_layers": 0, "model.text_adapter_layers": 0}
TEXTS = ["the red dog runs near a tree", "a cat"]
BERT, CLIP = "lightningdot/checkpoints/bert_gamma_beta.pt", "clip4mc/clip_hf"


@pytest.mark.parametrize(
    ("recipe", "overrides", "cause"),
    [
        ("retrieval", {}, "a retrieval projection"),
        ("clip4mc", PLAIN_CLIP | {"model.temporal_layers": 1}, "a temporal encoder"),
        ("clip4mc", PLAIN_CLIP | {"model.video_adapter_layers": 2}, "a video adapter"),
        ("clip4mc", PLAIN_CLIP | {"model.text_adapter_layers": 2}, "a text adapter"),
    ],
)
def test_an_export_with_other_vectors_must_be_asked_for(recipe, overrides, cause, shared_model, export, capsys):
    folder = shared_model(recipe, overrides)
    export(folder, *TRANSFORMERS, status=2)
    refusal = capsys.readouterr().err
    assert f"has {cause}" in refusal and "add --partial" in refusal
    export(folder, *TRANSFORMERS, "--partial")
    assert "does not give the model's vectors" in capsys.readouterr().err


@pytest.mark.torch
def test_an_exported_text_tower_gives_embed_texts(shared_model, export):
    import transformers

    folder = shared_model("retrieval", {"model.project_dim": 0, "model.score": "dot"})
    out = export(folder, *TRANSFORMERS)
    inputs = transformers.AutoTokenizer.from_pretrained(out)(TEXTS, padding=True, return_tensors="pt")
    found = transformers.AutoModel.from_pretrained(out)(**inputs).last_hidden_state[:, 0].detach()
    np.testing.assert_allclose(found, vlp_jax.load(folder).embed_texts(TEXTS), atol=1e-5)


def frame_features(name, frames_THWC):
    model = load_model(str(name), catalogue.families())
    module = Clip4mc(video_config(model.card))
    return jax.jit(lambda w: module.apply(variables(w), frames_THWC[None], method="frame_features"))(model.weights)[0]


def features_in_transformers(folder, frames_THWC):
    import transformers

    processor = transformers.CLIPImageProcessorPil.from_pretrained(folder)
    pixels_TCHW = processor(list(frames_THWC), return_tensors="pt").pixel_values
    theirs = transformers.AutoModel.from_pretrained(folder)
    return theirs.get_image_features(pixels_TCHW, interpolate_pos_encoding=True).pooler_output.detach()


@pytest.mark.torch
def test_an_exported_clip_gives_our_frame_features_from_the_same_pixels(shared_model, export):
    folder = shared_model("clip4mc", PLAIN_CLIP | {"model.normalisation": "minecraft"})
    frames_THWC = np.random.default_rng(0).integers(256, size=(2, 8, 16, 3), dtype=np.uint8)
    found = features_in_transformers(export(folder, *TRANSFORMERS), frames_THWC)
    np.testing.assert_allclose(found, frame_features(folder, frames_THWC), atol=1e-4)


@pytest.mark.torch
def test_a_clips_own_normalisation_is_used_and_exported(golden, export, tmp_path):
    folder = shutil.copytree(golden / CLIP, tmp_path / "clip")
    side = json.loads((folder / "config.json").read_text())["vision_config"]["image_size"]
    stated = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": side, "crop_size": side}
    (folder / "preprocessor_config.json").write_text(json.dumps(stated))
    frames_THWC = np.random.default_rng(0).integers(256, size=(2, side, side, 3), dtype=np.uint8)
    ours = frame_features(folder, frames_THWC)
    for theirs in (folder, export(folder)):
        np.testing.assert_allclose(ours, features_in_transformers(theirs, frames_THWC), atol=1e-4)


@pytest.fixture
def variant(golden, tmp_path):
    """Writes a golden model with further tensors and config keys, and returns its path."""

    def write(name, tensors=(), **config):
        source = open_checkpoint(str(golden / name))
        dense = {key: np.array(tensor, order="C") for key, tensor in source.tensors.items()}
        save_file(dense | dict(tensors), tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps(source.config | config))
        return str(tmp_path)

    return write


@pytest.mark.parametrize(
    ("name", "tensors", "config", "cause"),
    [
        (BERT, ["bert.encoder.layer.0.attention.self.query.lora_A.weight"], {}, "also hold .*lora_A"),
        ("clip4mc/clip_open_clip/epoch_1.pt", ["visual.transformer.resblocks.0.ls_1.gamma"], {}, "also hold .*ls_1"),
        (BERT, [], {"is_decoder": True}, "is a decoder"),
        (CLIP, [], {"text_config": {"no_causal_mask": True}}, "no_causal_mask"),
    ],
)
def test_a_network_that_ours_is_not_is_refused(name, tensors, config, cause, variant):
    with pytest.raises(UserError, match=cause):
        convert(
            variant(name, {key: np.ones(2, np.float32) for key in tensors}, **config), catalogue.families(), Hints()
        )


def test_an_untied_head_does_not_replace_the_word_table(golden, variant):
    words_VD = open_checkpoint(str(golden / BERT)).tensors["bert.embeddings.word_embeddings.weight"]
    path = variant(BERT, {"cls.predictions.decoder.weight": words_VD + 1}, tie_word_embeddings=False)
    np.testing.assert_array_equal(
        convert(path, catalogue.families(), Hints()).weights["trunk/embeddings/words"], words_VD
    )


def test_heads_are_not_guessed_where_the_width_does_not_imply_them(golden, tmp_path, capsys):
    tensors = open_checkpoint(str(golden / BERT)).tensors
    width = tensors["bert.embeddings.word_embeddings.weight"].shape[1]
    shapes = {name: [384 if size == width else size for size in tensor.shape] for name, tensor in tensors.items()}
    save_file({name: np.zeros(shape, np.float32) for name, shape in shapes.items()}, tmp_path / "minilm.safetensors")
    for command in (["convert", str(tmp_path)], ["export", str(tmp_path / "minilm.safetensors"), "--out"]):
        assert cli.main([*command, str(tmp_path / "out")]) == 2
        assert "a width of 384 does not imply them" in capsys.readouterr().err
    assert load_model(
        str(tmp_path), catalogue.families()
    ).card.heads_assumed  # Training may still give config.model.heads.
    assert convert(str(tmp_path), catalogue.families(), Hints(heads=(12,))).card.config["heads"] == 12
