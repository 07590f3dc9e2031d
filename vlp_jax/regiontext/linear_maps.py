"""The closed forms that give a shortcut its two maps, and its prototypes.

N counts pairs, M images, D and F are the widths of a caption's and an image's summary, and P that of a vector.
"""

from typing import NamedTuple

import numpy as np

from vlp_jax.metrics.retrieval import unit_vectors

# A ridge is added to a covariance, in units of its mean variance. Fewer examples need more.
_CANONICAL_RIDGE = 30  # over the root of the number of images
_REGRESSION_RIDGE = 500  # over the number of examples
_WEIGHTING = 0.75  # A canonical direction counts by its correlation to this power.
_CLUSTERING_ROUNDS = 4


class Affine(NamedTuple):
    """The map x @ kernel + bias."""

    kernel: np.ndarray
    bias: np.ndarray

    def directions(self, x_ND: np.ndarray) -> np.ndarray:
        return unit_vectors(x_ND @ self.kernel + self.bias)

    def normalised(self, x_ND: np.ndarray) -> "Affine":
        """Return the float32 map in the same directions, whose outputs for `x_ND` have a root mean square of 1."""
        size = np.sqrt(np.mean((x_ND @ self.kernel + self.bias) ** 2)) or 1
        return Affine(*((part / size).astype(np.float32) for part in self))


def canonical_maps(
    text_ND: np.ndarray, image_MF: np.ndarray, image_N: np.ndarray, width: int, ridge: float = _CANONICAL_RIDGE
) -> list[Affine]:
    """Return the maps under which a caption and its image are most correlated: regularised CCA.

    Columns beyond the rank of the data stay zero.
    """
    sides = [text_ND, image_MF[image_N]]
    means = [x_ND.mean(0, dtype=float) for x_ND in sides]
    centred = [x_ND - mean_D for x_ND, mean_D in zip(sides, means, strict=True)]
    whitening = [_whitening(x_ND, ridge / np.sqrt(len(image_MF))) for x_ND in centred]
    covariance_DF = centred[0].T @ centred[1] / len(text_ND)
    left_DP, correlation_P, right_PF = np.linalg.svd(whitening[0] @ covariance_DF @ whitening[1], full_matrices=False)
    maps = []
    for x_ND, mean_D, whitening_DD, directions_DP in zip(sides, means, whitening, (left_DP, right_PF.T), strict=True):
        kernel_DP = (whitening_DD @ directions_DP * correlation_P**_WEIGHTING)[:, :width]
        kernel_DP = np.pad(kernel_DP, ((0, 0), (0, width - kernel_DP.shape[1])))
        maps.append(Affine(kernel_DP, -mean_D @ kernel_DP).normalised(x_ND))
    return maps


def imitating_map(x_ND: np.ndarray, vector_NP: np.ndarray, centre_P: np.ndarray) -> Affine:
    """Return the map from summaries to a teacher's vectors less their centre: a ridge regression.

    Summaries that are those vectors already are only centred, which a regression on few examples could not find.
    """
    if x_ND.shape == vector_NP.shape and np.allclose(unit_vectors(x_ND), vector_NP, atol=1e-3):
        length = np.linalg.norm(x_ND, axis=1).mean()
        return Affine(np.eye(len(centre_P)) / length, -centre_P).normalised(x_ND)
    target_NP = unit_vectors(vector_NP - centre_P)
    mean_D, mean_P = x_ND.mean(0, dtype=float), target_NP.mean(0, dtype=float)
    centred_ND = x_ND - mean_D
    covariance_DD = centred_ND.T @ centred_ND / len(x_ND)
    ridge = _REGRESSION_RIDGE / len(x_ND) * np.diag(covariance_DD).mean() or 1
    moments_DP = centred_ND.T @ (target_NP - mean_P) / len(x_ND)
    kernel_DP = np.linalg.solve(covariance_DD + ridge * np.eye(len(mean_D)), moments_DP)
    return Affine(kernel_DP, mean_P - mean_D @ kernel_DP).normalised(x_ND)


def prototypes(vector_NP: np.ndarray, count: int) -> np.ndarray:
    """Return `count` unit vectors that stand for the given ones: the centres of spherical k-means."""
    centre_KP = vector_NP[np.linspace(0, len(vector_NP) - 1, count).astype(int)]
    for _ in range(_CLUSTERING_ROUNDS):
        total_KP = 1e-3 * centre_KP  # A centre that is the nearest to no vector stays where it is.
        np.add.at(total_KP, np.argmax(vector_NP @ centre_KP.T, axis=1), vector_NP)
        centre_KP = unit_vectors(total_KP)
    return centre_KP.astype(np.float32)


def _whitening(centred_ND: np.ndarray, ridge: float) -> np.ndarray:
    """Return the inverse square root of the regularised covariance."""
    variance_D, axes_DD = np.linalg.eigh(centred_ND.T @ centred_ND / len(centred_ND))
    return axes_DD / np.sqrt(variance_D.clip(0) + (ridge * variance_D.mean() or 1)) @ axes_DD.T
