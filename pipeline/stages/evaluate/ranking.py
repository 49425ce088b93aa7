"""Ranking metrics of the evaluated videos and their baselines, from at most two passes over a model's scores."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from pipeline.data.feature_store.scoring import Scanner, ShardScorer
from pipeline.data.feature_store.store import FeatureShard
from pipeline.errors import format_count, format_truncated_list
from pipeline.evaluation import histograms, metrics
from pipeline.evaluation.chance import compute_chance_ap, compute_ranking_chance
from pipeline.evaluation.measurement import MIN_LABEL_COUNT, Measurement
from pipeline.evaluation.statistics import ScoreStatistics, find_top_errors, summarize_scores
from pipeline.models.model import read_description
from pipeline.readers.annotations.pairs import RELEVANT, UNJUDGED, get_concept_indices

_MAX_KEPT_SCORES = 1 << 25  # up to this many stay in memory, which avoids the second pass over the features

# The scores, each video's number of true concepts, and the index and row of each judged pair that has a classifier.
type _ScoredBatch = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


@dataclass
class _GroupResult:
    """The result of the first pass for a group of shards."""

    batches: list[tuple[np.ndarray, metrics.FirstPassResult, _ScoredBatch | None]]  # each with its pairs' indices
    counts: np.ndarray  # (concepts, bins) histograms of the scores
    top_errors: list[pl.DataFrame]


@dataclass(frozen=True)
class _JudgedPairs:
    row_ids: np.ndarray  # ascending
    columns: np.ndarray  # the concept's index in the model, or -1 if it has no classifier
    is_true: np.ndarray

    def _score_batches(self, scorer: ShardScorer, shards: list[FeatureShard]) -> Iterator[_ScoredBatch]:
        for videos, scores in scorer(shards):
            row_ids = videos["place"].to_numpy()
            indices = np.arange(self.row_ids.searchsorted(row_ids[0]), self.row_ids.searchsorted(row_ids[-1], "right"))
            indices = indices[np.isin(self.row_ids[indices], row_ids)]  # a zero-shot model may skip a judged video
            rows = row_ids.searchsorted(self.row_ids[indices])
            true_counts = np.bincount(rows[self.is_true[indices]], minlength=len(videos))
            has_classifier = self.columns[indices] >= 0
            yield scores, true_counts, indices[has_classifier], rows[has_classifier]

    def run_first_pass(
        self, keeps_scores: bool, with_statistics: bool, scorer: ShardScorer, shards: list[FeatureShard]
    ) -> _GroupResult:
        concept_count = len(scorer.model.concepts)
        group = _GroupResult([], np.zeros((concept_count, histograms.BIN_COUNT), np.int64), [])
        for batch in self._score_batches(scorer, shards):
            scores, true_counts, indices, rows = batch
            result = metrics.run_first_pass(scores, rows, self.columns[indices], self.is_true[indices], true_counts)
            group.batches.append((indices, result, batch if keeps_scores else None))
            if with_statistics:
                group.counts += histograms.count_columns(scores)
                is_true = self.is_true[indices]
                group.top_errors.append(find_top_errors(scores, rows[is_true], self.columns[indices[is_true]]))
        return group

    def count_unjudged_above(
        self, judged: np.ndarray, starts: np.ndarray, batches: Iterable[_ScoredBatch]
    ) -> np.ndarray:
        counts = np.zeros(len(judged), np.int32)
        for scores, _, indices, rows in batches:
            counts += metrics.count_unjudged_above(scores.T.copy(), rows, self.columns[indices], judged, starts)
        return counts

    def run_second_pass(
        self, judged: np.ndarray, starts: np.ndarray, scorer: ShardScorer, shards: list[FeatureShard]
    ) -> np.ndarray:
        return self.count_unjudged_above(judged, starts, self._score_batches(scorer, shards))


def _compute_metrics(
    scanner: Scanner, names: list[str], ground_truth: pl.DataFrame, video_count: int, with_statistics: bool
) -> tuple[dict[str, float], dict[str, float], ScoreStatistics | None]:
    """Return the metrics of the scanner's model, its AP by concept name, and any statistics of its scores."""
    concepts = read_description(scanner.model_directory)["concepts"]
    split = scanner.feature_store.evaluated_split
    concept_columns = get_concept_indices(pl.Series(names), concepts).fill_null(-1)
    columns = concept_columns.to_numpy()[ground_truth["concept"].to_numpy()]
    pairs = _JudgedPairs(ground_truth["place"].to_numpy(), columns, (ground_truth["value"] == RELEVANT).to_numpy())

    scores = np.full(len(ground_truth), -np.inf, np.float32)
    results = []
    kept_batches = []
    keeps_scores = video_count * len(concepts) <= _MAX_KEPT_SCORES
    counts = np.zeros((len(concepts), histograms.BIN_COUNT), np.int64)
    top_errors = []
    for group in scanner(split, "evaluate", functools.partial(pairs.run_first_pass, keeps_scores, with_statistics)):
        counts += group.counts
        top_errors += group.top_errors
        for indices, result, batch in group.batches:
            kept_batches += [batch] if batch else []
            scores[indices] = result.pair_scores
            results.append(result)
    if not results:  # no evaluated video has a modality that the model reads
        return {}, {}, None
    order = np.lexsort((scores, columns))
    starts = columns[order].searchsorted(np.arange(len(concepts) + 1))
    unjudged_counts = np.zeros(len(ground_truth), np.int64)
    if keeps_scores:
        unjudged_counts[order] = pairs.count_unjudged_above(scores[order], starts, kept_batches)
    else:
        run_second_pass = functools.partial(pairs.run_second_pass, scores[order], starts)
        unjudged_counts[order] = sum(scanner(split, "ranking", run_second_pass))

    ranked_pairs = ground_truth.with_columns(score=scores, others=unjudged_counts)
    statistics = None
    if with_statistics:
        hits = metrics.list_hits(ranked_pairs.with_columns(concept=columns).filter(columns >= 0))
        statistics = summarize_scores(counts, top_errors, hits)
    per_concept = metrics.compute_concept_metrics(ranked_pairs)
    per_column = per_concept.with_columns(concept=concept_columns.gather(per_concept["concept"]))
    values = {
        "map": per_concept["ap"].mean(),
        **{f"precision_at_{k}": per_concept[f"in_top_{k}"].to_numpy().mean() / min(k, video_count) for k in (10, 100)},
        **metrics.compute_youtube8m_metrics(pl.concat(result.top_pairs for result in results), per_column),
        "hit_at_1": sum(result.top_1_hit_count for result in results) / video_count,
        "perr": sum(result.perr_sum for result in results) / video_count,
    }
    if (ground_truth["value"] == UNJUDGED).any():
        values["inferred_ap"] = per_concept["inferred_ap"].mean()
    ap = {names[concept]: value for concept, value in per_concept.select("concept", "ap").iter_rows()}
    return {name: float(value) for name, value in values.items()}, ap, statistics


def measure_ranking(
    scanner: Scanner,
    zero_shot_directory: str | None,
    names: list[str],
    ground_truth: pl.DataFrame,
    video_count: int,
    notes: list[str],
) -> tuple[Measurement, Measurement, ScoreStatistics | None]:
    """Return the ranking metrics, the per-concept AP and the statistics. `ground_truth` is sorted by row id."""
    counts = ground_truth.filter(pl.col("value") == RELEVANT).group_by("concept").len().sort("concept")
    positive_counts = counts["len"].to_numpy().astype(float)
    true_count = int(positive_counts.sum())
    if true_count < MIN_LABEL_COUNT:
        described = f"only {format_count(true_count, 'true pair[s]')}" if true_count else "no true pair"
        notes.append(
            f"The truth has {described} among the evaluated videos, so there is no mAP: "
            f"it needs {MIN_LABEL_COUNT} or more."
        )
        return Measurement(), Measurement(), None

    values, ap, statistics = _compute_metrics(scanner, names, ground_truth, video_count, with_statistics=True)
    concept_count = len(read_description(scanner.model_directory)["concepts"])
    baseline = compute_ranking_chance(positive_counts, video_count, concept_count)
    zero_shot_values: dict[str, float] = {}
    zero_shot_ap: dict[str, float] = {}
    if zero_shot_directory:
        zero_shot_scanner = dataclasses.replace(scanner, model_directory=zero_shot_directory)
        zero_shot_values, zero_shot_ap, _ = _compute_metrics(
            zero_shot_scanner, names, ground_truth, video_count, with_statistics=False
        )

    measured_names = [names[concept] for concept in counts["concept"]]
    baseline_ap = dict(zip(measured_names, compute_chance_ap(positive_counts, video_count).tolist(), strict=True))
    rare_names = [names[concept] for concept in counts.filter(pl.col("len") < MIN_LABEL_COUNT)["concept"]]
    for name in rare_names:
        del ap[name]
    if rare_names:
        notes.append(
            f"{format_count(len(rare_names), 'concept[s] [has|have]')} fewer than {MIN_LABEL_COUNT} true videos among "
            f"the evaluated ones, which is too few for a per-concept AP: {format_truncated_list(rare_names)}. "
            "mAP still includes every concept that has a true video."
        )
    return Measurement(values, baseline, zero_shot_values), Measurement(ap, baseline_ap, zero_shot_ap), statistics
