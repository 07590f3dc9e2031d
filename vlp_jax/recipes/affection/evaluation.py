"""The scores of a split, by example and by idiom, and the original's result files.

The original's file of logits has a header, and each example's number, idiom and logits. Its file of candidates has each
passage's key and the index of the likeliest one. The step in their names is 0 for a model that is not a workdir.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from vlp_jax import files
from vlp_jax.data.idioms.idiom import CLASSES, Idiom
from vlp_jax.data.packing import Pack
from vlp_jax.data.tokenizers.base import TextTokenizer
from vlp_jax.metrics.classes import accuracy, chance_accuracy, chance_macro_f1, macro_f1
from vlp_jax.nn.parameters import Params
from vlp_jax.recipes.affection.model import LATENT, LITERAL, MASKED, Affection
from vlp_jax.recipes.affection.objectives import example_losses
from vlp_jax.recipes.affection.tasks import UNKNOWN, AffectionTask, IdiomExamples, SelectedUses
from vlp_jax.train.recipe import PredictionTable, Row, Runner, bound

TOP_CANDIDATES = 5
_MEANS = {  # over the heads, and the figure of a head that each is the mean of
    "acc": "example_acc",
    "chance_acc": "chance_example_acc",
    "idiom_macro_f1": "idiom_macro_f1",
    "chance_idiom_macro_f1": "chance_idiom_macro_f1",
}


def predict_examples(runner: Runner, model: Affection, task: AffectionTask) -> dict[int, dict[str, Any]]:
    """Return, by example: each head's `logits` and `losses`, a tree's `merges`, and the likeliest `candidates`."""

    def predict(params: Params, pack: Pack) -> dict[str, Any]:
        prediction = bound(model, params, None)(pack)
        logits = dict(prediction.logits)
        output = {"losses": example_losses(model.config, prediction, pack), "merges": prediction.merges_NK}
        if LATENT in logits:
            probs_NC = jax.nn.softmax(logits.pop(LATENT))
            output["chances"], output["candidates"] = jax.lax.top_k(probs_NC, min(TOP_CANDIDATES, probs_NC.shape[1]))
        return output | {"logits": logits}

    return {
        number: jax.tree.map(lambda rows, row=row: rows[row], results)
        for plan, results in runner.map("affection", predict, task)
        for row, number in enumerate(plan.drawn["example"].tolist())
    }


@dataclasses.dataclass
class AffectionEvaluator:
    """The evaluation of one split. Examples that are the same to the model are computed once."""

    model: Affection
    split: str
    selection: SelectedUses
    examples: IdiomExamples
    per_pack: int
    training: Sequence[Idiom]  # for the majority class
    tokenizer: TextTokenizer

    @functools.cached_property
    def _alike_N(self) -> list[int]:
        """The first example that is the same to the model as each. Without context, most uses of an idiom are alike."""
        if self.model.config.reads_context:
            return list(range(len(self.examples)))
        first: dict[tuple[int, bytes], int] = {}
        idioms = enumerate(self.selection.idiom_N.tolist())
        return [first.setdefault((idiom, self.examples.span(number).tobytes()), number) for number, idiom in idioms]

    def __call__(self, runner: Runner) -> dict[str, float]:
        task = AffectionTask(self.examples, np.unique(self._alike_N), self.per_pack)
        distinct = predict_examples(runner, self.model, task)
        outputs = [distinct[number] for number in self._alike_N]
        results = jax.tree.map(lambda *rows: np.stack(rows), *outputs)
        heads = {head.name: results["logits"][head.name] for head in self.model.config.heads}
        self._write_results(runner, heads, results.get("candidates"))
        runner.offer(PredictionTable("idioms", len(outputs), lambda number: self._row(number, outputs[number])))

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
        """Return one head's scores. An idiom's class comes from the mean of its examples' logits."""
        known_N = self.examples.targets[head] != UNKNOWN
        labels_N, logits_NC = self.examples.targets[head][known_N], logits_NC[known_N]
        _, first_I, idiom_N = np.unique(self.selection.idiom_N[known_N], return_index=True, return_inverse=True)
        sums_IC = np.zeros((len(first_I), logits_NC.shape[1]))
        np.add.at(sums_IC, idiom_N, logits_NC)
        predictions = {"example": (logits_NC.argmax(1), labels_N), "idiom": (sums_IC.argmax(1), labels_N[first_I])}
        training_labels = [idiom.labels[head] for idiom in self.training if head in idiom.labels]
        if training_labels:
            predictions["majority"] = np.full(len(first_I), np.bincount(training_labels).argmax()), labels_N[first_I]
        scores = {
            f"{level}_{name}": metric(*pair)
            for level, pair in predictions.items()
            for name, metric in (("acc", accuracy), ("macro_f1", macro_f1))
        }
        return scores | {
            "chance_example_acc": chance_accuracy(labels_N),
            "chance_idiom_macro_f1": chance_macro_f1(labels_N[first_I]),
        }

    def _row(self, number: int, output: Mapping[str, Any]) -> Row:
        """Return an example's row in the table of predictions."""
        config, uses = self.model.config, self.selection.uses
        use = self.selection.items[number]
        heads = {}
        for head in config.heads:
            logits_C = output["logits"][head.name].astype(float)
            label = self.examples.targets[head.name][number]
            names = [name.english for name in CLASSES[config.project][head.name]]
            heads[head.name] = {
                "label": None if label == UNKNOWN else names[label],
                "predicted": names[logits_C.argmax()],
                "probability": 1 / np.exp(logits_C - logits_C.max()).sum(),
            }
        span = self.examples.span(number)
        views = self.examples.example(number).ids
        passage = views.get(LITERAL if config.use_context else MASKED) if uses["key"][use] else None
        return {
            "id": uses["key"][use].decode() or None,
            "idiom": self.selection.idioms[uses["idiom"][use]].text,
            "context": None if passage is None else self.tokenizer.decode(passage[1:-1]),
            "heads": heads,
            "pieces": [self.tokenizer.piece_text(piece) or "_" for piece in span],
            "merges": None if output["merges"] is None else output["merges"][: len(span) - 1],
        }

    def _write_results(self, runner: Runner, heads: Mapping[str, np.ndarray], candidates_NK: np.ndarray | None) -> None:
        """Write every example's logits, and its likeliest candidate, in the original's CSV files."""
        classes = CLASSES[self.model.config.project]
        header = [
            "",
            "idiom",
            *(f"{head}_{name.chinese}_{n}" for head in heads for n, name in enumerate(classes[head])),
        ]
        logits = np.concatenate(list(heads.values()), axis=1).tolist()
        rows = ([n, self.selection.idioms[idiom].text, *logits[n]] for n, idiom in enumerate(self.selection.idiom_N))
        runner.keep(f"{self.split}_affection_results_{runner.step}_rank0.csv", files.csv_text([header, *rows]))
        if candidates_NK is not None:
            keys = (key.decode() for key in self.selection.uses["key"][self.selection.items])
            text = files.csv_text(zip(keys, candidates_NK[:, 0].tolist(), strict=True))
            for suffix in ("_rank0", ""):
                runner.keep(f"{self.split}_results_{runner.step}{suffix}.csv", text)
