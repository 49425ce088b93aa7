import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from pipeline.evaluation.comparison import compare_rankings


def generate_rankings(seed, video_count, signals):
    """Return the scores of two models with independent errors, the targets, and a group for each video."""
    generator = np.random.default_rng(seed)
    targets = (generator.random((video_count, 3)) < 0.2).astype(float)
    scores = [(signal * targets + generator.standard_normal(targets.shape)).round(1) for signal in signals]
    return *scores, targets, np.arange(video_count)


@pytest.mark.parametrize("seed", range(3))
def test_the_map_is_that_of_scikit_learn_with_ties_and_unjudged_pairs(seed):
    current, new, targets, groups = generate_rankings(seed, 200, (2, 1))
    targets[::3] = np.nan
    is_judged = ~np.isnan(targets[:, 0])
    comparison = compare_rankings(current, new, targets, groups)
    expected = [average_precision_score(targets[is_judged], scores[is_judged]) for scores in (current, new)]
    assert [comparison.current_map, comparison.new_map] == pytest.approx(expected)


def test_the_p_value_is_calibrated_and_a_large_drop_is_found():
    p_values = np.array([compare_rankings(*generate_rankings(seed, 150, (1.5, 1.5))).p_value for seed in range(300)])
    assert (p_values < 0.01).mean() <= 0.02 and 0.05 < (p_values < 0.1).mean() < 0.15
    assert all(compare_rankings(*generate_rankings(seed, 150, (2, 0))).is_clearly_worse for seed in range(20))


def test_a_significant_but_small_drop_is_not_clearly_worse():
    comparison = compare_rankings(*generate_rankings(0, 50_000, (2, 1.93)))
    assert comparison.p_value < 0.01 and not comparison.is_clearly_worse


def test_a_cap_removes_the_advantage_of_training_labels():
    rankings = generate_rankings(0, 500, (5, 1.5))
    assert compare_rankings(*rankings).is_clearly_worse
    capped = compare_rankings(*rankings, max_current_ap=np.full(3, 0.6))
    assert capped.current_map == pytest.approx(0.6) and not capped.is_clearly_worse


def test_a_concept_with_one_positive_is_not_measured():
    scores = np.arange(30.0)[:, None]
    assert compare_rankings(scores, -scores, (scores == 29).astype(float), np.arange(30)) is None
