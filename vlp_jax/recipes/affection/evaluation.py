"""Scores a split, and writes the original's result files."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from vlp_jax import files
from vlp_jax.data.idioms.idiom import CLASSES, Idiom
from vlp_jax.data.layout import Pack
from vlp_jax.data.tokenizers.wordpiece import WordPiece
from vlp_jax.metrics.classes import accuracy, chance_accuracy, chance_macro_f1, macro_f1
from vlp_jax.nn.parameters import Params
from vlp_jax.recipes.affection.model import LATENT, LITERAL, MASKED, Affection
from vlp_jax.recipes.affection.objectives import losses
from vlp_jax.recipes.affection.tasks import UNKNOWN, AffectionTask, Examples, SelectedUses
from vlp_jax.train.predictions import PredictionTable, Row
from vlp_jax.train.recipe import Runner, bound

TOP_CANDIDATES = 5
_MEANS = {  # over the heads, and the figure of a head that each is the mean of
    "acc": "example_acc",
    "chance_acc": "chance_example_acc",
    "idiom_macro_f1": "idiom_macro_f1",
    "chance_idiom_macro_f1": "chance_idiom_macro_f1",
}


def predicted(runner: Runner, model: Affection, task: AffectionTask) -> dict[int, dict[str, Any]]:
    """By example: each head's `logits` and `losses`, a tree's `merges`, and the likeliest `candidates`."""

    def predict(params: Params, pack: Pack) -> dict[str, Any]:
        prediction = bound(model, params, None)(pack)
        logits = dict(prediction.logits)
        found = {"losses": losses(model.config, prediction, pack), "merges": prediction.merges_NK}
        if LATENT in logits:
            chances_NC = jax.nn.softmax(logits.pop(LATENT))
            found["chances"], found["candidates"] = jax.lax.top_k(chances_NC, min(TOP_CANDIDATES, chances_NC.shape[1]))
        return found | {"logits": logits}

    return {
        number: jax.tree.map(lambda rows, row=row: rows[row], results)
        for plan, results in runner.map("affection", predict, task)
        for row, number in enumerate(plan.drawn["example"].tolist())
    }


@dataclasses.dataclass
class Evaluator:
    model: Affection
    split: str
    selection: SelectedUses
    examples: Examples
    per_pack: int
    training: Sequence[Idiom]  # for the majority class
    tokenizer: WordPiece

    @functools.cached_property
    def _alike_N(self) -> list[int]:
        """For each example, the first that is the same to the model. Without context, most uses of an idiom are."""
        if self.model.config.reads_context:
            return list(range(len(self.examples)))
        first: dict[tuple[int, bytes], int] = {}
        idioms = enumerate(self.selection.idiom_N.tolist())
        return [first.setdefault((idiom, self.examples.span(number).tobytes()), number) for number, idiom in idioms]

    def __call__(self, runner: Runner) -> dict[str, float]:
        found = predicted(runner, self.model, AffectionTask(self.examples, np.unique(self._alike_N), self.per_pack))
        results = jax.tree.map(lambda *rows: np.stack(rows), *(found[number] for number in self._alike_N))
        heads = {head.name: results["logits"][head.name] for head in self.model.config.heads}
        self._keep(runner, heads, results.get("candidates"))
        runner.offer(
            PredictionTable(
                "idioms", len(self.examples), lambda number: self._row(number, found[self._alike_N[number]])
            )
        )

        scores: dict[str, float] = {}
        for head, logits_NC in heads.items():
            if (self.examples.targets[head] != UNKNOWN).any():
                scores |= {f"{head}/{name}": value for name, value in self._scores(head, logits_NC).items()}
                scores[f"{head}/loss"] = float(results["losses"][head].mean())
        means = {
            name: float(np.mean([value for key, value in scores.items() if key.endswith(f"/{of_head}")]))
            for name, of_head in _MEANS.items()
        }
        return means | {"loss": float(sum(loss_N.mean() for loss_N in results["losses"].values()))} | scores

    def _scores(self, head: str, logits_NC: np.ndarray) -> dict[str, float]:
        """An idiom's class comes from the mean of its examples' logits."""
        known_N = self.examples.targets[head] != UNKNOWN
        labels_N, logits_NC = self.examples.targets[head][known_N], logits_NC[known_N]
        _, first_I, idiom_N = np.unique(self.selection.idiom_N[known_N], return_index=True, return_inverse=True)
        sums_IC = np.zeros((len(first_I), logits_NC.shape[1]))
        np.add.at(sums_IC, idiom_N, logits_NC)
        guesses = {"example": (logits_NC.argmax(1), labels_N), "idiom": (sums_IC.argmax(1), labels_N[first_I])}
        if seen := [idiom.labels[head] for idiom in self.training if head in idiom.labels]:
            guesses["majority"] = np.full(len(first_I), np.bincount(seen).argmax()), labels_N[first_I]
        scores = {
            f"{way}_{name}": metric(*pair)
            for way, pair in guesses.items()
            for name, metric in (("acc", accuracy), ("macro_f1", macro_f1))
        }
        return scores | {
            "chance_example_acc": chance_accuracy(labels_N),
            "chance_idiom_macro_f1": chance_macro_f1(labels_N[first_I]),
        }

    def _row(self, number: int, found: Mapping[str, Any]) -> Row:
        config, uses, use, heads = self.model.config, self.selection.uses, self.selection.items[number], {}
        for head in config.heads:
            logits_C, label = found["logits"][head.name].astype(float), self.examples.targets[head.name][number]
            names = [one.english for one in CLASSES[config.project][head.name]]
            heads[head.name] = {
                "label": None if label == UNKNOWN else names[label],
                "predicted": names[logits_C.argmax()],
                "probability": 1 / np.exp(logits_C - logits_C.max()).sum(),
            }
        span, read = self.examples.span(number), self.examples.example(number).ids
        passage = read.get(LITERAL if config.use_context else MASKED) if uses["key"][use] else None
        return {
            "id": uses["key"][use].decode() or None,
            "idiom": self.selection.idioms[uses["idiom"][use]].text,
            "context": None if passage is None else self.tokenizer.decode(passage[1:-1]),
            "heads": heads,
            "pieces": [self.tokenizer.vocab[piece] for piece in span],
            "merges": None if found["merges"] is None else found["merges"][: len(span) - 1],
        }

    def _keep(self, runner: Runner, heads: Mapping[str, np.ndarray], candidates_NK: np.ndarray | None) -> None:
        classes = CLASSES[self.model.config.project]
        header = ["", "idiom", *(f"{h}_{label.chinese}_{n}" for h in heads for n, label in enumerate(classes[h]))]
        logits = np.concatenate(list(heads.values()), axis=1).tolist()
        rows = ([n, self.selection.idioms[idiom].text, *logits[n]] for n, idiom in enumerate(self.selection.idiom_N))
        runner.keep(f"{self.split}_affection_results_{runner.step}_rank0.csv", files.csv_text([header, *rows]))
        if candidates_NK is not None:
            keys = (key.decode() for key in self.selection.uses["key"][self.selection.items])
            text = files.csv_text(zip(keys, candidates_NK[:, 0].tolist(), strict=True))
            for suffix in ("_rank0", ""):
                runner.keep(f"{self.split}_results_{runner.step}{suffix}.csv", text)
