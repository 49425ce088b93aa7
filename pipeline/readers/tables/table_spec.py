"""A table's location, and the job's settings for choosing its columns."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pipeline.readers.ids import VideoIndex
from pipeline.readers.tables.headers import ColumnMap


@dataclass(frozen=True)
class TableSpec:
    location: str
    column_map: ColumnMap = field(default_factory=dict)  # from the job's `columns`
    concept_names: Sequence[str] = ()  # identify the concept column, and the items of a list of concepts
    video_index: VideoIndex | None = None  # chooses among several id columns, and names the clips of a video
    infers_text: bool = True  # whether a column with an unknown name may be the title
    infers_split: bool = True  # whether a column that is not named `split` may be the split


def to_table_spec(table: TableSpec | str) -> TableSpec:
    return TableSpec(table) if isinstance(table, str) else table
