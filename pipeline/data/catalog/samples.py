"""The stored form of a modality's samples: per video, a list of start, end, scale and a float16 vector."""

import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.data.catalog.sharded_artifact import OK, SAMPLES_SUFFIX, create_vector_rows
from pipeline.models.timeline import Samples, Timeline

_FIELDS = ("start", "end", "scale", "vector")


def create_sample_rows(modality: str, samples: Samples, means: np.ndarray | None = None) -> pl.DataFrame:
    """Return `create_vector_rows` of the videos' mean vectors, with a column of their samples."""
    with np.errstate(all="ignore"):
        rows = create_vector_rows(modality, samples.average_by_video(samples.vectors) if means is None else means)
    is_ok = (rows["status"] == OK).to_numpy()
    offsets = np.concatenate([[0], np.cumsum(samples.counts * is_ok)])
    samples = samples[np.flatnonzero(is_ok)]
    scales = np.abs(samples.vectors).max(axis=1).clip(1e-30)
    scaled = (samples.vectors / scales[:, None]).astype(np.float16)
    vectors = pa.FixedSizeListArray.from_arrays(scaled.ravel(), scaled.shape[1])
    fields = pa.StructArray.from_arrays([*samples.times.T.astype(np.float32), scales, vectors], _FIELDS)
    return rows.with_columns(pl.Series(modality + SAMPLES_SUFFIX, pa.LargeListArray.from_arrays(offsets, fields)))


def decode_samples(modality: str, rows: pl.DataFrame) -> Samples:
    """Return the samples of `rows`, which are empty if only mean vectors are stored."""
    lists = rows.get_column(modality + SAMPLES_SUFFIX, default=None)
    if lists is None or not lists.list.len().sum():
        return Samples.create_empty(len(rows), 0)
    counts = lists.list.len().fill_null(0).to_numpy().astype(int)
    fields = lists.filter(counts > 0).explode().struct.unnest()
    vectors = fields["vector"].to_numpy() * fields["scale"].to_numpy()[:, None]
    return Samples(counts, fields.select("start", "end").to_numpy(), vectors)


def decode_timeline(rows_by_modality: dict[str, pl.DataFrame]) -> Timeline:
    """Return the timeline of some videos, from their rows in each modality."""
    means = {name: rows[name].to_numpy() for name, rows in rows_by_modality.items()}
    return Timeline.from_samples(means, {name: decode_samples(name, rows) for name, rows in rows_by_modality.items()})
