"""Oscar's model family: its key table, and its import and export with the flags that decide what it reads."""

import argparse
import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, Literal

import numpy as np
import pydantic

from vlp_jax.backbones.bert import weights as bert
from vlp_jax.backbones.bert.exemplars import require_no_exemplars
from vlp_jax.backbones.uniter.weights import require_no_shortcut
from vlp_jax.console import log
from vlp_jax.data.oscar_files.questions import read_logit_answers
from vlp_jax.data.pickles import read_torch_file
from vlp_jax.data.regions import ORIGINAL_DETECTOR, FeatureInfo
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.data.tokenizers.wordpiece import WordPiece
from vlp_jax.errors import UserError
from vlp_jax.nn.answering import AnswerConfig, AnswerLoss, numbered_answers
from vlp_jax.recipes.oscar.guidance import Guidance
from vlp_jax.recipes.oscar.model import BOX_COLUMNS, ClassifierConfig, MaskType, Oscar, OscarConfig, OscarTask
from vlp_jax.recipes.oscar.tasks import Lengths
from vlp_jax.weights.family import Backbone, ConfigFiles, ExportPlan, ImportPlan, ModelFamily, UnfitError
from vlp_jax.weights.folder import ModelCard
from vlp_jax.weights.sources import CONFIG, TorchCheckpoint
from vlp_jax.weights.tables import Entry, Table, Weights, layer_norm, linear, under

_FLAGS_FILE = "training_args.bin"
_CONTRAST = "cls.seq_relationship"
_VQA, _VQA_WITHOUT_TAGS = "vqa_text", "vqa_text_a"
_ANSWERS = "ans2label.pkl"
_ANSWER_FILES = ("*ans2label.pkl", "*ans2label.json", "*label2ans.pkl", "*label2ans.json")
_KERNEL = "trunk/regions/features/kernel"
_BIAS = "trunk/regions/features/bias"
_SPECIAL_TOKENS = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}


# The key table.


def key_table(config: OscarConfig, prefix: str = "bert.") -> Table:
    """Return the key table of a file that has the trunk under `prefix`."""
    trunk = bert.trunk_table(config.trunk) + linear("regions/features", "img_embedding")
    if config.region_norm_eps:
        trunk += layer_norm("regions/norm", "LayerNorm")
    table = under("trunk/", prefix, trunk)

    if config.head == "tied":
        table = bert.with_mlm_head(table, "trunk/")
    elif config.head == "untied":
        table += bert.transform_table("mlm_head", "cls.predictions.transform")
        table += [Entry("decoder", bert.MLM_DECODER), Entry("mlm_head/bias", "cls.predictions.bias")]
    elif config.head == "2020":
        table += [*bert.transform_table("mlm_head", "transform"), Entry("decoder", "decoder.weight")]

    if config.contrast_classes:
        table += linear("contrast_head", _CONTRAST)
    if config.classifier:
        table += _classifier_table("match_head", config.classifier.hidden_scale)
    if config.answering:
        table += _classifier_table("answer_head", config.answer_hidden_scale)
    return table


def _classifier_table(head: str, hidden_scale: int) -> Table:
    if hidden_scale:
        return linear(f"{head}/hidden", "classifier.0") + linear(f"{head}/output", "classifier.2")
    return linear(f"{head}/output", "classifier")


# Import.


class _Flags(pydantic.BaseModel):
    """The flags of a run that decide what the model reads, with the values of the published COCO recipes."""

    max_seq_length: int = pydantic.Field(70, ge=3)
    max_seq_a_length: int = pydantic.Field(40, ge=3)
    max_gen_length: int = pydantic.Field(20, ge=3)
    max_img_seq_length: int = pydantic.Field(50, ge=1)
    add_od_labels: bool = True
    do_lower_case: bool | None = None
    att_mask_type: MaskType = "CLR"
    scst: bool = False
    use_b: bool = True
    task_name: str = ""

    @property
    def reads_tags(self) -> bool:
        """Whether the model reads tags, which each of the original's scripts says in its own way."""
        return self.add_od_labels and self.use_b and self.task_name != _VQA_WITHOUT_TAGS


_VQA_TASKS = {  # The original's names of the tasks that pick an answer, with their published flags.
    _VQA: _Flags(max_seq_length=128),
    _VQA_WITHOUT_TAGS: _Flags(max_seq_length=128, task_name=_VQA_WITHOUT_TAGS),
    "gqa": _Flags(max_seq_length=165, max_img_seq_length=45),
}


def _matches(source: TorchCheckpoint) -> bool:
    return f"{bert.trunk_prefix(source)}img_embedding.weight" in source.tensors


def _read(source: TorchCheckpoint, heads: Sequence[int]) -> ImportPlan:
    prefix, trunk, heads_assumed = bert.read_only_trunk(source, heads)
    feature_width = source.matrix_shape(f"{prefix}img_embedding.weight")[1] - BOX_COLUMNS
    if feature_width < 1:
        raise UserError(
            f"{source.origin} reads too few values of a region to hold a box. Use a model of Oscar's layout."
        )
    labels, hidden_scale = _classifier_sizes(source, trunk.width)
    head = None if labels else _read_head(source)
    task = _read_task(source, labels, predicts_words=head is not None)
    flags = _read_flags(source, task)

    text_length = flags.max_seq_length
    if flags.scst and head != "2020":  # In 2021, SCST saves the length of a decoding example.
        text_length += flags.max_seq_a_length - flags.max_gen_length
    lengths = Lengths(text_length, flags.max_seq_a_length, flags.max_gen_length, flags.reads_tags)
    has_region_norm = f"{prefix}LayerNorm.weight" in source.tensors
    norm_eps = source.config.get("img_layer_norm_eps", 1e-12) if has_region_norm else None
    config = OscarConfig(trunk, feature_width, task, head, None, norm_eps, lengths, flags.max_img_seq_length)

    if task == "retrieval":
        classifier = ClassifierConfig(1 if labels == 1 else 2, hidden_scale, flags.att_mask_type)
        config = dataclasses.replace(config, classifier=classifier)
    elif task == "vqa":
        config = dataclasses.replace(config, answering=_read_answers(source, labels), answer_hidden_scale=hidden_scale)
    elif source.has(_CONTRAST):
        config = dataclasses.replace(config, contrast_classes=source.matrix_shape(f"{_CONTRAST}.weight")[0])
    log.info(f"{source.origin} was trained for {task}" + (", by the 2020 release" if head == "2020" else ""))
    features = FeatureInfo(ORIGINAL_DETECTOR, feature_width, classes=0)
    return ImportPlan(
        config,
        key_table(config, prefix),
        optional=() if labels else ("trunk/pooler/",),
        vocab_size=trunk.vocab_size,
        features=features.with_tags() if flags.reads_tags else features,
        heads_assumed=heads_assumed,
        lowercase=flags.do_lower_case,
        read_answers=read_logit_answers,
    )


def _classifier_sizes(source: TorchCheckpoint, width: int) -> tuple[int, int]:
    """Return the labels of a file's classifier, and its hidden layer's size in widths. 0 stands for none."""
    if "classifier.weight" in source.tensors:
        return source.matrix_shape("classifier.weight")[0], 0
    if "classifier.2.weight" in source.tensors:
        return source.matrix_shape("classifier.2.weight")[0], source.matrix_shape("classifier.0.weight")[0] // width
    return 0, 0


def _read_task(source: TorchCheckpoint, labels: int, *, predicts_words: bool) -> OscarTask:
    """Return what a file was last trained for. With one or two labels, only its config tells VQA from retrieval."""
    if labels:
        return "vqa" if labels > 2 or source.config.get("finetuning_task") in _VQA_TASKS else "retrieval"
    return "captioning" if predicts_words and not source.has(_CONTRAST) else "pretraining"


def _read_answers(source: TorchCheckpoint, labels: int) -> AnswerConfig:
    stated = source.config.get("loss_type", "bce")
    loss: AnswerLoss = stated if stated in ("bce", "kl") else "softmax"  # Any other name means cross-entropy.
    return AnswerConfig(_saved_answers(source, labels) or numbered_answers(labels), "vqa", loss)


def _saved_answers(source: TorchCheckpoint, labels: int) -> tuple[str, ...]:
    """Return the answers in a file beside a checkpoint, or none. The original's runs leave theirs with the data."""
    beside = [path for pattern in _ANSWER_FILES for path in sorted(source.shards[0].parent.glob(pattern))]
    for path in beside or filter(None, [source.find(_ANSWERS)]):
        answers = read_logit_answers(path)
        if len(answers) == labels:
            return answers
        log.warning(f"{path} has {len(answers):,} answers, and {source.origin} has {labels:,}, so it is not used.")
    return ()


def _read_head(source: TorchCheckpoint) -> Literal["tied", "untied", "2020"] | None:
    """Return which of the heads that predict words a file has."""
    if source.has("transform.", "decoder."):
        return "2020"
    if not source.has("cls.predictions."):
        return None
    return "tied" if source.config.get("tie_weights") or bert.MLM_DECODER not in source.tensors else "untied"


def _read_flags(source: TorchCheckpoint, task: OscarTask) -> _Flags:
    path = source.find(_FLAGS_FILE)
    if path is None and task == "pretraining":  # Fine-tuning has lengths of its own, so this needs no warning.
        return _Flags(max_seq_length=35)
    if path is None:
        log.warning(
            f"{source.origin} has no {_FLAGS_FILE} beside it, so it is taken to have the published lengths and tags."
        )
        return (
            _VQA_TASKS.get(str(source.config.get("finetuning_task")), _VQA_TASKS[_VQA]) if task == "vqa" else _Flags()
        )
    try:
        return _Flags.model_validate(read_torch_file(path))
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise UserError(
            f"{path} does not hold Oscar's flags ({' '.join(map(str, fault['loc']))}: {fault['msg']}). "
            "Restore it, or move it away to use the published lengths."
        ) from error


# Export.


def _write(config: OscarConfig, weights: Weights, layout: str | None) -> ExportPlan:
    bert.require_early_activation(config.trunk)
    if config.answering and config.answering.inputs != "both":
        raise UnfitError(f"this model reads only the {config.answering.inputs} (config.inputs)")
    require_no_exemplars(config.answering)
    if config.shortcut and config.task == "pretraining":  # Fine-tuning has no use for it.
        log.warning("The original has no shortcut, so it is left out. The contrast head does not work without it.")
        config = dataclasses.replace(config, shortcut=None)
        weights = {path: weight for path, weight in weights.items() if not path.startswith("shortcut/")}
    require_no_shortcut(config.shortcut)
    config = dataclasses.replace(config, rescorer=None)  # `_config_files` warns that the search will differ.
    weights = {path: weight for path, weight in weights.items() if not path.startswith("rescorer/")}
    if config.standardised:
        config = dataclasses.replace(config, standardised=False)
        weights = _unstandardised(weights)
        log.info("Folded the features' mean and deviation into img_embedding.")
    return ExportPlan(config, weights, key_table(config))


def _unstandardised(weights: Weights) -> Weights:
    """Return weights that compute the same from raw features: the projection takes their mean and deviation."""
    rest = dict(weights)
    mean_F, deviation_F = (rest.pop(f"trunk/regions/fixed_{name}") for name in ("mean", "deviation"))
    kernel_FD = rest[_KERNEL].astype(np.float64)
    kernel_FD[:-BOX_COLUMNS] /= deviation_F[:, None]
    bias_D = rest[_BIAS] - mean_F @ kernel_FD[:-BOX_COLUMNS]
    return rest | {_KERNEL: kernel_FD.astype(np.float32), _BIAS: bias_D.astype(np.float32)}


def _config_files(config: OscarConfig, card: ModelCard, tensor_names: Collection[str]) -> ConfigFiles:
    classifier = config.classifier or ClassifierConfig()
    lengths = config.lengths
    shared: dict[str, Any] = {
        "img_feature_dim": config.feature_width + BOX_COLUMNS,
        "img_feature_type": "frcnn",
        "use_img_layernorm": int(config.region_norm_eps is not None),
        "img_layer_norm_eps": config.region_norm_eps or 1e-12,
        "num_labels": classifier.labels,
        "loss_type": "sfmx",
        "tie_weights": config.head == "tied",
    }
    flags = {
        "max_seq_length": lengths.text,
        "max_seq_a_length": lengths.caption,
        "max_gen_length": lengths.generated,
        "max_img_seq_length": config.max_regions,
        "add_od_labels": lengths.tags,
        "att_mask_type": classifier.mask,
        "scst": False,  # Otherwise the original would read max_seq_length as that of decoding.
    }
    if config.contrast_classes:
        shared["num_contrast_classes"] = config.contrast_classes
        flags["use_b"] = int(lengths.tags)
    if config.answering:
        shared |= _answer_options(config, config.answering)
        flags["task_name"] = shared["finetuning_task"]
    if isinstance(card.tokenizer, WordPiece):
        flags["do_lower_case"] = card.tokenizer.lowercase
    if (classifier.labels, classifier.mask) != (ClassifierConfig.labels, ClassifierConfig.mask):
        log.warning(
            f"Give the original --num_labels {classifier.labels} --att_mask_type {classifier.mask}: "
            "its evaluation does not take them from the checkpoint."
        )

    if config.guidance != Guidance():
        log.warning(
            "The original's search has no tag_bonus, no_repeat_ngram_size or rescoring, so captions will differ."
        )

    config_files: ConfigFiles = {CONFIG: bert.bert_json(config.trunk) | shared}
    if classifier.hidden_scale:
        config_files[CONFIG] |= {"classifier": "mlp", "cls_hidden_scale": classifier.hidden_scale}
    if config.answering:  # These are the original's --label_file and --label2ans_file.
        answers = config.answering.answers
        config_files[_ANSWERS] = {answer: number for number, answer in enumerate(answers)}
        config_files["label2ans.pkl"] = list(answers)
    config_files[_FLAGS_FILE] = argparse.Namespace(**shared, **flags)
    if isinstance(card.tokenizer, WordPiece):
        config_files |= {"special_tokens_map.json": _SPECIAL_TOKENS, "added_tokens.json": {}}
    return config_files


def _answer_options(config: OscarConfig, answering: AnswerConfig) -> dict[str, Any]:
    """Return what run_vqa.py or run_gqa.py records of a model. The task's name also tells it from a retrieval model."""
    task = "gqa" if answering.loss == "softmax" else _VQA
    return {
        "finetuning_task": task if config.lengths.tags else _VQA_WITHOUT_TAGS,
        "img_feature_type": "faster_r-cnn",
        "num_labels": len(answering.answers),
        "loss_type": "xe" if answering.loss == "softmax" else answering.loss,
        "classifier": "mlp" if config.answer_hidden_scale else "linear",
    } | ({"cls_hidden_scale": config.answer_hidden_scale} if config.answer_hidden_scale else {})


OSCAR = ModelFamily(
    name="oscar",
    config_type=OscarConfig,
    build=Oscar,
    matches=_matches,
    read=_read,
    write=_write,
    config_files=_config_files,
    backbones=lambda config: [Backbone(bert.BERT, config.trunk)],
    tokenizer_type=TextTokenizer,
    usual_tokenizers=bert.BERT_TOKENIZERS,
)
