"""Tiny tokenisers with the steps of RoBERTa's and XLM-R's, and tiny encoders that have them."""

import collections
import dataclasses
import json
import math
import string

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from vlp_jax.backbones.bert.model import BertConfig
from vlp_jax.backbones.bert.weights import BERT
from vlp_jax.weights.convert import load_tokenizer
from vlp_jax.weights.folder import Model, ModelCard, save_model

FIRST = ["<s>", "<pad>", "</s>", "<unk>"]
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def byte_level(texts):
    """RoBERTa's kind."""
    engine = tokenizers.Tokenizer(models.BPE())
    engine.pre_tokenizer, engine.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=FIRST, initial_alphabet=alphabet, show_progress=False)
    engine.train_from_iterator(texts, trainer)
    return _finished(engine)


def unigram(texts):
    """XLM-R's kind, whose special tokens are also pieces of its model."""
    normalizer = normalizers.NFKC()
    words = [SPACE + word.strip(".,") for text in texts for word in normalizer.normalize_str(text).split()]
    characters = [*"".join(words), *string.ascii_letters, *string.punctuation]
    counts = collections.Counter([*words, *(word[1:3] for word in words if word[1:]), *characters])
    pieces = [(piece, math.log(count / counts.total())) for piece, count in counts.items()]
    vocab = [*((piece, 0.0) for piece in FIRST), *pieces, ("<mask>", 0.0)]
    engine = tokenizers.Tokenizer(models.Unigram(vocab, unk_id=3))
    engine.normalizer, engine.decoder = normalizer, decoders.Metaspace()
    engine.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    return _finished(engine)


def _finished(engine):
    engine.add_special_tokens([*FIRST, tokenizers.AddedToken("<mask>", lstrip=True, special=True)])
    engine.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    return engine


def saved(engine, folder):
    """Write a tokeniser as the hub has it, and return ours."""
    folder.mkdir(exist_ok=True, parents=True)
    engine.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"model_max_length": 512}))
    return load_tokenizer(str(folder))


def encoder_folder(folder, tokenizer, model_type="bert"):
    """Write a converted encoder with random weights and no pooler, and return its path."""
    config = BertConfig(len(tokenizer), 16, 2, 2, 24, positions=128, model_type=model_type)
    if model_type == "distilbert":
        config = dataclasses.replace(config, token_types=0)
    elif model_type != "bert":
        config = dataclasses.replace(config, token_types=1, padding_id=1, norm_eps=1e-5)
    rng = np.random.default_rng(0)
    weights = {
        path: (path.endswith("scale") + 0.1 * rng.normal(size=leaf.shape)).astype(np.float32)
        for path, leaf in BERT.shapes(config).items()
        if "pooler" not in path
    }
    save_model(Model(ModelCard("bert", dataclasses.asdict(config), tokenizer, None), weights), folder)
    return str(folder)
