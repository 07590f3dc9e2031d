"""Scores of guessed classes, in percent."""

import numpy as np


def accuracy(guessed_N: np.ndarray, true_N: np.ndarray) -> float:
    return 100 * float(np.mean(guessed_N == true_N))


def macro_f1(guessed_N: np.ndarray, true_N: np.ndarray) -> float:
    """The mean over the classes that occur on either side, as in scikit-learn."""
    classes_C1 = np.union1d(guessed_N, true_N)[:, None]
    guessed_CN, true_CN = guessed_N == classes_C1, true_N == classes_C1
    return 100 * float(np.mean(2 * (guessed_CN & true_CN).sum(1) / (guessed_CN.sum(1) + true_CN.sum(1))))
