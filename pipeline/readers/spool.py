"""Spooling metadata: the text is buffered on disk, and only each row's id and hashes are held in memory."""

import functools
import itertools
import os
import tempfile
from collections.abc import Callable, Iterable

import numpy as np
import polars as pl

from pipeline.errors import InputError, format_truncated_list
from pipeline.readers.metadata import (
    MAX_TEXT_LENGTH,
    STORED_COLUMNS,
    TEXT_FIELDS,
    hash_cells,
    hash_texts,
    read_metadata,
)
from pipeline.readers.tables import table_io
from pipeline.readers.tables.cell_types import TEST_WORDS, TRAIN_WORDS, is_placeholder
from pipeline.readers.tables.limits import MAX_BATCH_BYTES

_SCHEMA = dict.fromkeys(("id", *STORED_COLUMNS, "source_video"), pl.String) | {"sidecar": pl.UInt64}


def create_empty_rows(row_count: int) -> pl.DataFrame:
    """Return rows of nulls, with the columns that a spool stores."""
    return pl.DataFrame(schema=_SCHEMA).drop("source_video").clear(row_count)


def _parse_split(split: pl.Series, name: str) -> pl.Series:
    """Return whether each row is a test video."""
    split = split.str.to_lowercase()
    if unknown := split.filter(~split.is_in([*TEST_WORDS, *TRAIN_WORDS])).unique(maintain_order=True).to_list():
        raise InputError(f"{name}: split must be train or test, not {format_truncated_list(unknown)}.")
    return split.is_in(TEST_WORDS)


class Spool:
    """Rows of metadata, which are read from `batches` on first use."""

    def __init__(self, batches: Iterable[pl.DataFrame], name: str) -> None:
        self.name = name
        self._batches = batches
        self._columns: set[str] = set()
        self._directory = tempfile.TemporaryDirectory(prefix="webly-")
        self._starts = [0]

    @functools.cached_property
    def rows(self) -> pl.DataFrame:
        """id, sidecar, test, byte_count, and hashes of text, uploader, url and source_video, or 0 for none."""
        return pl.concat(map(self._write_batch, itertools.chain([pl.DataFrame(schema=_SCHEMA)], self._batches)))

    @property
    def columns(self) -> set[str]:
        """The columns that have any value."""
        return self._columns if len(self.rows) else set()

    @property
    def combines_titles(self) -> bool:
        """Whether the rows of one video may have different titles."""
        return False

    @property
    def has_inferred_uploader(self) -> bool:
        return False

    def format_notes(self) -> list[str]:
        return []

    def _write_batch(self, batch: pl.DataFrame) -> pl.DataFrame:
        """Write `batch` to disk, and return its part of `rows`."""
        batch = pl.concat([pl.DataFrame(schema=_SCHEMA), batch], how="diagonal").filter(pl.col("id").is_not_null())
        batch = batch.with_columns(
            pl.col(TEXT_FIELDS).str.slice(0, MAX_TEXT_LENGTH),
            *(pl.when(~is_placeholder(batch[name])).then(name) for name in ("uploader", "url", "source_video")),
        )
        self._columns |= {column.name for column in batch if column.count()}
        batch.drop("source_video").write_ipc(self._get_path(len(self._starts) - 1))
        self._starts.append(self._starts[-1] + len(batch))
        return batch.select(
            "id",
            "sidecar",
            test=_parse_split(batch["split"], self.name),
            byte_count=pl.sum_horizontal(pl.col(STORED_COLUMNS).str.len_bytes()).cast(pl.UInt32),
            text=hash_texts(batch),
            **{name: hash_cells(batch[name]) for name in ("uploader", "url", "source_video")},
        )

    def _get_path(self, batch_index: int) -> str:
        return os.path.join(self._directory.name, f"{batch_index}.arrow")

    def take_rows(self, indices: pl.Series) -> pl.DataFrame:
        """Return the full rows at `indices`. A null index gives a row of nulls."""
        numbers = indices.fill_null(0).to_numpy().astype(np.int64)
        batches = np.where(indices.is_null().to_numpy(), 0, np.searchsorted(self._starts, numbers, side="right") - 1)
        parts = [create_empty_rows(int((batches == 0).sum()))]
        for batch in np.unique(batches[batches > 0]):
            part = pl.read_ipc(self._get_path(batch))[numbers[batches == batch] - self._starts[batch]]
            # A selection keeps the whole batch's string buffers alive. Serializing it copies only its own strings.
            parts.append(pl.read_ipc(part.write_ipc(None).getvalue()))
        return pl.concat(parts)[np.argsort(np.argsort(batches, kind="stable"))]

    def combine_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return one new row for each `video_index`, which has the distinct texts of all its `rows`.

        `rows` is a subset of `self.rows`, with their `number`.
        """
        rows = rows.sort("video_index", "number")
        preceding_bytes = pl.col("byte_count").cast(pl.Int64).cum_sum() - pl.col("byte_count")
        rows = rows.filter(preceding_bytes.over("video_index") < MAX_BATCH_BYTES)
        chunk_indices = rows.select(preceding_bytes // MAX_BATCH_BYTES).to_series()
        rows = rows.with_columns(chunk=chunk_indices).with_columns(pl.col("chunk").min().over("video_index"))
        combined = []
        for chunk in rows.partition_by("chunk"):
            full_rows = self.take_rows(chunk["number"]).with_columns(chunk["video_index"])
            videos = full_rows.group_by("video_index", maintain_order=True)
            if not self.combines_titles:
                titles = videos.agg(pl.col("id").first(), pl.col("title").drop_nulls().n_unique())
                if len(titles := titles.filter(pl.col("title") > 1)):
                    duplicate_ids = format_truncated_list(titles["id"].sort())
                    raise InputError(
                        f"Duplicate ids in {self.name}, with different titles: {duplicate_ids}. "
                        "If those are several captions of one video, set `columns: {description: HEADER}`."
                    )
            texts = pl.col(TEXT_FIELDS).drop_nulls().unique(maintain_order=True).str.join("\n").replace("", None)
            batch = videos.agg(texts, pl.exclude(TEXT_FIELDS).drop_nulls().first())
            numbers = pl.int_range(self._starts[-1], self._starts[-1] + len(batch), dtype=pl.UInt32, eager=True)
            sources = chunk.group_by("video_index", maintain_order=True).agg(pl.col("source_video").max())
            combined.append(self._write_batch(batch.drop("video_index")).with_columns(*sources, number=numbers))
        return pl.concat(combined).select(rows.drop("chunk").columns)


class TableSpool(Spool):
    """The rows of a user's table, which `open_table` opens on first use."""

    def __init__(self, open_table: Callable[[], table_io.OpenTable], name: str) -> None:
        self._open_table = functools.cache(open_table)
        super().__init__(self._read_batches(), name)

    def _read_batches(self) -> Iterable[pl.DataFrame]:
        yield from read_metadata(self._open_table())

    @property
    def combines_titles(self) -> bool:
        """A video has any number of captions, but two titles suggest two videos."""
        return self._open_table().has_captions

    @property
    def has_inferred_uploader(self) -> bool:
        return "uploader" in self._open_table().layout.inferred_fields

    def format_notes(self) -> list[str]:
        return self._open_table().format_notes()
