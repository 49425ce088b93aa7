"""The annotations that override scores during a review, and the counts that depend on them."""

import copy
import functools
import threading
from dataclasses import dataclass

import numpy as np
import polars as pl

from pipeline.apps.review.run_results import RunResults
from pipeline.data.feature_store.annotation_reader import CoverageResolver, read_annotations
from pipeline.data.feature_store.annotations import Annotations
from pipeline.storage import files


@dataclass(frozen=True)
class AnnotationSnapshot:
    file_version: files.FileVersion | None  # of the `reviewed` file before it was read
    annotations: Annotations  # indexed by the model's columns
    positive_counts: list[int]  # per column, the videos whose annotated score is 0.5 or more


class LiveAnnotations:
    """Holds a `snapshot`, which changes only in `refresh_snapshot`."""

    def __init__(self, run: RunResults, positive_pairs: pl.DataFrame) -> None:
        """`positive_pairs` has place and concept of the pairs that the model alone scores 0.5 or more."""
        self._run = run
        self._positive_pairs = positive_pairs.rename({"concept": "column"})
        self._model_counts = self._count_pairs(self._positive_pairs)
        self._resolver = CoverageResolver(run.model_features)
        self._lock = threading.Lock()
        self.snapshot = self._read_snapshot()

    def replace_run(self, run: RunResults) -> LiveAnnotations:
        """Return the annotations of `run`, which has the same model and other concepts."""
        annotations = copy.copy(self)
        annotations._run = run
        annotations.snapshot = annotations._read_snapshot()
        return annotations

    @functools.cached_property
    def _scored_videos(self) -> pl.DataFrame:
        return self._run.model_features.list_usable_videos("all").select("place")

    def _get_file_version(self) -> files.FileVersion | None:
        return files.get_version(self._run.job.reviewed) if self._run.job.reviewed else None

    def _count_positives(self, verdicts: pl.DataFrame) -> list[int]:
        """Return the model's counts, with `verdicts` in place of its decisions on the annotated pairs."""
        if verdicts.is_empty():
            return self._model_counts.tolist()
        is_annotated = pl.col("place").is_in(verdicts["place"].implode())
        overridden_pairs = self._positive_pairs.filter(is_annotated).join(verdicts, on=["place", "column"], how="semi")
        right_pairs = verdicts.filter("is_right").join(self._scored_videos.filter(is_annotated), on="place", how="semi")
        return (self._model_counts - self._count_pairs(overridden_pairs) + self._count_pairs(right_pairs)).tolist()

    def _count_pairs(self, pairs: pl.DataFrame) -> np.ndarray:
        return np.bincount(pairs["column"].to_numpy(), minlength=len(self._run.model_concepts))

    def _read_snapshot(self) -> AnnotationSnapshot:
        file_version = self._get_file_version()
        annotations = read_annotations(self._run.pair_files).select_concepts(self._run.model_concepts)
        annotations = self._resolver.resolve_annotations(annotations)
        return AnnotationSnapshot(file_version, annotations, self._count_positives(annotations.verdicts))

    def refresh_snapshot(self) -> AnnotationSnapshot:
        """Return the snapshot, after reading the file again if it has changed."""
        with self._lock:
            if self._get_file_version() != self.snapshot.file_version:
                self.snapshot = self._read_snapshot()
            return self.snapshot

    def get_verdicts(self, column: int | None) -> pl.DataFrame:
        """Return place and is_right for one of the model's columns. None, a concept that it lacks, has no rows."""
        verdicts = self.snapshot.annotations.verdicts
        return (verdicts.clear() if column is None else verdicts.filter(column=column)).select("place", "is_right")
