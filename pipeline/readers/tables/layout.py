"""Choosing the column for each field of a table: by the job's `columns`, then by name, then by content."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import polars as pl

from pipeline.errors import InputError, format_truncated_list
from pipeline.readers.tables import cell_types, headers
from pipeline.readers.tables.headers import WILDCARD
from pipeline.readers.tables.table_spec import TableSpec

TEXT_FIELDS = ("title", "tags", "description", "transcript", "ocr", "image_labels")
TIME_FIELDS = ("start", "end", "duration")
_SPECIAL_FIELDS = ("id", "youtube_id", "concept", "uploader", "split", "source_video", *TEXT_FIELDS, *TIME_FIELDS)
# A column with an inexact name is used only if its cells pass the field's check.
_CONTENT_CHECKS: dict[str, Callable[[pl.Series], bool]] = {
    **dict.fromkeys(TEXT_FIELDS, cell_types.holds_words),
    **dict.fromkeys(TIME_FIELDS, cell_types.holds_offsets),
    "confidence": cell_types.holds_numbers,
    "language": cell_types.holds_words,
    "split": cell_types.holds_splits,
    "uploader": cell_types.holds_names,
    "url": cell_types.holds_urls,
}
# Such a column describes a class of videos, or holds labels. It is never used as a video's text.
CLASS_HEADER = re.compile(r"categor|genre|topic|class|label|concept|truth|target|playlist|licen[sc]e")


@dataclass
class Layout:
    """The columns of one table."""

    header: list[str]
    sample: dict[int, pl.Series]  # by column index, the non-empty cells of the first rows
    columns: dict[str, list[int]] = field(default_factory=dict)  # by field; only text fields have several
    mapped_fields: set[str] = field(default_factory=set)  # those chosen by `columns`
    inferred_fields: set[str] = field(default_factory=set)  # those chosen neither by `columns` nor by an exact name

    def get_header(self, field_name: str) -> str:
        return self.header[self.columns[field_name][0]]

    def list_unused_columns(self) -> list[int]:
        used_indices = {index for name, indices in self.columns.items() if name[0] != WILDCARD for index in indices}
        return [index for index in range(len(self.header)) if index not in used_indices]

    def list_id_candidates(self) -> list[int]:
        """Return the unused columns that identify videos by their name or their cells, in order of precedence."""
        unused = self.list_unused_columns()
        origins = headers.find_named_columns(self.header, "source_video")
        named = [index for index in headers.find_named_columns(self.header, "id") if index in unused]
        file_columns = [
            index
            for index in unused
            if index in self.sample
            and index not in origins
            and cell_types.holds_video_files(self.sample[index])
            and not cell_types.holds_video_files(pl.Series([self.header[index]]))  # a file without a header
        ]
        candidates = list(dict.fromkeys(named + file_columns))
        return [index for index in candidates if index in self.sample] or named[:1]

    def list_prose_columns(self) -> list[int]:
        """Return the unused columns that appear to hold per-video text."""
        uploaders = headers.find_named_columns(self.header, "uploader")
        return [
            index
            for index in self.list_unused_columns()
            if index in self.sample
            and index not in uploaders
            and not CLASS_HEADER.search(self.header[index].casefold())
            and cell_types.holds_prose(self.sample[index])
        ]

    def assign_columns(self, field_name: str, indices: list[int]) -> None:
        if indices:
            headers.check_unique_name(self.header, indices[0])
            self.columns[field_name] = indices
            if not headers.is_exact_name(self.header[indices[0]], field_name):
                self.inferred_fields.add(field_name)

    def list_candidates(self, field_name: str) -> list[int]:
        """Return the unused columns whose name suggests the field, and whose cells do not contradict that."""
        unused = set(self.list_unused_columns())
        check = _CONTENT_CHECKS.get(field_name)

        def is_plausible(index: int) -> bool:
            if headers.is_exact_name(self.header[index], field_name):
                return True
            return index in self.sample and (not check or not len(self.sample[index]) or check(self.sample[index]))

        named = headers.find_named_columns(self.header, field_name)
        return [index for index in named if index in unused and is_plausible(index)]

    def is_empty_column(self, index: int) -> bool:
        return index in self.sample and cell_types.is_placeholder(self.sample[index]).all()


def _assign_concept(layout: Layout, table: TableSpec) -> None:
    """Use the first column by name, unless another one holds the job's concepts and it does not."""
    named = layout.list_candidates("concept")

    def count_matches(index: int) -> int:
        cells = layout.sample.get(index, pl.Series(dtype=pl.String))
        return cell_types.count_concept_names(cells, table.concept_names)

    def holds_concepts(index: int) -> bool:
        is_data_row = cell_types.count_concept_names(pl.Series([layout.header[index]]), table.concept_names)
        return not is_data_row and count_matches(index) > 0

    if not table.concept_names or (named and count_matches(named[0])):
        layout.assign_columns("concept", named[:1])
        return
    others = [] if named else [index for index in layout.list_unused_columns() if holds_concepts(index)]
    if len(others) > 1:
        names = format_truncated_list(layout.header[index] for index in others)
        raise InputError(
            f"each of the columns {names} holds concept names. Choose one with `columns: {{concept: HEADER}}`."
        )
    layout.assign_columns("concept", ([index for index in named if count_matches(index)] or named or others)[:1])


def _assign_text(layout: Layout, fields: Sequence[str], table: TableSpec) -> None:
    """Use every column that is named as text. A caption is the title, or else a part of the description."""
    for field_name in fields:
        candidates = layout.list_candidates(field_name)
        if field_name == "description" and "title" in layout.columns:
            candidates += [
                index for index in layout.list_candidates("title") if headers.is_caption(layout.header[index])
            ]
        layout.assign_columns(field_name, candidates[:1] if field_name == "title" else candidates)
    has_text = bool(layout.columns.keys() & set(TEXT_FIELDS))
    if table.infers_text and "title" in fields and not has_text and len(prose := layout.list_prose_columns()) == 1:
        layout.assign_columns("title", prose)


def _assign_times(layout: Layout, fields: Sequence[str]) -> None:
    """Use a start with either an end or a duration. An inexactly named column without its counterpart is not a time."""
    for field_name in fields:
        candidates = [] if field_name == "duration" and "end" in layout.columns else layout.list_candidates(field_name)
        if candidates and (len(candidates) == 1 or headers.is_exact_name(layout.header[candidates[0]], field_name)):
            layout.assign_columns(field_name, candidates[:1])
    has_interval = "start" in layout.columns and bool(layout.columns.keys() & {"end", "duration"})
    if not has_interval:
        for field_name in set(fields) & (layout.inferred_fields | {"duration"}):
            layout.columns.pop(field_name, None)


def _assign_split(layout: Layout, table: TableSpec) -> None:
    candidates = layout.list_candidates("split")
    if candidates and headers.is_exact_name(layout.header[candidates[0]], "split"):
        layout.assign_columns("split", candidates[:1])
    elif table.infers_split:
        unused = [index for index in layout.list_unused_columns() if index in layout.sample]
        splits = [index for index in unused if cell_types.holds_splits(layout.sample[index])]
        has_training_rows = any(layout.sample[index].str.contains("(?i)^train").any() for index in splits)
        if len(splits) == 1 and (has_training_rows or splits[0] in candidates):
            layout.assign_columns("split", splits)


def _assign_uploader(layout: Layout) -> None:
    """Use the first column by name that has any value, or else one whose cells look like accounts."""
    unused = [index for index in layout.list_unused_columns() if index in layout.sample]
    accounts = [index for index in unused if cell_types.holds_accounts(layout.sample[index])]
    candidates = layout.list_candidates("uploader") + accounts
    layout.assign_columns("uploader", sorted(candidates, key=layout.is_empty_column)[:1])


def _assign_source_video(layout: Layout) -> None:
    """Use a column that is named as a clip's origin, or else a second id. A column such as `clip` may be an index."""

    def identifies_videos(index: int) -> bool:
        name = headers.normalize_header(layout.header[index])
        # `video_source` may hold the name of a site.
        is_named = re.search("vid|youtube|yt|movie|parent|post", name) and not name.endswith(
            ("source", "src", "origin")
        )
        return index in layout.sample and (bool(is_named) or cell_types.holds_video_references(layout.sample[index]))

    second_ids = [
        index
        for index in layout.list_id_candidates()
        if not re.search("(?i)clip|seg|sample|^id$", layout.header[index])
    ]
    candidates = list(filter(identifies_videos, layout.list_candidates("source_video") + second_ids))
    repeating = [index for index in candidates if layout.sample[index].is_duplicated().any()]
    layout.assign_columns("source_video", (repeating or candidates)[:1])


def build_layout(
    table: TableSpec,
    header: list[str],
    sample: dict[int, pl.Series],
    fields: Sequence[str],
    select_id_column: Callable[[Layout, list[int]], int],
) -> Layout:
    """Return the columns of those `fields` that the table has. `select_id_column` chooses among several id columns."""
    layout = Layout(header, sample)
    mapped = {name: headers.find_mapped_columns(header, name, table.column_map) for name in fields if name != WILDCARD}
    layout.columns |= {
        name: indices if name in TEXT_FIELDS else indices[:1] for name, indices in mapped.items() if indices
    }
    layout.mapped_fields = set(layout.columns)
    unmapped_fields = [name for name, indices in mapped.items() if indices is None]

    if "youtube_id" in unmapped_fields:
        layout.assign_columns("youtube_id", layout.list_candidates("youtube_id")[:1])
    if "id" in unmapped_fields and (candidates := layout.list_id_candidates()):
        layout.assign_columns("id", [select_id_column(layout, candidates) if len(candidates) > 1 else candidates[0]])
    if "concept" in unmapped_fields:
        _assign_concept(layout, table)
    if "uploader" in unmapped_fields:
        _assign_uploader(layout)
    for name in unmapped_fields:
        if name not in _SPECIAL_FIELDS:
            layout.assign_columns(name, sorted(layout.list_candidates(name), key=layout.is_empty_column)[:1])
    if "split" in unmapped_fields:
        _assign_split(layout, table)
    if "source_video" in unmapped_fields:
        _assign_source_video(layout)
    _assign_times(layout, [name for name in TIME_FIELDS if name in unmapped_fields])
    _assign_text(layout, [name for name in TEXT_FIELDS if name in unmapped_fields], table)
    if WILDCARD in fields:
        unused = [index for index in layout.list_unused_columns() if index in sample]
        layout.columns |= {WILDCARD + headers.to_snake_case(header[index]): [index] for index in unused}
    return layout
