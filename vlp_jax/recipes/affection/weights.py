"""The key table of ChengyuBERT's affection models, and how their options are read from a run folder."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vlp_jax import files, hub
from vlp_jax.backbones.bert.weights import BERT, bert_json, matrix_shape, read_only_trunk, trunk_table
from vlp_jax.console import log
from vlp_jax.data.idioms.idiom import CLASSES, EMOTION, Project
from vlp_jax.errors import UserError
from vlp_jax.recipes.affection.model import Affection, AffectionConfig, Head
from vlp_jax.recipes.affection.settings import VARIANTS, Reader, Variant, short_name
from vlp_jax.weights.family import CONFIG, Backbone, Documents, ExportPlan, ImportPlan, ModelFamily, UnfitError, made_up
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.sources import TorchCheckpoint, file_finder
from vlp_jax.weights.tables import Entry, Table, Weights, linear, under

CANDIDATES, _TABLE = "enlarged_candidates", "idiom_embedding.weight"
_USUAL = {21128: "google-bert/bert-base-chinese", 30522: "google-bert/bert-base-uncased"}  # by vocabulary size
_LSTM = [
    Entry("input/kernel", "weight_ih", axes=(1, 0)),
    Entry("input/bias", "bias_ih"),
    Entry("kernel", "weight_hh", axes=(1, 0)),
    Entry("bias", "bias_hh"),
]
_TREE = [
    *under("forward/", "leaf_rnn_cell.", _LSTM),
    *under("backward/", "leaf_rnn_cell_bw.", _LSTM),
    *linear("parent", "treelstm_layer.comp_linear"),
    Entry("query/kernel", "comp_query_linear.weight", axes=(1, 0)),
]
_NORMED = [Entry("direction", "weight_v", axes=(1, 0)), Entry("length", "weight_g"), Entry("bias", "bias")]


def key_table(config: AffectionConfig) -> Table:
    variant = config.variant
    table = under("trunk/", "bert.", trunk_table(config.trunk)) + linear("literal_channel", "channel1_linear")
    table += under("tree/", "idiom_compose.", _TREE) if variant.reader == "compose" else []
    table += linear("coattention/affinity", "coattention.affinity_linear") if "coattention" in variant.reader else []
    table += linear("masked_channel", "channel2_linear") + linear("joint", "compose_linear") if variant.masked else []
    table += [Entry("idioms", _TABLE)] * variant.latent + [Entry("gate", "g")] * variant.gate
    for head in config.heads:
        for ours, theirs in (("hidden", 0), ("output", 3)):
            table += under(f"{head.name}_head/{ours}/", f"classifier.{head.name}_classifier.main.{theirs}.", _NORMED)
    return table


def class_weight_names(project: Project) -> dict[str, str]:
    return {head: f"loss_fct.{head + '_' if project == 'calo' else ''}loss_fct.weight" for head in CLASSES[project]}


def _matches(tensors: Mapping[str, np.ndarray]) -> bool:
    return "channel1_linear.weight" in tensors and any(name.startswith("classifier.") for name in tensors)


def _read(source: TorchCheckpoint, heads: Sequence[int]) -> ImportPlan:
    tensors, run = source.tensors, Path(source.origin).resolve().parent.parent
    options = files.read_options(run / "log" / "hps.json") if (run / "log" / "hps.json").is_file() else {}
    options |= source.config
    if "use_context" not in options:
        log.warning(
            f"{source.origin} has no ../log/hps.json, so it is taken to read idioms without context, and any "
            "co-attention to read the span alone. If that is wrong, give that file as --model-config."
        )
    encoders = _encoders(options, run, matrix_shape(source, "bert.embeddings.word_embeddings.weight")[0])
    if not heads and "num_attention_heads" not in source.config:
        source = dataclasses.replace(source, config=_encoder_config(encoders) | source.config)
    _, trunk, assumed = read_only_trunk(source, heads)

    project: Project = "calo" if any(name.startswith(f"classifier.{EMOTION}") for name in tensors) else "slide"
    buffers = class_weight_names(project)
    weights = {head: tensors.get(name, np.ones(len(CLASSES[project][head]))) for head, name in buffers.items()}
    config = AffectionConfig(
        trunk,
        project,
        _variant(source, str(options.get("model", ""))),
        tuple(Head(head, tuple(own.astype(float).tolist())) for head, own in weights.items()),
        bool(options.get("use_context")),
        options.get("max_txt_len", AffectionConfig.max_txt_len),
        bool(options.get("use_focal")),
    )
    if config.variant.latent:
        rows, candidates = matrix_shape(source, _TABLE)[0], tensors.get(CANDIDATES, np.zeros(0))
        if candidates.ndim != 1 or not len(candidates) or not 0 <= candidates.min() <= candidates.max() < rows:
            raise UserError(f"{source.origin} lacks {CANDIDATES} that fit its {_TABLE}. Use another copy.")
        config = dataclasses.replace(config, candidates=tuple(candidates.astype(int).tolist()), idiom_rows=rows)
    log.info(
        f"{source.origin}: {config.variant.name} for {project}, {'with' if config.use_context else 'without'} context"
    )
    if len(list(run.glob("ckpt/model_step_*.pt"))) > 1:
        log.info(f"  {run} has several steps. To convert another, such as the best, name its file.")
    used = (CANDIDATES, *buffers.values())
    return ImportPlan(
        config, key_table(config), ("trunk/pooler/",), trunk.vocab_size, None, assumed, None, encoders, used
    )


def _variant(source: TorchCheckpoint, stated: str) -> Variant:
    """The tensors tell all but the two kinds of co-attention apart."""
    named, tensors = VARIANTS.get(short_name(stated)), source.tensors
    reader: Reader = "compose" if "idiom_compose.comp_query_linear.weight" in tensors else "max-pooling"
    if "coattention.affinity_linear.weight" in tensors:
        reader = "coattention-full" if named and named.reader == "coattention-full" else "coattention"
    found = Variant(reader, "channel2_linear.weight" in tensors, _TABLE in tensors, "g" in tensors)
    if (named and named != found) or (found.needs_masked and not found.masked):
        raise UserError(
            f"{source.origin} has the tensors of {found.name}, not of {stated or 'a whole model'}. "
            "Check that it is whole, and that hps.json belongs to it."
        )
    return found


def _encoders(options: Mapping[str, Any], run: Path, vocab_size: int) -> tuple[str, ...]:
    """Where the config and tokeniser of the BERT that the run started from may be."""
    name = str(options.get("pretrained_model_name_or_path") or "")
    folders = [str(path) for root in (Path(), run, *run.parents) if name and (path := root / name).is_dir()]
    return (*(folders[:1] or [name] * hub.is_name(name)), *([_USUAL[vocab_size]] if vocab_size in _USUAL else []))


def _encoder_config(encoders: Sequence[str]) -> dict[str, Any]:
    for name in encoders:
        try:
            if path := file_finder(name)("config.json"):
                return files.read_options(path)
        except hub.UnreachableError as error:  # The next encoder's config is no stand-in for this one's.
            log.debug(error)
            break
        except UserError as error:
            log.debug(error)
    return {}


_IDIOM_ROWS = 33237  # len_idiom_vocab in all published configs. The original drops idioms with larger ids.


def _write(config: AffectionConfig, weights: Weights, layout: str | None) -> ExportPlan:
    if config.variant not in VARIANTS.values():
        raise UnfitError(f"{config.variant.name} is not among its {len(VARIANTS)} variants")
    if config.variant.latent and not config.idiom_rows:
        if len(set(config.candidates)) < len(config.candidates):
            raise UnfitError("two candidate idioms have one id, and would share a vector")
        config = dataclasses.replace(config, idiom_rows=max(_IDIOM_ROWS, 1 + max(config.candidates)))
        table_ID = np.zeros((config.idiom_rows, config.trunk.width), np.float32)
        table_ID[list(config.candidates)] = weights["idioms"]
        weights = weights | {"idioms": table_ID}
        log.info(f"Spread the candidates' vectors over a table of {config.idiom_rows:,} idioms, by their ids.")

    own = {head.name: head for head in config.heads}
    heads = tuple(own.get(name, Head(name, (0.0,) * len(classes))) for name, classes in CLASSES[config.project].items())
    whole, names = dataclasses.replace(config, heads=heads), class_weight_names(config.project)
    buffers: Weights = {"bert.embeddings.position_ids": np.arange(config.trunk.positions, dtype=np.int64)[None]}
    buffers |= {} if config.focal else {names[head.name]: np.array(head.weights, np.float32) for head in heads}
    buffers |= {CANDIDATES: np.array(config.candidates, np.int64)} if config.variant.latent else {}
    return ExportPlan(config, weights | made_up(AFFECTION, config, whole), key_table(whole), buffers)


def _describe(config: AffectionConfig, card: ModelCard, names: Collection[str]) -> Documents:
    options = {
        "project": config.project,
        "model": f"affection-{config.variant.name}",
        "use_context": config.use_context,
        "use_focal": config.focal,
        "max_txt_len": config.max_txt_len,
    } | ({"len_idiom_vocab": config.idiom_rows} if config.idiom_rows else {})
    return {CONFIG: bert_json(config.trunk) | options, "hps.json": options}


AFFECTION: ModelFamily = ModelFamily(
    name="affection",
    config_type=AffectionConfig,
    build=Affection,
    matches=_matches,
    read=_read,
    write=_write,
    describe=_describe,
    backbones=lambda config: [Backbone(BERT, config.trunk)],
)
