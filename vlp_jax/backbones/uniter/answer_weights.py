"""UNITER's answer heads in the original's files: their key tables, and what lies beside a checkpoint.

VQA and SNLI-VE have their head under `vqa_output`, and NLVR2 has its last layer under `nlvr2_output`.
"""

import dataclasses
from typing import Any

from vlp_jax import files
from vlp_jax.backbones.uniter.answer_heads import AnswerHead, with_third_type
from vlp_jax.backbones.uniter.model import UniterConfig
from vlp_jax.console import log
from vlp_jax.data.questions.answer_list import NLVR2_CLASSES, SNLI_VE_CLASSES, read_answer_list
from vlp_jax.data.questions.labels import answer_key
from vlp_jax.errors import UserError
from vlp_jax.nn.answering import AnswerConfig, numbered_answers
from vlp_jax.weights.family import ConfigFiles, UnfitError
from vlp_jax.weights.sources import TorchCheckpoint
from vlp_jax.weights.tables import Entry, Table, Weights, layer_norm, linear, under

# The heads of NLVR2, by the original's names in its option `model`.
NLVR2_HEADS: dict[str, AnswerHead] = {"paired": "paired", "paired-attn": "paired_attention", "triplet": "triplet"}
_VQA_OUTPUT = "vqa_output.3"
_NLVR2_OUTPUT = "nlvr2_output"
_ANSWERS = "ans2label.json"
_OPTIONS = "hps.json"


def answer_head_table(kind: AnswerHead) -> Table:
    """Return the entries of an answer head."""
    if kind == "mlp":
        table = [*linear("hidden", "vqa_output.0"), *layer_norm("norm", "vqa_output.2"), *linear("output", _VQA_OUTPUT)]
    elif kind == "paired_attention":
        table = [
            *under("left/", "attn1.", _attention_table()),
            *under("right/", "attn2.", _attention_table()),
            *linear("merge", "fc.0"),
            *linear("pool", "attn_pool.fc.0"),
            *linear("output", _NLVR2_OUTPUT),
        ]
    else:
        table = linear("output", _NLVR2_OUTPUT)
    return under("answer_head/", "", table)


def _attention_table() -> Table:
    """Return the entries of a `MultiheadAttention`, which keeps its three input projections in one tensor."""
    table = linear("output", "out_proj")
    for number, name in enumerate(("query", "key", "value")):
        table.append(Entry(f"{name}/kernel", "in_proj_weight", axes=(1, 0), part=(number, 3)))
        table.append(Entry(f"{name}/bias", "in_proj_bias", part=(number, 3)))
    return table


# Import.


def with_answer_head(config: UniterConfig, source: TorchCheckpoint) -> UniterConfig:
    """Return the config with the answer head that a checkpoint has, if it has one."""
    if source.has("vqa_output."):
        return dataclasses.replace(config, answering=_mlp_answering(source))
    if not source.has(_NLVR2_OUTPUT):
        return config
    classes, inputs = source.matrix_shape(f"{_NLVR2_OUTPUT}.weight")
    kind: AnswerHead = "triplet" if inputs == config.trunk.width else "paired"
    if source.has("attn1.", "attn2.", "attn_pool."):
        kind = "paired_attention"
    usual = NLVR2_CLASSES if classes == len(NLVR2_CLASSES) else numbered_answers(classes)
    return dataclasses.replace(
        config,
        answering=AnswerConfig(_saved_answers(source, classes) or usual, "classify", "softmax"),
        answer_head=kind,
        picture_types=config.trunk.token_types >= 3 and _used_picture_types(source),
    )


def _mlp_answering(source: TorchCheckpoint) -> AnswerConfig:
    """Tell SNLI-VE from VQA, whose tensors have the same names. The original trains both with the same loss."""
    count = source.matrix_shape(f"{_VQA_OUTPUT}.weight")[0]
    usual = SNLI_VE_CLASSES if count == len(SNLI_VE_CLASSES) else numbered_answers(count)
    answers = _saved_answers(source, count) or usual
    return AnswerConfig(answers, "classify" if answers == SNLI_VE_CLASSES else "vqa", "bce")


def _saved_answers(source: TorchCheckpoint, count: int) -> tuple[str, ...]:
    """Return the answers that a run saved beside its checkpoints, or none. SNLI-VE's runs pickle them."""
    beside = [source.shards[0].with_name(name) for name in (_ANSWERS, "ans2label.pkl")]
    path = next((file for file in beside if file.is_file()), None) or source.find(_ANSWERS)
    answers = read_answer_list(path) if path else ()
    if answers and len(answers) != count:
        log.warning(
            f"{path} has {len(answers):,} answers, and {source.origin} has {count:,}, so that file is not used."
        )
        return ()
    return answers


def _used_picture_types(source: TorchCheckpoint) -> bool:
    """Say whether a run gave its second pictures their own type. Its tensors have that type either way."""
    run_options = source.shards[0].resolve().parent.parent / "log" / _OPTIONS
    path = source.find(_OPTIONS) or run_options
    if not path.is_file():
        log.warning(
            f"{source.origin} has no ../log/{_OPTIONS}, so it is taken to be trained with use_img_type, as the "
            f'published models are. If it was not, put a file {_OPTIONS} with {{"use_img_type": false}} beside it.'
        )
        return True
    used = files.read_options(path).get("use_img_type", False)
    if used not in (True, False):
        raise UserError(f"{path}: use_img_type is {used!r:.40}. Make it true or false.")
    return bool(used)


# Export.


def as_the_original_answers(config: UniterConfig, weights: Weights) -> tuple[UniterConfig, Weights]:
    """Return a model that computes the same, and that the original's class for its head can load."""
    assert config.answering
    if config.answering.inputs != "both":
        raise UnfitError(f"this model reads only the {config.answering.inputs} (config.inputs)")
    if config.answer_head == "mlp":
        return _in_order_of(SNLI_VE_CLASSES, config, weights)
    if len(config.answering.answers) != len(NLVR2_CLASSES):
        raise UnfitError(f"its head {config.answer_head} has two classes, not {len(config.answering.answers)}")
    trunk, weights = with_third_type(config.trunk, weights)
    return _in_order_of(NLVR2_CLASSES, dataclasses.replace(config, trunk=trunk), weights)


def _in_order_of(classes: tuple[str, ...], config: UniterConfig, weights: Weights) -> tuple[UniterConfig, Weights]:
    """Put a model's logits in the order of these classes if it has just those, since the original's code fixes it."""
    assert config.answering
    own = [answer_key(answer) for answer in config.answering.answers]
    wanted = [answer_key(name) for name in classes]
    if sorted(own) != sorted(wanted):
        return config, weights
    order = [own.index(key) for key in wanted]
    output = {path: weights[path][..., order] for path in weights if path.startswith("answer_head/output/")}
    answers = tuple(config.answering.answers[number] for number in order)
    answering = dataclasses.replace(config.answering, answers=answers)
    return dataclasses.replace(config, answering=answering), weights | output


def answer_files(config: UniterConfig) -> ConfigFiles:
    """Return the files that name an exported model's answers, and for NLVR2's heads the options that build it."""
    if not config.answering:
        return {}
    contents: dict[str, Any] = {_ANSWERS: {answer: number for number, answer in enumerate(config.answering.answers)}}
    for name, kind in NLVR2_HEADS.items():
        if kind == config.answer_head:
            contents[_OPTIONS] = {"model": name, "use_img_type": config.picture_types}
    return contents
