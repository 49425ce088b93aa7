"""Active learning for one concept: reranks its examples by new annotations, and selects the next questions.

`examples` has the columns of `ReviewCandidates.examples`, `is_unanswered`, and `verdict`: 1, -1, or 0 for none.
"""

import numpy as np
import polars as pl

from pipeline.apps.review.candidates import QUESTION_LOGIT, QUESTION_POOL_SIZE
from pipeline.encoders.prompts import normalize_l2
from pipeline.models.model import compute_probabilities

# The values of the `why` column of `export queue`.
_RANDOM_REASON = "random check"
_UNMATCHED_REASON = "typical of the videos that no title names"
_MATCHED_REASON = "the title names it, the content may not"
_RANDOM_CHECK_PERIOD = 6  # every sixth question is a random check
_TARGET_LOGIT = 2.0  # an annotation moves the logits of its video and of similar ones toward plus or minus this
_MAX_LABELED_EXAMPLES = 200
_NOISE_VARIANCE = 0.2  # of an annotation, for a kernel with a variance of 1


def _normalize_sketches(examples: pl.DataFrame) -> np.ndarray:
    return normalize_l2(examples["sketch"].to_numpy().astype(np.float64))


def rerank_examples(examples: pl.DataFrame) -> pl.DataFrame:
    """Return `examples` sorted by `logit`, after a Gaussian-process update for the annotations made since training."""
    verdicts = examples["verdict"].to_numpy()
    new_rows = np.flatnonzero((verdicts != 0) & (verdicts != examples["mark"].fill_null(0).to_numpy()))
    if not len(new_rows):
        return examples
    sketches = _normalize_sketches(examples)
    logits = examples["logit"].to_numpy()
    kernel = np.exp(3 * (sketches @ sketches[new_rows].T - 1))
    residuals = verdicts[new_rows] * (_TARGET_LOGIT - verdicts[new_rows] * logits[new_rows]).clip(0.3)
    logits = logits + kernel @ np.linalg.solve(kernel[new_rows] + _NOISE_VARIANCE * np.eye(len(new_rows)), residuals)
    return examples.with_columns(logit=logits.astype(np.float32)).sort("logit", descending=True, maintain_order=True)


def _select_informative_rows(pool: np.ndarray, scores: np.ndarray, labeled: np.ndarray, count: int) -> list[int]:
    """Return the rows of `pool` that most reduce the variance of its likely positives, given `labeled`, greedily.

    The weights favor positives, since training already treats an unlabeled video as a negative.
    """
    cross = labeled @ pool.T
    covariance = pool @ pool.T - cross.T @ np.linalg.solve(labeled @ labeled.T + 2 * np.eye(len(labeled)), cross)
    question_weights = scores * (1 - scores) ** 0.25
    target_weights = scores * (1 - scores) ** 0.5
    rows: list[int] = []
    for _ in range(min(count, len(pool))):
        gains = question_weights * (target_weights @ np.square(covariance)) / (covariance.diagonal() + _NOISE_VARIANCE)
        gains[rows] = -1
        rows.append(row := int(gains.argmax()))
        covariance = covariance - np.outer(covariance[row], covariance[row]) / (covariance[row, row] + _NOISE_VARIANCE)
    return rows


def _select_informative_examples(examples: pl.DataFrame, count: int) -> pl.DataFrame:
    labeled = examples.filter((pl.col("verdict") != 0) | pl.col("kept").fill_null(False)).head(_MAX_LABELED_EXAMPLES)
    is_uncertain = pl.col("matched").is_null() | pl.col("weight").is_between(0.2, 0.8)
    pool = examples.filter("askable", "is_unanswered", is_uncertain)
    pool = pool.sort((pl.col("logit") - QUESTION_LOGIT).abs(), maintain_order=True)
    pool = pool.head(max(QUESTION_POOL_SIZE, 2 * count))
    scores = compute_probabilities(pool["logit"].to_numpy())
    rows = _select_informative_rows(_normalize_sketches(pool), scores, _normalize_sketches(labeled), count)
    reason = pl.when("matched").then(pl.lit(_MATCHED_REASON)).otherwise(pl.lit(_UNMATCHED_REASON))
    return pool[rows].with_columns(why=reason)


def select_questions(
    examples: pl.DataFrame, checks: pl.DataFrame, count: int, answer_count: int, only_checks: bool
) -> pl.DataFrame:
    """Return the next `count` unanswered examples to ask about, each with its reason in `why`, and `is_check`.

    `checks` has place and logit of the next random checks. One that is not among `examples` has no start and end.
    `answer_count` is the number of the concept's annotations since training, which decides when a check is due.
    """
    checks = checks.select("place", score_logit="logit", why=pl.lit(_RANDOM_REASON), is_check=True)
    checks = checks.join(examples.select("place", "start", "end"), on="place", how="left", maintain_order="left")
    if only_checks:
        return checks.head(count)
    is_check = (answer_count + 1 + np.arange(count)) % _RANDOM_CHECK_PERIOD == 0
    check_indices = np.flatnonzero(is_check)[: len(checks)]
    checks = checks.head(len(check_indices))
    remaining = examples.filter(~pl.col("place").is_in(checks["place"].implode()))
    informative = _select_informative_examples(remaining, count - len(checks)).with_columns(is_check=False)
    indices = np.concatenate([np.setdiff1d(np.arange(count), check_indices)[: len(informative)], check_indices])
    return pl.concat([informative.select(checks.columns), checks], how="vertical_relaxed")[np.argsort(indices)]
