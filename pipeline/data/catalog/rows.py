"""The catalog's rows. A video's row id, `shard << ROW_BITS | row`, addresses it in every sharded artifact."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from pipeline.readers.source import SOURCE_SCHEMA
from pipeline.storage.artifact import ManifestEntry, read_frame
from pipeline.storage.hashing import combine_hashes, compute_digest, hash_strings, hash_to_key
from pipeline.storage.schema import stored_field

ROW_BITS = 24
# These column names are stored, and data frames use them in memory too.
SCHEMA: Any = SOURCE_SCHEMA | {
    "place": pl.Int64,  # the row id
    "present": pl.Boolean,  # the source has the video now
    "kept": pl.Boolean,  # retained: present, or archived under keep_missing
    "live": pl.Boolean,  # active: retained, and within `limit` and `budget`
    "test": pl.Boolean,
    "id_hash": pl.Int64,
    "group": pl.Int64,  # a hash of the uploader, or else of the id
    "text": pl.UInt64,  # a hash of the text; 0 if there is none
    "stored": pl.UInt64,  # a hash of the video's row in texts/
}
# The last version of a video that was seen in the source, even if it is now missing. A replaced version has no path.
IS_LATEST = pl.col("path").is_not_null() & (pl.col("input") != 0)


@dataclass(frozen=True)
class CatalogEntry(ManifestEntry):
    """A summary of one catalog shard, so that stages can plan without reading it."""

    row_count: int = stored_field("rows", 0)
    retained_count: int = stored_field("kept", 0)
    active_count: int = stored_field("live", 0)
    test_count: int = stored_field("tests", 0)  # of active videos, as are the next two
    text_count: int = stored_field("texts", 0)
    training_text_count: int = stored_field("training_texts", 0)
    state_digest: int = stored_field("state", 0)  # of the videos, their row ids and their flags
    text_digest: int = stored_field("text_state", 0)  # of the state and the text
    stored_text_digest: int = stored_field("stored_texts", 0)  # of the expected rows of texts/
    train_digest: int = stored_field("train", 0)  # of the training videos and their groups
    test_digest: int = stored_field("test", 0)  # of the test videos and their groups
    ground_truth_digest: int = stored_field("truth", 0)  # of the labels in the source's records
    content_key: str = stored_field("whole", "")  # changes whenever the shard has to be rewritten


@dataclass(frozen=True)
class TextsEntry(ManifestEntry):
    stored_text_digest: int = stored_field("stored_texts", 0)  # of the catalog shard that it was written for


def format_shard_name(shard_number: int) -> str:
    return f"{shard_number:06d}"


def get_shard_name(rows: pl.DataFrame) -> str:
    """Return the name of the shard that has the first of `rows`."""
    return format_shard_name(rows["place"][0] >> ROW_BITS)


def hash_ids(ids: pl.Series) -> np.ndarray:
    return (hash_strings(ids.to_list()) >> np.uint64(1)).astype(np.int64)


def read_rows(source: str | pl.DataFrame) -> pl.DataFrame:
    """Return a catalog shard's rows. `source` is the location of its file, or the rows themselves."""
    return source if isinstance(source, pl.DataFrame) else read_frame(source).select(*SCHEMA)


def summarize_rows(rows: pl.DataFrame) -> CatalogEntry:
    """Return the entry of a shard with these rows, without the fields of its file."""
    row_ids, inputs, is_active, is_test, text_hashes, groups = (
        rows[name].to_numpy() for name in ("place", "input", "live", "test", "text", "group")
    )
    state = combine_hashes(row_ids, inputs, *rows.select("present", "kept", "live", "test").to_numpy().T)
    stamps = [rows[name].fill_null(0).to_numpy() for name in ("size", "mtime", "offset", "group", "text", "stored")]
    labels = rows.select("input", "truth").filter(pl.col("truth").list.len() > 0).explode("truth")
    video_hashes = combine_hashes(inputs, groups)
    stored_text_hashes = combine_hashes(rows["id_hash"].to_numpy(), row_ids, rows["stored"].to_numpy())
    paths = rows["path"].fill_null("").str.join("\n").item()
    return CatalogEntry(
        row_count=len(rows),
        retained_count=int(rows["kept"].sum()),
        active_count=int(is_active.sum()),
        test_count=int((is_active & is_test).sum()),
        text_count=int((is_active & (text_hashes != 0)).sum()),
        training_text_count=int((is_active & ~is_test & (text_hashes != 0)).sum()),
        state_digest=compute_digest(state),
        text_digest=compute_digest(combine_hashes(state, text_hashes)),
        stored_text_digest=compute_digest(stored_text_hashes),
        train_digest=compute_digest(video_hashes[is_active & ~is_test]),
        test_digest=compute_digest(video_hashes[is_active & is_test]),
        ground_truth_digest=compute_digest(combine_hashes(labels["input"].to_numpy(), labels["truth"].to_numpy())),
        content_key=hash_to_key(compute_digest(combine_hashes(state, *stamps)), paths),
    )


def split_by_shard(rows: pl.DataFrame) -> Iterable[pl.DataFrame]:
    """Return one slice of `rows` per shard. `rows` has to be sorted by row id."""
    shard_numbers = rows["place"].to_numpy() >> ROW_BITS
    starts = np.flatnonzero(np.diff(shard_numbers, prepend=-1)).tolist()
    return (rows[start:end] for start, end in zip(starts, [*starts[1:], len(rows)], strict=False))


def gather_rows(locations: dict[str, str], row_ids: pl.Series, columns: list[str] | None) -> pl.DataFrame:
    """Return `columns` for the ascending `row_ids` of a sharded artifact, whose shards are at `locations`."""

    def read_shard_rows(rows: pl.DataFrame) -> pl.DataFrame:
        return read_frame(locations[get_shard_name(rows)], columns)[rows["place"].to_numpy() % (1 << ROW_BITS)]

    if not len(row_ids):
        return read_frame(next(iter(locations.values())), columns).clear()
    with ThreadPoolExecutor(4) as pool:
        return pl.concat(pool.map(read_shard_rows, split_by_shard(row_ids.to_frame("place"))), how="diagonal")
