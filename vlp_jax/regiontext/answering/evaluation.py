"""The scoring of a split's answers: accuracy, its parts, examples, and the file that a benchmark's server takes.

N counts questions, A the model's answers, and E the split's right answers. An answer that the model lacks is a miss.
"""

import json
from collections.abc import Callable

import flax.linen as nn
import jax
import numpy as np

from vlp_jax import files
from vlp_jax.data.packing import Pack
from vlp_jax.metrics import classes
from vlp_jax.nn.answering import AnswerConfig
from vlp_jax.nn.parameters import Params
from vlp_jax.regiontext.answering.answers import UNLISTED
from vlp_jax.regiontext.answering.objectives import answer_losses
from vlp_jax.regiontext.answering.tasks import AnswerTask
from vlp_jax.train.pack_runner import collect
from vlp_jax.train.recipe import PredictionTable, Row, Runner, bound

_SHOWN_ANSWERS = 3
_MOST_TYPES = 20  # Only the commonest answer types get figures of their own.

Results = dict[str, np.ndarray]  # with a row for each question


class AnswerEvaluator:
    """The function that scores one split. Its task has all the split's questions, in order."""

    def __init__(self, model: nn.Module, answering: AnswerConfig, task: AnswerTask) -> None:
        self._model = model
        self._answering = answering
        self._task = task

    def __call__(self, runner: Runner) -> dict[str, float]:
        results = collect(runner, "answers", self._predict, self._task)
        data = self._task.data
        runner.offer(PredictionTable(f"{data.prefix}answers", len(self._task), self._row_maker(results)))
        runner.keep(*self._result_file(results["best"][:, 0]))
        known_N = self._task.answers.known
        if not known_N.any():
            return {}

        figures = self._accuracies(results["best"][:, 0])
        if self._answering.task == "classify":
            figures |= self._class_figures(results["best"][:, 0])
        for voter in ("network", "exemplars"):
            if voter in results:
                figures[f"{voter}/acc"] = 100 * self._earned(results[voter])[known_N].mean()
        return figures | {"loss": results["loss"][known_N].mean(dtype=float)}

    def _predict(self, params: Params, pack: Pack) -> dict[str, jax.Array]:
        votes = bound(self._model, params, None).votes(pack)
        probability_NK, best_NK = jax.lax.top_k(votes.probabilities_NA, min(_SHOWN_ANSWERS, self._task.logit_count))
        loss_N = answer_losses(votes.logits_NA, pack["answers"]["scores"], self._answering.loss)
        results = {"best": best_NK, "probability": probability_NK, "loss": loss_N}
        if votes.exemplars_NA is not None:
            results |= {"network": votes.logits_NA.argmax(1), "exemplars": votes.exemplars_NA.argmax(1)}
        return results

    def _earned(self, logit_N: np.ndarray) -> np.ndarray:
        """Return what each question scores if it gets the answer with that logit."""
        question_E, answer_E, score_E = self._task.answers.entries()
        is_given_E = self._task.logits[answer_E] == logit_N[question_E]
        return np.bincount(question_E, score_E * is_given_E, len(logit_N))

    def _accuracies(self, logit_N: np.ndarray) -> dict[str, float]:
        """Return the accuracy on all questions and on each answer type, each beside that of the best fixed answer."""
        answers = self._task.answers
        question_E, answer_E, score_E = answers.entries()
        earned_N = self._earned(logit_N)
        groups = {"": answers.known}
        type_names = answers.type_names
        commonest = np.argsort(-np.bincount(answers.types), kind="stable")[:_MOST_TYPES]
        for number in sorted(commonest.tolist(), key=type_names.__getitem__):
            groups.setdefault(type_names[number], answers.known & (answers.types == number))

        figures = {}
        for name, member_N in groups.items():
            if member_N.any():
                prefix = f"{name}/" if name else ""
                fixed_answer_totals = np.bincount(answer_E, score_E * member_N[question_E], 1)
                figures[f"{prefix}acc"] = 100 * earned_N[member_N].mean()
                figures[f"{prefix}chance_acc"] = 100 * fixed_answer_totals.max() / member_N.sum()

        best_N = np.zeros(len(logit_N))
        np.maximum.at(best_N, question_E, score_E * (self._task.logits[answer_E] != UNLISTED))
        return figures | {"ceiling_acc": 100 * best_N[answers.known].mean()}

    def _class_figures(self, logit_N: np.ndarray) -> dict[str, float]:
        """Return macro-F1 and the confusion matrix. Of several right classes, the predicted or else the best counts."""
        answers, logits = self._task.answers, self._task.logits
        unlisted = np.flatnonzero(logits == UNLISTED)
        class_of_answer = logits.copy()
        class_of_answer[unlisted] = self._task.logit_count + np.arange(len(unlisted))
        split_names = answers.names
        names = [*self._answering.answers, *(split_names[number] for number in unlisted)]

        question_E, answer_E, score_E = answers.entries()
        class_E = class_of_answer[answer_E]
        order_E = np.lexsort((-score_E, class_E != logit_N[question_E], question_E))
        labelled_N, first_N = np.unique(question_E[order_E], return_index=True)
        if not len(labelled_N):
            return {}
        return classes.class_figures(logit_N[labelled_N], class_E[order_E][first_N], names)

    def _result_file(self, logit_N: np.ndarray) -> tuple[str, str]:
        """Return the name and text of the file of all answers: as VQA's server takes it, or as NLVR2's script does."""
        data = self._task.data
        given = (self._answering.answers[logit] for logit in logit_N.tolist())
        rows = [(name, answer) for (name, _), answer in zip(data.pairs.captions(), given, strict=True)]
        if self._answering.task == "classify":
            return f"{data.prefix}{data.split}_results.csv", files.csv_text(rows)
        entries = [{"question_id": _as_number(name), "answer": answer} for name, answer in rows]
        return f"{data.prefix}{data.split}_results.json", json.dumps(entries)

    def _row_maker(self, results: Results) -> Callable[[int], Row]:
        """Return the function from a question's number to its line in the file of predictions."""
        pairs, answers = self._task.pairs, self._task.answers
        captions, image_names = list(pairs.captions()), pairs.image_names()
        names, type_names = answers.names, answers.type_names
        earned_N = self._earned(results["best"][:, 0])

        def row(question: int) -> Row:
            images = (pairs.caption_images[question], answers.second_images[question])
            guesses = zip(results["best"][question], results["probability"][question], strict=True)
            right = {names[answer]: score for answer, score in zip(*answers.of(question), strict=True)}
            is_known = answers.known[question]
            return {
                "id": captions[question][0],
                "images": [image_names[image] for image in images if image >= 0],
                "text": captions[question][1],
                "answer_type": type_names[answers.types[question]],
                "answers": [{"answer": self._answering.answers[logit], "probability": p} for logit, p in guesses],
                "right": right if is_known else None,
                "score": earned_N[question] if is_known else None,
            }

        return row


def _as_number(name: str) -> int | str:
    """Return a question's id as the number that it is, if that loses nothing."""
    is_number = name.isascii() and name.isdigit() and len(name) < 19 and name == str(int(name))
    return int(name) if is_number else name
