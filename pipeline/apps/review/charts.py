"""The data of the evaluation's charts: `EvaluationCharts` and `ConceptCurve` in static/types.d.ts."""

from typing import Any

import numpy as np
import polars as pl

from pipeline.apps.review.curves import ConceptCurves
from pipeline.apps.review.run_results import RunResults
from pipeline.evaluation import curves

_RECALL_LEVELS = np.linspace(0, 1, 21)
_MAX_CONFUSIONS = 12


def _summarize_curves(points: pl.DataFrame) -> list[list[float]]:
    """Return each recall level with the mean and the quartiles, over the concepts, of the best precision there."""
    points = points.filter(pl.col("recall") > 0)  # the calibration also has points above every score
    if points.is_empty():
        return []
    columns, rows = np.unique(points["column"].to_numpy(), return_inverse=True)
    precisions = np.zeros((len(columns), len(_RECALL_LEVELS)))
    levels = _RECALL_LEVELS.searchsorted(points["recall"].to_numpy() + 1e-9) - 1
    np.maximum.at(precisions, (rows, levels), points["precision"].to_numpy())
    precisions = np.maximum.accumulate(precisions[:, ::-1], axis=1)[:, ::-1]
    quartiles = np.quantile(precisions, [0.25, 0.75], axis=0)
    return np.stack([_RECALL_LEVELS, precisions.mean(axis=0), *quartiles], axis=1).round(3).tolist()


def _describe_confusions(run: RunResults, confusions: pl.DataFrame) -> list[list[Any]]:
    names = run.model_concepts
    rows = confusions.select("column", "confused_column", "video_count", "labeled_count").iter_rows()
    return [[names[column], names[confused_column], *counts] for column, confused_column, *counts in rows]


def build_evaluation_charts(run: RunResults) -> dict[str, Any]:
    statistics = run.statistics
    reliability = statistics.reliability.select(pl.col("score", "true_fraction").round(3), "pair_count")
    return {
        "basis": statistics.basis,
        "isHeldOut": run.scanner.feature_store.evaluated_split == "test",
        "meanCurve": _summarize_curves(statistics.build_curves()),
        "reliability": reliability.rows(),
        "confusions": _describe_confusions(run, statistics.confusions.head(_MAX_CONFUSIONS)),
    }


def describe_concept_curve(run: RunResults, all_curves: ConceptCurves, column: int, max_points: int) -> dict[str, Any]:
    """Return at most `max_points` points of a concept's curve, with its basis and its confusions."""
    points = all_curves.get_points(column)
    if len(points) > max_points:
        points = points[np.linspace(0, len(points) - 1, max_points).round().astype(int)]
    basis, positive_count = all_curves.concepts.select("basis", "positive_count").row(column)
    values = points.select("threshold", "precision", "recall", "expected_precision").to_numpy()
    return {
        "basis": basis,
        "positiveCount": None if basis == curves.CALIBRATION else positive_count,
        "points": [[row[0].item(), *row[1:].round(3).tolist()] for row in values],
        "confusions": _describe_confusions(run, run.statistics.confusions.filter(column=column)),
    }
