"""Reading a job's `reviewed` file as `Annotations`."""

import numpy as np
import polars as pl

from pipeline.data.catalog.pair_files import PairFiles, merge_verdicts
from pipeline.data.catalog.rows import ROW_BITS, format_shard_name
from pipeline.data.feature_store.annotations import Annotations
from pipeline.data.feature_store.store import FeatureStore
from pipeline.models.timeline import Segments
from pipeline.readers.annotations.pairs import RELEVANT
from pipeline.readers.concepts import index_concept_names


def _repeat_for_duplicates(pairs: pl.DataFrame, groups: pl.DataFrame) -> pl.DataFrame:
    """Return each row of `pairs` once per member of its video's group. `groups` has place and representative."""
    members = groups.select("representative", duplicate="place")
    pairs = pairs.join(groups.select("place", "representative"), on="place", how="left", maintain_order="left")
    pairs = pairs.join(members, on="representative", how="left", maintain_order="left")
    return pairs.with_columns(place=pl.coalesce("duplicate", "place")).drop("representative", "duplicate")


def read_annotations(pair_files: PairFiles) -> Annotations:
    """Return the annotations of the job's concepts. Where duplicates' verdicts disagree, wrong takes precedence."""
    columns = [pl.col("place"), pl.col("concept").alias("column"), (pl.col("value") == RELEVANT).alias("is_right")]
    file_verdicts = pair_files.read_verdicts()
    verdicts = merge_verdicts(file_verdicts).select(columns)
    intervals = file_verdicts.drop_nulls("start").select(*columns, "start", "end")
    video_ids = pl.DataFrame(schema={"id": pl.String, "place": pl.Int64})
    if len(verdicts) or len(intervals):
        verdicts = _repeat_for_duplicates(verdicts, pair_files.duplicates.group_rows)
        intervals = _repeat_for_duplicates(intervals, pair_files.duplicates.group_rows)
        is_annotated = pl.col("place").is_in(pl.concat([verdicts["place"], intervals["place"]]).implode())
        video_ids = pair_files.catalog.retained_ids.select("id", "place").filter(is_annotated)
    verdicts = verdicts.group_by("place", "column", maintain_order=True).agg(pl.col("is_right").all())
    verdicts, intervals = (
        pairs.join(video_ids, on="place", maintain_order="left").select("id", *pairs.columns)
        for pairs in (verdicts, intervals)
    )
    concepts = pair_files.concepts
    return Annotations([concept.name for concept in concepts], verdicts, intervals, index_concept_names(concepts))


class CoverageResolver:
    """Finds the videos whose segments are all annotated as wrong, for callers that have not read a timeline."""

    def __init__(self, feature_store: FeatureStore) -> None:
        self._feature_store = feature_store
        self._times: dict[int, np.ndarray | None] = {}  # by row id; None for a video without features

    def _load_times(self, row_ids: set[int]) -> None:
        shard_names = {format_shard_name(row_id >> ROW_BITS) for row_id in row_ids}
        loaded: dict[int, np.ndarray | None] = dict.fromkeys(row_ids)
        for shard in self._feature_store.list_shards("all"):
            if shard.name in shard_names:
                rows, timeline = shard.read_timeline()
                for row_id, first, count in zip(rows["place"], timeline.first_rows, timeline.counts, strict=True):
                    if row_id in row_ids:
                        loaded[row_id] = timeline.times[first : first + count].copy()
        self._times |= loaded

    def resolve_annotations(self, annotations: Annotations) -> Annotations:
        """Return `annotations` with a wrong verdict for each such pair. A video's segment times are read once."""
        video_ids = dict(annotations.list_undecided_intervals().select("place", "id").iter_rows())
        if not video_ids or not self._feature_store.has_times:
            return annotations
        if missing_row_ids := video_ids.keys() - self._times.keys():
            self._load_times(missing_row_ids)
        times = {name: self._times[row_id] for row_id, name in video_ids.items()}
        known_times = {name: video_times for name, video_times in times.items() if video_times is not None}
        if not known_times:
            return annotations
        counts = np.array([len(video_times) for video_times in known_times.values()])
        segments = Segments(counts, np.concatenate(list(known_times.values())))
        return annotations.reject_covered_pairs(pl.Series(list(known_times)), segments)
