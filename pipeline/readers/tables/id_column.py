"""Choosing among several columns that may identify a table's videos."""

import re
from collections.abc import Iterable

import polars as pl

from pipeline.errors import InputError
from pipeline.readers.ids import VideoIndex
from pipeline.readers.tables import cell_types
from pipeline.readers.tables.layout import Layout

_DECISIVE_RATIO = 2  # a column that matches so many times more rows than another is the id, even if they disagree


def _select_without_videos(layout: Layout, candidates: list[int]) -> int:
    """Return the first candidate, unless its values repeat and another candidate identifies clips."""
    if layout.sample[candidates[0]].is_duplicated().any():
        for index in candidates[1:]:
            cells = layout.sample[index]
            is_clip = re.search("(?i)clip|seg", layout.header[index]) or cell_types.holds_video_files(cells)
            if is_clip and cells.n_unique() > layout.sample[candidates[0]].n_unique():
                return index
    return candidates[0]


def _select_by_matches(layout: Layout, batch: pl.DataFrame, matches: dict[int, pl.Series]) -> int:
    """Return the column that matches the most rows. `matches` holds each row's video, by column index."""

    def is_row_number(index: int, other_index: int) -> bool:
        is_integer = cell_types.holds_integers(batch[str(index)].drop_nulls())
        return is_integer and cell_types.holds_video_files(batch[str(other_index)].drop_nulls())

    def find_conflicts(index: int, other_index: int) -> pl.Series:
        return (matches[index] != matches[other_index]).arg_true()

    candidates = [
        index
        for index in matches
        if not any(is_row_number(index, other) and len(find_conflicts(index, other)) for other in matches)
    ]
    best = max(candidates, key=lambda index: matches[index].count())
    for index in candidates:
        conflicts = find_conflicts(best, index)
        if len(conflicts) and matches[best].count() < _DECISIVE_RATIO * matches[index].count():
            values = [batch[str(column)][conflicts[0]] for column in (best, index)]
            raise InputError(
                f"the columns '{layout.header[best]}' and '{layout.header[index]}' disagree: in one row, "
                f"'{values[0]}' and '{values[1]}' are different videos. Choose one with `columns: {{id: HEADER}}`."
            )
    return best


def select_id_column(
    layout: Layout, candidates: list[int], batches: Iterable[pl.DataFrame], video_index: VideoIndex | None
) -> int:
    """Return the index of the id column, judged on the first of `batches` in which any candidate matches a video."""
    if video_index is None:
        return _select_without_videos(layout, candidates)
    for batch in batches:
        matches = {index: video_index.resolve_ids(batch[str(index)]) for index in candidates}
        if any(videos.count() for videos in matches.values()):
            return _select_by_matches(layout, batch, matches)
    return candidates[0]
