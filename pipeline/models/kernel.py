"""Classifiers that store training examples: a kernel machine and the localized SVM."""

from dataclasses import dataclass

import numpy as np

from pipeline.storage.schema import stored_field

SVM_TOLERANCE = 1e-3
MAX_NEIGHBORS = 200  # more distant examples have negligible weight in a localized SVM
_KERNEL_BATCH_SIZE = 1024


def compute_squared_distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    distances = a @ b.T
    distances *= -2
    distances += np.einsum("ij,ij->i", a, a)[:, None]
    distances += np.einsum("ij,ij->i", b, b)
    return np.maximum(distances, 0, out=distances)


def compute_kernel(a: np.ndarray, b: np.ndarray, gamma: float) -> np.ndarray:
    """Return the RBF kernel matrix, or the linear one if `gamma` is 0."""
    if not gamma:
        return a @ b.T
    similarity = compute_squared_distances(a, b)
    similarity *= -gamma
    return np.exp(similarity, out=similarity)


def solve_dual(gram: np.ndarray, costs: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the coefficients and the bias that minimize ½‖w‖² + Σ |cost| slack. A cost's sign is the class."""
    import sklearn.svm  # slow to import, and not needed by the other classifiers

    coefficients = np.zeros(len(costs))
    used = np.flatnonzero(np.abs(costs) > 1e-10)
    signs = np.sign(costs[used])
    if len(np.unique(signs)) < 2:
        return coefficients, float(signs[0]) if len(signs) else 0.0
    with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        svm = sklearn.svm.SVC(kernel="precomputed", tol=SVM_TOLERANCE)
        svm.fit(gram if len(used) == len(costs) else gram[np.ix_(used, used)], signs, np.abs(costs[used]))
    coefficients[used[svm.support_]] = svm.dual_coef_[0]
    return coefficients, float(svm.intercept_[0])


@dataclass(frozen=True)
class KernelClassifier:
    vectors: np.ndarray = stored_field("vectors")  # (support vectors, feature_dim)
    coefficients: np.ndarray = stored_field("coefficients")  # (concepts, support vectors)
    bias: np.ndarray = stored_field("bias")  # (concepts,)
    gamma: np.ndarray = stored_field("gamma")  # scalar

    def compute_logits(self, x: np.ndarray) -> np.ndarray:
        batches = (x[start : start + _KERNEL_BATCH_SIZE] for start in range(0, len(x), _KERNEL_BATCH_SIZE))
        scores = [compute_kernel(batch, self.vectors, float(self.gamma)) @ self.coefficients.T for batch in batches]
        return np.vstack(scores) + self.bias


@dataclass(frozen=True)
class LocalizedSvm:
    """Fits an SVM for each scored video, in which an example's cost decays with its distance from that video."""

    vectors: np.ndarray = stored_field("vectors")  # (examples, feature_dim)
    costs: np.ndarray = stored_field("costs")  # (concepts, examples): C times the signed sample weight
    gamma: np.ndarray = stored_field("gamma")  # scalar
    beta: np.ndarray = stored_field("beta")  # scalar: the decay rate

    def compute_logits(self, x: np.ndarray) -> np.ndarray:
        logits = np.empty((len(x), len(self.costs)), np.float32)
        gamma = float(self.gamma)
        for row, video in enumerate(x[:, None]):
            distances = compute_squared_distances(video, self.vectors)[0]
            neighbors = np.argsort(distances)[:MAX_NEIGHBORS]
            gram = compute_kernel(self.vectors[neighbors], self.vectors[neighbors], gamma)
            similarities = compute_kernel(video, self.vectors[neighbors], gamma)[0]
            for concept, costs in enumerate(self.costs[:, neighbors] * np.exp(-self.beta * distances[neighbors])):
                coefficients, bias = solve_dual(gram, costs)
                logits[row, concept] = 2 * (similarities @ coefficients + bias)
        return logits
