"""The model family of ChengyuBERT's affection models: their key table, and their import and export.

Export puts the candidate idioms' vectors into a table of at least 33,237 rows, by id. A model with co-attention but no
latent idiom is written without the unused `enlarged_candidates`.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vlp_jax import files, hub
from vlp_jax.backbones.bert import weights as bert
from vlp_jax.console import log
from vlp_jax.data.idioms.idiom import CLASSES, EMOTION, Project
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.errors import UserError
from vlp_jax.recipes.affection.model import Affection, AffectionConfig, HeadConfig
from vlp_jax.recipes.affection.settings import VARIANTS, Reader, Variant, short_name
from vlp_jax.weights.family import Backbone, ConfigFiles, ExportPlan, ImportPlan, ModelFamily, UnfitError
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.sources import CONFIG, TorchCheckpoint, file_finder
from vlp_jax.weights.tables import Entry, Table, Weights, linear, under

_CANDIDATES = "enlarged_candidates"
_IDIOM_TABLE = "idiom_embedding.weight"
_IDIOM_ROWS = 33237  # As in all published configs. The original drops idioms with larger ids.
_USUAL_ENCODERS = {
    21128: "google-bert/bert-base-chinese",
    30522: "google-bert/bert-base-uncased",
}  # By vocabulary size.


# The key table.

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
    """Return the key table of the config's variant and heads."""
    variant = config.variant
    table = under("trunk/", "bert.", bert.trunk_table(config.trunk)) + linear("literal_channel", "channel1_linear")
    if variant.reader == "compose":
        table += under("tree/", "idiom_compose.", _TREE)
    if "coattention" in variant.reader:
        table += linear("coattention/affinity", "coattention.affinity_linear")
    if variant.masked:
        table += linear("masked_channel", "channel2_linear") + linear("joint", "compose_linear")
    if variant.latent:
        table.append(Entry("idioms", _IDIOM_TABLE))
    if variant.gate:
        table.append(Entry("gate", "g"))
    for head in config.heads:
        classifier = f"classifier.{head.name}_classifier.main"
        table += under(f"{head.name}_head/hidden/", f"{classifier}.0.", _NORMED)
        table += under(f"{head.name}_head/output/", f"{classifier}.3.", _NORMED)
    return table


def _class_weight_names(project: Project) -> dict[str, str]:
    """Return, for each head, the name of the buffer that holds its loss's class weights."""
    if project == "calo":
        return {head: f"loss_fct.{head}_loss_fct.weight" for head in CLASSES[project]}
    return dict.fromkeys(CLASSES[project], "loss_fct.loss_fct.weight")


# Import.


def _matches(source: TorchCheckpoint) -> bool:
    return "channel1_linear.weight" in source.tensors and source.has("classifier.")


def _read(source: TorchCheckpoint, heads: Sequence[int]) -> ImportPlan:
    run = Path(source.origin).resolve().parent.parent
    options = _read_options(source, run)
    encoders = _encoders(options, run, vocab_size=source.matrix_shape("bert.embeddings.word_embeddings.weight")[0])
    if not heads and "num_attention_heads" not in source.config:
        source = dataclasses.replace(source, config=_encoder_config(encoders) | source.config)
    _, trunk, heads_assumed = bert.read_only_trunk(source, heads)

    project: Project = "calo" if source.has(f"classifier.{EMOTION}") else "slide"
    config = AffectionConfig(
        trunk,
        project,
        _read_variant(source, str(options.get("model", ""))),
        _read_heads(source, project),
        use_context=bool(options.get("use_context")),
        max_txt_len=options.get("max_txt_len", AffectionConfig.max_txt_len),
        focal=bool(options.get("use_focal")),
    )
    if config.variant.latent:
        config = _with_candidates(source, config)
    context = "with context" if config.use_context else "without context"
    log.info(f"{source.origin}: {config.variant.name} for {project}, {context}")
    if len(list(run.glob("ckpt/model_step_*.pt"))) > 1:
        log.info(f"  {run} has several steps. To convert another, such as the best, name its file.")
    return ImportPlan(
        config,
        key_table(config),
        optional=("trunk/pooler/",),
        vocab_size=trunk.vocab_size,
        heads_assumed=heads_assumed,
        tokenizers=encoders,
        in_config=(_CANDIDATES, *_class_weight_names(project).values()),
    )


def _read_options(source: TorchCheckpoint, run: Path) -> dict[str, Any]:
    """Return the options of the run that wrote a checkpoint. The checkpoint's config overrides them."""
    path = run / "log" / "hps.json"
    options = files.read_options(path) if path.is_file() else {}
    options |= source.config
    if "use_context" not in options:
        log.warning(
            f"{source.origin} has no ../log/hps.json, so it is taken to read idioms without context, and any "
            "co-attention to read the span alone. If that is wrong, give that file as --model-config."
        )
    return options


def _read_heads(source: TorchCheckpoint, project: Project) -> tuple[HeadConfig, ...]:
    heads = []
    for name, buffer in _class_weight_names(project).items():
        class_weights = source.tensors.get(buffer, np.ones(len(CLASSES[project][name])))
        heads.append(HeadConfig(name, tuple(class_weights.astype(float).tolist())))
    return tuple(heads)


def _with_candidates(source: TorchCheckpoint, config: AffectionConfig) -> AffectionConfig:
    rows = source.matrix_shape(_IDIOM_TABLE)[0]
    candidates = source.tensors.get(_CANDIDATES, np.zeros(0))
    if candidates.ndim != 1 or not len(candidates) or not 0 <= candidates.min() <= candidates.max() < rows:
        raise UserError(f"{source.origin} lacks {_CANDIDATES} that fit its {_IDIOM_TABLE}. Use another copy.")
    return dataclasses.replace(config, candidates=tuple(candidates.astype(int).tolist()), idiom_rows=rows)


def _read_variant(source: TorchCheckpoint, model_option: str) -> Variant:
    """Return a checkpoint's variant. Its tensors tell all apart but the two kinds of co-attention."""
    named = VARIANTS.get(short_name(model_option))
    tensors = source.tensors
    reader: Reader = "compose" if "idiom_compose.comp_query_linear.weight" in tensors else "max-pooling"
    if "coattention.affinity_linear.weight" in tensors:
        reader = "coattention-full" if named and named.reader == "coattention-full" else "coattention"
    variant = Variant(
        reader, masked="channel2_linear.weight" in tensors, latent=_IDIOM_TABLE in tensors, gate="g" in tensors
    )
    if (named and named != variant) or (variant.needs_masked and not variant.masked):
        raise UserError(
            f"{source.origin} has the tensors of {variant.name}, not of {model_option or 'a whole model'}. "
            "Check that it is whole, and that hps.json belongs to it."
        )
    return variant


def _encoders(options: Mapping[str, Any], run: Path, vocab_size: int) -> tuple[str, ...]:
    """Return the folders or hub names that may have the config and tokeniser of the BERT that the run started from."""
    encoders = []
    if name := str(options.get("pretrained_model_name_or_path") or ""):
        folders = [root / name for root in (Path(), run, *run.parents) if (root / name).is_dir()]
        if folders:
            encoders.append(str(folders[0]))
        elif hub.is_name(name):
            encoders.append(name)
    if vocab_size in _USUAL_ENCODERS:
        encoders.append(_USUAL_ENCODERS[vocab_size])
    return tuple(encoders)


def _encoder_config(encoders: Sequence[str]) -> dict[str, Any]:
    """Return the config of the first of the encoders that has one."""
    for name in encoders:
        try:
            if path := file_finder(name)(CONFIG):
                return files.read_options(path)
        except hub.UnreachableError as error:  # The next encoder's config is no stand-in for this one's.
            log.debug(error)
            break
        except UserError as error:
            log.debug(error)
    return {}


# Export.


def _write(config: AffectionConfig, weights: Weights, layout: str | None) -> ExportPlan:
    if config.variant not in VARIANTS.values():
        raise UnfitError(f"{config.variant.name} is not among its {len(VARIANTS)} variants")
    if config.variant.latent and not config.idiom_rows:
        config, weights = _with_a_row_for_every_idiom(config, weights)

    # The original always has all the heads of its project.
    trained = {head.name: head for head in config.heads}
    classes = CLASSES[config.project]
    heads = tuple(trained.get(name, HeadConfig(name, (0.0,) * len(classes[name]))) for name in classes)
    full_config = dataclasses.replace(config, heads=heads)
    weights = weights | AFFECTION.untrained_weights(config, full_config)

    buffers: Weights = {"bert.embeddings.position_ids": np.arange(config.trunk.positions, dtype=np.int64)[None]}
    if not config.focal:
        names = _class_weight_names(config.project)
        buffers |= {names[head.name]: np.array(head.weights, np.float32) for head in heads}
    if config.variant.latent:
        buffers[_CANDIDATES] = np.array(config.candidates, np.int64)
    return ExportPlan(config, weights, key_table(full_config), buffers)


def _with_a_row_for_every_idiom(config: AffectionConfig, weights: Weights) -> tuple[AffectionConfig, Weights]:
    if len(set(config.candidates)) < len(config.candidates):
        raise UnfitError("two candidate idioms have one id, and would share a vector")
    rows = max(_IDIOM_ROWS, 1 + max(config.candidates))
    table_ID = np.zeros((rows, config.trunk.width), np.float32)
    table_ID[list(config.candidates)] = weights["idioms"]
    log.info(f"Spread the candidates' vectors over a table of {rows:,} idioms, by their ids.")
    return dataclasses.replace(config, idiom_rows=rows), weights | {"idioms": table_ID}


def _config_files(config: AffectionConfig, card: ModelCard, tensor_names: Collection[str]) -> ConfigFiles:
    options = {
        "project": config.project,
        "model": f"affection-{config.variant.name}",
        "use_context": config.use_context,
        "use_focal": config.focal,
        "max_txt_len": config.max_txt_len,
    }
    if config.idiom_rows:
        options["len_idiom_vocab"] = config.idiom_rows
    return {CONFIG: bert.bert_json(config.trunk) | options, "hps.json": options}


AFFECTION: ModelFamily = ModelFamily(
    name="affection",
    config_type=AffectionConfig,
    build=Affection,
    matches=_matches,
    read=_read,
    write=_write,
    config_files=_config_files,
    backbones=lambda config: [Backbone(bert.BERT, config.trunk)],
    tokenizer_type=TextTokenizer,
    usual_tokenizers=bert.BERT_TOKENIZERS,
)
