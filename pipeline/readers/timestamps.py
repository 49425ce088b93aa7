"""Parsing times within a video, such as 83.5, 83,5 or 01:23.5."""

import math
from typing import Any

import polars as pl

from pipeline.errors import InputError, format_truncated_list

TIME_PATTERN = r"^((?:\d+:){0,2}\d*[.,]?\d+(?:e[-+]?\d+)?)\s*s?$"  # of a table's cell; captures it without its unit
_MAX_SECONDS = 1e6  # eleven days


def _convert_to_seconds(timestamp: str) -> float:
    seconds = 0.0
    for part in timestamp.replace(",", ".").split(":", 3):
        seconds = 60 * seconds + float(part)
    return seconds


def parse_seconds(time: Any) -> float:
    """Return the seconds in a number, or in a timestamp such as 01:02:03,500. Raises ValueError for anything else."""
    if not isinstance(time, str | int | float):
        raise ValueError(f"a {type(time).__name__} is not a time")
    seconds = _convert_to_seconds(str(time))
    if not math.isfinite(seconds):
        raise ValueError("a time is not finite")
    return seconds


def parse_time_cells(cells: pl.Series) -> pl.Series:
    """Return the seconds in each text cell, or null if it does not match TIME_PATTERN."""
    text = cells.str.to_lowercase().str.extract(TIME_PATTERN)
    seconds = text.cast(pl.Float64, strict=False)
    timestamps = text.filter(seconds.is_null()).drop_nulls().unique()
    values = pl.Series(map(_convert_to_seconds, timestamps), dtype=pl.Float64)
    return seconds.fill_null(text.replace_strict(timestamps, values, default=None, return_dtype=pl.Float64))


def parse_time_column(column: pl.Series, location: str) -> pl.Series:
    """Return a column of numbers, durations or text as seconds, with null for an empty cell."""
    if isinstance(column.dtype, pl.Duration):
        column = column.dt.total_milliseconds() / 1000
    text = column.cast(pl.String).str.strip_chars().str.to_lowercase().replace(["", "nan"], None)
    seconds = parse_time_cells(text)
    if len(invalid := text.filter(~(seconds <= _MAX_SECONDS).fill_null(False)).drop_nulls()):
        raise InputError(
            f"{location}: {column.name} must be seconds from the start of the video, such as 83.5 or 1:23.5, "
            f"not {format_truncated_list(invalid.unique(maintain_order=True))}."
        )
    return seconds.alias(column.name)
