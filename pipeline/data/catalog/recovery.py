"""Recovers catalog rows from the stored features, and finds video files that were rewritten."""

import re
from collections.abc import Collection, Iterator

import numpy as np
import polars as pl

from pipeline.data.catalog.catalog import Catalog
from pipeline.data.catalog.row_assignment import invalidate_rows
from pipeline.data.catalog.rows import ROW_BITS, hash_ids
from pipeline.data.catalog.sharded_artifact import ShardEntry
from pipeline.readers.videos.fingerprints import MAX_FULL_PROBE_BYTES
from pipeline.storage import files
from pipeline.storage.artifact import Artifact, read_columns
from pipeline.training.settings import TEXT

_CONTENT_FILE = re.compile(rf"((?!{TEXT}/)[^/]+/[0-9a-f]{{16}})/[^/]+")


def list_content_directories(output: str) -> list[str]:
    """Return the feature directories of every key and every modality except text, relative to `output`."""
    matches = map(_CONTENT_FILE.fullmatch, files.list_files(files.join(output, "features")))
    return sorted({f"features/{match[1]}" for match in matches if match})


def _open_content_artifacts(output: str) -> Iterator[Artifact[ShardEntry]]:
    return (Artifact(files.join(output, directory), ShardEntry) for directory in list_content_directories(output))


def _read_lost_shards(output: str, known_shards: Collection[str]) -> dict[str, pl.DataFrame]:
    """Return the columns id and input of each shard that has features and is not in `known_shards`."""
    shards: dict[str, pl.DataFrame] = {}
    for artifact in _open_content_artifacts(output):
        for shard in artifact.entries.keys() - known_shards:
            rows = read_columns(artifact.get_location(shard), ["id", "input"])
            if shard in shards:  # the input is 0 in a modality where the row is pending
                rows = rows.with_columns(input=pl.max_horizontal("input", shards[shard]["input"]))
            shards[shard] = rows
    return shards


def recover_rows(catalog: Catalog, output: str) -> tuple[pl.DataFrame, int]:
    """Return the stored rows with those of lost shards, as far as features exist, and the next free shard number."""
    rows = catalog.get_all_rows()
    next_shard = catalog.artifact.metadata.get("next_shard", 0)
    if catalog.is_intact:
        return rows, next_shard
    # An interrupted compaction leaves a video in two rows. Its features are complete in the later one.
    rows = invalidate_rows(rows, ~pl.struct("id", "input").is_last_distinct())
    flags = dict.fromkeys(("present", "kept", "live", "test"), False)
    lost_shards = _read_lost_shards(output, catalog.shards.keys())
    for shard, videos in lost_shards.items():
        row_ids = (int(shard) << ROW_BITS) + np.arange(len(videos))
        videos = videos.with_columns(place=row_ids, id_hash=hash_ids(videos["id"]), path=pl.lit(""), **flags)
        rows = pl.concat([rows, videos], how="diagonal")
    used_numbers = map(int, (*catalog.shards, *catalog.artifact.corrupt_names, *lost_shards))
    rows = invalidate_rows(rows, ~pl.struct("id", "input").is_first_distinct())
    return rows.sort("place"), max(next_shard, max(used_numbers, default=-1) + 1)


def find_rewritten_rows(output: str, old_rows: pl.DataFrame, videos: pl.DataFrame) -> pl.Series:
    """Return the row ids of videos whose content changed under the same fingerprint, as after a repair.

    A probe of the entire file is conclusive. Without one, a modified file counts if it had an error or a warning.
    """
    is_probe_changed = (pl.col("probe") != pl.col("probe_now")).fill_null(False)
    is_identical = (pl.col("probe") == pl.col("probe_now")).fill_null(False) & (pl.col("size") <= MAX_FULL_PROBE_BYTES)
    rows = old_rows.join(videos, on=["id", "input"], suffix="_now")
    undecided = rows.filter(pl.col("mtime") != pl.col("mtime_now"), ~is_probe_changed, ~is_identical)
    flagged_inputs: list[int] = []
    for artifact in _open_content_artifacts(output) if len(undecided) else ():
        for shard, entry in artifact.entries.items():
            if entry.reason_count or not entry.input_key:
                state = read_columns(artifact.get_location(shard), ["input", "reason"])
                flagged_inputs.extend(state.drop_nulls()["input"])
    is_flagged = pl.col("input").is_in(pl.Series(flagged_inputs, dtype=pl.UInt64).implode())
    return pl.concat([rows.filter(is_probe_changed), undecided.filter(is_flagged)])["place"]
