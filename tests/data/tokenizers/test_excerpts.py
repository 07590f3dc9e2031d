"""An excerpt of a tokeniser gives a text the ids that the whole gives it."""

import json

import numpy as np
import pytest
import tokenizers

from vlp_jax.backbones.clip.config import DEFAULT_MODEL
from vlp_jax.data.tokenizers import siglip
from vlp_jax.data.tokenizers.excerpts import Excerpts

LETTERS = [*"aaabbcd  é猫\0|", "<eos>", "\n"]


def random_texts(seed, count, letters=LETTERS):
    rng = np.random.default_rng(seed)
    return ["".join(letters[i] for i in rng.integers(len(letters), size=rng.integers(40))) for _ in range(count)]


def learnt(seed, *, byte_fallback, **options):
    engine = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", byte_fallback=byte_fallback, **options))
    engine.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    special = ["<pad>", "<eos>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256) if byte_fallback)]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=600, special_tokens=special, show_progress=False, **options)
    engine.train_from_iterator(random_texts(seed, 300), trainer)
    engine.post_processor = tokenizers.processors.TemplateProcessing("$A <eos>", special_tokens=[("<eos>", 1)])
    engine.encode_special_tokens = True
    return engine


@pytest.mark.parametrize("byte_fallback", [False, True])
def test_random_texts_get_the_same_ids(byte_fallback):
    engine = learnt(0, byte_fallback=byte_fallback)
    excerpts = Excerpts(engine.to_str(), lambda: engine)
    assert excerpts.exist and excerpts.vocab_size == engine.get_vocab_size()
    for text in random_texts(1, 150, [*LETTERS, "z", "🙂"]):
        excerpt = excerpts.engine_for(text)
        assert excerpt.encode(text).ids == engine.encode(text).ids, text
        assert excerpt.get_vocab_size() < engine.get_vocab_size()


def test_a_tokeniser_that_marks_its_pieces_has_no_excerpts():
    engine = learnt(0, byte_fallback=False, continuing_subword_prefix="##")
    assert not Excerpts(engine.to_str(), lambda: engine).exist


def test_a_first_query_does_not_load_the_whole_tokeniser_and_a_second_one_does(monkeypatch):
    monkeypatch.setattr(siglip, "_LARGE_FILE", 0)
    engine = learnt(2, byte_fallback=True)
    earlier, later = (siglip.SiglipTokenizer(engine.to_str().encode(), "", "<pad>", True, False) for _ in range(2))
    expected = earlier.encode(["A bad cab", "d"], 64)
    assert len(earlier) == engine.get_vocab_size()

    assert (later.encode(["A bad cab"], 64), later.pad_id, len(later)) == (expected[:1], 0, len(earlier))
    assert "_engine" not in vars(later)
    assert later.encode(["d"], 64) == expected[1:]


@pytest.mark.parametrize("fault", ["damaged", "unwritable"])
def test_a_query_does_without_a_faulty_cache(monkeypatch, tmp_path, fault):
    monkeypatch.setattr(siglip, "_LARGE_FILE", 0)
    monkeypatch.setenv("VLP_JAX_CACHE", str(tmp_path))
    definition = learnt(2, byte_fallback=True).to_str().encode()
    earlier, later = (siglip.SiglipTokenizer(definition, "", "<pad>", True, False) for _ in range(2))
    expected = earlier.encode(["a bad cab"], 64)
    (merges,) = tmp_path.glob("index/*/merges.npy")
    if fault == "damaged":
        np.save(merges, np.zeros_like(np.load(merges)))
    else:
        monkeypatch.setenv("VLP_JAX_CACHE", str(merges))
    assert later.encode(["a bad cab"], 64) == expected


@pytest.mark.hub
@pytest.mark.slow
def test_the_default_models_tokeniser_has_exact_excerpts(hub_model):
    from vlp_jax import hub

    engine = tokenizers.Tokenizer.from_file(str(hub.fetch(hub_model(DEFAULT_MODEL), "tokenizer.json")))
    engine.no_padding()
    engine.encode_special_tokens = True
    excerpts = Excerpts("the default model", lambda: engine)
    words = [
        "a dog",
        " internationalisation",
        "  ",
        "雪地里的狗",
        "Hündin",
        "\t\n",
        "<b>",
        "🐕‍🦺",
        "2024",
        "собака",
        " ",
        "𓃡",
    ]
    for text in random_texts(3, 40, words):
        assert excerpts.engine_for(text).encode(text).ids == engine.encode(text).ids, json.dumps(text)
