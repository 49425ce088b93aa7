import json
from importlib.resources import files

import numpy as np
import polars as pl
import pytest
import torch
from sklearn.metrics import average_precision_score

from pipeline.evaluation import metrics
from pipeline.evaluation.average_precision import compute_average_precision, compute_ranked_ap
from pipeline.evaluation.selection import compute_selection_metrics

# Computed by google/youtube-8m, usnistgov/trec_eval and scikit-learn, at the versions that its "sources" names.
REFERENCE = json.loads((files("tests.support") / "reference_metrics.json").read_text())


def compute_streamed_metrics(scores, ground_truth, k=20):
    """Return the metrics of both passes over the videos in three chunks."""
    row, concept = np.nonzero(ground_truth)
    judged = scores[row, concept]
    order = np.lexsort((judged, concept))
    unjudged_above = np.zeros(len(row), int)
    first_passes = []
    for rows in np.array_split(np.arange(len(scores)), 3):
        true_pairs = np.nonzero(ground_truth[rows])
        first_passes.append(
            metrics.run_first_pass(
                scores[rows], *true_pairs, np.ones(len(true_pairs[0]), bool), ground_truth[rows].sum(1), k
            )
        )
        starts = concept[order].searchsorted(np.arange(ground_truth.shape[1] + 1))
        unjudged_above[order] += metrics.count_unjudged_above(scores[rows].T.copy(), *true_pairs, judged[order], starts)
    pairs = pl.DataFrame({"concept": concept.astype(np.int32), "score": judged, "others": unjudged_above})
    per_concept = metrics.compute_concept_metrics(pairs.with_columns(value=1))
    return metrics.compute_youtube8m_metrics(
        pl.concat(first_pass.top_pairs for first_pass in first_passes), per_concept
    ) | {
        "map": per_concept["ap"].mean(),
        "hit_at_1": sum(first_pass.top_1_hit_count for first_pass in first_passes) / len(scores),
        "perr": sum(first_pass.perr_sum for first_pass in first_passes) / len(scores),
    }


@pytest.mark.parametrize("seed", range(10))
def test_map_matches_scikit_learn_with_ties(seed):
    generator = np.random.default_rng(seed)
    ground_truth = generator.random((90, 5)) < 0.2
    scores = (ground_truth + generator.standard_normal(ground_truth.shape)).round(seed % 3)
    assert compute_streamed_metrics(scores, ground_truth)["map"] == pytest.approx(
        average_precision_score(ground_truth, scores), abs=1e-12
    )


@pytest.mark.parametrize("seed", range(3))
def test_dense_ap_matches_scikit_learn_with_ties(seed):
    generator = np.random.default_rng(seed)
    ground_truth = generator.random((90, 5)) < 0.2
    scores = (ground_truth + generator.standard_normal(ground_truth.shape)).round(seed)
    expected = average_precision_score(ground_truth, scores, average=None)
    assert compute_average_precision(scores, ground_truth) == pytest.approx(expected, abs=1e-12)


def test_dense_ap_of_equal_scores_and_of_no_relevant_video():
    scores = torch.zeros(2, 4)
    relevant = torch.tensor([[1.0, 0, 0, 0], [0, 0, 0, 0]])
    assert compute_ranked_ap(relevant, 1 - relevant).tolist() == pytest.approx([1, np.nan], nan_ok=True)
    assert compute_average_precision(scores.numpy().T, relevant.numpy().T).tolist() == [0.25, 0]


def test_youtube_8m_reference_values():
    golden = REFERENCE["multilabel"]
    scores = np.array(golden["scores"])
    expected = golden["expected"]
    ground_truth = np.array([np.isin(np.arange(40), labels) for labels in golden["labels"]])
    names = {"gap": "gap_at_20", "map": "map_full", "map_top_20": "map_top_20", "hit_at_1": "hit_at_1", "perr": "perr"}
    assert compute_streamed_metrics(scores, ground_truth) == pytest.approx(
        {name: expected[reference_name] for name, reference_name in names.items()}, abs=1e-9
    )
    top_5_metrics = compute_streamed_metrics(scores, ground_truth, 5)
    assert (top_5_metrics["gap"], top_5_metrics["map_top_20"]) == pytest.approx(
        (expected["gap_at_5"], expected["map_top_5"]), abs=1e-9
    )


def test_trec_eval_reference_values():
    for case in REFERENCE["inferred_ap"].values():
        ranking = case["ranking"]
        values = {"R": 1, "N": 0, "U": -1}
        rows = [(0, -rank, values[kind], ranking[:rank].count("-")) for rank, kind in enumerate(ranking) if kind != "-"]
        rows += [(0, -np.inf, 1, 0)] * case["relevant_not_retrieved"]
        schema = {"concept": pl.Int32, "score": pl.Float64, "value": pl.Int8, "others": pl.Int64}
        result = metrics.compute_concept_metrics(pl.DataFrame(rows, schema, orient="row"))
        assert (result["inferred_ap"].sum(), result["ap"].sum()) == pytest.approx(
            (case["inferred_ap"], case["ap"]), abs=1e-9
        )


def test_the_selection_by_easiness():
    order = np.arange(10.0, 0, -1)
    examples = pl.DataFrame({"score": order, "easiness": order, "kept": order > 4, "hit": order % 2 == 0})
    result = compute_selection_metrics(examples.with_columns(concept=0), true_count=6)
    assert (result["selection_precision"], result["selection_recall"]) == (0.5, 0.5)
    assert result["selection_map"] == pytest.approx((1 + 2 / 3 + 3 / 5 + 4 / 7 + 5 / 9) / 5)
    assert [result[f"{band}_recall"] for band in ("easy", "normal", "hard")] == [1, 0.5, 0]
