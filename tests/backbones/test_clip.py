"""CLIP and SigLIP against transformers: networks, preprocessing and tokenisers, on tiny and on released weights."""

import dataclasses
import json

import numpy as np
import pytest
from PIL import Image

from tests.made_up_clip import write_clip, write_siglip
from vlp_jax import catalogue
from vlp_jax.backbones.clip.config import DEFAULT_MODEL
from vlp_jax.backbones.clip.encoder import WORDS, ClipEncoder
from vlp_jax.backbones.clip.inputs import fit_picture, token_rows
from vlp_jax.backbones.clip.siglip import SIGLIP
from vlp_jax.backbones.clip.weights import CLIP
from vlp_jax.errors import UserError
from vlp_jax.train.checkpoint.loading import load_model
from vlp_jax.weights import tables, torch_files
from vlp_jax.weights.export import export_to_folder
from vlp_jax.weights.folder import save_model
from vlp_jax.weights.verify import verify

TEXTS = ["A red square and a Dog.", "snow", "the cat " * 60]
WRITERS = {"clip": write_clip, "siglip": write_siglip, "margin": lambda folder: write_siglip(folder, margin=3)}


def pictures():
    rng = np.random.default_rng(0)
    coarse = [Image.fromarray(rng.integers(0, 256, (9, 9, 3), np.uint8)) for _ in range(3)]
    return [picture.resize(size) for picture, size in zip(coarse, [(641, 480), (25, 77), (224, 224)], strict=True)]


def load(name):
    return load_model(str(name), catalogue.families())


def our_features(model, texts=TEXTS):
    config = CLIP.config_of(model.card)
    encoder = ClipEncoder(config, model.weights, np.float32)
    pixels = np.stack([fit_picture(picture, config) for picture in pictures()])
    return encoder.pictures(pixels), encoder.texts(token_rows(model.card.clip_tokenizer, texts, config))


def assert_equals_transformers(model, name, texts=TEXTS, their_texts=None):
    import torch
    import transformers

    theirs = transformers.AutoModel.from_pretrained(name).eval()
    pixels = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")(pictures(), return_tensors="pt")
    length = theirs.config.text_config.max_position_embeddings
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(their_texts or texts, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
    with torch.no_grad():
        outputs = theirs(input_ids=ids.input_ids, pixel_values=pixels.pixel_values)
    image, text = (ours / np.linalg.norm(ours, axis=1, keepdims=True) for ours in our_features(model, texts))
    np.testing.assert_allclose(image, outputs.image_embeds, atol=1e-5)
    np.testing.assert_allclose(text, outputs.text_embeds, atol=1e-5)
    encoder = ClipEncoder(CLIP.config_of(model.card), model.weights, np.float32)
    np.testing.assert_allclose(encoder.scale * image @ text.T + encoder.bias, outputs.logits_per_image, atol=1e-3)


@pytest.mark.torch
@pytest.mark.parametrize("kind", WRITERS)
def test_an_export_gives_the_same_vectors_in_transformers(kind, tmp_path):
    source = str(WRITERS[kind](tmp_path / "source"))
    model = load(source)
    verify(source, model, catalogue.families())
    export_to_folder(source, dataclasses.replace(model, origin=None), tmp_path / "out", catalogue.families(), None)
    assert_equals_transformers(model, tmp_path / "out")


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.parametrize("name", [DEFAULT_MODEL, "google/siglip-base-patch16-224"])
def test_released_weights_equal_transformers(name, hub_model):
    pytest.importorskip("sentencepiece")
    texts = [*TEXTS, "Zwei Hunde  über'm Schnee: a/b <3", "雪の中の犬", ""]
    # SigLIP 2 was trained on lower-cased text, which its tokeniser in transformers leaves to the caller.
    assert_equals_transformers(load(hub_model(name)), name, texts, [text.lower() for text in texts])


@pytest.mark.parametrize("kind", WRITERS)
def test_a_model_folder_and_an_export_keep_the_model(kind, tmp_path):
    model = load(WRITERS[kind](tmp_path / "source"))
    save_model(model, tmp_path / "folder")
    export_to_folder("model", dataclasses.replace(model, origin=None), tmp_path / "out", catalogue.families(), None)
    for copy in (load(tmp_path / "folder"), load(tmp_path / "out")):
        assert CLIP.config_of(copy.card) == CLIP.config_of(model.card)
        assert copy.card.tokenizer.fingerprint == model.card.tokenizer.fingerprint
        np.testing.assert_equal(copy.weights, model.weights)


def test_siglip_reads_lower_case_padded_to_its_length(tmp_path):
    card = load(write_siglip(tmp_path)).card
    ids = token_rows(card.clip_tokenizer, ["A DOG", "a dog", "dog " * 50, "\ud800"], SIGLIP.config_of(card))
    assert ids[0].tolist() == ids[1].tolist() == [3, 12, 1] + [0] * 21
    assert ids[2].tolist() == [12] * 23 + [1]


def test_a_large_word_table_stays_in_its_file(tmp_path, monkeypatch):
    folder = write_siglip(tmp_path / "source")
    whole = load(folder)
    for module in (torch_files, tables):
        monkeypatch.setattr(module, "MAPPED_BYTES", whole.weights[WORDS].nbytes)
    save_model(whole, tmp_path / "folder")
    for mapped in (load(folder), load(tmp_path / "folder")):
        base = mapped.weights[WORDS]
        while isinstance(base, np.ndarray) and not isinstance(base, np.memmap):
            base = base.base
        assert isinstance(base, np.memmap)
        np.testing.assert_equal(our_features(mapped), our_features(whole))


def test_a_feature_does_not_depend_on_its_batch(tmp_path):
    model = load(write_clip(tmp_path))
    np.testing.assert_allclose(our_features(model, TEXTS[1:2])[1], our_features(model)[1][1:2], atol=1e-5)


def test_a_thin_strip_is_fitted_in_little_memory(tmp_path):
    config = CLIP.config_of(load(write_clip(tmp_path)).card)
    assert fit_picture(Image.new("RGB", (30_000_000, 1), "red"), config).tolist() == [[[255, 0, 0]] * 32] * 32


def test_texts_in_an_unknown_script_are_refused(tmp_path, messages):
    tokenizer = load(write_siglip(tmp_path)).card.clip_tokenizer
    tokenizer.require_readable(["a dog and the cat in snow"] * 30 + ["雪の中の犬"], "M")
    assert "M cannot read '雪の中の犬'" in messages.text
    with pytest.raises(UserError, match="multilingual"):
        tokenizer.require_readable(["雪の中の犬"], "M")


def test_naflex_and_damaged_tokenisers_are_refused(tmp_path):
    folder = write_siglip(tmp_path)
    (folder / "tokenizer.json").write_text(json.dumps({"model": 3}))
    with pytest.raises(UserError, match=r"tokenizer.json is damaged"):
        load(folder)
    tensors = torch_files.read_tensors(folder / "model.safetensors")
    tensors["vision_model.embeddings.patch_embedding.weight"] = np.zeros((32, 192), np.float32)
    torch_files.write_safetensors(folder / "model.safetensors", tensors)
    with pytest.raises(UserError, match=r"NaFlex.*fixed resolution"):
        load(folder)
