"""Oscar's pre-training: it predicts masked words, and says whether an example's texts are polluted.

N counts a pack's examples, M its masked slots, C the classes of the contrast, and V the word pieces.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from vlp_jax.console import log
from vlp_jax.data.packing import Pack
from vlp_jax.data.streams import PackPlan, Source
from vlp_jax.errors import UserError
from vlp_jax.nn.losses import cross_entropy, masked_average, ranks_first
from vlp_jax.nn.parameters import Params
from vlp_jax.recipes.oscar.model import Oscar, OscarConfig
from vlp_jax.recipes.oscar.pollution import ANSWERS, POLLUTED_SHARE, PollutionTask
from vlp_jax.recipes.oscar.recipe import OscarRecipe
from vlp_jax.recipes.oscar.settings import OscarPretrainSettings
from vlp_jax.regiontext.packs import BOTH, Selection, View
from vlp_jax.regiontext.recipe import EvaluateDataset, training_command
from vlp_jax.train.recipe import Objective, Outcome, PackPredictions, Row, Runner, Training, bound
from vlp_jax.weights.folder import ModelCard

_OBJECTIVE = OscarPretrainSettings.sole_objective
_VERDICTS = {2: ("matched", "polluted"), 3: ("matched", "wrong tags", "wrong caption")}  # by the number of classes


class OscarPretrain(OscarRecipe):
    """Pre-training on masked words and on the contrast with polluted texts, both in one pass."""

    settings_type = OscarPretrainSettings
    trains = "pretraining"
    shortcut_head = "contrast_head/"
    report_files = ()
    score = "contrast/acc"
    perfect_score = 1
    settings: OscarPretrainSettings

    @classmethod
    def with_head(
        cls, config: OscarConfig, settings: OscarPretrainSettings, same_task: OscarConfig | None
    ) -> OscarConfig:
        """Add the tied head for words, and a contrast that has a third class if either text may be polluted."""
        reads_tags = config.lengths.tags if settings.model.add_od_labels is None else settings.model.add_od_labels
        rate = settings.texta_false_prob
        either = rate < POLLUTED_SHARE and (rate > 0 or not reads_tags)
        shortcut = same_task.shortcut if same_task else None
        return dataclasses.replace(config, head="tied", contrast_classes=3 if either else 2, shortcut=shortcut)

    def __init__(self, settings: OscarPretrainSettings, card: ModelCard) -> None:
        super().__init__(settings, card)
        config = self.model.config
        if not config.head or config.contrast_classes not in _VERDICTS:
            raise UserError(
                f"{settings.init} lacks a head of pre-training. Convert the original checkpoint again, "
                "or train oscar_pretrain from it."
            )
        self.objectives = {_OBJECTIVE: Objective(functools.partial(pretraining_loss, self.model))}

    def task(self, objective: str, data: Selection, training: bool) -> PollutionTask:
        settings, lengths = self.settings, self.model.config.lengths
        further = settings.data.more.get(data.prefix.removesuffix("."))
        own_mode = further.textb_sample_mode if further else None
        return PollutionTask(
            data,
            View(joint=BOTH, masked="text"),
            slots=lengths.text,
            reads_second=lengths.tags,
            caption_rate=settings.texta_false_prob,
            sample_mode=settings.textb_sample_mode if own_mode is None else own_mode,
            masks_polluted=settings.mask_loss_for_unmatched,
            allows_equal=training and settings.pollute_with_equal_texts,
        )

    def sources(self) -> Sequence[Source]:
        sources = super().sources()
        for source in sources:
            task = cast(PollutionTask, source.task)
            root = self.corpora[source.dataset].root
            if task.reads_second and not task.pairs.second_text_lengths.any():
                log.warning(
                    f"{root} has no tags, so only its captions are polluted. "
                    "To train as Oscar does, prepare it with a detector that gives tags."
                )
            elif task.reads_second and task.sample_mode == ANSWERS and not len(task.answered):
                raise UserError(f"{root} has no rows with an answer to pollute with. Set its textb_sample_mode to 1.")
        return sources

    def scorer(self, data: Mapping[str, Selection], selecting: bool) -> EvaluateDataset:
        tasks = cast(dict[str, PollutionTask], self._validation_tasks(_OBJECTIVE, data))
        if self.settings.data.name not in tasks:
            raise UserError(
                f"The split {data[self.settings.data.name].split} of {self.main.root} has no two images with different "
                "captions, so nothing can be polluted. Name larger ones in config.eval_split and config.final_splits."
            )

        def score(runner: Runner, name: str) -> dict[str, float]:
            if name not in tasks:
                return {}
            loss = self.objectives[_OBJECTIVE].loss
            figures = runner.outcome(_OBJECTIVE, loss, tasks[name], _predictions(self.model, tasks[name]))
            return _beside_chance(figures, self.model.config)

        return score

    def advice(self, model: str, data: str) -> str:
        recipes = ("oscar_caption", "oscar_retrieval")
        commands = [training_command(recipe, self.blocks, model, data) for recipe in recipes]
        return "\n  ".join(["Next, fine-tune it for captioning or retrieval:", *commands])


def pretraining_loss(model: Oscar, params: Params, pack: Pack, training: Training | None) -> Outcome:
    """Return the two cross-entropies. In evaluation, the metrics also have each class's share of the examples."""
    words_MV, contrast_NC = bound(model, params, training).pretraining_logits(pack["joint"])
    real_M, label_M = pack["scored"]["real"], pack["labels"]
    real_N, label_N = pack["real"], _contrast_labels(pack["pollution"], model.config)
    terms = {
        "mlm": masked_average(cross_entropy(words_MV, label_M), real_M),
        "contrast": masked_average(cross_entropy(contrast_NC, label_N), real_N),
    }
    metrics = {
        "mlm_acc": masked_average(ranks_first(words_MV, label_M), real_M),
        "contrast_acc": masked_average(contrast_NC.argmax(1) == label_N, real_N),
    }
    if training is None:
        for label in range(model.config.contrast_classes):
            metrics[f"share_{label}"] = masked_average(label_N == label, real_N)
    return Outcome(terms, metrics, {"real": real_N, "logits": contrast_NC, "labels": label_N})


def _contrast_labels(pollution_N: jax.Array, config: OscarConfig) -> jax.Array:
    return jnp.minimum(pollution_N, config.contrast_classes - 1)


def _beside_chance(figures: Mapping[str, float], config: OscarConfig) -> dict[str, float]:
    """Return each loss and accuracy with its chance level.

    For words, that is a uniform guess. For the contrast, it is the best that a model can do if it ignores the example.
    """
    shares = [figures[f"share_{label}"] for label in range(config.contrast_classes)]
    scores = {
        "loss": figures["loss"],
        "contrast/loss": figures["contrast"],
        "contrast/chance_loss": -sum(share * math.log(share) for share in shares if share),
        "contrast/acc": figures["contrast_acc"],
        "contrast/chance_acc": max(shares),
    }
    if "mlm" in figures:  # A tiny split may have no masked word.
        scores |= {
            "mlm/loss": figures["mlm"],
            "mlm/chance_loss": math.log(config.trunk.vocab_size),
            "mlm/acc": figures["mlm_acc"],
            "mlm/chance_acc": 1 / config.trunk.vocab_size,
        }
    return scores


def _predictions(model: Oscar, task: PollutionTask) -> PackPredictions:
    """Return the predictions to save: an example's two texts, the verdict on them, and its masked words."""
    image_names = functools.cache(task.pairs.image_names)
    vocab, verdicts = task.data.tokenizer.vocab, _VERDICTS[model.config.contrast_classes]

    def predict(params: Params, pack: Pack) -> Pack:
        stream = pack["joint"]
        words_MV, contrast_NC = bound(model, params, None).pretraining_logits(stream)
        slot_M = stream["scored"] - stream["first"][pack["scored"]["example"]]
        words = pack["scored"] | {"slot": slot_M, "piece": words_MV[:, : len(vocab)].argmax(1)}
        label_N = _contrast_labels(pack["pollution"], model.config)
        return {"words": words, "label": label_N, "probabilities": jax.nn.softmax(contrast_NC)}

    def row(plan: PackPlan, predicted: Pack, place: int) -> Row:
        pieces = [vocab[piece] for piece in task.shown_ids(plan, place)[0]]
        probability_C, words = predicted["probabilities"][place], predicted["words"]
        verdict = {"label": verdicts[predicted["label"][place]], "predicted": verdicts[probability_C.argmax()]}
        targets: list[dict[str, Any]] = [verdict | {"probability": probability_C.max()}]
        for m in np.flatnonzero(words["real"] & (words["example"] == place)):
            slot = words["slot"][m]
            targets.append({"label": pieces[slot], "predicted": vocab[words["piece"][m]], "word": slot - 1})
        return {"image": image_names()[plan.drawn["image"][place]], "words": pieces[1:-1], "targets": targets}

    return PackPredictions(task.data.prefix + _OBJECTIVE, predict, row)
