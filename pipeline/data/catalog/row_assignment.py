"""Assignment of row ids. A video keeps its row id as long as its content is unchanged."""

import numpy as np
import polars as pl

from pipeline.config.settings import Job
from pipeline.data.catalog.rows import IS_LATEST, ROW_BITS, SCHEMA, hash_ids
from pipeline.storage.hashing import hash_strings, hash_to_uniform

_TARGET_SHARD_BYTES = 100e6


def choose_shard_size(job: Job, video_count: int, feature_dims: dict[str, int], rows: pl.DataFrame) -> int:
    """Return the number of videos per shard. `rows` has the path and the size of each video's file."""
    if job.shard_size:
        return min(job.shard_size, 1 << ROW_BITS)
    if job.has_videos:
        return int(np.clip(video_count // 32, 16, 512))  # at most a few minutes on one core
    vector_bytes = 4 * sum(feature_dims.values()) or 4000
    source_bytes_per_video = int(rows.select("path", "size").unique()["size"].sum()) / max(len(rows), 1)
    if source_bytes_per_video > 4 * vector_bytes:  # the source has many segments per video
        return int(np.clip(_TARGET_SHARD_BYTES / source_bytes_per_video, 16, 100_000))
    return int(np.clip(_TARGET_SHARD_BYTES / vector_bytes, 256, 100_000))


def allocate_row_ids(first_shard: int, row_count: int, shard_size: int) -> tuple[pl.Series, int]:
    """Return row ids in new shards, and the next free shard number. Shard numbers are never reused."""
    indices = np.arange(row_count)
    row_ids = (first_shard + indices // shard_size) << ROW_BITS | indices % shard_size
    return pl.Series("place", row_ids), first_shard + -(-row_count // shard_size)


def invalidate_rows(rows: pl.DataFrame, condition: pl.Expr) -> pl.DataFrame:
    """Return `rows`, in which those that meet `condition` keep their row ids but can never match a video again."""
    return rows.with_columns(
        pl.col("present", "kept", "live") & ~condition,
        input=pl.when(condition).then(0).otherwise("input").cast(pl.UInt64),
    )


def update_rows(old_rows: pl.DataFrame, videos: pl.DataFrame, archived_ids: pl.Series) -> pl.DataFrame:
    """Return `old_rows` with the current file attributes of `videos`, masked where a video changed or is missing."""
    unread_ids = videos.filter(pl.col("input").is_null())["id"]
    videos = videos.drop_nulls("input").with_columns(is_matched=True)
    rows = old_rows.join(videos, on=["id", "input"], how="left", suffix="_now", maintain_order="left")
    is_matched = pl.col("is_matched").is_not_null()
    file_columns = ("path", "size", "mtime", "offset", "probe", "sound", "truth")
    rows = rows.with_columns(
        *(pl.when(is_matched).then(f"{name}_now").otherwise(name).alias(name) for name in file_columns),
        present=is_matched | (pl.col("present") & pl.col("id").is_in(unread_ids.implode())),
    )
    is_replaced = ~is_matched & pl.col("id").is_in(videos["id"].implode())
    rows = rows.with_columns(path=pl.when(~is_replaced).then("path"))
    candidates = rows.filter(IS_LATEST, pl.col("id").is_in(pl.concat([archived_ids, unread_ids]).implode()))
    retained_row_ids = candidates.sort("kept", "place").unique("id", keep="last")["place"]
    return rows.with_columns(kept=pl.col("present") | pl.col("place").is_in(retained_row_ids.implode())).select(*SCHEMA)


def select_new_videos(old_rows: pl.DataFrame, videos: pl.DataFrame, shuffle: bool) -> pl.DataFrame:
    """Return the `videos` that have no row id. Use `shuffle` for files, since directories are often by concept."""
    rows = videos.drop_nulls("input").join(old_rows, on=["id", "input"], how="anti", maintain_order="left")
    rows = rows.with_columns(id_hash=hash_ids(rows["id"]), present=True, kept=True)
    return rows[np.argsort(hash_to_uniform(hash_strings(rows["id"].to_list()), "limit"))] if shuffle else rows
