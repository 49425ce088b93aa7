"""The rows of a shard of pseudo labels: for each video, its concepts, their confidences, and any time spans."""

import numpy as np
import polars as pl

from pipeline.data.catalog.sharded_artifact import OK, create_status_rows
from pipeline.labeling.spans import SPAN_TYPE, compute_span_digests
from pipeline.storage.hashing import combine_hashes

VERSION = 1
REVISION = 5  # of matching, and of reading a `labels` file


def compute_row_digests(id_hashes: np.ndarray, pairs: pl.DataFrame) -> np.ndarray:
    """Return a hash of each video's labels. `pairs` has concept, confidence, and `row`, an index into `id_hashes`."""
    rows = pairs["row"].to_numpy()
    digests = combine_hashes(id_hashes)
    confidence_bits = pairs["confidence"].to_numpy().view(np.uint32)
    np.add.at(digests, rows, combine_hashes(id_hashes[rows], pairs["concept"].to_numpy(), confidence_bits))
    return digests


def create_label_rows(id_hashes: np.ndarray, pairs: pl.DataFrame, spans: pl.DataFrame | None = None) -> pl.DataFrame:
    """Return a row for each of `id_hashes`, which the `row` columns of `pairs` and `spans` index."""
    labels = pairs.sort("row", "concept").group_by("row").agg("concept", "confidence")
    rows = pl.DataFrame({"row": np.arange(len(id_hashes))}).join(labels, on="row", how="left", maintain_order="left")
    rows = rows.with_columns(pl.col("concept", "confidence").fill_null([]))
    digests = compute_row_digests(id_hashes, pairs)
    if spans is not None:
        span_lists = spans.group_by("row").agg(spans=pl.struct(*SPAN_TYPE.to_schema()))
        rows = rows.join(span_lists, on="row", how="left", maintain_order="left")
        rows = rows.with_columns(pl.col("spans").fill_null(pl.lit([], pl.List(SPAN_TYPE))))
        digests = digests + compute_span_digests(id_hashes, spans)
    return create_status_rows([OK] * len(id_hashes)).hstack(rows.drop("row").with_columns(digest=digests))
