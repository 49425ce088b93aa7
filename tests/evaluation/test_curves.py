"""Precision-recall curves and the threshold rule, on seeded simulations."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from sklearn.metrics import precision_score, recall_score

from pipeline.evaluation import curves, histograms
from pipeline.evaluation.histograms import count_columns
from pipeline.evaluation.recalibration import estimate_probabilities
from pipeline.evaluation.statistics import find_top_errors, summarize_scores


def list_hits(logits, is_true):
    rows = []
    for column, (values, mask) in enumerate(zip(logits.T, is_true.T, strict=True)):
        rows += [(column, value, (values[mask] >= value).sum(), (values >= value).sum()) for value in values[mask]]
    return pl.DataFrame(rows, ["column", "logit", "hit_count", "example_count"], orient="row")


def fit_thresholds(logits, is_true, precision):
    points = curves.build_measured_curves(list_hits(logits, is_true), count_columns(logits))
    return curves.select_points(points, np.full(logits.shape[1], precision))


def draw_scores(generator, video_count, separations, offsets, slopes, prevalence=0.06):
    """Return log-odds that `offsets` and `slopes` miscalibrate, and the truth."""
    is_true = generator.random((video_count, len(separations))) < prevalence
    values = generator.standard_normal(is_true.shape) + separations * is_true
    logits = separations * values - separations**2 / 2 + np.log(prevalence / (1 - prevalence))
    return slopes * logits + offsets, is_true


def measure_precisions(is_positive, is_true):
    """Return the pooled precision, and the mean over the concepts that have a positive."""
    hits, counts = (is_positive & is_true).sum(0), is_positive.sum(0)
    return hits.sum() / counts.sum(), np.mean(hits[counts > 0] / counts[counts > 0])


@pytest.mark.parametrize("separation_range", [(1.0, 3.0), (2.0, 4.5)])
def test_thresholds_from_few_examples_keep_their_precision_on_other_videos(separation_range):
    generator = np.random.default_rng(0)
    results, naive_results, coverage = [], [], []
    for _ in range(12):
        separations = generator.uniform(*separation_range, 20)
        shape = separations, generator.normal(generator.normal(), 1, 20), generator.uniform(0.6, 1.5, 20)
        logits, is_true = draw_scores(generator, 170, *shape)
        new_logits, new_truth = draw_scores(generator, 5000, *shape)
        thresholds = fit_thresholds(logits, is_true, 0.9)["threshold"].to_numpy()
        results.append(measure_precisions(expit(new_logits) >= thresholds, new_truth))
        coverage += np.isfinite(thresholds)[separations > 2.8].tolist()
        hits = list_hits(logits, is_true).filter(pl.col("hit_count") >= 0.9 * pl.col("example_count"))
        lowest = dict(hits.group_by("column").agg(pl.col("logit").min()).rows())
        naive_results.append(measure_precisions(new_logits >= [lowest.get(c, np.inf) for c in range(20)], new_truth))
    assert (np.mean(results, axis=0) >= 0.88).all()
    assert (np.mean(results, axis=0) > np.mean(naive_results, axis=0) + 0.02).all()
    assert np.mean(coverage) > 0.8


def test_with_many_examples_the_threshold_is_near_the_lowest_one_that_reaches_the_precision():
    generator = np.random.default_rng(1)
    logits, is_true = draw_scores(generator, 20_000, np.array([2.5, 3.5]), np.array([4, -4]), np.array([2, 0.5]))
    for column, row in enumerate(fit_thresholds(logits, is_true, 0.8).to_dicts()):
        is_positive = expit(logits[:, column]) >= row["threshold"]
        assert row["precision"] == pytest.approx(precision_score(is_true[:, column], is_positive), abs=1e-3)
        assert row["recall"] == pytest.approx(recall_score(is_true[:, column], is_positive), abs=1e-3)
        assert 0.8 <= row["precision"] < 0.84
        assert row["precision_low"] < row["precision"] < row["precision_high"]


def test_random_scores_rarely_get_a_threshold():
    generator = np.random.default_rng(2)
    logits = generator.normal(0, 3, (200, 200))
    assert fit_thresholds(logits, generator.random(logits.shape) < 0.1, 0.9)["threshold"].count() == 0


def test_tied_and_extreme_scores_give_valid_curves():
    logits = np.array([[90.0, 0.0], [90.0, 0.0], [-90.0, 0.0], [-90.0, 0.0]])
    is_true = np.array([[1, 1], [1, 0], [0, 1], [0, 0]], bool)
    separable, tied = fit_thresholds(logits, is_true, 0.9).to_dicts()
    assert separable["threshold"] < 1 and (separable["precision"], separable["recall"]) == (1, 1)
    assert tied["threshold"] is None


def test_recalibration_recovers_each_concepts_offset_and_slope():
    counts = np.full((2, histograms.BIN_COUNT), 10_000)
    expected = expit(np.array([[0.4], [2.0]]) * histograms.BIN_LOGITS + [[-4], [3]])
    assert np.abs(estimate_probabilities(counts * expected, counts) - expected).max() < 0.005


def test_calibrated_scores_lie_on_the_diagonal_and_predict_their_curve():
    generator = np.random.default_rng(3)
    logits, is_true = draw_scores(generator, 30_000, np.array([2.5]), 0, 1, prevalence=0.1)
    reliability = summarize_scores(count_columns(logits), [], list_hits(logits, is_true)).reliability
    assert reliability["pair_count"].sum() == logits.size
    assert (reliability["score"] - reliability["true_fraction"]).abs().max() < 0.08
    point = curves.select_points(curves.build_calibration_curves(count_columns(logits)), np.array([0.7])).row(
        0, named=True
    )
    is_positive = expit(logits) >= 0.7
    assert point["threshold"] == 0.7
    assert point["precision"] == pytest.approx(precision_score(is_true, is_positive), abs=0.02)
    assert point["recall"] == pytest.approx(recall_score(is_true, is_positive), abs=0.02)


def test_a_confusion_is_a_false_concept_that_outranks_a_true_one():
    logits = np.array([[1.0, 2, 0], [1, 3, 2], [1, 2, 0], [3, 2, 0], [0, 0, 1]])
    errors = find_top_errors(logits, np.array([0, 1, 2, 2, 3, 4]), np.array([0, 0, 0, 1, 0, 1]))
    assert errors["confused_column"].to_list() == [1, 1, None, None, None, 2]
    assert summarize_scores(count_columns(logits), [errors]).confusions.rows() == [(0, 1, 2, 4)]


def test_the_statistics_are_bounded_per_concept():
    generator = np.random.default_rng(4)
    logits, is_true = draw_scores(generator, 2000, np.full(30, 1.0), 0, 1, prevalence=0.2)
    errors = find_top_errors(logits, *np.nonzero(is_true))
    statistics = summarize_scores(count_columns(logits), [errors], list_hits(logits, is_true))
    assert (len(statistics.curves), len(statistics.confusions)) == (30 * 100, 30 * 3)
