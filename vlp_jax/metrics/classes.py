"""Classification scores in percent, and what each would be by chance."""

import json
from collections.abc import Mapping, Sequence

import numpy as np

CONFUSION = "confusion/"  # It begins a figure such as confusion/["cat", "dog"]: the cats that were taken for dogs.
_MOST_CLASSES = 10
_OTHERS = "(all others)"


def accuracy(predicted_N: np.ndarray, true_N: np.ndarray) -> float:
    return 100 * float(np.mean(predicted_N == true_N))


def macro_f1(predicted_N: np.ndarray, true_N: np.ndarray) -> float:
    """Return the mean F1 of the classes that occur on either side, as in scikit-learn."""
    classes_C1 = np.union1d(predicted_N, true_N)[:, None]
    predicted_CN, true_CN = predicted_N == classes_C1, true_N == classes_C1
    return 100 * float(np.mean(2 * (predicted_CN & true_CN).sum(1) / (predicted_CN.sum(1) + true_CN.sum(1))))


def chance_accuracy(true_N: np.ndarray) -> float:
    """Return the accuracy of always guessing the commonest class, which no guess that ignores the input beats."""
    return 100 * float(np.unique(true_N, return_counts=True)[1].max() / len(true_N))


def chance_macro_f1(true_N: np.ndarray) -> float:
    """Return the macro-F1 of guessing each class as often as it occurs, which makes its F1 equal to its share."""
    return 100 / len(np.unique(true_N))


def class_figures(predicted_N: np.ndarray, true_N: np.ndarray, names: Sequence[str]) -> dict[str, float]:
    """Return macro-F1, that of always guessing the commonest class, and a figure for each cell of the confusion matrix.

    Of many classes, the rarer ones share a row and a column.
    """
    counts_C = np.bincount(true_N, minlength=len(names))
    figures = {
        "macro_f1": macro_f1(predicted_N, true_N),
        "majority_macro_f1": macro_f1(np.full_like(true_N, counts_C.argmax()), true_N),
    }
    commonest = np.argsort(-counts_C, kind="stable").tolist()
    shown = commonest if len(names) <= _MOST_CLASSES else commonest[: _MOST_CLASSES - 1]
    labels = [names[number] for number in shown] + [_OTHERS] * (len(shown) < len(names))
    place_C = np.full(len(names), len(shown))
    place_C[shown] = np.arange(len(shown))
    matrix_CC = np.zeros((len(labels), len(labels)))
    np.add.at(matrix_CC, (place_C[true_N], place_C[predicted_N]), 1)
    for (true, predicted), count in np.ndenumerate(matrix_CC):
        figures[CONFUSION + json.dumps([labels[true], labels[predicted]], ensure_ascii=False)] = count
    return figures


def is_confusion(figure: str) -> bool:
    """Return whether a figure's name is that of a cell in a confusion matrix, of any data set or split."""
    return f"{CONFUSION}[" in figure


def confusion_matrix(figures: Mapping[str, float]) -> dict[str, dict[str, float]]:
    """Return the counts that `class_figures` put among a split's figures, by true and then by predicted class."""
    matrix: dict[str, dict[str, float]] = {}
    for name, count in figures.items():
        if name.startswith(f"{CONFUSION}["):
            true, predicted = json.loads(name.removeprefix(CONFUSION))
            matrix.setdefault(true, {})[predicted] = count
    return matrix
