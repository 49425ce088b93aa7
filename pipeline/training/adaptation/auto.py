"""The default adaptation: a per-concept ensemble of kernel ridge experts and the source model.

Each domain is centered on its own mean, which includes the target's unlabeled videos. The main expert uses feature
replication, followed by self-training on the unlabeled videos. The ensemble weights come from leave-one-out scores,
which ridge regression gives in closed form.
"""

from dataclasses import dataclass

import numpy as np
import scipy.linalg
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression

from pipeline.evaluation.average_precision import compute_average_precision
from pipeline.models.kernel import compute_kernel

# The cost grows with the cube of the sum of these three.
MAX_SOURCE_VIDEOS = 4000
MAX_TARGET_VIDEOS = 4000
MAX_UNLABELED_VIDEOS = 3000
EXPERTS = ("adapted", "source", "target", "source model")
_EXPERT_LOG_PRIOR = np.log([0.85, 0.05, 0.05, 0.05])
_TARGET_WEIGHT = 10.0  # the sample weight of a labeled target video; that of a source video is 1
_PSEUDO_LABEL_WEIGHT = 0.3
_PSEUDO_LABEL_LOGIT_SCALE = 2.5
_SELF_TRAINING_ROUNDS = 2
_NEIGHBOR_COUNT = 10
_SHRINKAGE_POSITIVES = 10  # at this many positives, a concept's AP and the mean AP have equal weight


@dataclass(frozen=True)
class Blend:
    """The log-odds are K(x, vectors) @ coefficients.T + bias + source_weight * the source model's log-odds."""

    coefficients: np.ndarray  # (concepts, source + labeled + unlabeled videos)
    bias: np.ndarray  # (concepts,)
    source_weight: np.ndarray  # (concepts,)
    expert_weights: np.ndarray  # (experts, concepts)
    agreement: np.ndarray  # (concepts,) leave-one-out AP on the target's labels


def _solve_kernel_ridge(
    gram: np.ndarray, y: np.ndarray, sample_weight: np.ndarray, scored: slice
) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients, and the leave-one-out scores of the rows `scored`. Rows of weight 0 are ignored.

    Unlike `training.ridge`, this solves the dual problem, so that one factorization gives all leave-one-out scores.
    """
    used = np.flatnonzero(sample_weight)
    coefficients = np.zeros_like(y)
    factor = scipy.linalg.cho_factor(gram[np.ix_(used, used)] + np.diag(1 / sample_weight[used]), check_finite=False)
    coefficients[used] = scipy.linalg.cho_solve(factor, y[used])
    if not sample_weight[scored].any():
        return coefficients, gram[scored] @ coefficients
    indicators = (used[:, None] == np.arange(scored.start, scored.stop)).astype(np.float32)
    inverse_diagonal = np.einsum("ij,ij->j", indicators, scipy.linalg.cho_solve(factor, indicators))
    return coefficients, y[scored] - coefficients[scored] / inverse_diagonal[:, None]


def _build_neighbor_graph(similarity: np.ndarray) -> np.ndarray:
    """Return the row-normalized (videos, videos) adjacency matrix of the symmetric nearest-neighbor graph."""
    similarity = similarity - 1e9 * np.eye(len(similarity), dtype=np.float32)
    thresholds = np.sort(similarity, axis=1)[:, [-min(_NEIGHBOR_COUNT, len(similarity) - 1)]]
    edges = (similarity >= thresholds).astype(np.float32)
    adjacency = edges + edges.T
    return adjacency / adjacency.sum(axis=1, keepdims=True)


def _estimate_pseudo_labels(scores: np.ndarray, prevalence: np.ndarray, is_exclusive: bool) -> np.ndarray:
    """Return (videos, classes) soft labels whose class frequencies approximate `prevalence`."""
    logits = _PSEUDO_LABEL_LOGIT_SCALE * (scores - scores.mean(axis=0)) / (scores.std(axis=0) + 1e-9)
    if is_exclusive:
        return softmax(logits + np.log(prevalence + 1e-12), axis=1)
    return expit(logits - [np.quantile(column, 1 - rate) for column, rate in zip(logits.T, prevalence, strict=True)])


def _compute_expert_weights(held_out_scores: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Return (experts, concepts) weights from the (experts, videos, concepts) scores of the labeled target videos."""
    ap = np.array([compute_average_precision(scores, is_positive) for scores in held_out_scores])
    positive_counts = is_positive.sum(axis=0)
    concept_weight = positive_counts / (positive_counts + _SHRINKAGE_POSITIVES)
    quality = concept_weight * ap + (1 - concept_weight) * ap.mean(axis=1, keepdims=True)
    logit_scale = 3 * np.sqrt(concept_weight * positive_counts + (1 - concept_weight) * positive_counts.sum())
    return softmax(_EXPERT_LOG_PRIOR[:, None] + logit_scale * quality, axis=0)


def _fit_calibration(scores: np.ndarray, is_positive: np.ndarray) -> tuple[float, np.ndarray]:
    """Return one slope for all concepts, and (concepts,) offsets that are linear in the prior log-odds."""
    prior_logits = np.log((is_positive.sum(axis=0) + 0.5) / ((~is_positive).sum(axis=0) + 0.5))
    if is_positive.all():
        return 1.0, prior_logits
    inputs = np.column_stack([scores.ravel(), np.tile(prior_logits, len(scores))])
    regression = LogisticRegression().fit(inputs, is_positive.ravel())
    return max(float(regression.coef_[0, 0]), 0.1), regression.coef_[0, 1] * prior_logits + regression.intercept_[0]


def fit_blend(
    x: np.ndarray, source_y: np.ndarray, target_y: np.ndarray, source_logits: np.ndarray, gamma: float
) -> Blend:
    """`x` has the source, labeled and unlabeled videos. `source_logits` has the last two, and 0 for a new concept."""
    source_count, concept_count = source_y.shape
    labeled_count = len(target_y)
    source = slice(0, source_count)
    labeled = slice(source_count, source_count + labeled_count)
    target = slice(source_count, len(x))
    in_target = np.arange(len(x)) >= source_count
    is_unlabeled = np.arange(len(x)) >= labeled.stop
    labels = np.vstack([source_y, target_y])
    is_exclusive = bool((labels > 0).sum() < 1.15 * (labels > 0).any(axis=1).sum())
    # The last column is a background class, which also competes for the unlabeled videos.
    y = np.zeros((len(x), concept_count + 1), np.float32)
    y[~is_unlabeled] = np.column_stack([labels, 1 - labels.max(axis=1)])
    source_means = y[source].mean(axis=0)
    labeled_means = y[labeled].mean(axis=0)
    # A few labels can miss a class entirely, so the source's frequencies add a pseudo-count of one per class.
    prevalence = np.average([labeled_means, source_means], axis=0, weights=[labeled_count, concept_count + 1])
    y[source] -= source_means
    y[labeled] -= labeled_means

    gram = compute_kernel(x, x, gamma)
    adjacency = _build_neighbor_graph(gram[target, target])
    kernel_offset = 0.7 * float(gram.mean())
    gram -= np.float32(kernel_offset)  # replication would otherwise double the constant component, which would dominate
    gram[source, source] *= 2
    gram[target, target] *= 2
    sample_weight = np.where(in_target, _TARGET_WEIGHT * ~is_unlabeled, 1).astype(np.float32)
    solutions = [_solve_kernel_ridge(gram, y, sample_weight * mask, labeled) for mask in (True, ~in_target, in_target)]
    experts = [coefficients for coefficients, _ in solutions]

    def score_target() -> np.ndarray:
        return np.array([*(gram[target] @ expert[:, :concept_count] for expert in experts), source_logits])

    initial_scores = score_target()
    for _ in range(_SELF_TRAINING_ROUNDS if is_unlabeled.sum() >= 2 * _NEIGHBOR_COUNT else 0):
        # A pseudo label comes from the leave-one-out scores of the video and of its neighbors.
        has_pseudo_labels = sample_weight[-1] > 0
        scores = (
            _solve_kernel_ridge(gram, y, sample_weight, target)[1] if has_pseudo_labels else gram[target] @ experts[0]
        )
        scores[:labeled_count] = y[labeled] / 2
        smoothed_scores = (scores + adjacency @ scores)[labeled_count:]
        y[is_unlabeled] = _estimate_pseudo_labels(smoothed_scores, prevalence, is_exclusive) - labeled_means
        sample_weight[is_unlabeled] = _PSEUDO_LABEL_WEIGHT
        experts[0] = _solve_kernel_ridge(gram, y, sample_weight, slice(0, 0))[0]

    # Every expert's scores are standardized over the target's videos before they are combined.
    held_out = np.array([*(scores[:, :concept_count] for _, scores in solutions), source_logits[:labeled_count]])
    held_out = (held_out - initial_scores.mean(1)[:, None]) / (initial_scores.std(1)[:, None] + 1e-9)
    expert_weights = _compute_expert_weights(held_out, target_y > 0)
    blended = np.einsum("evc,ec->vc", held_out, expert_weights)
    slope, offset = _fit_calibration(blended, target_y > 0)
    final_scores = score_target()
    gain = slope * expert_weights / (final_scores.std(axis=1) + 1e-9)
    coefficients = np.einsum("evc,ec->cv", np.array(experts)[:, :, :concept_count], gain[:-1]) * (1 + in_target)
    bias = offset - (gain * final_scores.mean(axis=1)).sum(axis=0) - kernel_offset * coefficients.sum(axis=1)
    return Blend(coefficients, bias, gain[-1], expert_weights, compute_average_precision(blended, target_y > 0))
