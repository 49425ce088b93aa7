"""Support vector machines with a cost for each example, whose sign is the example's class."""

import numpy as np
import scipy.optimize

from pipeline.models.kernel import SVM_TOLERANCE, compute_kernel, solve_dual

_WORKING_SET_STEP = 1000  # the initial number of examples per class; an iteration adds at most twice as many


def fit_svm(
    x: np.ndarray, costs: np.ndarray, gamma: float, domain: np.ndarray | None = None
) -> tuple[np.ndarray, float]:
    """Return the result of `solve_dual`, with memory use that depends on the number of support vectors only.

    Each iteration solves a working set and adds the examples that violate the margin, so the kernel is computed by
    matrix products. With `domain`, the kernel is doubled within a domain, which is feature replication.
    """

    def compute_gram(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        similarity = compute_kernel(x[rows], x[columns], gamma)
        return similarity if domain is None else similarity * (1 + (domain[rows, None] == domain[columns]))

    usable = np.flatnonzero(np.abs(costs) > 1e-10)
    shuffled = np.random.default_rng(0).permutation(usable)
    per_class = [shuffled[sign * costs[shuffled] > 0][:_WORKING_SET_STEP] for sign in (1, -1)]
    working_set = usable if len(usable) <= 4 * _WORKING_SET_STEP else np.concatenate(per_class)
    for iteration in range(100):
        solution, bias = solve_dual(compute_gram(working_set, working_set), costs[working_set])
        support = working_set[solution != 0]
        remaining = np.setdiff1d(usable, working_set)
        batches = np.array_split(remaining, 1 + len(remaining) // 2048)
        scores = np.concatenate([compute_gram(batch, support) @ solution[solution != 0] for batch in batches]) + bias
        margins = np.sign(costs[remaining]) * scores
        violation_count = (margins < 1 - 2 * SVM_TOLERANCE).sum()
        if not violation_count:
            break
        violators = remaining[np.argsort(margins)[: min(violation_count, 2 * _WORKING_SET_STEP)]]
        # Only the first iterations drop the examples that are not support vectors, so that the loop cannot cycle.
        working_set = np.concatenate([support if iteration < 2 else working_set, violators])
    coefficients = np.zeros(len(x))
    coefficients[support] = solution[solution != 0]
    return coefficients, bias


def solve_adaptive(gram: np.ndarray, costs: np.ndarray, prior_scores: np.ndarray) -> np.ndarray:
    """Return the coefficients of the adaptive SVM's correction to `prior_scores`. It has no bias, as in Yang et al.

    scikit-learn cannot express a different margin for each example. The dual has only box constraints.
    """
    signs = np.sign(costs)
    gram = gram.astype(np.float64)
    margins = 1 - signs * prior_scores

    def evaluate_dual(alpha: np.ndarray) -> tuple[float, np.ndarray]:
        signed_scores = signs * (gram @ (signs * alpha))
        return alpha @ (signed_scores / 2 - margins), signed_scores - margins

    bounds = scipy.optimize.Bounds(0, np.abs(costs))
    options = {"ftol": 1e-13, "gtol": 1e-6}
    start = np.zeros(len(costs))
    result = scipy.optimize.minimize(evaluate_dual, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return signs * result.x
