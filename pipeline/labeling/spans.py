"""Time spans of pseudo labels, from the chapters and subtitles that match their concepts."""

import json
from collections.abc import Callable

import numpy as np
import polars as pl

from pipeline.storage.hashing import combine_hashes

SPAN_TYPE = pl.Struct({"concept": pl.Int32, "start": pl.Float32, "end": pl.Float32})  # in seconds
_CUE_SCHEMA = {"video": pl.Int64, "start": pl.Float32, "end": pl.Float32, "text": pl.String}


def find_spans(
    texts: pl.DataFrame, labels: pl.DataFrame, match: Callable[[pl.DataFrame], pl.DataFrame]
) -> pl.DataFrame:
    """Return row, concept, start and end of each cue in `texts` that matches one of its video's `labels`."""
    rows_with_cues = np.intersect1d(texts["cues"].is_not_null().arg_true(), labels["row"]).tolist()
    records = [(row, *cue) for row in rows_with_cues for cue in json.loads(texts["cues"][row])]
    cues = pl.DataFrame(records, _CUE_SCHEMA, orient="row")
    if cues.is_empty():
        return pl.DataFrame(schema={"row": pl.Int64, **SPAN_TYPE.to_schema()})
    matches = match(cues.select("text", language=texts["language"].gather(cues["video"])))
    matches = matches.filter(pl.col("confidence") > 0)
    spans = cues[matches["row"]].select(row="video", concept=matches["concept"], start="start", end="end")
    return spans.join(labels, on=["row", "concept"], how="semi").unique().sort("row", "start", "end", "concept")


def compute_span_digests(id_hashes: np.ndarray, spans: pl.DataFrame) -> np.ndarray:
    """Return the sum of the hashes of each row's spans, which is 0 for a row without any."""
    digests = np.zeros(len(id_hashes), np.uint64)
    row = spans["row"].to_numpy()
    times = [spans[name].to_numpy().view(np.uint32) for name in ("start", "end")]
    np.add.at(digests, row, combine_hashes(id_hashes[row], spans["concept"].to_numpy(), *times))
    return digests
