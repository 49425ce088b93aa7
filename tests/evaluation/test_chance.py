"""Chance levels against the mean metrics of random scores."""

import itertools

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import average_precision_score

from pipeline.evaluation import metrics
from pipeline.evaluation.chance import compute_chance_ap, compute_ranking_chance


@pytest.mark.parametrize(("positive_count", "item_count"), [(1, 1), (1, 7), (3, 8), (4, 4)])
def test_chance_ap_is_the_mean_over_all_rankings(positive_count, item_count):
    ranks = np.arange(item_count)
    subsets = itertools.combinations(ranks, positive_count)
    expected = np.mean([average_precision_score(np.isin(ranks, subset), -ranks) for subset in subsets])
    assert compute_chance_ap(np.array(positive_count), item_count) == pytest.approx(expected, abs=1e-5)


def test_chance_of_the_top_20_metrics_matches_random_scores():
    generator = np.random.default_rng(0)
    is_true = generator.random((200, 50)) < np.linspace(0.03, 0.2, 50)
    rows, concepts = np.nonzero(is_true)
    positives = pl.DataFrame({"concept": np.arange(50, dtype=np.int32), "positives": is_true.sum(axis=0)})
    trials = []
    for _ in range(100):
        scores = generator.random(is_true.shape)
        result = metrics.run_first_pass(scores, rows, concepts, np.ones(len(rows), bool), is_true.sum(axis=1))
        per_video = {"hit_at_1": result.top_1_hit_count / 200, "perr": result.perr_sum / 200}
        trials.append(metrics.compute_youtube8m_metrics(result.top_pairs, positives) | per_video)
    expected = pl.DataFrame(trials).mean().row(0, named=True)
    chance_levels = compute_ranking_chance(is_true.sum(axis=0), 200, 50)
    assert {name: chance_levels[name] for name in expected} == pytest.approx(expected, rel=0.05)
