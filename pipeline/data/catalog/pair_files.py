"""Reads a job's files of (video, concept) pairs, and resolves them to row ids and concept indices."""

import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from pipeline.config.settings import RECORDS, Job
from pipeline.data.catalog.catalog import Catalog
from pipeline.data.catalog.duplicates import Duplicates
from pipeline.data.catalog.sharded_artifact import ShardedArtifact
from pipeline.errors import InputError, format_count, format_suggestion, format_truncated_list
from pipeline.readers.annotations import pairs
from pipeline.readers.concepts import Concept, get_former_name_identity, is_vocabulary, list_known_names, read_concepts
from pipeline.readers.tables.table_spec import TableSpec
from pipeline.storage import files
from pipeline.storage.checksums import ChecksumCache

_SCHEMA: Any = {"place": pl.Int64, "concept": pl.Int32, "value": pl.Float32, "start": pl.Float32, "end": pl.Float32}


def read_label_pairs(labels: ShardedArtifact, shard: str) -> pl.DataFrame:
    """Return the pseudo labels of a shard's active videos: id, place, group, test, concept and confidence."""
    rows = labels.catalog.get_shard_rows(shard).select("id", "place", "group", "test", "live")
    rows = rows.hstack(labels.read_shard(shard, ["concept", "confidence"]))
    return rows.filter("live", pl.col("concept").list.len() > 0).drop("live").explode("concept", "confidence")


def _merge_repeated_pairs(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.group_by("place", "concept").agg(pl.col("value").max()).sort("place", "concept")


def merge_verdicts(verdicts: pl.DataFrame) -> pl.DataFrame:
    """Return one value per pair of `read_verdicts`. An irrelevant interval does not apply to its video."""
    rows = verdicts.filter(pl.col("start").is_null() | (pl.col("value") == pairs.RELEVANT))
    return rows.group_by("place", "concept").agg(pl.col("value").last()).sort("place", "concept")


@dataclass(frozen=True)
class PairFiles:
    """The readers return the columns place, concept and value for the active videos, and add warnings to `notes`."""

    job: Job
    catalog: Catalog
    concepts: list[Concept]
    duplicates: Duplicates
    notes: list[str] = field(default_factory=list)

    def get_table(self, setting: str) -> TableSpec:
        """Return the table under the job key `setting`, with the concepts and the videos that its cells refer to."""
        table = self.job.get_table(setting, list_known_names(self.concepts))
        return dataclasses.replace(table, video_index=self.catalog.video_index)

    def _resolve_concepts(self, batches: Iterable[pl.DataFrame], location: str) -> pl.DataFrame:
        names = [concept.name for concept in self.concepts]
        unknown_names: dict[str, None] = {}
        parts = [pl.DataFrame(schema={"id": pl.String} | _SCHEMA).drop("place")]
        for batch in batches:
            batch = batch.drop_nulls(["id", "concept"])
            indices = pairs.find_job_concepts(batch["concept"], self.concepts)
            unknown_names |= dict.fromkeys(batch["concept"].filter(indices.is_null()).unique(maintain_order=True))
            batch = batch.with_columns(concept=indices, value=pl.col("value").cast(pl.Float32))
            parts.append(batch.drop_nulls(["concept", "value"]))
        rows = pl.concat(parts, how="diagonal")
        if unknown_names:
            details = f"{format_truncated_list(unknown_names)}.{format_suggestion(next(iter(unknown_names)), names)}"
            if not len(rows) and location != self.job.reviewed:  # annotations outlive a concept's removal
                raise InputError(f"{location} names none of the job's concepts, only {details}")
            self.notes.append(f"{files.get_name(location)} names concepts that the job does not have: {details}")
        return rows

    def _resolve_pairs(self, batches: Iterable[pl.DataFrame], location: str) -> pl.DataFrame:
        """Return the rows of `batches` in _SCHEMA. `location` names their file in messages."""
        rows = self._resolve_concepts(batches, location)
        rows = rows.hstack(self.catalog.resolve_ids(rows["id"]))
        unknown_ids = rows.filter(pl.col("place").is_null())["id"].unique(maintain_order=True)
        listed_ids = format_truncated_list(unknown_ids)
        if len(unknown_ids) and not rows["place"].count():
            raise InputError(f"No id in {location} matches a video: it has {listed_ids}.")
        if len(unknown_ids) and not self.job.limit:  # videos beyond `limit` may have no row id
            subject = format_count(len(unknown_ids), "id[s]")
            self.notes.append(f"{subject} in {files.get_name(location)} matched no video: {listed_ids}.")
        return rows.filter("live").select(*_SCHEMA)

    def _discard_notes(self) -> PairFiles:
        """Return a copy whose warnings are not reported."""
        return dataclasses.replace(self, notes=[])

    def read_verdicts(self) -> pl.DataFrame:
        """Return the last verdict in the `reviewed` file on each pair, or on each interval of one."""
        if not self.job.reviewed:
            return pl.DataFrame(schema=_SCHEMA)
        rows = self._resolve_pairs(pairs.read_judgments(self.get_table("reviewed"), required=True), self.job.reviewed)
        rows = rows.unique(["place", "concept", "start", "end"], keep="last", maintain_order=True)
        return rows.filter(pl.col("value") != pairs.UNJUDGED)

    def read_labels(self) -> pl.DataFrame:
        """Return the pairs of the `labels` file, with the confidence as their value."""
        assert self.job.labels
        batches = pairs.read_labels(self.get_table("labels"), self.notes)
        return _merge_repeated_pairs(self._resolve_pairs(batches, self.job.labels))

    def read_annotations(self) -> pl.DataFrame:
        """Return RELEVANT or IRRELEVANT for each annotated pair."""
        return merge_verdicts(self.read_verdicts())

    def read_intervals(self, labels: ShardedArtifact) -> pl.DataFrame:
        """Return place, concept, start, end and mark: 1 or -1 if annotated, 0 for a matching chapter or subtitle."""
        annotated = self._discard_notes().read_verdicts().drop_nulls("start")
        parts = [annotated.select("place", "concept", "start", "end", mark=(2 * pl.col("value") - 1).cast(pl.Int8))]
        for shard in self.catalog.active_shards:
            if "spans" in (rows := labels.read_shard(shard)).columns:
                rows = rows.select(self.catalog.get_shard_rows(shard)["place"], "spans")
                rows = rows.filter(pl.col("spans").list.len() > 0).explode("spans").unnest("spans")
                parts.append(rows.with_columns(mark=pl.lit(0, pl.Int8)))
        return pl.concat(parts)

    @functools.cached_property
    def _ground_truth_batches(self) -> list[pl.DataFrame]:
        """The rows of the job's `truth` file, which is parsed once. Empty if `truth` is not a file."""
        return [] if self.job.truth in (None, "", RECORDS) else list(pairs.read_judgments(self.get_table("truth")))

    def read_true_intervals(self) -> pl.DataFrame:
        """Return place, concept, start and end of the relevant pairs, or no rows if none of them has times."""
        rows = self._discard_notes()._resolve_pairs(self._ground_truth_batches, self.job.truth or "")
        rows = rows.filter(pl.col("value") == pairs.RELEVANT).drop("value")
        return rows.unique().sort("place", "concept", "start") if rows["start"].count() else rows.clear()

    def list_judged_videos(self) -> pl.DataFrame | None:
        """Return the row id of each video that `truth` judges for any concept; None if it covers all by design."""
        if self.job.truth in (None, "", RECORDS):
            return None
        judged = (batch.filter(pl.col("value") != pairs.UNJUDGED) for batch in self._ground_truth_batches)
        ids = pl.concat([pl.Series("id", [], pl.String), *(batch["id"].drop_nulls().unique() for batch in judged)])
        return self.catalog.resolve_ids(ids).select("place").drop_nulls().unique()

    def _get_vocabulary(self) -> TableSpec:
        table = self.job.get_table("vocabulary" if self.job.vocabulary else "concepts")
        if not table.location or not is_vocabulary(table):
            raise InputError("truth: records needs the release's vocabulary.csv, as `concepts` or as `vocabulary`.")
        return table

    def compute_ground_truth_identity(self, checksum: ChecksumCache) -> object:
        """Return what represents the ground truth in a key, or None if the job has none."""
        job = self.job
        if job.truth == RECORDS:
            column_maps = job.get_column_identity("vocabulary" if job.vocabulary else "concepts")
            return self.catalog.totals.ground_truth_digest, checksum(self._get_vocabulary().location), *column_maps
        if job.truth:
            column_maps = [*job.get_column_identity("truth"), *job.get_column_identity("youtube_ids")]
            former_names = get_former_name_identity(self.concepts)
            return checksum(job.truth, "truth"), checksum(job.youtube_ids), *column_maps, *former_names
        if job.fcvid and job.fcvid.labels:
            return checksum(job.fcvid.labels, "fcvid.labels"), checksum(job.fcvid.split), checksum(job.concepts)
        return None

    def read_ground_truth(self) -> pl.DataFrame:
        """Return RELEVANT, IRRELEVANT or UNJUDGED for each pair of the ground truth."""
        job = self.job
        if job.truth == RECORDS:
            vocabulary = read_concepts(self._get_vocabulary())
            parts = self.catalog.get_all_rows().filter("live").iter_slices(100_000)
            batches = (pairs.build_pairs_from_indices(part["id"], part["truth"], vocabulary) for part in parts)
            # A vocabulary is expected to have concepts that the job lacks.
            rows = self._discard_notes()._resolve_pairs(batches, "the records")
        elif job.truth:
            rows = self._resolve_pairs(self._ground_truth_batches, job.truth)
        else:
            assert job.fcvid and job.fcvid.labels
            batch = pairs.read_fcvid_ground_truth(job.fcvid.split, job.fcvid.labels, self.concepts)
            rows = self._resolve_pairs([batch], job.fcvid.labels)
        return _merge_repeated_pairs(rows)

    def build_examples(self, labels: ShardedArtifact, videos: pl.DataFrame) -> pl.DataFrame:
        """Return the labeled or annotated pairs of `videos`: id, place, group, concept, confidence, matched and mark.

        A representative has the labels and annotations of its duplicates too. A negative annotation takes precedence.
        """
        rows = pl.concat(read_label_pairs(labels, shard) for shard in self.catalog.active_shards)
        rows = rows.select("place", "concept", "confidence")
        if len(self.duplicates.dropped):
            rows = self.duplicates.map_to_representatives(rows, self.duplicates.dropped)
            rows = rows.group_by("place", "concept").agg(pl.col("confidence").max())
        annotations = self.read_annotations().select("place", "concept", mark=2 * pl.col("value") - 1)
        if len(annotations):
            annotations = self.duplicates.map_to_representatives(annotations, self.duplicates.represented)
            annotations = annotations.group_by("place", "concept").agg(pl.col("mark").min())
        rows = rows.join(annotations, on=["place", "concept"], how="full", coalesce=True).with_columns(
            pl.col("confidence").is_not_null().alias("matched"),
            pl.col("mark").fill_null(0).cast(pl.Int8),
            pl.col("confidence").fill_null(pl.col("confidence").max().over("concept")).fill_null(1),
        )
        rows = rows.join(videos.select("place", "group"), on="place")
        return rows.join(self.catalog.get_all_rows().select("place", "id"), on="place").sort("place", "concept")
