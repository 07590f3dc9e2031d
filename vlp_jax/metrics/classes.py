"""Classification scores in percent, and what each would be by chance."""

import numpy as np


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
