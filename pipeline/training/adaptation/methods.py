"""The cross-domain SVMs of the TRECVID paper, for one concept at a time."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pipeline.models.kernel import compute_kernel, compute_squared_distances
from pipeline.training.adaptation.settings import AdaptSettings
from pipeline.training.adaptation.svm import fit_svm, solve_adaptive

SvmSolution = tuple[np.ndarray, float]  # a coefficient for each example of both domains, and the bias
SourceSolver = Callable[[], SvmSolution]  # returns the SVM of the source domain alone


@dataclass(frozen=True)
class Domains:
    x: np.ndarray  # (examples, feature_dim): the source's, then the target's
    source_count: int
    cost: float
    gamma: float  # 0 for the linear kernel
    beta: float

    @classmethod
    def from_features(cls, source: np.ndarray, target: np.ndarray, settings: AdaptSettings) -> Domains:
        # Distances between feature vectors have no natural unit, so gamma and beta are relative to the source's median.
        sample = source[:: 1 + len(source) // 1000]
        median = float(np.median(compute_squared_distances(sample, sample))) or 1.0
        gamma = settings.gamma / median if settings.kernel == "rbf" else 0.0
        return cls(np.vstack([source, target]), len(source), settings.cost, gamma, settings.beta / median)

    @property
    def in_target(self) -> np.ndarray:
        return np.arange(len(self.x)) >= self.source_count

    @functools.cached_property
    def target_similarity(self) -> np.ndarray:
        """CDSVM's σ: for a source example v, the mean of exp(-β‖v - x‖²) over the target's x; else 1."""
        batches = np.array_split(self.x[: self.source_count], 1 + self.source_count // 2048)
        target = self.x[self.source_count :]
        means = [np.exp(-self.beta * compute_squared_distances(batch, target)).mean(axis=1) for batch in batches]
        return np.concatenate([*means, np.ones(len(target))])


def fit_source_svm(domains: Domains, weights: np.ndarray) -> SvmSolution:
    return fit_svm(domains.x, domains.cost * weights * ~domains.in_target, domains.gamma)


def fit_target_svm(domains: Domains, weights: np.ndarray, solve_source: SourceSolver) -> SvmSolution:
    return fit_svm(domains.x, domains.cost * weights * domains.in_target, domains.gamma)


def fit_combined_svm(domains: Domains, weights: np.ndarray, solve_source: SourceSolver) -> SvmSolution:
    return fit_svm(domains.x, domains.cost * weights, domains.gamma)


def fit_replication_svm(domains: Domains, weights: np.ndarray, solve_source: SourceSolver) -> SvmSolution:
    coefficients, bias = fit_svm(domains.x, domains.cost * weights, domains.gamma, domains.in_target)
    return coefficients * (1 + domains.in_target), bias  # the scored videos belong to the target domain


def fit_adaptive_svm(domains: Domains, weights: np.ndarray, solve_source: SourceSolver) -> SvmSolution:
    coefficients, bias = solve_source()
    target = domains.x[domains.source_count :]
    support = np.flatnonzero(coefficients)
    prior_scores = compute_kernel(target, domains.x[support], domains.gamma) @ coefficients[support] + bias
    costs = domains.cost * weights[domains.source_count :]
    correction = solve_adaptive(compute_kernel(target, target, domains.gamma), costs, prior_scores)
    return np.concatenate([coefficients[: domains.source_count], correction]), bias


def fit_cross_domain_svm(domains: Domains, weights: np.ndarray, solve_source: SourceSolver) -> SvmSolution:
    """Fit to the target's examples and the source's support vectors, weighted by their similarity to the target."""
    is_used = (solve_source()[0] != 0) | domains.in_target
    return fit_svm(domains.x, domains.cost * weights * domains.target_similarity * is_used, domains.gamma)


# The array holds each example's weight, whose sign is its class.
METHODS: dict[str, Callable[[Domains, np.ndarray, SourceSolver], SvmSolution]] = {
    "source": lambda domains, weights, solve_source: solve_source(),
    "target": fit_target_svm,
    "combined": fit_combined_svm,
    "replication": fit_replication_svm,
    "asvm": fit_adaptive_svm,
    "cdsvm": fit_cross_domain_svm,
}


def select_method(target_positives: int, source_positives: int, above_average: bool, settings: AdaptSettings) -> str:
    """Apply the paper's rule to a concept. `above_average` compares its AP under the source model with the mean."""
    if target_positives >= settings.frequent_target or source_positives >= settings.frequent_source:
        return "replication"
    if not above_average and target_positives < settings.rare_target:
        return "target"
    return "cdsvm"
