"""Counts the videos that the features stage tries in one run, and those of them that fail."""

import numpy as np
import polars as pl

from pipeline.data.catalog.sharded_artifact import FAILED, RETRY, ShardedArtifact, group_tasks_by_shard
from pipeline.errors import FailureRateError
from pipeline.stages.failure_rate import MAX_EXAMPLES, Attempts
from pipeline.storage.artifact import read_columns


def count_pending_rows(modality: ShardedArtifact) -> int:
    return sum(len(task.row_indices) for task in modality.tasks.values())


def _read_failures(modality: ShardedArtifact, shard: str, row_indices: np.ndarray) -> dict[str, str]:
    """Return the reason by id of each failed video among the shard's `row_indices`."""
    if not modality.get_entry(shard).failed_count:
        return {}
    rows = read_columns(modality.artifact.get_location(shard), ["id", "status", "reason"])[row_indices]
    return dict(rows.filter(pl.col("status").is_in([FAILED, RETRY])).select("id", "reason").iter_rows())


class AttemptCounter:
    """Create it before any task of `features` is executed."""

    def __init__(self, features: dict[str, ShardedArtifact], max_failure_rate: float | None) -> None:
        self._features = features
        self._max_failure_rate = max_failure_rate
        self._tasks_by_shard = group_tasks_by_shard(features)
        self._planned_counts = {name: modality.stats.computed_count for name, modality in features.items()}
        self._earlier_failed_counts = {name: modality.stats.failed_count for name, modality in features.items()}

    def count_attempts(self) -> Attempts:
        """Return the attempts of the committed tasks. A video counts once, and has failed if any modality has."""
        tried_count = failed_count = 0
        examples: list[str] = []
        for shard, tasks in self._tasks_by_shard.items():
            tried_rows = {
                name: task.row_indices for name, task in tasks.items() if shard not in self._features[name].tasks
            }
            reasons: dict[str, str] = {}
            for name, row_indices in tried_rows.items():
                reasons |= _read_failures(self._features[name], shard, row_indices)
            tried_count += len(np.unique(np.concatenate([*tried_rows.values(), np.empty(0, int)])))
            failed_count += len(reasons)
            examples += [f"{video_id}: {reasons[video_id]}" for video_id in reasons][: MAX_EXAMPLES - len(examples)]
        return Attempts(tried_count, failed_count, tuple(examples))

    def _should_stop_early(self, name: str) -> bool:
        modality = self._features[name]
        new_failed_count = modality.stats.failed_count - self._earlier_failed_counts[name]
        if not new_failed_count:
            return False
        pending_count = count_pending_rows(modality)
        run = Attempts(self._planned_counts[name] - pending_count, new_failed_count)
        corpus = Attempts(modality.catalog.count_videos() - pending_count, modality.stats.failed_count)
        is_evident = all(attempts.justifies_early_stop(self._max_failure_rate) for attempts in (run, corpus))
        return is_evident and pending_count > run.tried_count

    def check_early_stop(self) -> None:
        """Raise FailureRateError if most of the corpus fails in every modality, and most of the work is still to do.

        The order of the videos is random, so the rest would fail at the same rate.
        """
        if all(map(self._should_stop_early, self._features)):
            outcome = "The run was stopped early, and its features are saved."
            attempts = self.count_attempts()
            message = attempts.describe_exceeded_limit(self._max_failure_rate, outcome)
            raise FailureRateError(message, {"failures": attempts.summarize_counts()})


def check_any_video_succeeded(features: dict[str, ShardedArtifact]) -> None:
    """Raise FailureRateError if every video has failed in every modality, which leaves nothing to classify."""
    modalities = list(features.values())
    if modalities and all(0 < rows.stats.failed_count == rows.catalog.count_videos() for rows in modalities):
        catalog = modalities[0].catalog
        shard = next(iter(catalog.active_shards))
        reasons = _read_failures(modalities[0], shard, np.flatnonzero(catalog.get_shard_rows(shard)["live"]))
        examples = tuple(f"{video_id}: {reason}" for video_id, reason in reasons.items())
        attempts = Attempts(catalog.count_videos(), catalog.count_videos(), examples)
        message = f"{attempts.describe_failures()} Fix the cause, and run with --retry-failed."
        raise FailureRateError(message, {"failures": attempts.summarize_counts()})
